"""What a rule declares about itself, and what it gives back."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ampdoctor.record.profile import Operator, Place
from ampdoctor.record.results import Block, Comparison, Finding, Kind, Trial
from ampdoctor.rules.evidence import Claim, Evidence, places_of

# A remedy that gains less is not worth a change to the script.
WORTHWHILE = 1.05
_PLACES_KEPT = 5


@dataclass(frozen=True)
class Attempt:
    """A remedy's timing, and that of the same script without it."""

    before: Sequence[Block]
    after: Sequence[Block]
    comparison: Comparison


def is_no_slower(attempt: Attempt) -> bool:
    return attempt.comparison.verdict != "slower" and attempt.comparison.speedup * WORTHWHILE >= 1


def is_faster(attempt: Attempt) -> bool:
    return attempt.comparison.verdict == "faster" and attempt.comparison.speedup >= WORTHWHILE


class Cure(Enum):
    """What shows that a remedy works."""

    TIMING = auto()  # as the rule's `is_cured` reads it
    LESS_MEMORY = auto()
    STAYS_FINITE = auto()  # from the script's start to past the step that failed
    LEARNS_AS_FP32 = auto()


class Repro(Enum):
    """What `ampdoctor repro` times beside the finding's operator."""

    OTHER_DTYPES = auto()
    ALIGNED = auto()
    CHANNELS_LAST = auto()
    STORED_IN_HALF = auto()


@dataclass(frozen=True)
class Rule:
    name: str
    manual: str
    check: Callable[[Evidence], Claim | None]
    before: str  # code with the fault, for the manual
    after: str
    kind: Kind = "speed"
    cure: Cure = Cure.TIMING
    symptoms: tuple[str, ...] = ()  # words for `explain`
    is_cured: Callable[[Attempt], bool] = is_faster
    supersedes: tuple[str, ...] = ()  # later rules that would report only its symptoms
    headline: str | None = None  # for the report's first line, where the finding is not about speed
    explains_idle: bool = False  # the device's idle time needs no other explanation
    needs_cost: bool = False  # with neither a proof nor an estimate, it is only a note
    is_residual: bool = False  # it takes what no other rule explains, and so is less likely the root cause
    about_timers: bool = False  # it costs the script's figure, and not its step
    shows_edit: bool = False  # even where it gained nothing, since the edit is worth making for its own sake
    repro: Repro | None = None

    def finding(self, summary: str, advice: str, where: Iterable[Place] = ()) -> Finding:
        """One that is about a machine, and has no cost."""
        return self.claim(0.0, summary, advice, where=where).finding

    def claim(
        self,
        cost_ms: float,
        summary: str,
        advice: str,
        *,
        operators: Iterable[Operator] = (),
        where: Iterable[Place] | None = None,
        evidence: Iterable[str] = (),
        trials: Iterable[Trial] = (),
        wrong: bool = False,
        idle_before: Iterable[Operator] = (),
        supersedes: bool = True,
    ) -> Claim:
        """`idle_before` are operators before whose kernels the device idles for this rule's reason."""
        claimed = list(operators)
        places = list(dict.fromkeys(places_of(claimed) if where is None else where))
        finding = Finding(
            self.name,
            cost_ms,
            places[:_PLACES_KEPT],
            None,
            summary,
            advice,
            list(evidence),
            "wrong" if wrong else "slow",
            trials=list(trials),
            more_places=max(0, len(places) - _PLACES_KEPT),
            operator=max(claimed, key=lambda operator: operator.ms, default=None),
            kind=self.kind,
        )
        return Claim(finding, claimed, list(idle_before), self.supersedes if supersedes else ())
