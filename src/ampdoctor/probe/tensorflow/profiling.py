"""Turns TensorFlow's profile into a recording."""

from __future__ import annotations

import glob
import re
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import tensorflow as tf

from ..core.clocks import now
from ..queued.recording import Operator, Recording
from .graphs import kind_of

_ANCHOR = "ampdoctor::clock"
_NODE = re.compile(r"([^\s:]+):([A-Za-z_]\w*)")
_CALL_PREFIX = re.compile(r"^(\w*PartitionedCall\w*/)+")
_WAITING = ("IteratorGetNext", "_Recv", "_HostRecv", "If", "While", "StatelessIf", "StatelessWhile", "PartitionedCall")


@contextmanager
def running(
    recording: Recording, folder: str, calls: list[float], operators: Callable[[], dict[str, Operator]]
) -> Iterator[None]:
    """`calls` gains the time of each model call meanwhile."""
    from tensorflow.tsl.profiler.protobuf import xplane_pb2

    with tempfile.TemporaryDirectory(dir=folder) as place:
        with tf.profiler.experimental.Profile(place):
            with tf.profiler.experimental.Trace(_ANCHOR):
                anchored_at = now()
            yield
        known = operators()
        for path in glob.glob(f"{glob.escape(place)}/**/*.xplane.pb", recursive=True):
            with open(path, "rb") as file:
                events = list(_events(xplane_pb2.XSpace.FromString(file.read())))
            anchor = next(start for _, name, _, start, _ in events if name == _ANCHOR)
            on_device = [event for event in events if event[0].startswith("Stream")]
            # The threads of tf.data prepare later batches.
            for _, name, node, start, seconds in on_device or [each for each in events if "tf_data" not in each[0]]:
                operator = _operator(node, known) or (Operator(name) if on_device else None)
                if operator is not None and not operator.name.startswith(_WAITING):
                    began = anchored_at + start - anchor
                    latest = bisect_right(calls, began) - 1
                    kernel = name if on_device else operator.name
                    recording.work(kernel, operator, began, began + seconds, calls[latest] if latest >= 0 else began)


def _events(space: Any) -> Iterator[tuple[str, str, str, float, float]]:
    """Each with its line, its name, its graph node, its start and its length."""
    for plane in space.planes:
        keys = {number: each.name for number, each in plane.stat_metadata.items()}
        for line in plane.lines:
            for event in line.events:
                about = plane.event_metadata[event.metadata_id]
                stats = {
                    keys.get(each.metadata_id): each.str_value or keys.get(each.ref_value)
                    for each in (*about.stats, *event.stats)
                }
                node = stats.get("tf_op") or (f"{stats['hlo_op']}:XLA" if stats.get("hlo_op") else about.name)
                yield (
                    line.name,
                    about.name,
                    node,
                    line.timestamp_ns / 1e9 + event.offset_ps / 1e12,
                    event.duration_ps / 1e12,
                )


def _operator(node: str, known: dict[str, Operator]) -> Operator | None:
    found = _NODE.fullmatch(node)
    if found is None:
        return None
    name, kind = _CALL_PREFIX.sub("", found[1]), found[2]
    if kind == "XLA":
        heavy = (
            "matmul"
            if re.match(r"dot|ynn|xnn|gemm", name)
            else "convolution"
            if name.startswith("convolution")
            else None
        )
        return Operator(re.sub(r"\.\d+$", "", name), heavy or "other")
    own = known.get(name, Operator(kind))
    if (heavy := kind_of(kind)) and own.kind != heavy:
        # The optimizer of graphs names a product, once it is fused with its bias, after the bias.
        siblings = (
            each
            for each in known.values()
            if (each.module, each.kind, each.backward) == (own.module, heavy, own.backward)
        )
        return next(siblings, replace(own, name=kind, kind=heavy, shapes=()))
    return own
