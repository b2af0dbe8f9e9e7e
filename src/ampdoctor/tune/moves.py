"""Which changes are worth trying for a script, most promising first."""

from ampdoctor.hardware import supports
from ampdoctor.record.profile import HALF, Profile
from ampdoctor.record.results import shapes_vary
from ampdoctor.record.run import Record
from ampdoctor.record.script import Script
from ampdoctor.record.setting import AS_WRITTEN, Change, Setting, use
from ampdoctor.remedies import catalog
from ampdoctor.rules.wording import can_fuse
from ampdoctor.traces.operators import matmul_sizes

# What the host takes to launch one kernel from eager PyTorch.
_LAUNCH_MS = 0.015
_HOPELESS_RATIO = 1.25
GRAPHS, COMPILE, COMPILED_GRAPHS = use("cuda-graphs"), use("compile"), use("compile", mode="reduce-overhead")
# These can be added to a compiled model without compiling it again.
AROUND_COMPILED = (GRAPHS, use("fused-optimizer"))


def finding_moves(record: Record) -> list[Change]:
    """The findings' remedies. Each move has one ingredient."""
    moves: list[Change] = []
    for change in (trial.change for finding in record.findings for trial in finding.trials):
        moves += [Change(remedies=[remedy]) for remedy in change.remedies if not catalog()[remedy.name].proof_only]
        moves += [Change(env=change.env)] if change.env else []
    return _distinct([move for move in moves if move != GRAPHS or not (record.script and record.script.parallel)])


def moves_for(record: Record, leading: str) -> list[Change]:
    """The findings' remedies, and then those that the half or the leading precision's profile leaves room for."""
    moves, leader = finding_moves(record), record.variant(leading)
    for profile in filter(None, (record.main_profile(), leader.profile if leader else None)):
        moves += _cheap_moves(record, record.script, profile) if record.script else []
    return _distinct(moves)


def _distinct(moves: list[Change]) -> list[Change]:
    return [move for index, move in enumerate(moves) if move not in moves[:index]]


def _cheap_moves(record: Record, script: Script, profile: Profile) -> list[Change]:
    rules = {finding.rule for finding in record.findings}
    settings = record.environment.settings if record.environment else {}
    images = sum(op.ms for op in profile.operators if op.kind == "convolution" and op.shapes and len(op.shapes[0]) > 3)
    launching = _LAUNCH_MS * sum(operator.launches for operator in profile.operators)
    fixed_shapes = not shapes_vary(
        [block for variant in record.variants if not variant.same_as for block in variant.blocks]
    )
    can_replay = profile.on_gpu and fixed_shapes and not script.parallel and launching > 0.2 * profile.busy_ms
    wanted = [
        (not (script.trains or script.optimizers or script.gradients_off), use("no-grad")),
        (not script.trains and not script.casts_weights, use("half-weights")),
        (can_replay, GRAPHS),
        (can_fuse(script), use("fused-optimizer")),
        (images > 0.05 * profile.busy_ms, use("channels-last")),
        (
            settings.get("cudnn_benchmark") is False
            and fixed_shapes
            and "shape-churn" not in rules
            and images > 0.4 * (profile.busy_ms if can_replay else profile.step_ms),
            use("cudnn", benchmark=True),
        ),
    ]
    return [move for applies, move in wanted if applies]


def precision_moves(record: Record, current: Setting, step_ms: float) -> list[Change]:
    """Remedies can change which precision is fastest, though not for one whose kernels alone take far longer."""
    device = record.environment.device if record.environment else None

    def busy_ms(name: str) -> float:
        variant = record.variant(name)
        return variant.profile.busy_ms if variant and variant.profile else 0.0

    ran = [variant.name for variant in record.variants if variant.step_ms and variant.finite and not variant.same_as]
    usable = [
        name
        for name in ("bf16", "fp16", "tf32", "fp32")
        if name in ran
        and (name not in HALF or supports(device, name) is not False)
        and busy_ms(name) < _HOPELESS_RATIO * max(step_ms, busy_ms(current.precision))
    ]
    in_use = record.script.half if record.script and current.precision == AS_WRITTEN else current.precision
    return [Change(precision=name) for name in usable if name != in_use and may_choose(name, record)]


def suits(move: Change, precision: str) -> bool:
    """Some remedies do nothing outside half precision."""
    return precision in (*HALF, AS_WRITTEN) or not any(catalog()[use.name].half_only for use in move.remedies)


def is_light(move: Change) -> bool:
    """One remedy, which needs neither a restart nor the compiler."""
    abouts = [catalog()[use.name] for use in move.remedies]
    return len(abouts) == 1 and not (abouts[0].own_process or abouts[0].slow_start)


def may_choose(precision: str, record: Record) -> bool:
    """Not a variant that failed, nor loss scaling added to shards, which would disagree on the scale."""
    script, variant = record.script, record.variant(precision)
    adds_scaling = precision == "fp16" and script is not None and script.trains and not script.scaler
    return not (variant is None or variant.error or (adds_scaling and script is not None and script.is_sharded))


def slow_moves(record: Record) -> list[Change]:
    """Those that have to compile."""
    script, profile = record.script, record.main_profile()
    if script is None or profile is None or script.compiled or not script.models:
        return []
    moves = [COMPILE]
    if profile.on_gpu and not script.parallel and any(finding.rule == "launch-bound" for finding in record.findings):
        moves.append(COMPILED_GRAPHS)
    wide = sum(op.ms for op in profile.operators if (sizes := matmul_sizes(op)) and min(sizes[1:]) >= 2048)
    if wide > 0.5 * profile.step_ms and record.environment and "torchao" in record.environment.versions:
        moves.append(use("fp8-linear"))
    return moves


def has_graphs(setting: Setting) -> bool:
    return GRAPHS.remedies[0] in setting.remedies
