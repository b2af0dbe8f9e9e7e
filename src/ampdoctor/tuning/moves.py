"""Which changes are worth trying for a script, most promising first."""

import dataclasses
import math
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from ampdoctor.changes import options_of, specs_of
from ampdoctor.hardware.devices import supports
from ampdoctor.record.profile import HALF
from ampdoctor.record.results import Finding, Ingredient
from ampdoctor.record.run import Record
from ampdoctor.record.script import Script
from ampdoctor.record.setting import AS_WRITTEN, Change, RemedyUse, Setting, use
from ampdoctor.remedies import catalog
from ampdoctor.remedies.spec import Fidelity, Scope, Start, Workload
from ampdoctor.tuning.workload import workload_of

_HOPELESS_RATIO = 1.25


def finding_moves(record: Record, allowed: Collection[str] = ()) -> list[Change]:
    """The findings' remedies. Each move has one ingredient."""
    moves: list[Change] = []
    for change in (trial.change for finding in record.findings if _is_for_tune(finding) for trial in finding.trials):
        moves += [Change(remedies=[remedy]) for remedy in change.remedies]
        moves += [Change(env=change.env)] if change.env else []
    return _usable(moves, record, allowed)


def _is_for_tune(finding: Finding) -> bool:
    """A remedy that only saves memory is tried under a limit on it."""
    return finding.kind != "memory" or finding.severity == "wrong"


def moves_for(record: Record, leading: str, allowed: Collection[str] = (), step_ms: float = math.inf) -> list[Change]:
    """The findings' remedies, and then those that suggest themselves for the half or the leading precision.

    `step_ms` is the step that other remedies have reached by now.
    """
    moves, suggested = finding_moves(record, allowed), []
    advised = {each.name for move in moves for each in move.remedies}
    for workload in reversed(_workloads(record, leading, step_ms)):
        for name, spec in catalog().items():
            if name not in advised and (options := spec.suggest(workload)) is not None:
                advised.add(name)  # other options are a refinement's matter, and may compile again
                suggested.append((bool(spec.needs), -spec.promise(workload), use(name, **_chosen(options))))
    moves += [move for *_, move in sorted(suggested, key=lambda each: each[:2])]
    return _usable(moves, record, allowed)


def together_first(slow: list[Change]) -> list[Change]:
    """Each of these compiles anew, so a remedy is first tried together with those that only add to it."""
    ordered = []
    for move in slow:
        names = {each.name for each in move.remedies}
        adding = [
            each
            for other in slow
            for each, spec in zip(other.remedies, specs_of(other), strict=True)
            if spec.needs in names and spec.fidelity is not Fidelity.CHANGES
        ]
        ordered += [Change(remedies=[*move.remedies, *adding])] * bool(adding) + [move]
    return ordered


def joined(parts: list[Change], base: Setting) -> list[Change]:
    """One move, if two or more of these go together. Of two that clash, the first stays."""
    uses: dict[str, RemedyUse] = {}
    count = 0
    for part in parts:
        more = {each.name: each for each in part.remedies if each.name not in uses}
        whole = Change(remedies=[*uses.values(), *more.values()])
        if more and suits(whole, base.changed(whole)):
            uses, count = uses | more, count + 1
    return [Change(remedies=list(uses.values()))] * (count > 1)


def refinements(record: Record, best: Setting, step_ms: float) -> list[Change]:
    """Other options for the remedies that were kept. The latest kept come first, since the compiler's take longest."""
    return [
        use(kept.name, **_chosen(options))
        for kept in reversed(best.remedies)
        for workload in _workloads(record, best.precision, step_ms)[-1:]
        for options in catalog()[kept.name].refine(workload)
    ]


def _workloads(record: Record, leading: str, step_ms: float) -> list[Workload]:
    leader = record.variant(leading)
    profiles = (record.main_profile(), leader.profile if leader else None)
    return [workload_of(record, profile, step_ms) for profile in profiles if profile]


def _chosen(options: Any) -> dict[str, Any]:
    defaults = dataclasses.asdict(type(options)())
    return {name: value for name, value in dataclasses.asdict(options).items() if value != defaults[name]}


