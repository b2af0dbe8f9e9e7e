"""Notices when a step comes to hold another number of backward passes, as where accumulation has a schedule."""

from __future__ import annotations

_STEADY_STEPS = 32


class Accumulation:
    def __init__(self) -> None:
        self.changed_at: int | None = None  # the first step with the new number
        self._passes, self._usual, self._unusual_in_a_row = 0, 0, 0
        self._is_irregular = False

    def note_backward(self) -> None:
        self._passes += 1

    def step_ended(self, step: int) -> None:
        """Step 0 is all that came before the first boundary. A single odd step is an epoch's last."""
        passes, self._passes = self._passes, 0
        self._usual = passes if step <= 1 else self._usual
        self._unusual_in_a_row = 0 if passes == self._usual else self._unusual_in_a_row + 1
        if self._unusual_in_a_row == 2 and self.changed_at is None and not self._is_irregular:
            self._is_irregular = step < _STEADY_STEPS
            self.changed_at = None if self._is_irregular else step - 1
