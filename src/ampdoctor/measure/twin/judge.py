"""Decides by twin runs whether a precision, a recipe or an edit leaves what the job learns alone.

A change of precision is judged loosely, and followed along its loss curve. What is exact in real arithmetic is judged
apart and tightly, since the rounding of half precision would hide its faults.
"""

from dataclasses import dataclass, replace
from functools import cache, partial

from msgspec import structs

from ampdoctor.changes import changes_results, specs_of
from ampdoctor.measure.twin import agreement
from ampdoctor.measure.twin.agreement import LOOSE, TIGHT, Bounds, Control, failed
from ampdoctor.measure.twin.differences import size_of_movement
from ampdoctor.measure.twin.runs import Runs, TwinRun
from ampdoctor.probe.wire import Conditions
from ampdoctor.process.pool import ProcessPool
from ampdoctor.record.numbers import CURVE, GRADIENTS, OUTPUTS, UPDATES, Check, Numbers
from ampdoctor.record.setting import Setting, SourceEdit
from ampdoctor.remedies import catalog
from ampdoctor.remedies.spec import Fidelity, Start

_STEPS, _STEPS_IF_SLOW, _SLOW_STEP_S = 20, 12, 0.5
_LONGEST_CURVE = 300
_EPOCH_BATCHES = 8
_MOST_SKIPPED = 0.75
_LARGEST_BOUND = 1.0  # the error of weights that do not move at all
_FP32, _STRICT = Setting("fp32", in_recipe=True), "ieee"


@dataclass(frozen=True)
class Pair:
    reference: TwinRun
    candidate: TwinRun
    check: Check
    control: Control


