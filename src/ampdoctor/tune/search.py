"""A greedy search: each change is timed beside the best setting so far, and kept if it is faster and safe."""

from dataclasses import dataclass

from msgspec.structs import replace

from ampdoctor.diagnosis.live import Examination
from ampdoctor.measure import stats
from ampdoctor.measure.arms import Arm
from ampdoctor.record.results import Candidate, Check, Comparison, Ingredient
from ampdoctor.record.setting import AS_WRITTEN, Change, Setting
from ampdoctor.remedies import describe
from ampdoctor.rules.wording import times
from ampdoctor.tune import moves
from ampdoctor.tune.safety import check_numbers, mantissa_bits

_SECONDS_PER_TRY = 3.0
# Compiling is started only with this much budget left, and is cut off at the budget's end.
_SECONDS_TO_COMPILE = 45.0


@dataclass
class Best:
    arm: Arm
    check: Check | None
    ingredients: list[Ingredient]


class Search:
    def __init__(self, examined: Examination, deadline: float) -> None:
        self._examined, self._deadline = examined, deadline
        self._record, self._bench, self._session = examined.record, examined.bench, examined.session
        self.tried: list[Candidate] = []
        self.best = Best(examined.arms[AS_WRITTEN], None, [])
        self._failed: list[Change] = []

    def run(self) -> None:
        self._choose_precision()
        cheap = moves.moves_for(self._record)
        kept = [self._try(move) for move in cheap]
        # One remedy can hide another's gain: kernels do not matter while the host is the limit.
        if any(kept):
            last = max(index for index, was_kept in enumerate(kept) if was_kept)
            for move in (move for move, was_kept in zip(cheap[:last], kept, strict=False) if not was_kept):
                self._try(move)
            for move in moves.precision_moves(self._record, self.best.arm.setting):
                self._try(move)
        self._prune()
        for move in moves.slow_moves(self._record, self.best.arm.setting):
            if self._seconds_left() > _SECONDS_TO_COMPILE:
                self._try(move)
            else:
                self.tried.append(Candidate(describe(move), "not tried: too little budget was left to compile"))

    def _seconds_left(self) -> float:
        return self._deadline - self._session.clock()

    def _choose_precision(self) -> None:
        """The fastest variant that keeps the numbers. The script's own wins a tie, and bf16 one with fp16."""
        written = self._examined.arms[AS_WRITTEN]
        arms = [
            arm
            for arm in dict.fromkeys(self._examined.arms.values())
            if arm.blocks and (arm.error is None or arm is written)
        ]

        def handicapped_ms(arm: Arm) -> float:
            return stats.mean_ms(arm.blocks) * (1.0 if arm is written else 1.1 if arm.name == "fp16" else 1.05)

        for arm in sorted(arms, key=handicapped_ms):
            if arm is written and arm.finite:
                return
            comparison = stats.compare(written.blocks, arm.blocks)
            if written.finite and comparison.verdict != "faster":
                continue
            check = self._check(arm)
            outcome = "kept" if check.passed else f"rejected: {check.reason}"
            self.tried.append(Candidate(arm.name, outcome, stats.mean_ms(arm.blocks)))
            if check.passed:
                gain = comparison.speedup if written.finite else None
                self.best = Best(arm, check, [Ingredient(arm.name, Change(precision=arm.name), gain, 0.0)])
                return

    def _try(self, move: Change) -> bool:
        best = self.best
        setting = best.arm.setting.changed(move)
        if setting.key == best.arm.setting.key or move in self._failed or self._seconds_left() <= 0:
            return False
        arm = Arm(describe(move), setting)
        comparison = self._race(arm)
        if comparison is None:
            self._failed.append(move)
            self.tried.append(Candidate(arm.name, f"failed: {arm.error}"))
            return False
        cures = any(
            f.severity == "wrong" and move in [trial.change for trial in f.trials] for f in self._record.findings
        )
        check = self._check(arm) if comparison.verdict == "faster" or cures else None
        if check is None or not check.passed:
            self._failed += [move] if check else []
            outcome = (
                f"rejected: {check.reason}"
                if check
                else "slower"
                if comparison.verdict == "slower"
                else "no clear gain"
            )
            self.tried.append(Candidate(arm.name, outcome, stats.mean_ms(arm.blocks)))
            return False
        self.tried.append(Candidate(arm.name, f"kept: {times(comparison.speedup)}", stats.mean_ms(arm.blocks)))
        names = {use.name for use in move.remedies}
        others = [
            each
            for each in best.ingredients
            if not (move.precision and each.change.precision) and not names & {use.name for use in each.change.remedies}
        ]
        start_up_s = max(0.0, (arm.warm_up_ms or 0) - (best.arm.warm_up_ms or 0) * (not best.ingredients)) / 1000
        self.best = Best(
            arm, check, [*others, Ingredient(arm.name, move, None if cures else comparison.speedup, start_up_s)]
        )
        return True

    def _prune(self) -> None:
        """A later ingredient may have made an earlier one idle."""
        for ingredient in self.best.ingredients[:-1]:
            if not ingredient.change.remedies or ingredient.speedup is None or self._seconds_left() <= 0:
                continue
            setting = self.best.arm.setting
            arm = Arm(f"without {ingredient.summary}", _without(setting, ingredient.change))
            comparison = self._race(arm)
            if comparison is None:
                continue
            if comparison.verdict in ("same", "faster") and (check := self._check(arm)).passed:
                self.tried.append(Candidate(arm.name, "as fast, so it was dropped", stats.mean_ms(arm.blocks)))
                self.best = Best(arm, check, [each for each in self.best.ingredients if each is not ingredient])
            elif comparison.verdict == "slower":
                ingredient.speedup = 1 / comparison.speedup

    def _race(self, arm: Arm) -> Comparison | None:
        best = self.best.arm
        reference = best
        if arm.process_key == best.process_key:
            reference = Arm(best.name, best.setting, step_s=best.step_s, is_as_written=best.is_as_written)
        self._session.longest_wait = max(30.0, self._seconds_left())
        self._bench.measure([arm] if reference is best else [reference, arm], reference, _SECONDS_PER_TRY)
        self._session.longest_wait = None
        self._bench.forget_all_but([best, arm])
        if arm.error or not arm.blocks:
            return None
        return stats.compare(reference.blocks or best.blocks, arm.blocks)

    def _check(self, arm: Arm) -> Check:
        self._session.options.progress(f"Checking the numbers of {arm.name}")
        device = self._examined.environment.device
        on_gpu = (device is not None and device.kind != "cpu") or any(
            use.name == "move-to-gpu" for use in arm.setting.remedies
        )
        return check_numbers(self._bench, arm, mantissa_bits(arm.setting, self._examined.script.half, on_gpu))


def _without(setting: Setting, change: Change) -> Setting:
    return replace(setting, remedies=[use for use in setting.remedies if use not in change.remedies])
