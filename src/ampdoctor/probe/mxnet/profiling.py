"""Turns MXNet's profile, which names operators and nothing else, into a recording."""

from __future__ import annotations

import json
import os
import re
import tempfile
import time
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

import mxnet

from ..core.clocks import now
from ..queued.recording import Operator, Recording

# Every dump but a process's first is invalid JSON as a whole.
_EVENT = re.compile(r"\{[^{}]*\}")
_BOOKKEEPING = ("DeleteVariable", "DeleteOperator", "WaitForVar", "SetValueOp")


@contextmanager
def running(recording: Recording, folder: str, calls: list[float]) -> Iterator[None]:
    """`calls` gains the time of each model call meanwhile."""
    with tempfile.TemporaryDirectory(dir=folder) as place:
        path = os.path.join(place, "profile.json")
        # With aggregate statistics, the engine runs operators one by one and not in nameless bulks.
        mxnet.profiler.set_config(
            filename=path,
            profile_imperative=True,
            profile_symbolic=True,
            profile_api=False,
            profile_memory=False,
            aggregate_stats=True,
            continuous_dump=False,
        )
        offset = now() - time.time()
        mxnet.profiler.set_state("run")
        yield
        mxnet.profiler.set_state("stop")
        mxnet.profiler.dump()
        with open(path) as file:
            events = [json.loads(text) for text in _EVENT.findall(file.read()) if '"operator"' in text]
    begun: dict[tuple[int, str], float] = {}
    for event in events:
        name, phase = event.get("name"), event.get("ph")
        if phase == "B":
            begun[event["tid"], name] = offset + event["ts"] / 1e6
        elif phase == "E" and (start := begun.pop((event["tid"], name), None)) and name not in _BOOKKEEPING:
            latest = bisect_right(calls, start) - 1
            operator = Operator(name, backward=name.startswith("_backward"))
            recording.work(name, operator, start, offset + event["ts"] / 1e6, calls[latest] if latest >= 0 else start)
