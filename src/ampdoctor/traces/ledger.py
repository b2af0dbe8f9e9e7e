"""Where a step goes. The rows always sum to the step, and none is negative."""

from msgspec.structs import replace

from ampdoctor.record.profile import HEAVY, Cause, Profile, Wait
from ampdoctor.traces.pacing import at_step

INPUT, HOST, SYNC, REMAINDER = "waiting for input", "host overhead", "synchronisation", "remainder"
ROW_OF_KIND = {
    "matmul": "matmul",
    "rnn": "matmul",
    "convolution": "convolution",
    "attention": "attention",
    "cast": "casts",
    "layout": "layout changes",
    "optimizer": "optimizer",
    "communication": "communication",
}
OTHER = "other kernels"
IDLE_ROWS = (INPUT, HOST, SYNC)
ROWS = (
    *IDLE_ROWS,
    "matmul",
    "convolution",
    "attention",
    "casts",
    "layout changes",
    OTHER,
    "optimizer",
    "communication",
    REMAINDER,
)


# Even queued kernels start about this long after one another.
_GAP_MS = 0.002
_MOST_SLOWDOWN = 3
_HEAVY_ROWS = dict.fromkeys(ROW_OF_KIND[kind] for kind in HEAVY)


def scaled_to(profile: Profile, step_ms: float, loader_ms: float, new_shapes_ms: float | None = None) -> Profile:
    """Fit a profile to the step as timed without the profiler, which slows the host and hardly the device.

    `loader_ms` is the measured wait in DataLoaders. The profile's own figure is unreliable: loader workers fill
    their queue while the profiler starts. `new_shapes_ms` is the measured share of the step that new shapes take.
    """
    if new_shapes_ms is not None:
        return _with_new_shapes(profile, step_ms, loader_ms, new_shapes_ms)
    ledger, is_beside = profile.ledger, profile.on_gpu or profile.queued
    work_ms = sum(ms for row, ms in ledger.items() if row not in (*IDLE_ROWS, REMAINDER))
    loaders = [wait for wait in profile.inputs if wait.cause is not Cause.PREPARING]
    preparing = sum(wait.ms for wait in profile.inputs if wait not in loaders)
    stalled = sum(operator.stall_ms for operator in profile.operators) + sum(wait.ms for wait in profile.stalls)
    launching = max(0.0, ledger[HOST] - stalled) + ledger[SYNC]
    python_scale = 1.0
    if preparing:
        # The profiler slows the script's own input code too. What the host's slowdown cannot cover is shared out.
        unslowed_ms = work_ms if is_beside else sum(ledger.get(row, 0.0) for row in _HEAVY_ROWS)
        room = max(0.0, step_ms - loader_ms - unslowed_ms)
        python_scale = min(1.0, room / (preparing + launching / _MOST_SLOWDOWN + work_ms - unslowed_ms))
        preparing *= python_scale
    input_ms = loader_ms + preparing

    if is_beside:
        work_scale = min(1.0, step_ms / work_ms) if work_ms else 1.0
        # Where the device is the limit even with the profiler's slow host, a longer step means a lower clock rate.
        slack = profile.paces[-1].step_ms - profile.paces[0].unsynced_ms if profile.paces else launching
        if work_ms and slack + stalled + input_ms < 0.05 * step_ms and step_ms < 1.3 * work_ms:
            between = min(launching, slack + _GAP_MS * sum(operator.launches for operator in profile.operators))
            work_scale = max(work_scale, (step_ms - between - stalled - input_ms) / work_ms)
        idle = max(0.0, step_ms - work_ms * work_scale)
        input_ms = min(input_ms, idle)
        stall_scale = min(1.0, (idle - input_ms) / stalled) if stalled else 1.0
        left = max(0.0, idle - input_ms - stalled * stall_scale)
        host_scale = min(1.0, left / launching) if launching else 1.0
    else:
        input_ms = min(input_ms, step_ms)
        # Operators are slowed too here, so not all of the difference is taken from the host.
        least = min(1 / _MOST_SLOWDOWN, python_scale)
        host_scale = max(least, min(1.0, (step_ms - input_ms - work_ms - stalled) / launching)) if launching else 1.0
        computing = work_ms + launching * host_scale + stalled
        work_scale = stall_scale = min(1.25, (step_ms - input_ms) / computing) if computing else 1.0
        host_scale *= work_scale

    rows = {row: ms * work_scale for row, ms in ledger.items()}
    launch_ms = launching * host_scale
    rows[INPUT], rows[SYNC] = input_ms, 0.0
    if profile.paces:
        pace = at_step(profile.paces, work_ms + launch_ms)
        rows[SYNC] = max(0.0, min(launch_ms, pace.step_ms - pace.unsynced_ms))
    rows[HOST] = launch_ms - rows[SYNC] + stalled * stall_scale
    gap_scale = (launch_ms - rows[SYNC]) / (launching - ledger[SYNC]) if launching > ledger[SYNC] else 0.0
    rows[REMAINDER] = max(0.0, step_ms - sum(ms for row, ms in rows.items() if row != REMAINDER))
    operators = [
        replace(op, ms=op.ms * work_scale, idle_ms=op.idle_ms * gap_scale, stall_ms=op.stall_ms * stall_scale)
        for op in profile.operators
    ]
    return replace(
        profile,
        step_ms=step_ms,
        busy_ms=work_ms * work_scale,
        ledger=rows,
        operators=operators,
        stalls=_scaled(profile.stalls, stall_scale),
        host_lines=_scaled_lines(profile, launching, host_scale),
    )


