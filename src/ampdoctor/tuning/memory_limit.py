"""`--max-memory`: keeps a search to the settings that fit."""

import math
import re
from dataclasses import dataclass, field

from msgspec.structs import replace

from ampdoctor.changes import describe, specs_of
from ampdoctor.errors import BadInput
from ampdoctor.measure.memory import fastest_that_fits, peak_of
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.record.results import Ingredient
from ampdoctor.record.run import Record
from ampdoctor.record.script import Script
from ampdoctor.record.setting import AS_WRITTEN, Change
from ampdoctor.remedies.spec import Start
from ampdoctor.rules.memory.common import saving_moves
from ampdoctor.rules.wording import size
from ampdoctor.tuning.log import SearchLog

_MB = {"m": 1, "g": 1024, "t": 1024**2}


def megabytes(text: str) -> float:
    found = re.fullmatch(r"\s*(\d+(?:[.,]\d{1,2})?)\s*([mgt])(?:i?b)?\s*", text.lower())
    if found is None or not (amount := float(found[1].replace(",", "."))):
        raise BadInput(f"--max-memory takes a size with its unit, such as 24GB or 900MB; not {text!r}.")
    return amount * _MB[found[2]]


@dataclass
class MemoryLimit:
    timer: Timer
    mb: float
    _peaks: dict[str, float | None] = field(default_factory=dict)

    def peak_mb(self, timing: Timing) -> float | None:
        if timing.setting.key not in self._peaks:
            self._peaks[timing.setting.key] = peak_of(self.timer, timing)
        return self._peaks[timing.setting.key]

    def fits(self, timing: Timing) -> bool:
        peak_mb = self.peak_mb(timing)
        return peak_mb is not None and peak_mb <= self.mb

    def has_fitted(self, timing: Timing) -> bool:
        """It measures nothing."""
        return (self._peaks.get(timing.setting.key) or math.inf) <= self.mb

    def can_judge(self, move: Change) -> bool:
        """The allocator does not count what a CUDA graph keeps, and the CPU's ledger cannot follow compiled code."""
        return all(
            spec.start is Start.QUICK or (spec.start is Start.COMPILES and self.timer.on_gpu) for spec in specs_of(move)
        )

    def needed(self, written: Timing, record: Record, log: SearchLog) -> tuple[Timing, list[Ingredient]] | None:
        """What makes the script fit, and costs the least time."""

        def note(timing: Timing, peak_mb: float | None) -> None:
            log.note(timing, "dropped", f"needs {size(peak_mb)}" if peak_mb else f"failed: {timing.error}")

        own, device = record.variant(AS_WRITTEN), (record.environment.device if record.environment else None)
        moves = saving_moves((own.memory if own else None), record.script or Script(), device)
        found = fastest_that_fits(self.timer, replace(written.setting, in_recipe=True), moves, self.mb, note)
        if found is None:
            return None
        return found[0], [Ingredient(describe(move), move, None, 0.0) for move in found[1]]
