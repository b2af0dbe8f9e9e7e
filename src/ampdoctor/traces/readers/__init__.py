"""Chooses a reader by a file's content."""

from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path

from ampdoctor.errors import BadInput
from ampdoctor.traces.chrome import ChromeTrace, is_chrome_trace
from ampdoctor.traces.readers import kineto, mxnet, nsys_sqlite, nsys_summary, nvprof, recorded, torch_table, xla
from ampdoctor.traces.source import HEAD_CHUNKS, Source
from ampdoctor.traces.timeline import Timeline

_FORMATS = (
    "It reads PyTorch, TensorFlow, JAX and MXNet JSON traces, Nsight Systems SQLite exports and `nsys stats` "
    "output, nvprof summaries, MXNet aggregate dumps and `key_averages().table()` text."
)


def several_runs(path: Path, count: int) -> BadInput:
    return BadInput(
        f"{path} holds the tables of {count} runs, and ampdoctor cannot tell which to compare. "
        "Save each in a file of its own, and pass one, or two as BASELINE HALF."
    )


def read_timeline(path: Path) -> Timeline:
    timelines = read_timelines(path)
    if len(timelines) > 1:
        raise several_runs(path, len(timelines))
    return timelines[0]


def read_timelines(path: Path) -> list[Timeline]:
    """A post may hold the tables of several runs."""
    source = Source(path)
    head = source.head()
    if not head or head.isspace():
        problem = "is a damaged gzip file" if source.broken_archive else "is empty"
        raise BadInput(f"{path} {problem}. Export or copy the profile again.")
    if head.startswith(nsys_sqlite.SQLITE_MAGIC):
        timelines = [nsys_sqlite.read(source)]
    elif nsys_sqlite.is_report(head, path):
        timelines = [nsys_sqlite.read_report(path)]
    elif is_chrome_trace(head):
        timelines = [_read_chrome(source, source.chunks())]
    else:
        timelines = _read_text(source, head)
    filled = [timeline for timeline in timelines if len(timeline.spans) or len(timeline.work)]
    if not filled:
        lost = " ".join(timelines[0].warnings)
        raise BadInput(f"{path} holds no operators and no kernels. {lost or 'Record at least one step.'}")
    return filled


def _read_chrome(source: Source, chunks: Iterable[bytes]) -> Timeline:
    trace = ChromeTrace(source, chunks)
    batches = trace.batches()
    first = list(chain.from_iterable(islice(batches, HEAD_CHUNKS)))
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


def _one_for_each_run(tables: list[Timeline]) -> list[Timeline]:
    """One run is often printed twice, sorted by different columns. Its longest row then has the very same time."""

    def rows(table: Timeline) -> list[tuple[float, str]]:
        times = table.work.duration if len(table.work) else table.spans.end - table.spans.start
        names = table.work.name if len(table.work) else table.spans.name
        return [(round(time, 2), table.names[name]) for time, name in zip(times, names, strict=True)]

    listed = [rows(table) for table in tables]
    kept: list[int] = []
    for index in sorted(range(len(tables)), key=lambda index: -sum(time for time, _ in listed[index])):
        longest = max(listed[index], default=None)
        if not any(longest in listed[other] for other in kept):
            kept.append(index)
    return [tables[index] for index in sorted(kept)]


def _read_text(source: Source, head: bytes) -> list[Timeline]:
    if source.path.name.endswith(".xplane.pb"):
        raise BadInput(f"{source.path} is a raw XPlane file. Pass the .trace.json.gz that lies beside it.")
    text = source.text()
    if is_chrome_trace(text[: len(head)].encode()):
        return [_read_chrome(source, [text.encode()])]
    for reader in (torch_table.read, nsys_summary.read, nvprof.read):
        if tables := reader(text):
            return _one_for_each_run(tables)
    if aggregate := mxnet.read_aggregate(text):
        return [aggregate]
    if torch_table.is_mentioned(text):
        raise BadInput(
            f"{source.path} holds part of a PyTorch profiler's table, but no rows with times. Paste the whole table, "
            'with its header and its "Self CPU" and "Self CUDA" columns.'
        )
    raise BadInput(f"{source.path} is not a profile that ampdoctor knows. {_FORMATS}")
