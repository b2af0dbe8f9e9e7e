"""What a search has tried, and what came of it."""

from dataclasses import dataclass, field

from msgspec.structs import replace

from ampdoctor.measure import stats
from ampdoctor.measure.timings import Timing
from ampdoctor.record.numbers import Check
from ampdoctor.record.results import Candidate, Comparison, Fate, Ingredient
from ampdoctor.record.setting import Setting, SourceEdit
from ampdoctor.rules.wording import times


@dataclass
class SearchLog:
    candidates: list[Candidate] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    rejected: list[Timing] = field(default_factory=list)  # each with its twin run's failure as its error
    left_open: set[str] = field(default_factory=set)  # untried or undecided changes, which may be faster

    def note(self, timing: Timing, fate: Fate, outcome: str) -> None:
        """A later try of the same change replaces the earlier one."""
        self.candidates = [each for each in self.candidates if each.summary != timing.name]
        self.candidates.append(Candidate(timing.name, outcome, timing.step_ms if timing.ran else None, fate))
        if fate == "open":
            self.left_open.add(timing.name)

    def note_no_gain(self, timing: Timing, comparison: Comparison) -> None:
        if stats.is_promising(comparison):
            self.note(timing, "open", f"undecided: perhaps {times(comparison.speedup)} faster")
        else:
            spread = ": {:.2f}x to {:.2f}x".format(*comparison.interval) if comparison.interval else ""
            self.note(timing, "dropped", "slower" if comparison.verdict == "slower" else f"no clear gain{spread}")

    def final(self, ingredients: list[Ingredient], edits: list[SourceEdit], was_interrupted: bool) -> list[Candidate]:
        """With those called kept, and only those, that the recipe or the diff holds."""
        held = {each.summary for each in ingredients} | {edit.summary for edit in edits}
        gone = {"outcome": "gained at first, and is not in the recipe", "fate": "dropped"}
        if was_interrupted and not ingredients:
            gone = {"outcome": "gained, and was not confirmed", "fate": "open"}
        return [
            each
            if (each.summary in held) == (each.fate == "kept")
            else replace(each, **({"outcome": "kept", "fate": "kept"} if each.summary in held else gone))
            for each in self.candidates
        ]

    def reject(self, timing: Timing, check: Check, *also: Setting) -> None:
        self.note(timing, "rejected", f"rejected: {check.reason}")
        # The script's own overflow is no reason to doubt the cure for something else.
        settings = (timing.setting, *also) if timing.finite else also
        self.rejected += [Timing(timing.name, setting, error=check.reason) for setting in settings]