def _with_new_shapes(profile: Profile, step_ms: float, loader_ms: float, new_shapes_ms: float) -> Profile:
    """The few profiled steps met more or fewer new shapes than the job does. They still show where it stalls."""
    stalled = sum(operator.stall_ms for operator in profile.operators) + sum(wait.ms for wait in profile.stalls)
    steady = replace(
        profile,
        ledger=profile.ledger | {HOST: max(0.0, profile.ledger[HOST] - stalled)},
        operators=[replace(operator, stall_ms=0.0) for operator in profile.operators],
        stalls=[],
    )
    fitted, scale = scaled_to(steady, step_ms - new_shapes_ms, loader_ms), new_shapes_ms / (stalled or 1.0)
    for operator, profiled in zip(fitted.operators, profile.operators, strict=True):
        operator.stall_ms = profiled.stall_ms * scale
    ledger = fitted.ledger | {HOST: fitted.ledger[HOST] + new_shapes_ms}
    return replace(fitted, step_ms=step_ms, ledger=ledger, stalls=_scaled(profile.stalls, scale))


def straggler(profiles: list[Profile]) -> int:
    """The rank that the others wait for is the one that spends least time communicating."""
    return min(range(len(profiles)), key=lambda index: profiles[index].ledger.get("communication", 0.0))


def _scaled_lines(profile: Profile, host_ms: float, scale: float) -> list[Wait]:
    """The profiler hardly slows a line that runs once and launches nothing, so the others give way first."""
    lines, steady = profile.host_lines, [line for line in profile.quiet_lines() if line.calls <= 1]
    steady_ms = sum(line.ms for line in steady)
    slowed_ms = host_ms - steady_ms
    if scale >= 1 or steady_ms <= 0 or slowed_ms <= 0:
        return _scaled(lines, scale)
    slowed_scale = min(scale, max(1 / _MOST_SLOWDOWN, (host_ms * scale - steady_ms) / slowed_ms))
    fitted = _scaled(steady, (host_ms * scale - slowed_ms * slowed_scale) / steady_ms)
    fitted += _scaled([line for line in lines if line not in steady], slowed_scale)
    return sorted(fitted, key=lambda line: -line.ms)


def _scaled(waits: list[Wait], scale: float) -> list[Wait]:
    return [replace(wait, ms=wait.ms * scale) for wait in waits]
