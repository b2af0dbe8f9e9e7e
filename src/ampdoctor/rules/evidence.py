"""What the rules are given, and what they give back."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property

from ampdoctor.changes import is_written_for
from ampdoctor.frameworks import words_for
from ampdoctor.frameworks.words import Words
from ampdoctor.hardware.devices import Rates
from ampdoctor.record.environment import Environment
from ampdoctor.record.numbers import Numbers
from ampdoctor.record.profile import HALF, Device, Operator, Place, Profile
from ampdoctor.record.results import Finding, Rewrite, Trial, Variant
from ampdoctor.record.script import Script, Site
from ampdoctor.record.setting import Change
from ampdoctor.traces.operators import flops, half_bytes
from ampdoctor.traces.pairing import counterpart_ms

# A finding is listed when it costs this share of the step.
LISTED_SHARE = 0.05
# These show the same, whatever the framework.
_NVIDIA_FORMATS = ("nsys", "nsys-stats", "nvprof")
# Large operators reach about this share of a device's peak rates.
_REACHABLE = 0.6
# No kernel is shorter than this.
_SHORTEST_KERNEL_MS = 0.004


@dataclass(frozen=True)
class Evidence:
    """A trace gives `profile` and perhaps `baseline`. A live run adds the rest."""

    profile: Profile
    baseline: Profile | None = None
    rates: Rates | None = None
    environment: Environment = field(default_factory=Environment)
    script: Script | None = None
    subject: Variant | None = None
    variants: dict[str, Variant] = field(default_factory=dict)
    numbers: Numbers = field(default_factory=Numbers)
    claimed: frozenset[int] = frozenset()  # the ids of operators that an earlier rule has explained
    idle_explained: frozenset[int] = frozenset()  # and of those before which it has explained the idle time

    @property
    def is_live(self) -> bool:
        return self.script is not None

    @property
    def device(self) -> Device | None:
        return self.environment.device or self.profile.device

    @cached_property
    def dtype(self) -> str:
        """The half dtype in question."""
        times = self.profile.heavy_time_by_dtype()
        ran = max(HALF, key=lambda dtype: times.get(dtype, 0.0))
        if times.get(ran):
            return ran
        return (self.script and self.script.half) or "half precision"

    @cached_property
    def words(self) -> Words:
        words = words_for(self.profile.framework, self.script)
        if self.profile.format in _NVIDIA_FORMATS:
            words.has_kernels, words.profile_lacks = True, None
        return words

    @property
    def other_half(self) -> str:
        return "fp16" if self.dtype == "bf16" else "bf16"

    def operators(self, *kinds: str) -> list[Operator]:
        """Those that no earlier rule has claimed."""
        return [op for op in self.profile.operators if id(op) not in self.claimed and (not kinds or op.kind in kinds)]

    def obstacle(self, remedy: str) -> str | None:
        """Why this job cannot have the remedy."""
        return self.script.obstacles.get(remedy) if self.script else None

    def edit_obstacle(self, remedy: str) -> str | None:
        """Why the remedy must not be written into this job's source, and so must not be advised."""
        return self.script.edit_obstacles.get(remedy) if self.script else None

    def edit(self, rewrite: Rewrite, advice: str | None = None, is_partial: bool = False) -> list[Trial]:
        """A trial of a source edit, where there is a script to edit."""
        can_edit = self.is_live and (rewrite.sites or rewrite.layers)
        return [Trial(Change(), advice=advice, is_partial=is_partial, rewrite=rewrite)] if can_edit else []

    def can_try(self, trial: Trial) -> bool:
        """Source edits are written for PyTorch."""
        family = self.script.family if self.script else "torch"
        return is_written_for(trial.change, family) and (trial.rewrite is None or family == "torch")

    def matters(self, cost_ms: float) -> bool:
        return cost_ms > 0 and cost_ms >= LISTED_SHARE * self.profile.step_ms

    @cached_property
    def in_baseline(self) -> dict[int, float]:
        """By the id of an operator: what the same calls take in fp32."""
        return counterpart_ms(self.baseline, self.profile) if self.baseline else {}

    @cached_property
    def in_other_half(self) -> dict[int, float]:
        other = self.variants.get(self.other_half)
        return counterpart_ms(other.profile, self.profile) if other and other.profile else {}

    def floor_ms(self, operator: Operator) -> float | None:
        """What a well-tuned half-precision kernel would take on this device."""
        if self.rates is None or not operator.shapes:
            return None
        longest = max(self.rates.matmul_ms(flops(operator) or 0.0), self.rates.transfer_ms(half_bytes(operator)))
        return longest / _REACHABLE + _SHORTEST_KERNEL_MS * operator.calls

    def after(self, claim: "Claim") -> "Evidence":
        following = replace(
            self,
            claimed=self.claimed | set(map(id, claim.operators)),
            idle_explained=self.idle_explained | set(map(id, claim.idle_before)),
        )
        vars(following).update(
            {name: vars(self)[name] for name in ("in_baseline", "in_other_half") if name in vars(self)}
        )
        return following


@dataclass
class Claim:
    finding: Finding
    operators: list[Operator]
    idle_before: list[Operator]
    supersedes: tuple[str, ...]


def total_ms(operators: Iterable[Operator]) -> float:
    return sum(operator.ms for operator in operators)


def places_of(operators: Iterable[Operator]) -> list[Place]:
    """Costliest first. The forward and backward operators of one module and line are one place."""
    totals: dict[object, float] = {}
    first: dict[object, Place] = {}
    for operator in sorted(operators, key=lambda operator: -operator.ms):
        key = (operator.file, operator.line, operator.module) if operator.file or operator.module else operator.name
        totals[key] = totals.get(key, 0.0) + operator.ms
        first.setdefault(key, operator.place)
    return [first[key] for key in sorted(totals, key=lambda key: -totals[key])]


def sites_of(found: Iterable[Operator | Place]) -> list[Site]:
    return list(dict.fromkeys((each.file, each.line) for each in found if each.file and each.line))


def layers_of(operators: Iterable[Operator]) -> list[str]:
    return sorted({operator.module for operator in operators if operator.module})


def place_of(site: Site | None) -> list[Place]:
    return [Place(*site)] if site else []
