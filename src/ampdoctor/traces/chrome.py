"""Streams the events of a Chrome trace a piece at a time, repairing what profilers write wrongly."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec
from msgspec import Raw, Struct, field

from ampdoctor.errors import BadInput
from ampdoctor.traces.source import Source

MAX_EVENT_BYTES = 64 << 20
MAX_NESTING = 200
_MAX_DAMAGED_EVENTS = 20_000
_EMPTY = Raw(b"")
_FIRST_BRACKET = re.compile(rb"(?:\xef\xbb\xbf)?\s*([{\[])")
_EVENTS_START = re.compile(rb'"traceEvents"\s*:\s*\[|\A(?:\xef\xbb\xbf)?\s*\[')
_SEAM = re.compile(rb'\}\s*,\s*(?=\{\s*"(?:ph|name|args|cat|pid|tid|ts|dur|id|bp)"\s*:)')
_EVENTS_END = re.compile(rb"(?:\A|\})\s*,?\s*(\])\s*(?:\Z|\}\s*\Z|,\s*\")")
_TOO_DEEP = re.compile(rb'(?:\[\s*|\{\s*"[^"]{0,40}"\s*:\s*){%d}' % MAX_NESTING)
_STRING_VALUE = re.compile(
    r'("[^"\n]{1,60}"\s*:\s*")(.*?)("(?=\s*(?:,\s*"[^"\n]{1,60}"\s*:|\}\s*(?:\}|,\s*"|\Z))))', re.S
)
_BARE_VALUE = re.compile(r'(?<=")(\s*:\s*)(?!\s|true\b|false\b|null\b)(-?inf|-?nan|[A-Za-z][^,}\n]*|)(?=\s*[,}\n])')
_BARE_ITEM = re.compile(r"(?<=[\[,])(\s*)-?(?:inf|nan|Infinity|NaN)(?=\s*[,\]])")


class Args(Struct, gc=False):
    """PyTorch's come first and in the order in which it writes them, which is the quickest to decode."""

    sequence: int | None = field(default=None, name="Sequence number")
    arguments: Raw = field(default=_EMPTY, name="Concrete Inputs")
    dtypes: Raw = field(default=_EMPTY, name="Input type")
    strides: Raw = field(default=_EMPTY, name="Input Strides")
    shapes: Raw = field(default=_EMPTY, name="Input Dims")
    old_shapes: Raw = field(default=_EMPTY, name="Input dims")
    stack: str = field(default="", name="Call stack")
    device: Any = None
    correlation: int | None = None
    correlation_id: int | str | None = None
    name: Any = None
    group_id: int | str | None = None
    hlo_op: str | None = None
    annotation: str | None = None
    memcpy_details: Raw = _EMPTY
    queued: float | None = None