class Judge:
    def __init__(self, pool: ProcessPool, step_s: float, curve_s: float, is_broken: bool, has_scaler: bool) -> None:
        """`is_broken`: as written, the script's numbers are not finite. A loss curve may take `curve_s`."""
        self.runs = Runs(pool)
        self._is_broken, self._has_scaler = is_broken, has_scaler
        most = (pool.lifetime or 1 << 30) - 1
        is_slow = step_s > _SLOW_STEP_S
        curve = max(0 if is_slow else agreement.SHORTEST_CURVE + 10, min(_LONGEST_CURVE, int(curve_s / step_s)))
        self._steps_against_fp32 = _STEPS_IF_SLOW if step_s > _SLOW_STEP_S / 5 else _STEPS
        self._conditions = Conditions(min(most, _STEPS_IF_SLOW if is_slow else _STEPS), min(most, curve))

    def precision(self, setting: Setting) -> Check:
        """Of the setting's precision, with those remedies that are a matter of precision."""
        written, candidate = Setting(), _precision_of(setting)
        if candidate == written:
            return Check(not self._is_broken, reason="its outputs are not finite" if self._is_broken else None)
        is_inexact = changes_results(candidate)
        # A GradScaler skips its first updates, which a run in another precision makes.
        if not (self._is_broken or self._has_scaler) or is_inexact:
            return self._loosely(written, candidate, steady=True, curve_decides=is_inexact)
        if candidate != _FP32:
            return structs.replace(self._loosely(_FP32, candidate, steady=True), against="fp32")
        if not self._is_broken:
            return self._loosely(written, candidate, steady=True, curve_decides=True)
        check = self._pair(written, candidate, replace(self._conditions, steady=True), LOOSE).check
        check.not_checked[UPDATES] = "as written, the script's numbers are not finite"
        return check

    def recipe(self, setting: Setting) -> Check:
        precision = self.precision(setting)
        base = _precision_of(setting)
        if not precision.passed or base.key == setting.key:
            return precision
        remedies = [use for use in setting.remedies if not (catalog()[use.name].half_only or use in base.remedies)]
        strict = Setting(_STRICT, remedies, setting.env, in_recipe=True, edits=setting.edits)
        return _merged(precision, self._exactly(base, setting, strict, setting))

    def patch(self, patched: Setting, setting: Setting) -> Check:
        """`setting` is the part of the recipe that the patch holds."""
        precision = self.precision(setting)
        base, candidate = _precision_of(setting), patched
        if not precision.passed:
            return precision
        return _merged(
            precision, self._exactly(base, candidate, Setting(_STRICT, in_recipe=True, edits=patched.edits), setting)
        )

    def against_fp32(self, setting: Setting, is_cure: bool = False) -> Numbers:
        """Whether the job learns under `setting` as it does when rewritten for fp32.

        A cure need only pass the bound that the script as written failed, however far the control has raised that.
        """
        conditions = replace(self._conditions, curve_steps=0, steady=True, autotunes=False)
        conditions = replace(conditions, steps=min(conditions.steps, self._steps_against_fp32))
        self.runs.start_together([setting, Setting("fp32")], conditions)
        own = self.runs.get(setting, conditions)
        if own.failure and not own.reached:
            return Numbers(not_examined_because=f"its twin run failed ({own.failure})")
        if (own.skipped or "").count("x") > _MOST_SKIPPED * conditions.steps:
            return Numbers(skips_updates=True, not_examined_because="its loss scale skipped most of its first updates")
        conditions = replace(conditions, skipped=own.skipped)
        self.runs.keep(own, setting, conditions)
        pair = self._pair(Setting("fp32"), setting, conditions, LOOSE, keeps_dtypes=False)
        check = structs.replace(pair.check, against="fp32")
        if not check.passed:
            return Numbers(twin=check, not_examined_because=str(check.reason).removeprefix("not checked: "))
        agreement.training(
            check, pair.reference, pair.candidate, pair.control, _LARGEST_BOUND if is_cure else LOOSE.cap
        )
        moved = size_of_movement(pair.reference, pair.candidate) if pair.reference.losses else None
        if not check.passed:
            return Numbers(twin=check, differs=True, moved=moved)
        reason = _needing_evidence(check).reason
        return Numbers(twin=check, moved=moved, not_examined_because=reason and reason.removeprefix("not checked: "))

    def edit(self, setting: Setting, edit: SourceEdit) -> Check:
        """With as few starts of the script as the edit's kind allows."""
        base, short = _precision_of(setting), replace(self._conditions, curve_steps=0)
        edited = structs.replace(base, edits=[edit])
        if edit.numbers == "precision":
            return self._loosely(base, edited, steady=True, keeps_dtypes=False)
        if edit.numbers == "rounded":
            base = Setting(_STRICT, in_recipe=True)
            edited = structs.replace(base, edits=[edit])
        pair = self._pair(base, edited, replace(short, steady=True, hold=True), TIGHT)
        if pair.check.passed:
            # Kernels that add in any order make a job differ from itself, by as much as its precision rounds.
            control = pair.control if base.precision == _STRICT else partial(self._repeat, base, pair)
            agreement.short_run(pair.check, pair.reference, pair.candidate, TIGHT, cache(control))
        return _needing_evidence(pair.check)

    def _repeat(self, setting: Setting, pair: Pair) -> TwinRun | None:
        run = self.runs.make(
            setting, replace(self._conditions, steps=pair.check.steps, curve_steps=0, steady=True, hold=True)
        )
        return None if run.failure else run

    def _exactly(self, base: Setting, candidate: Setting, strict: Setting, setting: Setting) -> Check:
        cuts_epochs = any(spec.changes_loading for spec in specs_of(setting))
        conditions = replace(self._conditions, epoch_batches=_EPOCH_BATCHES if cuts_epochs else None)
        # Compiled code rounds differently, and is slow to start. So these runs go on, and serve for the curve too.
        compiles = any(spec.start is Start.COMPILES for spec in specs_of(setting))
        pair = self._pair(base, candidate, conditions if compiles else replace(conditions, curve_steps=0), TIGHT)
        warm_up = max([0, *(spec.warm_up_steps for spec in specs_of(setting))])
        if pair.check.passed and pair.check.steps <= warm_up:
            return failed(pair.check, f"not checked: the script ends within the {warm_up} steps that it needs to start")
        if not pair.check.passed:
            return pair.check
        if cuts_epochs and "batches" in pair.check.not_checked:
            return failed(pair.check, "not checked: the script's batches cannot be seeded")
        if cuts_epochs and not pair.candidate.ranks[0].epochs:
            pair.check.not_checked["an epoch's end"] = "the run did not reach one"
        check = agreement.short_run(pair.check, pair.reference, pair.candidate, TIGHT, lambda: None)
        if check.passed:
            return _needing_evidence(check)
        # Other kernels round differently. In strict fp32 that is too little to hide a fault behind.
        traces = any(spec.start is not Start.QUICK for spec in specs_of(setting))
        held = replace(conditions, curve_steps=0, steady=True, hold=True, widens=traces)
        pair = self._pair(Setting(_STRICT, in_recipe=True), strict, held, TIGHT)
        if pair.check.passed:
            agreement.short_run(pair.check, pair.reference, pair.candidate, TIGHT, pair.control)
        if not _needing_evidence(pair.check).passed:
            return pair.check
        # What is left to show is that the whole job, with its own dropout and precision, follows too.
        whole = self._loosely(base, candidate, steady=False, is_vouched_for=True)
        return _merged(pair.check, whole) if whole.passed else whole

    def _loosely(
        self,
        reference: Setting,
        candidate: Setting,
        steady: bool,
        curve_decides: bool = False,
        is_vouched_for: bool = False,
        keeps_dtypes: bool = True,
    ) -> Check:
        pair = self._pair(reference, candidate, replace(self._conditions, steady=steady), LOOSE, keeps_dtypes)
        check = pair.check
        if check.passed and not ((curve_decides or is_vouched_for) and pair.reference.losses):
            agreement.short_run(check, pair.reference, pair.candidate, LOOSE, pair.control)
        if check.passed:
            agreement.loss_curve(check, pair.reference, pair.candidate, pair.control)
        return check if is_vouched_for else _needing_evidence(check)

    def _pair(
        self, reference: Setting, candidate: Setting, conditions: Conditions, bounds: Bounds, keeps_dtypes: bool = True
    ) -> Pair:
        self.runs.start_together([reference, candidate], conditions)
        conditions = self._reachable(reference, conditions)
        ours = self.runs.get(reference, conditions)
        theirs = ours if ours.failure else self.runs.get(candidate, conditions)
        if not (ours.failure or theirs.failure) and agreement.first_other_batch(ours, theirs, conditions.steps):
            again = self.runs.make(reference, replace(conditions, curve_steps=0))
            if not again.failure and agreement.first_other_batch(ours, again, conditions.steps):
                return self._unseeded_pair(reference, candidate, conditions, bounds, keeps_dtypes)

        @cache
        def control() -> TwinRun | None:
            run = self.runs.get(reference, replace(conditions, nudge=bounds.nudge))
            return None if run.failure else run

        if ours.failure:
            check = Check(False, reason=f"not checked: the run to compare with failed ({ours.failure})")
        elif theirs.failure:
            check = Check(False, reason=theirs.failure)
        else:
            check = agreement.same_job(ours, theirs, conditions.steps, bounds, control, keeps_dtypes)
        if check.passed and conditions.batches is not None and any(step.batches for step in ours.ranks[0].steps):
            check.equal = [name for name in check.equal if name != "batches"]
            check.not_checked["batches"] = "they cannot be seeded, so both runs were given the same recorded ones"
        return Pair(ours, theirs, check, control)

    def _unseeded_pair(
        self, reference: Setting, candidate: Setting, conditions: Conditions, bounds: Bounds, keeps_dtypes: bool
    ) -> Pair:
        if conditions.batches is not None:
            reason = "not checked: the script reads other data in each run, and not through a DataLoader"
            return Pair(TwinRun(), TwinRun(), Check(False, reason=reason), lambda: None)
        folder = self.runs.pool.sandbox.exchange / "batches"
        folder.mkdir(parents=True, exist_ok=True)
        self._conditions = replace(self._conditions, batches=str(folder))
        return self._pair(reference, candidate, replace(conditions, batches=str(folder)), bounds, keeps_dtypes)

    def _reachable(self, reference: Setting, conditions: Conditions) -> Conditions:
        """A script may not survive a short epoch, or may end before it has been seen to."""
        if conditions.epoch_batches and self.runs.get(reference, conditions).failure:
            conditions = replace(conditions, epoch_batches=None)
        reached = self.runs.get(reference, conditions).reached
        return replace(conditions, steps=reached - 1, curve_steps=0) if reached and reached > 2 else conditions


