"""A greedy search: each change is timed beside the best setting so far, and kept if it is faster.

A precision must pass its twin run before anything is built on it. The remedies have theirs at the end, together.
"""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from functools import reduce

from msgspec.structs import replace

from ampdoctor.changes import describe
from ampdoctor.measure import stats
from ampdoctor.measure.timer import Race, Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.measure.twin.judge import Judge
from ampdoctor.measure.variants import Variants
from ampdoctor.record.numbers import Check
from ampdoctor.record.results import Comparison, Ingredient
from ampdoctor.record.run import Record
from ampdoctor.record.script import Script
from ampdoctor.record.setting import AS_WRITTEN, Change, Setting
from ampdoctor.rules.wording import times
from ampdoctor.tuning import moves
from ampdoctor.tuning.log import SearchLog
from ampdoctor.tuning.memory_limit import MemoryLimit
from ampdoctor.tuning.misses import Misses

# A small budget is spread over this many tries, which stay within these lengths.
_TRIES, _SHORTEST_TRY_S, _LONGEST_TRY_S = 30, 1.5, 3.0
# A change that looks faster but is not yet shown to be gets this share of the remaining budget, twice at most.
_SECOND_LOOK_SHARE, _LONGEST_LOOK_S = 0.15, 15.0
# Compiling is started only with this much budget left, and is cut off at the budget's end, or after the least time.
_SECONDS_TO_COMPILE, _LEAST_COMPILE_S = 45.0, 30.0
_SURE_GAIN, _CLEAR_GAIN = 1.015, 1.1
# These ask for more than fp32 and bf16 do: loss scaling, or a change of flags. Any change is a small risk.
_HANDICAPS, _USUAL_HANDICAP = {"fp16": 1.1, "tf32": 1.08, "ieee": 1.2}, 1.05


@dataclass(frozen=True)
class Best:
    timing: Timing
    ingredients: list[Ingredient]
    check: Check | None = None


