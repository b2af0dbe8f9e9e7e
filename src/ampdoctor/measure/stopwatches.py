"""Pairs the script's clock readings into stopwatches, by finding the subtractions in its source."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean

from ampdoctor.measure.source import nodes_of
from ampdoctor.probe.wire import Reading
from ampdoctor.record.profile import Place
from ampdoctor.record.script import Phase, Stopwatch

_COLD_STEPS = 2


@dataclass
class Span:
    start: Reading
    stop: Reading
    phase: int


def spans_of(readings: list[Reading], phases: list[Phase]) -> dict[tuple[str, int, int], list[Span]]:
    """By file, stopping line and phase. Only spans that hold some of the model's work."""
    found: dict[tuple[str, int, int], list[Span]] = defaultdict(list)
    for file in {reading.file for reading in readings if reading.line}:
        own = [reading for reading in readings if reading.file == file]
        for stops, starts in set(_subtractions(file, {reading.line for reading in own})):
            start = None
            for reading in own:
                if start is not None and reading.line in stops and reading.work > start.work:
                    holding = [index for index, phase in enumerate(phases) if phase.first_call < reading.calls]
                    found[file, reading.line, max(holding, default=0)].append(
                        Span(start, reading, max(holding, default=0))
                    )
                start = reading if reading.line in starts else start
    return found


def steps_to_replay(readings: list[Reading], phases: list[Phase], calls_per_step: int, is_queued: bool) -> int:
    """How far the script has to run undisturbed to close the stopwatches that closed while variants were running."""
    last_call = 0
    for spans in spans_of(readings, phases).values():
        first = spans[0]
        # A span that is repeated cannot lack a warm-up, and with no queue none can lack a synchronisation.
        if not first.stop.watched and (
            len(spans) == 1 or (is_queued and first.phase) or _steps(first, calls_per_step) > 1.5
        ):
            last_call = (
                max(last_call, spans[min(1, len(spans) - 1)].stop.calls) if is_queued or len(spans) <= 2 else last_call
            )
    return -(-last_call // calls_per_step)


def is_still_running(readings: list[Reading], phases: list[Phase]) -> bool:
    """Whether the script has started a clock, and measuring ended before it stopped any."""
    return any(reading.line for reading in readings) and not spans_of(readings, phases)


def stopwatches_of(
    readings: list[Reading], everything: list[Reading], phases: list[Phase], calls_per_step: int
) -> list[Stopwatch]:
    """`readings` come from the launch that ran as written for longest, and `everything` from the longest of all."""
    later = spans_of(everything, phases)
    marks = {reading.calls: reading for reading in readings if not reading.line}
    found = []
    for key, all_spans in spans_of(readings, phases).items():
        spans = [span for span in all_spans if span.stop.watched]
        if not spans:
            continue
        first, warm = spans[0], spans[_COLD_STEPS:] or spans[-1:]
        watch = Stopwatch(
            Place(first.start.file, warm[-1].start.line),
            Place(first.stop.file, first.stop.line),
            first.phase,
            len(spans),
            fmean(_steps(span, calls_per_step) for span in warm),
            1000 * fmean(span.stop.shown_time - span.start.shown_time for span in warm),
            1000 * fmean(span.stop.true_time - span.start.true_time for span in warm),
            # Now and then the host is held up until the work is done, or a line that logs waits for it.
            unsynced=fmean(span.stop.unsynced and not span.stop.on_device for span in warm) > 0.5,
            back_to_back=len(spans) > 1 and spans[-1].start.work == spans[-2].stop.work and spans[-1].start.unsynced,
            repeated_warm=max(len(all_spans), len(later.get(key, ()))) > 1
            or _is_timed_again(first, later, phases)
            or _is_running_again(first, everything, phases)
            or _logs_progress(first),
        )
        cold = phases[first.phase].first_call if phases else 0
        if first.start.calls <= cold and cold in marks and not watch.unsynced:
            watch.cold_steps = min(_COLD_STEPS, (first.stop.calls - cold) / calls_per_step)
            after = cold + _COLD_STEPS * calls_per_step
            end = marks[after] if after < first.stop.calls and after in marks else first.stop
            watch.first_ms = 1000 * (first.stop.shown_time - first.start.shown_time)
            watch.cold_steps_ms = 1000 * (end.true_time - marks[cold].true_time)
        found.append(watch)
    return found


def _is_timed_again(first: Span, spans: dict[tuple[str, int, int], list[Span]], phases: list[Phase]) -> bool:
    """Whether another stopwatch, started after this one stopped, times the same precision."""
    return any(
        span.start.calls >= first.stop.calls and _same_precision(phases[span.phase], phases[first.phase])
        for group in spans.values()
        for span in group
    )


def _is_running_again(first: Span, readings: list[Reading], phases: list[Phase]) -> bool:
    """Whether this clock was restarted in the same precision, as an epoch's is, and measuring ended meanwhile."""
    for reading in readings:
        if (reading.file, reading.line) == (first.start.file, first.start.line) and reading.work >= first.stop.work:
            begun = [phase for phase in phases if phase.first_call <= reading.calls]
            return bool(begun) and _same_precision(begun[-1], phases[first.phase])
    return False


def _same_precision(one: Phase, other: Phase) -> bool:
    return (one.models, one.tf32) == (other.models, other.tf32)


def _logs_progress(span: Span) -> bool:
    """A clock that starts before a loop and is read inside it will be read again, however long after measuring."""
    loops = (node for node in nodes_of(span.stop.file) if isinstance(node, (ast.For, ast.While)))
    bodies = (range(loop.lineno + 1, (loop.body[-1].end_lineno or 0) + 1) for loop in loops)
    return any(span.stop.line in body and span.start.line not in body for body in bodies)


def _steps(span: Span, calls_per_step: int) -> float:
    return (span.stop.calls - span.start.calls) / calls_per_step


def _subtractions(file: str, lines: set[int]) -> Iterator[tuple[frozenset[int], frozenset[int]]]:
    """For each `a - b` or `b.elapsed_time(a)`: the lines whose readings a and b may hold."""
    nodes = nodes_of(file)
    held: dict[str, set[int]] = defaultdict(set)

    def readings_in(node: ast.expr) -> frozenset[int]:
        if isinstance(node, ast.Call):
            return frozenset({node.lineno} & lines if not node.args else ())
        return frozenset(held.get(ast.unparse(node), ()))

    for _ in range(2):  # once more for `t0 = t1`
        for node in nodes:
            if isinstance(node, ast.Assign):
                for target in node.targets:
                    together = isinstance(target, ast.Tuple) and isinstance(node.value, ast.Tuple)
                    pairs = zip(target.elts, node.value.elts, strict=False) if together else [(target, node.value)]  # type: ignore[attr-defined]
                    for name, value in pairs:
                        held[ast.unparse(name)] |= readings_in(value)
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "record":
                held[ast.unparse(node.func.value)] |= {node.lineno} & lines
    for node in nodes:
        if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub):
            yield readings_in(node.left), readings_in(node.right)
        elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr == "elapsed_time":
            yield from ((readings_in(stop), readings_in(node.func.value)) for stop in node.args[:1])
