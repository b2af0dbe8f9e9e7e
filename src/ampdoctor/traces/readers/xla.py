"""TensorFlow and JAX `trace.json.gz`."""

import re
from collections.abc import Iterable

from ampdoctor.record.profile import Device
from ampdoctor.traces.chrome import Args, Event
from ampdoctor.traces.timeline import SpanKind, Timeline, TimelineBuilder, WorkKind

_COPY = re.compile(r"Memcpy|MEMCPY")
_FILL = re.compile(r"Memset|MEMSET")


def recognises(events: list[Event]) -> bool:
    return any(
        event.name == "process_name" and event.args and re.search(r"/(device|host):", str(event.args.name))
        for event in events
    )


def read(events: Iterable[Event]) -> Timeline:
    labels: dict[object, str] = {}
    timed = []
    for event in events:
        if event.ph == "X":
            timed.append(event)
        elif event.name == "process_name" and event.args:
            labels[event.pid] = str(event.args.name)
        elif event.name == "thread_name" and event.args:
            labels[event.pid, event.tid] = str(event.args.name)

    builder = TimelineBuilder()
    steps: dict[str, tuple[float, float]] = {}
    first_gpu = None
    for link, event in enumerate(timed):
        if "/device:GPU" not in labels.get(event.pid, ""):
            continue
        first_gpu = event.pid if first_gpu is None else first_gpu
        thread = labels.get((event.pid, event.tid), "")
        if thread == "Steps" and event.pid == first_gpu:
            steps[event.name] = (event.ts, event.dur)
        # The device's other threads repeat the same time by operator and by scope.
        if not thread.startswith("Stream #"):
            continue
        args = event.args or Args()
        kind = WorkKind.KERNEL
        if args.memcpy_details or _COPY.match(event.name):
            kind = WorkKind.COPY
        elif _FILL.match(event.name):
            kind = WorkKind.FILL
        builder.add_work(event.name, kind, event.pid, event.ts, event.dur, link)
        if operator := _operator_name(args):
            builder.add_span(operator, SpanKind.OPERATOR, (event.pid, event.tid), event.ts, event.dur, link=link)
    for number, (start, duration) in enumerate(steps.values()):
        builder.add_span(f"ProfilerStep#{number}", SpanKind.ANNOTATION, "steps", start, duration)
    if first_gpu is None:
        for event in timed:
            if event.args and event.args.hlo_op:
                name = _operator_name(event.args)
                builder.add_span(name, SpanKind.OPERATOR, (event.pid, event.tid), event.ts, event.dur)
    is_amd = any(name.endswith(".kd") for name in builder.names)
    return builder.finish("xla", Device("rocm") if is_amd else None)


def _operator_name(args: Args) -> str:
    if args.annotation:
        return args.annotation.rpartition(":")[2]
    if isinstance(args.name, str) and args.name:
        return args.name.rpartition("/")[2].partition("[")[0]
    return re.sub(r"\.\d+$", "", args.hlo_op or "")
