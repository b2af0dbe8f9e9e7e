"""Sums a timeline up as a `Profile`: its operators and its ledger, per step."""

import re

import numpy as np

from ampdoctor.record.profile import HEAVY, Device, Profile
from ampdoctor.traces import ledger
from ampdoctor.traces.context import Context, context_of
from ampdoctor.traces.intervals import Intervals, exclusive_durations
from ampdoctor.traces.kernels import classify
from ampdoctor.traces.marks import marks_of
from ampdoctor.traces.operators import kind_of
from ampdoctor.traces.rows import OperatorRows
from ampdoctor.traces.timeline import SpanKind, Timeline, WorkKind
from ampdoctor.traces.waits import Waits, explain_idle, loading
from ampdoctor.traces.window import Window, named, window_of

# Plain or mangled.
_KERNELS_OF = {
    "torch": r"at::native|2at6native",
    "mxnet": r"mxnet::|5mxnet|mshadow",
    "tensorflow": r"tensorflow::|10tensorflow|EigenMetaKernel|_GPU_DT_",
    "xla": r"\b(loop|input|wrapped)_\w*fusion|\bfusion_\d",
}


def summarise(timeline: Timeline, on_gpu: bool | None = None) -> Profile:
    """`on_gpu` says where the model runs; left out, the timeline decides."""
    context, window = context_of(timeline), window_of(timeline)
    rows = OperatorRows(context, window)
    if timeline.framework and timeline.device:
        on_gpu = timeline.device.kind != "cpu"
    elif on_gpu is False:
        window.work = window.work[:0]
    elif on_gpu is None:
        on_gpu = bool(len(timeline.work)) or has_launches(timeline)
    waits = _device_work(context, window, rows) if len(window.work) else _host_work(context, window, rows)

    operators = rows.finish()
    totals = dict.fromkeys(ledger.ROWS, 0.0)
    for operator in operators:
        totals[ledger.ROW_OF_KIND.get(operator.kind, ledger.OTHER)] += operator.ms
    busy_ms = sum(totals.values())
    if timeline.has_clock:
        totals["communication"] += window.per_step_ms(waits.communication_us)
        totals[ledger.INPUT] = sum(wait.ms for wait in waits.inputs)
        totals[ledger.SYNC] = window.per_step_ms(waits.sync_us)
        stalled = sum(wait.ms for wait in waits.stalls) + sum(operator.stall_ms for operator in operators)
        totals[ledger.HOST] = window.per_step_ms(max(0.0, waits.launch_gaps.total - waits.sync_us)) + stalled
    step_ms = sum(totals.values())
    if timeline.has_clock:
        totals[ledger.REMAINDER] = max(0.0, window.per_step_ms(window.end - window.start) - step_ms)
    else:
        totals[ledger.REMAINDER] = timeline.unlisted_us / 1000
    device = timeline.device
    if not on_gpu and timeline.format == "kineto":
        device = Device("cpu")
    return Profile(
        timeline.format,
        on_gpu,
        step_ms + totals[ledger.REMAINDER],
        busy_ms,
        totals,
        operators,
        window.steps,
        timeline.has_clock,
        device,
        waits.inputs,
        waits.syncs,
        waits.stalls,
        waits.host_lines,
        marks_of(timeline, window),
        _unknown_share(timeline, window) if on_gpu else 0.0,
        _missing(timeline, context, window, on_gpu),
        waits.paces,
        timeline.framework or _framework(timeline),
        timeline.unlisted_us / 1000,
        timeline.framework is not None,
    )


def _framework(timeline: Timeline) -> str | None:
    if timeline.format in ("xla", "mxnet"):
        return timeline.format
    if timeline.format in ("kineto", "torch-table") or named(timeline, "aten::").any():
        return "torch"
    names = " ".join(timeline.names)
    return next((framework for framework, pattern in _KERNELS_OF.items() if re.search(pattern, names)), None)


