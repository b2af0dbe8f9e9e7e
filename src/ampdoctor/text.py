"""Turns a file, as people save or paste it, into text."""

import json
import re

# The whole file must decode, but only its start has to look like text: an odd name further on is no other encoding.
_JUDGED_BYTES = 32
_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


def text_of(data: bytes) -> str:
    """With plain line ends. It is empty for data that is no text."""
    from charset_normalizer import from_bytes  # slow to import, and a JSON trace does without

    # What editors, PowerShell and spreadsheets write. Tables of figures are too little to guess any other from.
    usual = ["utf_8", json.detect_encoding(data), "cp1252"]
    found = from_bytes(data, 1, _JUDGED_BYTES, threshold=10, cp_isolation=usual, preemptive_behaviour=False)
    return str(found.best() or "").replace("\r\n", "\n").replace("\r", "\n")


def without_colours(text: str) -> str:
    return _COLOURS.sub("", text)