class Search:
    def __init__(
        self,
        record: Record,
        variants: Variants,
        timer: Timer,
        judge: Judge,
        deadline: float,
        allowed: Collection[str] = (),
        limit: MemoryLimit | None = None,
    ) -> None:
        self.limit = limit
        self._record, self._variants, self._timer, self._judge = record, variants, timer, judge
        self._deadline, self._allowed = deadline, allowed
        self._script, self._written = record.script or Script(), variants[AS_WRITTEN]
        self._subject = variants[record.subject or AS_WRITTEN]
        self._try_s = max(_SHORTEST_TRY_S, min(_LONGEST_TRY_S, deadline / _TRIES))
        self.log = SearchLog()
        self.best = Best(self._written, [])
        self._misses = Misses()
        self._failed: list[Change] = []
        self._raced: set[str] = set()

    def run(self) -> None:
        self._settle_precision()
        if self.limit and not self.limit.fits(self.best.timing):
            fitting = (
                (self._written, [])
                if self.limit.fits(self._written)
                else self.limit.needed(self._written, self._record, self.log)
            )
            self.best = Best(*fitting) if fitting else Best(self._written, [])
            if fitting is None:
                return
        found = moves.moves_for(self._record, self.best.timing.setting.precision, self._allowed)
        cheap = [move for move in found if not moves.compiles(move)]
        # One remedy can hide another's gain: kernels do not matter while the host is the limit.
        while self._try_each(cheap) or self._try_freeing_the_host(cheap):
            pass
        if self._try_other_precisions():
            self._try_each(cheap)
        self._try_each(list(filter(moves.frees_the_host, self._moves_by_now())))
        self._try_each(self._misses.slight_gains(self.best.timing))
        self._prune()
        self._try_in_turn(moves.together_first(list(filter(moves.compiles, found))))
        self._try_in_turn(self._misses.all_together(self.best.timing) if self._timer.on_gpu else [])
        self._try_in_turn(moves.refinements(self._record, self.best.timing.setting, self.best.timing.step_ms))
        self._verify()

    def for_recipe(self, setting: Setting) -> Setting:
        """A named precision would also reach the parts of the real job that were not measured, such as evaluation."""
        is_own = setting.precision == self._written.setting.precision and len(self._script.phases) < 2
        return replace(setting, precision=AS_WRITTEN if is_own else setting.precision, in_recipe=True)

    def measured(self) -> list[Timing]:
        """For the proofs. A setting that changes the numbers stands first, as a failure, since it proves nothing."""
        timed = [timing for timing in self.log.timings if timing.blocks or timing.error]
        return [*self.log.rejected, *self._variants.distinct(), *timed]

    def _try_each(self, changes: list[Change]) -> bool:
        """Whether any was kept."""
        return sum(map(self._try, changes)) > 0

    def _try_freeing_the_host(self, found: list[Change]) -> bool:
        if self._try_each([move for move in found if moves.frees_the_host(move) and moves.is_light(move)]):
            return True
        return any(map(self._try, self._misses.quick_pairs(self.best.timing, found)))

    def _try_other_precisions(self) -> bool:
        before = self.best.timing
        for move in moves.precision_moves(self._record, before.setting, before.step_ms):
            if before.setting.remedies or before.setting.env or move.precision in self.log.left_open:
                self._try(move)
        return self.best.timing is not before

    def _try_in_turn(self, slow: list[Change]) -> None:
        for move in slow:
            if self._try(move):
                # Shorter kernels can leave the host or the optimizer as the limit.
                self._try_each(list(filter(moves.keeps_compiled_code, self._moves_by_now())))
                self._try_each(self._misses.slight_gains(self.best.timing))

    def _moves_by_now(self) -> list[Change]:
        best = self.best.timing
        return moves.moves_for(self._record, best.setting.precision, self._allowed, best.step_ms)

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
                self.best = Best(self.best.timing, self.best.ingredients, check)
                return
            culprit = ingredients[kept]
            self._failed.append(culprit.change)
            broken = Timing(culprit.summary, self._setting_of(ingredients[: kept + 1]))
            self.log.reject(broken, failure, self._subject.setting.changed(culprit.change))
            sound = self._timer.time(Timing("the best so far", self._setting_of(ingredients[:kept])), self._try_s)
            self.best = Best(sound, ingredients[:kept])
            parts = [Change(remedies=[use]) for use in culprit.change.remedies[:-1]]
            for later in [*parts, *(each.change for each in ingredients[kept + 1 :])] if sound.blocks else ():
                self._raced.discard(self._marked(self.best.timing.setting.changed(later)).key)
                self._try(later, past_budget=True)
            self._prune()

    def _setting_of(self, ingredients: list[Ingredient]) -> Setting:
        own = Setting(self._written.setting.precision)
        return self._marked(reduce(Setting.changed, (each.change for each in ingredients), own))

    def _marked(self, setting: Setting) -> Setting:
        return moves.as_in_recipe(setting, self._script, self._written.setting.precision)

    def _as_in_recipe(self, timing: Timing) -> Timing:
        """A variant's timing does not hold for a recipe that has to keep the script's weights or GradScaler."""
        setting = self._marked(timing.setting)
        if setting == timing.setting:
            return timing
        return self._timer.time(Timing(timing.name, setting), self._try_s, self._written)

    def _seconds_left(self) -> float:
        return self._deadline - self._timer.pool.clock()

    def _settle_precision(self) -> None:
        """A leader's twin run waits until half precision with its remedies has failed to overtake it."""
        for leader in self._faster_precisions():
            self.best = leader
            self._mend_half_precision()
            if self.best is not leader:
                return
            if self._keeps_precision(leader.timing):
                self.log.note(leader.timing, "kept", "kept")
                return
            self._raced.clear()
        self.best = Best(self._written, [])
        self._mend_half_precision()

    def _faster_precisions(self) -> Iterator[Best]:
        """Than the script's own, which wins a tie. The fastest comes first."""
        written = self._written
        usable = [
            timing
            for timing in self._variants.distinct()
            if timing.blocks and (timing is written or moves.may_choose(timing.name, self._record))
        ]

        def handicapped_ms(timing: Timing) -> float:
            return timing.step_ms * (1.0 if timing is written else _HANDICAPS.get(timing.name, _USUAL_HANDICAP))

        for timing in sorted(usable, key=handicapped_ms):
            if timing is written and timing.finite:
                return
            if not written.finite or stats.compare(written.blocks, timing.blocks).verdict == "faster":
                timing = self._as_in_recipe(timing)
            if not timing.ran:
                self.log.note(timing, "failed", f"failed: {timing.error}")
                continue
            comparison = stats.compare(written.blocks, timing.blocks)
            if written.finite and comparison.verdict != "faster":
                self.log.note_no_gain(timing, comparison)
            elif timing.finite or self._keeps_precision(timing):
                gain = comparison.speedup if written.finite else None
                yield Best(timing, [Ingredient(timing.name, Change(precision=timing.name), gain, 0.0)])

    def _mend_half_precision(self) -> None:
        """The findings are about one half precision. Where another precision leads, they could still turn the race."""
        leader, subject, written = self.best, self._subject, self._written
        dtype = self._script.half or subject.name
        if leader.timing is subject or leader.timing.name == dtype or not (subject.finite and subject.blocks):
            return
        if moves.is_the_precisions_fault(self._record):
            return
        if not (subject is written or moves.may_choose(subject.name, self._record)):
            return
        gain = stats.compare(written.blocks, subject.blocks).speedup
        own = [] if subject is written else [Ingredient(subject.name, Change(precision=subject.name), gain, 0.0)]
        mends = [move for move in moves.finding_moves(self._record, self._allowed) if not moves.compiles(move)]
        found = moves.moves_for(self._record, subject.setting.precision, self._allowed)
        if not (mends or any(map(moves.frees_the_host, found))) or not (subject := self._as_in_recipe(subject)).blocks:
            return
        self.best = Best(subject, own)
        self._try_each(mends)
        if self.best.timing.step_ms * _CLEAR_GAIN > leader.timing.step_ms:
            self._try_freeing_the_host(found)
        if self.best.ingredients != own:
            race = self._race(leader.timing.anew())
            if race.comparison is None or race.comparison.speedup < 1:
                self.log.note(leader.timing.anew(), "dropped", f"dropped: slower than {dtype} with its remedies")
                return
        # What failed in half precision may yet work in the leader's.
        self.best, self._failed = leader, []

    def _try(self, move: Change, past_budget: bool = False) -> bool:
        best = self.best
        move = moves.with_its_partners(move, [each.change for each in best.ingredients])
        setting = self._marked(best.timing.setting.changed(move))
        is_known = setting.key == best.timing.setting.key or setting.key in self._raced or move in self._failed
        if is_known or not moves.suits(move, setting) or (self.limit and not self.limit.can_judge(move)):
            return False
        self._raced.add(setting.key)
        compiles = moves.compiles(move)
        needed_s = max(_SECONDS_TO_COMPILE, moves.expected_start_s(move, best.ingredients)) if compiles else 0
        if self._seconds_left() <= needed_s and not past_budget:
            reason = "too little budget was left to compile" if compiles else "the budget ran out"
            self.log.note(Timing(describe(move), setting), "open", f"not tried: {reason}")
            return False
        self.log.left_open.discard(describe(move))
        # Too little to be a recipe alone, a gain that is sure and costs nothing still earns a place in one.
        may_be_small = bool(best.ingredients) and moves.is_light(move)
        race = self._race(Timing(describe(move), setting), _may_yet_be_sure if may_be_small else stats.is_promising)
        tried, comparison = race.challenger, race.comparison
        if comparison is None:
            self._failed.append(move)
            if tried.starts_slowly and self._seconds_left() <= 0:
                self.log.note(tried, "open", "cut off: compiling outlasted the budget")
            else:
                self.log.note(tried, "failed", f"failed: {tried.error}")
            return False
        cures = moves.cures_a_fault(move, self._record, best.timing.finite)
        if comparison.verdict != "faster" and not (cures or (may_be_small and _is_sure(comparison))):
            self.log.note_no_gain(tried, comparison)
            self._misses.note(best.timing, move, comparison.speedup)
            return False
        if self.limit and not self.limit.fits(tried):
            self.log.note(tried, "dropped", "faster, but over the limit on memory")
            return False
        if not self._keeps_precision(tried):
            self._failed.append(move)
            return False
        self.log.note(tried, "kept", f"kept: {times(comparison.speedup)}")
        others = [each for each in best.ingredients if not moves.replaces(move, each.change)]
        start_up_ms = (tried.warm_up_ms or 0) - (0 if best.ingredients else best.timing.warm_up_ms or 0)
        refined = [each.speedup or 1.0 for each in best.ingredients if each not in others and move.remedies]
        speedup = None if cures else math.prod(refined) * comparison.speedup
        ingredient = Ingredient(tried.name, move, speedup, max(0.0, start_up_ms) / 1000)
        self.best = Best(tried, [*others, ingredient])
        return True

    def _prune(self) -> None:
        """A later ingredient may have made an earlier one idle."""
        for ingredient in self.best.ingredients:
            # A precision that came in for the sake of its findings has yet to earn its place, even past the budget.
            on_trial = bool(ingredient.change.precision) and (ingredient.speedup or _CLEAR_GAIN) < _CLEAR_GAIN
            is_last = ingredient is self.best.ingredients[-1]
            if ingredient.speedup is None or (is_last and ingredient.speedup > 1):
                continue
            if self._seconds_left() <= 0 and not on_trial:
                continue
            others = [each for each in self.best.ingredients if each is not ingredient]
            race = self._race(Timing(f"without {ingredient.summary}", self._setting_of(others)))
            without, comparison = race.challenger, race.comparison
            if comparison is not None and comparison.verdict == "slower":
                ingredient.speedup = 1 / comparison.speedup
            elif (ingredient.speedup <= 1 or _is_idle(comparison, on_trial)) and self._may_stand(without):
                self.log.note(without, "dropped", "as fast, so it was dropped")
                self._misses.carry_over(self.best.timing, without)
                self._misses.note(without, ingredient.change, 1.0)
                self.best = Best(without, others)

    def _may_stand(self, timing: Timing) -> bool:
        return bool(timing.blocks) and timing.finite and (self.limit is None or self.limit.fits(timing))

    def _race(self, challenger: Timing, is_promising: Callable[[Comparison], bool] = stats.is_promising) -> Race:
        best, timer = self.best.timing, self._timer
        beside = self._timer.pool.can_share(challenger, best)
        timeout = max(_LEAST_COMPILE_S, self._seconds_left())
        base = best.anew() if beside else best
        race = timer.race(challenger, base, self._looks(), beside, compile_timeout=timeout, is_promising=is_promising)
        tried = race.challenger
        self.log.timings += [race.reference, tried]
        if tried.ran and not (beside and race.comparison):
            reference = timer.surer_reference(best, tried, self._try_s if self._seconds_left() > 0 else 0.0)
            race = Race(reference, tried, stats.compare(reference.blocks, tried.blocks))
        timer.pool.forget_all_but([best.setting, tried.setting])
        return race

    def _looks(self) -> Iterator[float]:
        yield self._try_s
        for _ in range(2):
            if self._seconds_left() > 0:
                yield min(_LONGEST_LOOK_S, _SECOND_LOOK_SHARE * self._seconds_left())

    def _keeps_precision(self, timing: Timing) -> bool:
        check = Check(False, reason="its outputs are not finite")
        if timing.finite:
            check = self._judge.precision(self.for_recipe(timing.setting))
        if not check.passed:
            self.log.reject(timing, check)
        return check.passed


def _is_sure(gain: Comparison) -> bool:
    return gain.interval is not None and gain.interval[0] > _SURE_GAIN


def _may_yet_be_sure(gain: Comparison) -> bool:
    is_open = gain.verdict != "faster" and not _is_sure(gain)
    return stats.is_promising(gain) or (is_open and gain.speedup > _SURE_GAIN and (gain.interval or (0, 0))[0] > 1)


def _is_idle(without: Comparison | None, on_trial: bool) -> bool:
    if without is None:
        return False
    if on_trial:
        return without.verdict != "undecided" or without.speedup > 1 / _CLEAR_GAIN
    is_missed = without.interval is not None and without.interval[1] < 1 / _SURE_GAIN
    return without.verdict in ("same", "faster") and not is_missed
