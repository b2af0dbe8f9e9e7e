"""The job's time outside its steps: validation, rollouts and saving."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean, median

from ampdoctor.changes import work_of
from ampdoctor.measure.timings import Timing
from ampdoctor.record.setting import AS_WRITTEN

_FEWEST_TO_COMPARE = 3  # a setting's first pause may hold its warm-up
_NOTABLE_SHARE = 0.1


@dataclass
class _Launch:
    last_step: int = 0
    work: float = 1.0  # of one of its steps, in steps as written
    steps: list[int] = field(default_factory=list)  # after which it paused
    pauses_ms: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))  # by setting

    def period(self) -> float:
        """In steps. Dividing by all steps would miss it by up to half where there are few pauses."""
        first, last, count = self.steps[0], self.steps[-1], len(self.steps)
        if count == 1:
            return max(first, self.last_step - first)
        return max((last - first) / (count - 1), self.last_step / (count + 1))

    def per_step_ms(self) -> float:
        written = self.pauses_ms[AS_WRITTEN]
        pauses_ms = written if len(written) > 1 else [each for some in self.pauses_ms.values() for each in some]
        return fmean(pauses_ms) / self.period()

    def ratio(self, key: str, reference: str) -> float | None:
        ours, theirs = self.pauses_ms.get(key, []), self.pauses_ms.get(reference, [])
        return median(ours) / median(theirs) if min(len(ours), len(theirs)) >= _FEWEST_TO_COMPARE else None


class OutsideTime:
    def __init__(self) -> None:
        self.early_s = 0.0  # the script's pause at its start, which does not tell how often it pauses
        self._launches: dict[int, _Launch] = defaultdict(_Launch)
        # By setting, those with a larger batch. For the same work they pause less often, if the script counts steps.
        self._larger: dict[str, dict[int, _Launch]] = defaultdict(lambda: defaultdict(_Launch))

    @property
    def steps_seen(self) -> int:
        return max((each.last_step for each in self._launches.values()), default=0)

    def is_awaited(self, step_s: float) -> bool:
        """Whether the early pause would be a notable share of the job, were it to come again now."""
        has_paused = any(each.steps for each in self._launches.values())
        return not has_paused and self.early_s > _NOTABLE_SHARE * self.steps_seen * step_s

    def is_notable(self, step_ms: float) -> bool:
        return (self.per_step_ms() or 0.0) > _NOTABLE_SHARE * step_ms

    def note(
        self, launch: int, timing: Timing, pauses: list[tuple[int, float]], reached: int, work: float = 1.0
    ) -> None:
        """Each pause has its step and its seconds."""
        known = (self._larger[_key(timing)] if work_of(timing.setting) > 1 else self._launches)[launch]
        known.last_step, known.work = reached, work
        known.steps += [step for step, _ in pauses]
        known.pauses_ms[_key(timing)] += [1000 * seconds for _, seconds in pauses]

    def per_step_ms(self) -> float | None:
        """As written, from the launch that ran longest."""
        launch = _longest(self._launches)
        return launch.per_step_ms() if launch else None

    def steps_to_a_pause(self) -> int | None:
        """After so many steps from its start, the script has paused."""
        launch = _longest(self._launches)
        return math.ceil(launch.period()) + 1 if launch else None

    def ratio(self, timing: Timing) -> float | None:
        """How many times as long it takes as in the script as written. For the same work, that is."""
        key = _key(timing)
        if work_of(timing.setting) > 1:
            own, written_ms = _longest(self._larger[key]), self.per_step_ms()
            has_run_on = own and own.last_step >= (self.steps_to_a_pause() or 0)
            return own.per_step_ms() / own.work / written_ms if own and has_run_on and written_ms else None
        for launch in reversed(self._launches.values()):  # only pauses of one process are compared
            for beside in (AS_WRITTEN, *(other for other in launch.pauses_ms if other not in (AS_WRITTEN, key))):
                if (first := launch.ratio(key, beside)) and (second := self._beside_written(beside)):
                    return first * second
        return None

    def _beside_written(self, key: str) -> float | None:
        return next(filter(None, (each.ratio(key, AS_WRITTEN) for each in reversed(self._launches.values()))), None)


def _longest(launches: dict[int, _Launch]) -> _Launch | None:
    return max((each for each in launches.values() if each.steps), key=lambda each: each.last_step, default=None)


def _key(timing: Timing) -> str:
    return AS_WRITTEN if timing.is_as_written else timing.setting.key
