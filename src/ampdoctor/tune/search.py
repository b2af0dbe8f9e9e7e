"""A greedy search: each change is timed beside the best setting so far, and kept if it is faster.

A precision must pass its twin run before anything is built on it. The remedies have theirs at the end, together.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass

from msgspec.structs import replace

from ampdoctor.changes import describe
from ampdoctor.diagnosis.live import Examination
from ampdoctor.measure import stats
from ampdoctor.measure.arms import Arm
from ampdoctor.record.results import Candidate, Check, Comparison, Ingredient
from ampdoctor.record.setting import AS_WRITTEN, Change, Setting
from ampdoctor.rules.wording import times
from ampdoctor.tune import moves
from ampdoctor.tune.safety import Judge

# A small budget is spread over this many tries, which stay within these lengths.
_TRIES, _SHORTEST_TRY_S, _LONGEST_TRY_S = 30, 1.5, 3.0
# A change that looks faster but is not yet shown to be gets this share of the remaining budget, twice at most.
_SECOND_LOOK_SHARE, _LONGEST_LOOK_S = 0.15, 15.0
# Compiling is started only with this much budget left, and is cut off at the budget's end.
_SECONDS_TO_COMPILE = 45.0
_SLIGHT_GAIN, _SURE_GAIN, _CLEAR_GAIN = 1.01, 1.015, 1.1
# These ask for more than fp32 and bf16 do: loss scaling, or a change of flags.
_HANDICAPS = {"fp16": 1.1, "tf32": 1.08, "ieee": 1.2}


@dataclass
class Best:
    arm: Arm
    ingredients: list[Ingredient]
    check: Check | None = None


class Search:
    def __init__(self, examined: Examination, judge: Judge, deadline: float, allowed: Collection[str] = ()) -> None:
        self._examined, self._judge, self._deadline, self._allowed = examined, judge, deadline, allowed
        self._record, self._bench, self._session = examined.record, examined.bench, examined.session
        self.tried: list[Candidate] = []
        self.best = Best(examined.arms[AS_WRITTEN], [])
        self.left_open: set[str] = set()  # untried or undecided changes, which may be faster
        self._timed: list[Arm] = []
        self._rejected: list[Arm] = []
        self._try_s = max(_SHORTEST_TRY_S, min(_LONGEST_TRY_S, deadline / _TRIES))
        self._slight: list[tuple[Arm, Change]] = []  # a best setting, and a change that gained too little on it
        self._failed: list[Change] = []
        self._own_precision = examined.arms[AS_WRITTEN].setting.precision
        self._raced: set[str] = set()

    def run(self) -> None:
        self._choose_precision()
        self._mend_half_precision()
        found = moves.moves_for(self._record, self.best.arm.setting.precision, self._allowed)
        cheap = [move for move in found if not moves.compiles(move)]
        # One remedy can hide another's gain: kernels do not matter while the host is the limit.
        for move in cheap * 2:
            self._try(move)
        if self._try_other_precisions():
            for move in cheap:
                self._try(move)
        self._try_slight_gains_together()
        self._prune()
        self._compile(list(filter(moves.compiles, found)), list(filter(moves.keeps_compiled_code, cheap)))
        self._verify()

    def for_recipe(self, setting: Setting) -> Setting:
        """A named precision would also reach the parts of the real job that were not measured, such as evaluation."""
        is_own = setting.precision == self._own_precision and len(self._examined.script.phases) < 2
        return replace(setting, precision=AS_WRITTEN if is_own else setting.precision, in_recipe=True)

    def measured(self) -> list[Arm]:
        """For the proofs. A setting that changes the numbers stands first, as a failure, since it proves nothing."""
        timed = [arm for arm in self._timed if arm.blocks or arm.error]
        return [*self._rejected, *self._examined.arms.values(), *timed]

    def _try_slight_gains_together(self) -> None:
        uses = {use.name: use for base, move in self._slight if base is self.best.arm for use in move.remedies}
        if len(uses) > 1:
            self._try(Change(remedies=list(uses.values())))

    def _try_other_precisions(self) -> bool:
        before = self.best.arm
        for move in moves.precision_moves(self._record, before.setting, stats.mean_ms(before.blocks)):
            if before.setting.remedies or before.setting.env or move.precision in self.left_open:
                self._try(move)
        return self.best.arm is not before

    def _compile(self, slow: list[Change], afterwards: list[Change]) -> None:
        for move in slow:
            if self._seconds_left() <= _SECONDS_TO_COMPILE:
                self._leave_open(describe(move), "not tried: too little budget was left to compile")
            elif self._try(move):
                # Shorter kernels can leave the host or the optimizer as the limit.
                for later in afterwards:
                    self._try(later)
                self._try_slight_gains_together()

    def _verify(self) -> None:
        """Where the twin run fails, the ingredient that broke it goes, and those after it are tried again."""
        while self.best.ingredients:
            ingredients = sorted(self.best.ingredients, key=lambda each: not each.change.precision)
            kept, failure = len(ingredients), None
            while (
                kept and not (check := self._judge.recipe(self.for_recipe(self._setting_of(ingredients[:kept])))).passed
            ):
                kept, failure = kept - 1, check
            if failure is None:
                self.best.check = check
                return
            culprit = ingredients[kept]
            self._failed.append(culprit.change)
            self._reject(Arm(culprit.summary, self._setting_of(ingredients[: kept + 1])), failure)
            self._rejected.append(
                Arm(culprit.summary, self._examined.subject.setting.changed(culprit.change), error=failure.reason)
            )
            self.best = Best(Arm("the best so far", self._setting_of(ingredients[:kept])), ingredients[:kept])
            self._bench.measure([self.best.arm], self.best.arm, self._try_s)
            for later in ingredients[kept + 1 :] if self.best.arm.blocks else ():
                self._raced.discard(self._marked(self.best.arm.setting.changed(later.change)).key)
                self._try(later.change, past_budget=True)
            self._prune()

    def _setting_of(self, ingredients: list[Ingredient]) -> Setting:
        setting = Setting(self._own_precision)
        for ingredient in ingredients:
            setting = setting.changed(ingredient.change)
        return self._marked(setting)

    def _marked(self, setting: Setting) -> Setting:
        return moves.as_in_recipe(setting, self._examined.script, self._own_precision)

    def _as_in_recipe(self, arm: Arm) -> Arm:
        """A variant's timing does not hold for a recipe that has to keep the script's weights or GradScaler."""
        setting = self._marked(arm.setting)
        if setting == arm.setting:
            return arm
        again, written = Arm(arm.name, setting), self._examined.arms[AS_WRITTEN]
        self._bench.measure([again], written, self._try_s)
        return again

    def _leave_open(self, summary: str, outcome: str, step_ms: float | None = None) -> None:
        self.left_open.add(summary)
        self.tried.append(Candidate(summary, outcome, step_ms))

    def _seconds_left(self) -> float:
        return self._deadline - self._session.clock()

    def _choose_precision(self) -> None:
        """The fastest variant that keeps the numbers. The script's own wins a tie."""
        written = self._examined.arms[AS_WRITTEN]
        arms = [
            arm
            for arm in dict.fromkeys(self._examined.arms.values())
            if arm.blocks and (arm is written or moves.may_choose(arm.name, self._record))
        ]

        def handicapped_ms(arm: Arm) -> float:
            return stats.mean_ms(arm.blocks) * (1.0 if arm is written else _HANDICAPS.get(arm.name, 1.05))

        for arm in sorted(arms, key=handicapped_ms):
            if arm is written and arm.finite:
                return
            if not written.finite or stats.compare(written.blocks, arm.blocks).verdict == "faster":
                arm = self._as_in_recipe(arm)
            if arm.error or not arm.blocks:
                self.tried.append(Candidate(arm.name, f"failed: {arm.error}"))
                continue
            comparison = stats.compare(written.blocks, arm.blocks)
            if written.finite and comparison.verdict != "faster":
                self._note_no_gain(arm, comparison)
            elif self._keeps_precision(arm):
                self.tried.append(Candidate(arm.name, "kept", stats.mean_ms(arm.blocks)))
                gain = comparison.speedup if written.finite else None
                self.best = Best(arm, [Ingredient(arm.name, Change(precision=arm.name), gain, 0.0)])
                return

    def _mend_half_precision(self) -> None:
        """The findings are about one half precision. Where another precision leads, they could still turn the race."""
        leader, subject, written = self.best, self._examined.subject, self._examined.arms[AS_WRITTEN]
        dtype = self._examined.script.half or subject.name
        if leader.arm is subject or leader.arm.name == dtype or not (subject.finite and subject.blocks):
            return
        is_emulated = any(finding.rule == "no-hardware-support" for finding in self._record.findings)
        if is_emulated or not (subject is written or moves.may_choose(subject.name, self._record)):
            return
        gain = stats.compare(written.blocks, subject.blocks).speedup
        own = [] if subject is written else [Ingredient(subject.name, Change(precision=subject.name), gain, 0.0)]
        mends = [move for move in moves.finding_moves(self._record, self._allowed) if not moves.compiles(move)]
        if not mends or not (subject := self._as_in_recipe(subject)).blocks:
            return
        self.best, first = Best(subject, own), len(self.tried)
        for move in mends:
            self._try(move)
        for candidate in self.tried[first:]:
            candidate.summary += f", in {dtype}"
        if self.best.ingredients != own:
            comparison = self._race(leader.arm.untimed())
            if comparison is None or comparison.speedup < 1:
                self.tried.append(Candidate(leader.arm.name, f"dropped: slower than the mended {dtype}"))
                return
        # What failed in half precision may yet work in the leader's.
        self.best, self._failed = leader, []

    def _try(self, move: Change, past_budget: bool = False) -> bool:
        best = self.best
        setting = self._marked(best.arm.setting.changed(move))
        is_known = setting.key == best.arm.setting.key or setting.key in self._raced or move in self._failed
        if is_known or not moves.suits(move, setting.precision):
            return False
        self._raced.add(setting.key)
        arm = Arm(describe(move), setting)
        if self._seconds_left() <= 0 and not past_budget:
            self._leave_open(arm.name, "not tried: the budget ran out")
            return False
        self.left_open.discard(arm.name)
        comparison = self._race(arm)
        if comparison is None:
            self._failed.append(move)
            if arm.starts_slowly and self._seconds_left() <= 0:
                self._leave_open(arm.name, "cut off: compiling outlasted the budget")
            else:
                self.tried.append(Candidate(arm.name, f"failed: {arm.error}"))
            return False
        # A setting whose outputs are finite has no overflow left to cure.
        wrong = [
            f for f in self._record.findings if f.severity == "wrong" and not (f.rule == "overflow" and best.arm.finite)
        ]
        cures = any(move == trial.change for finding in wrong for trial in finding.trials)
        # Too little to be a recipe alone, a gain that is sure and costs nothing still earns a place in one.
        adds = bool(best.ingredients) and moves.is_light(move) and (comparison.interval or (0, 0))[0] > _SURE_GAIN
        if comparison.verdict != "faster" and not (cures or adds):
            self._note_no_gain(arm, comparison)
            if comparison.speedup > _SLIGHT_GAIN and moves.is_light(move):
                self._slight.append((best.arm, move))
            return False
        if not self._keeps_precision(arm):
            self._failed.append(move)
            return False
        self.tried.append(Candidate(arm.name, f"kept: {times(comparison.speedup)}", stats.mean_ms(arm.blocks)))
        names = {use.name for use in move.remedies}
        others = [
            each
            for each in best.ingredients
            if not (move.precision and each.change.precision) and not names & {use.name for use in each.change.remedies}
        ]
        start_up_s = max(0.0, (arm.warm_up_ms or 0) - (best.arm.warm_up_ms or 0) * (not best.ingredients)) / 1000
        self.best = Best(arm, [*others, Ingredient(arm.name, move, None if cures else comparison.speedup, start_up_s)])
        return True

    def _note_no_gain(self, arm: Arm, comparison: Comparison) -> None:
        step_ms = stats.mean_ms(arm.blocks)
        if stats.is_promising(comparison):
            self._leave_open(arm.name, f"undecided: perhaps {times(comparison.speedup)} faster", step_ms)
        else:
            self.tried.append(
                Candidate(arm.name, "slower" if comparison.verdict == "slower" else "no clear gain", step_ms)
            )

    def _prune(self) -> None:
        """A later ingredient may have made an earlier one idle."""
        for ingredient in self.best.ingredients[:]:
            # A precision that came in for the sake of its findings has yet to earn its place, even past the budget.
            on_trial = bool(ingredient.change.precision) and (ingredient.speedup or _CLEAR_GAIN) < _CLEAR_GAIN
            is_last = ingredient is self.best.ingredients[-1]
            if ingredient.speedup is None or (is_last and ingredient.speedup > 1):
                continue
            if self._seconds_left() <= 0 and not on_trial:
                continue
            others = [each for each in self.best.ingredients if each is not ingredient]
            arm = Arm(f"without {ingredient.summary}", self._setting_of(others))
            comparison = self._race(arm)
            if comparison is not None and comparison.verdict == "slower":
                ingredient.speedup = 1 / comparison.speedup
            elif (ingredient.speedup <= 1 or _is_idle(comparison, on_trial)) and arm.blocks and arm.finite:
                self.tried.append(Candidate(arm.name, "as fast, so it was dropped", stats.mean_ms(arm.blocks)))
                self.best = Best(arm, others)

    def _race(self, arm: Arm) -> Comparison | None:
        best = self.best.arm
        beside = arm.process_key == best.process_key
        self._session.longest_wait = max(30.0, self._seconds_left())
        reference = best.untimed() if beside else best
        self._timed += [reference, arm]
        comparison = self._bench.race(arm, reference, self._looks(), beside)
        if arm.blocks and not arm.error and not (beside and comparison):
            reference = self._bench.surer_reference(best, arm, self._try_s * (self._seconds_left() > 0))
            comparison = stats.compare(reference.blocks, arm.blocks)
        self._session.longest_wait = None
        self._bench.forget_all_but([best, arm])
        return comparison

    def _looks(self) -> Iterator[float]:
        yield self._try_s
        for _ in range(2):
            if self._seconds_left() > 0:
                yield min(_LONGEST_LOOK_S, _SECOND_LOOK_SHARE * self._seconds_left())

    def _keeps_precision(self, arm: Arm) -> bool:
        check = self._judge.precision(self.for_recipe(arm.setting)) if arm.finite else None
        if check is None or not check.passed:
            self._reject(arm, check or Check(False, reason="its outputs are not finite"))
        return check is not None and check.passed

    def _reject(self, arm: Arm, check: Check) -> None:
        self.tried = [each for each in self.tried if not (each.summary == arm.name and each.outcome.startswith("kept"))]
        self.tried.append(
            Candidate(arm.name, f"rejected: {check.reason}", stats.mean_ms(arm.blocks) if arm.blocks else None)
        )
        # The script's own overflow is no reason to doubt the cure for something else.
        if arm.finite:
            self._rejected.append(Arm(arm.name, arm.setting, error=check.reason))


def _is_idle(without: Comparison | None, on_trial: bool) -> bool:
    if without is None:
        return False
    if on_trial:
        return without.verdict != "undecided" or without.speedup > 1 / _CLEAR_GAIN
    is_missed = without.interval is not None and without.interval[1] < 1 / _SURE_GAIN
    return without.verdict in ("same", "faster") and not is_missed
