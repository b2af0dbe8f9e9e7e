"""Advice in the script's own terms: its flags, Hydra overrides and configuration keys."""

import os
import re

from ampdoctor.notebooks import line_text
from ampdoctor.record.script import Origin

# The ways in which scripts spell bf16, fp16 and fp32.
_PRECISIONS = ("bf16", "fp16", "fp32")
_SPELLINGS = (
    _PRECISIONS,
    ("bfloat16", "float16", "float32"),
    ("bf16-mixed", "16-mixed", "32-true"),
    ("bf16-true", "16-true", "32-true"),
    ("bf16", "16", "32"),
    ("bf16", "fp16", "no"),
)


def precision_in(value: str) -> str | None:
    return next((_PRECISIONS[words.index(value)] for words in _SPELLINGS if value in words), None)


def names_precision(option: str) -> str | None:
    found = re.search("bf16|fp16", option.lower())
    return found[0] if found else None


def arguments_for(origin: Origin, value: object) -> list[str]:
    """To add to the command. None will do where the script takes the setting from elsewhere."""
    return {"flag": [origin.name, str(value)], "override": [f"{origin.name}={value}"]}.get(origin.kind, [])


def setting(origin: Origin, value: object) -> str:
    """What to do, as a clause."""
    if arguments := arguments_for(origin, value):
        return f"pass {' '.join(arguments)}"
    assert origin.site is not None
    place = line_text(os.path.basename(origin.site[0]), origin.site[1])
    if origin.kind == "loading":
        return f"load the model with {origin.name}{value}) at {place}"
    return f"set `{origin.name}`, which {place} reads, to {value}"


def choosing(origin: Origin, precision: str, preferred: str | None = None) -> str | None:
    """None where this option cannot choose it. A trainer's own word for it is `preferred`."""
    if precision not in _PRECISIONS:
        return None
    at = _PRECISIONS.index(precision)
    if origin.kind == "loading":
        return setting(origin, f"torch.{_SPELLINGS[1][at]}")
    if origin.kind == "key":
        return setting(origin, preferred) if preferred else None
    if origin.value in ("True", "False"):
        return _switching(origin, precision)
    if precision == "fp32" and "amp" in origin.name.lower():
        return None  # the dtype of an autocast that another option turns on
    words = [words[at] for words in _SPELLINGS if origin.value in words]
    words = sorted((word for word in words if word in (origin.choices or words)), key=lambda word: word != preferred)
    return setting(origin, words[0]) if words else None


def _switching(origin: Origin, precision: str) -> str | None:
    is_on = origin.kind == "given switch" or origin.value == "True"
    if precision != ("fp32" if is_on else names_precision(origin.name)):
        return None
    if origin.kind == "given switch":
        return f"leave out {origin.name}"
    return f"pass {origin.name}" if origin.kind == "switch" else setting(origin, not is_on)
