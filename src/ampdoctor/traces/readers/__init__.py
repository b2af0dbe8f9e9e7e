"""Chooses a reader by a file's content."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from ampdoctor.errors import BadInput
from ampdoctor.traces.chrome import ChromeTrace, is_chrome_trace
from ampdoctor.traces.readers import kineto, mxnet, nsys_sqlite, nsys_summary, nvprof, recorded, torch_table, xla
from ampdoctor.traces.source import Source
from ampdoctor.traces.timeline import Timeline

_FORMATS = (
    "It reads PyTorch, TensorFlow, JAX and MXNet JSON traces, Nsight Systems SQLite exports and `nsys stats` "
    "output, nvprof summaries, MXNet aggregate dumps and `key_averages().table()` text."
)


def read_timeline(path: Path) -> Timeline:
    source = Source(path)
    head = source.head()
    if not head.strip():
        problem = "is a damaged gzip file" if source.broken_archive else "is empty"
        raise BadInput(f"{path} {problem}. Export or copy the profile again.")
    if head.startswith(nsys_sqlite.SQLITE_MAGIC):
        timeline = nsys_sqlite.read(source)
    elif nsys_sqlite.is_report(head, path):
        timeline = nsys_sqlite.read_report(path)
    elif is_chrome_trace(head):
        timeline = _read_chrome(source, source.chunks())
    else:
        timeline = _read_text(source, head)
    if not len(timeline.spans) and not len(timeline.work):
        lost = " ".join(timeline.warnings)
        raise BadInput(f"{path} holds no operators and no kernels. {lost or 'Record at least one step.'}")
    return timeline


def _read_chrome(source: Source, chunks: Iterable[bytes]) -> Timeline:
    trace = ChromeTrace(source, chunks)
    batches = trace.batches()
    first = next(batches)
    events = chain(first, chain.from_iterable(batches))
    if recorded.recognises(first):
        timeline = recorded.read(events, trace)
    elif mxnet.recognises(first):
        timeline = mxnet.read_events(events)
    elif xla.recognises(first):
        timeline = xla.read(events)
    else:
        timeline = kineto.read(events, trace)
    timeline.warnings += trace.warnings
    return timeline


def _read_text(source: Source, head: bytes) -> Timeline:
    if source.path.name.endswith(".xplane.pb"):
        raise BadInput(f"{source.path} is a raw XPlane file. Pass the .trace.json.gz that lies beside it.")
    text = source.text()
    if is_chrome_trace(text[: len(head)].encode()):
        return _read_chrome(source, [text.encode()])
    for reader in (torch_table.read, nsys_summary.read, nvprof.read, mxnet.read_aggregate):
        timeline = reader(text)
        if timeline is not None:
            return timeline
    raise BadInput(f"{source.path} is not a profile that ampdoctor knows. {_FORMATS}")