def _usable(moves: list[Change], record: Record, allowed: Collection[str]) -> list[Change]:
    obstacles = record.script.obstacles if record.script else {}

    def is_usable(name: str) -> bool:
        spec = catalog()[name]
        is_allowed = spec.fidelity is not Fidelity.CHANGES or spec.allowance in allowed
        is_allowed = is_allowed and (record.script.family if record.script else "torch") in spec.frameworks
        return is_allowed and spec.scope is not Scope.SOURCE and name not in obstacles

    distinct = [move for index, move in enumerate(moves) if move not in moves[:index]]
    return [move for move in distinct if all(is_usable(each.name) for each in move.remedies)]


def as_in_recipe(setting: Setting, script: Script, own_precision: str) -> Setting:
    """Marks a setting only where a recipe would run it otherwise, so that other timings can serve as proofs."""
    keeps_more = (
        script.scaler
        or script.turns_autocast_off
        or any(weights != "fp32" for phase in script.phases for weights, _, _ in phase.models)
    )
    differs = setting.precision != own_precision and (keeps_more or setting.precision == "fp16")
    return replace(setting, in_recipe=differs or any(spec.differs_in_recipe for spec in specs_of(setting)))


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


def suits(move: Change, setting: Setting) -> bool:
    """Some remedies do nothing outside half precision, or without another remedy, or beside one."""
    present, specs = {None, *(each.name for each in setting.remedies)}, specs_of(move)
    is_half = setting.precision in (*HALF, AS_WRITTEN)
    if any(spec.idle_under and spec.idle_under in present for spec in specs):
        return False
    if not all(spec.goes_with(each.name) for spec in specs_of(setting) for each in setting.remedies):
        return False
    return all(spec.needs in present and (is_half or not spec.half_only) for spec in specs)


def compiles(move: Change) -> bool:
    return any(spec.start is Start.COMPILES for spec in specs_of(move))


def expected_start_s(move: Change, kept: list[Ingredient]) -> float:
    """From the time that the ingredient which it replaces took to start; 0 if there is none."""

    def cost(change: Change) -> float:
        return math.prod(catalog()[each.name].start_cost(options_of(each)) for each in change.remedies)

    return sum(each.start_up_s * cost(move) / cost(each.change) for each in kept if replaces(move, each.change))


def is_light(move: Change) -> bool:
    """One remedy, which needs neither a restart nor the compiler."""
    return len(move.remedies) == 1 and not compiles(move) and not specs_of(move)[0].own_process


def frees_the_host(move: Change) -> bool:
    return any(spec.frees_the_host for spec in specs_of(move))


def keeps_compiled_code(move: Change) -> bool:
    return bool(move.remedies) and all(spec.keeps_compiled_code for spec in specs_of(move))


def may_choose(precision: str, record: Record) -> bool:
    """Not a variant that failed, nor a loss scale added to shards, whose hooks would see it, or outside PyTorch."""
    script, variant = record.script, record.variant(precision)
    adds_scaling = precision == "fp16" and script is not None and script.trains and not script.scaler
    cannot_scale = script is not None and (script.is_sharded or script.family != "torch")
    if script and script.apex:
        return False  # only an edit takes apex out of a real job
    return not (variant is None or variant.error or (adds_scaling and cannot_scale))


def is_the_precisions_fault(record: Record) -> bool:
    """Whether a finding has no cure but another precision, as where the device emulates this one."""
    return any(trial.decisive and trial.change.precision for finding in record.findings for trial in finding.trials)


def cures_a_fault(move: Change, record: Record, is_finite: bool) -> bool:
    """Such a move is kept even if it gains no time. A setting whose outputs are finite has its numbers right."""
    faults = [
        each for each in record.findings if each.severity == "wrong" and not (each.kind == "numbers" and is_finite)
    ]
    return any(move == trial.change for finding in faults for trial in finding.trials)


def replaces(move: Change, earlier: Change) -> bool:
    names = {use.name for use in move.remedies}
    return bool(move.precision and earlier.precision) or any(use.name in names for use in earlier.remedies)


def with_its_partners(move: Change, kept: list[Change]) -> Change:
    """A move that replaces an ingredient of several remedies takes the others over."""
    earlier = [use for change in kept if move.remedies and replaces(move, change) for use in change.remedies]
    remedies = list({use.name: use for use in (*earlier, *move.remedies)}.values())
    return replace(move, remedies=remedies)