def _precision_of(setting: Setting) -> Setting:
    uses = zip(setting.remedies, specs_of(setting), strict=True)
    remedies = [
        use
        for use, spec in uses
        if spec.fidelity is Fidelity.CHANGES or (spec.half_only and spec.fidelity is Fidelity.ROUNDS)
    ]
    is_as_written = setting.precision == Setting().precision and not remedies
    return Setting() if is_as_written else Setting(setting.precision, remedies, in_recipe=True)


def _needing_evidence(check: Check) -> Check:
    """A check that could not have failed is no pass."""
    if check.errors.keys() & {UPDATES, GRADIENTS, OUTPUTS, CURVE}:
        return check
    reasons = [check.not_checked[name] for name in (UPDATES, OUTPUTS, CURVE) if name in check.not_checked]
    return failed(check, f"not checked: {', and '.join(reasons) or 'nothing could be compared'}")


def _merged(first: Check, second: Check) -> Check:
    """Where both have a figure, the larger difference stands."""
    if not second.passed:
        return second
    errors = dict(second.errors)
    for name, (error, bound) in first.errors.items():
        errors[name] = max((error, bound), errors.get(name, (0.0, 0.0)), key=lambda pair: pair[0] or 0.0)
    return Check(
        True,
        errors,
        steps=second.steps,
        curve_steps=max(first.curve_steps, second.curve_steps),
        equal=[name for name in second.equal if name in first.equal or not first.steps],
        not_checked={
            name: why
            for name, why in (second.not_checked | first.not_checked).items()
            if name in first.not_checked or name not in errors
        },
        against=first.against,
        other_answers=max(filter(None, (first.other_answers, second.other_answers)), default=None),
    )
