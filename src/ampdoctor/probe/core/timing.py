"""Times blocks of steps, with a synchronisation at each edge and none between."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

from .. import wire
from .clocks import now
from .device import Device
from .patching import Function
from .same_batches import SameBatches

_MOST_SHAPES = 10_000
# The usual batch and the last one, of training and of validation.
_FEW_SHAPES = 4
_USUAL_SHARE = 0.9


class BlockTimer:
    def __init__(self, device: Callable[[], Device]) -> None:
        self.disturbed = False  # the script did something in this block that is no part of a step
        self.in_foreign_call = self.in_loader = False
        self.wants_shapes = False  # those of this step's first model call
        self.foreign_calls = self.loader_passes = 0
        self._device = device
        self._loader_s = self._paused_s = self._own_s = 0.0
        self._paused_at: float | None = None
        self._timing = False
        self._step = 0
        self._pauses: dict[int, float] = {}  # by step, since the latest block ended
        self.same_batches = SameBatches()
        self.tokens = self._cold_shapes = self._input_values = 0
        self._shapes: Counter[tuple[tuple[int, ...], ...]] = Counter()
        self._warm_shapes: set[Hashable] = set()  # under the current setting
        self._shapes_by_setting: dict[str, set[Hashable]] = {}

    @property
    def interruptions(self) -> int:
        """Calls that are no part of the step, and new passes over a loader."""
        return self.foreign_calls + self.loader_passes

    @property
    def shapes_seen(self) -> int:
        return len(self._shapes)

    def new_shapes_since(self, seen: int) -> int:
        """The very first shape is not new."""
        return self.shapes_seen - max(1, seen)

    def next_step(self) -> None:
        self._resume()
        self._step += 1
        self.wants_shapes = len(self._shapes) < _MOST_SHAPES

    def switch(self, setting: wire.Setting) -> None:
        self._warm_shapes = self._shapes_by_setting.setdefault(setting.key, set())

    def note_shapes(self, shapes: tuple[tuple[int, ...], ...]) -> None:
        self.wants_shapes = False
        self._input_values += sum(map(math.prod, shapes))
        self._shapes[shapes] += not self.same_batches.has_repeated(shapes) or shapes not in self._shapes
        if shapes not in self._warm_shapes:
            self._cold_shapes += bool(self._warm_shapes)
            self._warm_shapes.add(shapes)

    def foreign(self, is_foreign: bool) -> None:
        """Stops the clock for calls that are not the step's, such as a validation pass."""
        self.in_foreign_call = is_foreign
        self.foreign_calls += is_foreign
        if not is_foreign:
            self._resume()
        elif self._paused_at is None:
            self._paused_at = self._settled_time()

    @property
    def pause_s(self) -> float:
        """Of the one that is under way."""
        return 0.0 if self._paused_at is None else now() - self._paused_at

    def forget_pause(self) -> None:
        """It was the first call of something that belongs to the step, so it does not come again."""
        self.foreign(False)
        self._pauses.pop(self._step, None)

    def leave_out(self, seconds: float) -> None:
        """For work of ampdoctor's own, during which the device had nothing to do."""
        self._own_s += seconds

    def fetch(self, fetch: Function, iterator: Any) -> Any:
        begin, self.in_loader = now(), True
        try:
            return fetch(iterator)
        finally:
            self.in_loader = False
            if self._paused_at is None:
                self._loader_s += now() - begin

    def time_block(self, steps: int) -> wire.Steps[wire.BlockResult]:
        device = self._device()
        device.synchronize()
        shapes, memory = self.shapes_seen, device.memory_in_use()
        device.reset_peak_memory()
        self._loader_s = self._paused_s = self._own_s = 0.0
        self.tokens = self._cold_shapes = self._input_values = 0
        self._timing = True
        begin = now()
        for _ in range(steps):
            yield
        device = self._device()  # a remedy may have moved the model
        device.synchronize()
        seconds = now() - begin - self._paused_s - self._own_s
        self._timing = False
        # A setting plans, autotunes or compiles once for an epoch's short last batch, which is no part of a step.
        met_rare_shape = self._cold_shapes > 0 and len(self._shapes) <= _FEW_SHAPES
        disturbed, self.disturbed = met_rare_shape or self.disturbed, False
        pauses, self._pauses = self._pauses, {}
        counts = list(self._shapes.values())
        return wire.BlockResult(
            seconds,
            self._loader_s,
            device.peak_memory(),
            (memory, device.memory_in_use()),
            self.new_shapes_since(shapes),
            disturbed,
            [pause for pause in pauses.items() if pause[0]],  # step 0 is the script's set-up
            self._cold_shapes,
            wire.ShapeCounts(sum(counts), len(counts), counts.count(1), counts.count(2), self._usual_length()),
            self.tokens,
            self._input_values,
        )

    def _usual_length(self) -> int:
        lengths: Counter[int] = Counter()
        for shapes, count in self._shapes.items():
            if matrix := next((shape for shape in shapes if len(shape) == 2), None):
                lengths[matrix[1]] += count
        left = _USUAL_SHARE * sum(lengths.values())
        for length in sorted(lengths):
            if (left := left - lengths[length]) <= 0:
                return length
        return 0

    def _resume(self) -> None:
        if self._paused_at is not None:
            seconds, self._paused_at = self._settled_time() - self._paused_at, None
            self._paused_s += seconds
            self._pauses[self._step] = self._pauses.get(self._step, 0.0) + seconds

    def _settled_time(self) -> float:
        """Outside a block, a wait for the device would hide that the script's own timers lack one."""
        if self._timing:
            self._device().synchronize()
        return now()
