"""What the probe records for frameworks other than PyTorch: each kernel with its operator, line and layer."""

from collections.abc import Iterable

import msgspec
from msgspec import Struct

from ampdoctor.errors import BadInput
from ampdoctor.record.profile import Device, Place
from ampdoctor.record.script import Site
from ampdoctor.traces.chrome import ChromeTrace, Event
from ampdoctor.traces.signature import RawSignature
from ampdoctor.traces.timeline import Known, SpanKind, Timeline, TimelineBuilder, WorkKind

FORMAT = "ampdoctor"


class _Operator(Struct):
    name: str
    kind: str | None
    shapes: list[list[int]]
    dtype: str | None
    site: Site | None
    module: str | None
    backward: bool


class _About(Struct):
    framework: str
    device: str
    operators: list[_Operator]


def recognises(events: list[Event]) -> bool:
    return bool(events) and events[0].cat == FORMAT


def read(events: Iterable[Event], trace: ChromeTrace) -> Timeline:
    ordered, builder = sorted(events, key=lambda event: event.ts), TimelineBuilder()
    try:
        about = msgspec.convert(trace.metadata(FORMAT), _About)
    except msgspec.ValidationError:
        raise BadInput("This recording of ampdoctor's is cut short or damaged. Run the script again.") from None
    signatures = {
        number: builder.signatures[_signature(number, operator)] for number, operator in enumerate(about.operators)
    }
    link, previous, kernels = -1, None, set[str]()
    for event in ordered:
        number = event.args.correlation if event.args else None
        if event.args is None or number is None or number not in signatures:
            builder.add_span(event.name, SpanKind.ANNOTATION, "host", event.ts, event.dur)
            continue
        # One call of an operator may run several kernels, though hardly the same one twice.
        if number != previous or event.name in kernels:
            link, previous, kernels = link + 1, number, set()
            name, queued = about.operators[number].name, event.args.queued or 0.0
            builder.add_span(name, SpanKind.OPERATOR, "queue", queued, 0.0, signatures[number], link=link)
        kernels.add(event.name)
        builder.add_work(event.name, WorkKind.KERNEL, 0, event.ts, event.dur, link)
    timeline = builder.finish(FORMAT, Device(about.device))
    timeline.framework = about.framework
    timeline.known = {
        signatures[number]: Known(_place(each), each.kind, each.backward) for number, each in enumerate(about.operators)
    }
    return timeline


def _signature(number: int, operator: _Operator) -> RawSignature:
    shapes = operator.shapes or [[]] * bool(operator.dtype)
    dtypes = [operator.dtype] * len(shapes) if operator.dtype else []
    return RawSignature(msgspec.json.encode(shapes), msgspec.json.encode(dtypes), stack=str(number))


def _place(operator: _Operator) -> Place:
    file, line = operator.site or (None, None)
    return Place(file, line, operator.module, operator.name)
