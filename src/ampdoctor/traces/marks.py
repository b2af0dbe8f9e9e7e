"""Counts the events that give away a setting which no trace records."""

import numpy as np

from ampdoctor.traces.timeline import Timeline, WorkKind
from ampdoctor.traces.waits import COMPILING
from ampdoctor.traces.window import Window, named

_PATTERNS = {
    "scaler_checks": r"aten::_amp_update_scale_",
    "optimizer_steps": r"Optimizer\.step#",
    "nan_checks": r"aten::_is_any_true",
    "backward_nodes": r"autograd::engine::evaluate_function",
    "graph_launches": r"(cuda|hip)GraphLaunch",
    "compiled_regions": r"Torch-Compiled Region|CompiledFunction$",
    "new_functions": r"ampdoctor::changed function",
    "new_static_arguments": r"ampdoctor::changed static",
    "annotations": r"ProfilerStep#|Optimizer\.",
}


def marks_of(timeline: Timeline, window: Window) -> dict[str, float]:
    counts = {mark: float((named(timeline, pattern) & window.spans).sum()) for mark, pattern in _PATTERNS.items()}
    first_warm = 0 if timeline.framework else 1  # the probe records after a warm-up
    if (window.steps or 0) > first_warm:
        later = window.spans & (timeline.spans.start >= window.step_starts[first_warm])
        counts["later_compiles"] = float((named(timeline, COMPILING) & later).sum())
    work = timeline.work
    kernels = window.work[(work.kind[window.work] == WorkKind.KERNEL) & (work.launch[window.work] >= 0)]
    if timeline.format != "xla" and not timeline.framework:
        # A launch returns before its kernel ends, unless launches block.
        long = kernels[work.duration[kernels] > 20]
        counts["long_kernels"] = float(len(long))
        counts["blocking_launches"] = float(np.sum(timeline.spans.end[work.launch[long]] >= work.end[long]))
    return {mark: count / (window.steps or 1) for mark, count in counts.items() if count}