class Event(Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str | None = None
    tid: int | str | None = None
    ts: float = 0.0
    dur: float = 0.0
    args: Args | None = None


_decode_events = msgspec.json.Decoder(list[Event], strict=False).decode


def is_chrome_trace(head: bytes) -> bool:
    start = _FIRST_BRACKET.match(head)
    return start is not None and (b'"traceEvents"' if start[1] == b"{" else b'"ph"') in head


class ChromeTrace:
    """After `batches` is exhausted, `metadata` holds the top-level keys and `warnings` what was lost."""

    def __init__(self, source: Source, chunks: Iterable[bytes]) -> None:
        self._source, self._chunks = source, chunks
        self._envelope = b""
        self._read = self._dropped = self._cut_bytes = 0
        self._complete = False

    def batches(self) -> Iterator[list[Event]]:
        pending, started, chunks = b"", False, iter(self._chunks)
        for chunk in chunks:
            # Text in which no event ends grows by half before it is searched again.
            pending = b"".join((pending, chunk, *islice(chunks, len(pending) // (2 * len(chunk) + 1))))
            if not started:
                start = _EVENTS_START.search(pending)
                if start is None:
                    self._check_length(pending)
                    continue
                self._envelope, pending, started = pending[: start.start()], pending[start.end() :], True
            seam = _last_seam(pending)
            if seam is None:
                self._check_length(pending)
                continue
            events, pending = self._decode(memoryview(pending)[: seam.start() + 1]), pending[seam.end() :]
            self._read += len(events)
            yield events
        yield self._last_batch(pending)

    def metadata(self, key: str) -> Any:
        """One top-level value. Each is decoded alone, since torch can write invalid JSON in its neighbours."""
        text = self._envelope.decode(errors="replace")
        found = re.search(rf'"{key}"\s*:\s*', text)
        try:
            return json.JSONDecoder(strict=False).raw_decode(text, found.end())[0] if found else None
        except (ValueError, RecursionError):
            return None

    @property
    def warnings(self) -> list[str]:
        found = []
        if not self._complete or self._source.broken_archive:
            found.append(
                f"The file is truncated or damaged: {self._read:,} events were read, and {self._cut_bytes:,} bytes "
                "of a broken event and all that followed it are lost. Copy or export it again."
            )
        if self._dropped:
            found.append(
                f"{self._dropped:,} of {self._read + self._dropped:,} events are invalid JSON and were left out."
            )
        return found

    def _last_batch(self, pending: bytes) -> list[Event]:
        end = _EVENTS_END.search(pending)
        if end is None:
            events = self._repair(pending.rstrip(b", \t\r\n"), count_loss=False)
            self._cut_bytes = 0 if events else len(pending)
        else:
            self._complete = True
            self._envelope += pending[end.end(1) :]
            events = self._decode(memoryview(pending[: end.start(1)].rstrip(b", \t\r\n")))
        self._read += len(events)
        return events

    def _decode(self, text: memoryview) -> list[Event]:
        try:
            return _decode_events(b"".join((b"[", text, b"]")))
        except (ValueError, RecursionError):
            pass
        # Halving isolates a bad event at about twice the cost of decoding.
        seam = _SEAM.search(text, len(text) // 2) or _SEAM.search(text)
        if seam is None:
            return self._repair(bytes(text))
        return self._decode(text[: seam.start() + 1]) + self._decode(text[seam.end() :])

    def _repair(self, raw: bytes, count_loss: bool = True) -> list[Event]:
        self._check_nesting(raw)
        text = raw.decode(errors="replace").strip(", \t\r\n")
        quoted = _STRING_VALUE.sub(_escape_value, text) if len(text) < 100_000 else text
        for attempt in (text, quoted, _null_bare_values(text), _null_bare_values(quoted)):
            try:
                return _decode_events(f"[{attempt}]")
            except (ValueError, RecursionError):
                continue
        self._dropped += count_loss
        if self._dropped > _MAX_DAMAGED_EVENTS and self._dropped > self._read:
            raise BadInput(f"Most events in {self._source.path} are unreadable. Export the trace again.")
        return []

    def _check_length(self, pending: bytes) -> None:
        self._check_nesting(pending[:100_000])
        if len(pending) > MAX_EVENT_BYTES:
            raise BadInput(
                f"{self._source.path} holds an event of over {MAX_EVENT_BYTES >> 20} MB, the limit. "
                "It is not a profiler's trace, or it is damaged: export it again."
            )

    def _check_nesting(self, raw: bytes) -> None:
        if raw.count(b"[") + raw.count(b"{") >= MAX_NESTING and _TOO_DEEP.search(raw, 0, 100_000):
            raise BadInput(
                f"{self._source.path} nests JSON over {MAX_NESTING} levels deep, the limit. "
                "It is not a profiler's trace, or it is damaged: export it again."
            )


def _last_seam(text: bytes) -> re.Match[bytes] | None:
    for reach in (1 << 12, len(text)):
        seams = list(_SEAM.finditer(text, max(0, len(text) - reach)))
        if seams:
            return seams[-1]
    return None


def _escape_value(match: re.Match[str]) -> str:
    return match[1] + msgspec.json.encode(match[2].replace('\\"', '"')).decode()[1:-1] + match[3]


def _null_bare_values(text: str) -> str:
    return _BARE_ITEM.sub(r"\1null", _BARE_VALUE.sub(r"\1null", text))