def has_launches(timeline: Timeline) -> bool:
    return bool(named(timeline, r"(cuda|cu|hip)\w*Launch").any())


def _device_work(context: Context, window: Window, rows: OperatorRows) -> Waits:
    timeline, chosen = context.timeline, window.work
    work = timeline.work
    names, start, end = work.name[chosen], work.start[chosen], work.end[chosen]
    used = set(names.tolist())
    communicates = np.array(
        [n in used and classify(name).kind == "communication" for n, name in enumerate(timeline.names)]
    )
    exchange = communicates[names]
    busy = np.zeros(len(chosen))
    busy[~exchange] = exclusive_durations(start[~exchange], end[~exchange])
    # Communication counts only where no computation hides it.
    shares = exclusive_durations(start[exchange], end[exchange])
    hidden = Intervals(start[~exchange], end[~exchange]).within(end[exchange] - shares, end[exchange])
    busy[exchange] = np.maximum(shares - hidden, 0.0)

    owners = np.array(context.owner)[work.launch[chosen]]
    heavy = [owner for owner in sorted(set(owners.tolist())) if owner >= 0 and kind_of(context.name(owner)) in HEAVY]
    waits = Waits()
    if timeline.has_clock:
        waits = explain_idle(context, window, Intervals(start, end).gaps(window.start, window.end), heavy)
    gaps = waits.launch_gaps.within(np.concatenate(([window.start], start[:-1])), start)
    if waits.launch_gaps.total:
        gaps *= max(0.0, 1 - waits.sync_us / waits.launch_gaps.total)
    rows.add_kernels(owners, names, work.kind[chosen], work.calls[chosen], busy, gaps)
    rows.add_stalls(waits.stall_us_by_owner)
    return waits


def _host_work(context: Context, window: Window, rows: OperatorRows) -> Waits:
    timeline = context.timeline
    spans = timeline.spans
    owners = np.array(context.owner[:-1], dtype=np.int64)
    computes = window.spans & (spans.kind == SpanKind.OPERATOR) & (owners >= 0)
    if timeline.format in ("kineto", "nsys") and named(timeline, "aten::").any():
        computes &= named(timeline, r"\w+::(?!engine|autograd)|CompiledFunction|Torch-Compiled Region")
        computes &= ~named(timeline, "c10d::")
    fetching = loading(context, window)
    computes &= fetching.within(spans.start, spans.start + 1e-3) == 0
    durations = spans.end - spans.start
    # An operator's own time is what its nested operators leave.
    nested = computes & (spans.parent >= 0)
    own = np.maximum(durations - np.bincount(spans.parent[nested], durations[nested], len(spans)), 0.0)[computes]
    busy = Intervals(spans.start[computes], spans.end[computes])
    if timeline.has_clock and own.sum() > busy.total:
        own *= busy.total / own.sum()  # threads overlap
    rows.add_host_time(owners[computes], own)
    if not timeline.has_clock:
        return Waits()
    return explain_idle(context, window, busy.gaps(window.start, window.end), [])


def _unknown_share(timeline: Timeline, window: Window) -> float:
    work = timeline.work
    kernels = window.work[work.kind[window.work] == WorkKind.KERNEL]
    by_name = np.bincount(work.name[kernels], work.duration[kernels])
    unknown = sum(by_name[name] for name in by_name.nonzero()[0] if classify(timeline.names[name]).kind is None)
    return float(unknown / by_name.sum()) if unknown else 0.0


def _missing(timeline: Timeline, context: Context, window: Window, on_gpu: bool) -> list[str]:
    has_source = bool(context.lines) or max(context.frame) >= 0 or any(raw.stack for raw in timeline.signatures)
    lacks = {
        "kernels": on_gpu and not len(timeline.work),
        "operators": not (timeline.spans.kind == SpanKind.OPERATOR).any(),
        "shapes": not any(raw.shapes for raw in timeline.signatures),
        "stacks": not has_source,
        "steps": window.steps is None,
    }
    return [what for what, is_missing in lacks.items() if is_missing]
