"""PyTorch profiler traces, in every dialect since 2020."""

from collections.abc import Iterable
from typing import Any

from ampdoctor.record.profile import Device
from ampdoctor.traces.chrome import Args, ChromeTrace, Event
from ampdoctor.traces.operators import kind_of
from ampdoctor.traces.signature import RawSignature
from ampdoctor.traces.timeline import SpanKind, Timeline, TimelineBuilder, WorkKind

_SPANS = {
    "cpu_op": SpanKind.OPERATOR,
    "operator": SpanKind.OPERATOR,
    "user_annotation": SpanKind.ANNOTATION,
    "python_function": SpanKind.PYTHON,
    "cuda_runtime": SpanKind.RUNTIME,
    "cuda_driver": SpanKind.RUNTIME,
    "runtime": SpanKind.RUNTIME,
}
_WORK = {
    "kernel": WorkKind.KERNEL,
    "gpu_memcpy": WorkKind.COPY,
    "memcpy": WorkKind.COPY,
    "gpu_memset": WorkKind.FILL,
    "memset": WorkKind.FILL,
}
_NO_ARGS = Args()
_LARGEST_ID = 2**63 - 1


def read(events: Iterable[Event], trace: ChromeTrace) -> Timeline:
    builder = TimelineBuilder()
    signatures, add_span = builder.signatures, builder.add_span
    # Looking a member up on its enum is slow enough to show in this loop.
    operator, runtime = SpanKind.OPERATOR, SpanKind.RUNTIME
    for event in events:
        if event.ph != "X":
            continue
        category = event.cat.lower()
        # The exporter before Kineto has no categories.
        kind = operator if event.pid == "CPU functions" else _SPANS.get(category)
        args = event.args or _NO_ARGS
        # "External id" is wrong in the 2023 dialect, so kernels find their operator through the launch.
        link = -1 if args.correlation is None else args.correlation & _LARGEST_ID
        if kind is None:
            if category in _WORK:
                device = args.device if isinstance(args.device, int) else event.pid
                builder.add_work(event.name, _WORK[category], device, event.ts, event.dur, link)
            continue
        thread = (event.pid, event.tid)
        if kind is operator:
            shapes = bytes(args.shapes or args.old_shapes)
            # Other operators' arguments, such as a view's offset, tell nothing and would only split their rows.
            arguments = bytes(args.arguments) if kind_of(event.name) else b""
            inputs = (shapes, bytes(args.dtypes), bytes(args.strides), arguments, args.stack)
            # A plain tuple finds an equal signature, and is much cheaper to make.
            signature = signatures.get(inputs) or signatures[RawSignature(*inputs)]  # type: ignore[call-overload]
            sequence = -1 if args.sequence is None or args.sequence < 0 else args.sequence & _LARGEST_ID
            add_span(event.name, kind, thread, event.ts, event.dur, signature, sequence)
        else:
            add_span(event.name, kind, thread, event.ts, event.dur, 0, -1, link if kind is runtime else -1)
    timeline = builder.finish("kineto", _device(trace, builder))
    rank = _dict(trace.metadata("distributedInfo")).get("rank")
    timeline.rank = rank if type(rank) is int else None
    return timeline


def _device(trace: ChromeTrace, builder: TimelineBuilder) -> Device | None:
    listed = trace.metadata("deviceProperties")
    devices = [_dict(entry) for entry in listed] if isinstance(listed, list) else []
    found = next(
        (entry for entry in devices if entry.get("id") in list(builder.devices)), devices[0] if devices else {}
    )
    name = str(found.get("name", ""))
    # An MI300X reports compute capability 9.4, which must not be read as Hopper.
    if found.get("warpSize") == 64 or any(known.startswith("hip") for known in builder.names):
        return Device("rocm", name)
    if not found:
        return None
    major, minor, processors = found.get("computeMajor"), found.get("computeMinor"), found.get("numSms")
    capability = (major, minor) if type(major) is int and type(minor) is int else None
    return Device("cuda", name, capability, processors if type(processors) is int else None)


def _dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
