"""Follows the script's own loop, from the model calls, backward passes and updates that an adapter reports."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .. import wire
from .accumulation import Accumulation
from .clocks import now
from .steps import BACKWARD, BOUNDARY, FOREIGN, MODEL, UPDATE, StepFinder
from .timing import BlockTimer
from .user_timers import UserTimerLog

Kind = tuple[str, int]  # the class and the size of a model or an optimizer
_MOST_PHASES = 20
# A precision that comes back sooner than this alternates with the other, as part of the step.
_STEPS_AWAY = 3
# So few calls before training, in another precision, only try the model out.
_TRIAL_CALLS = 3


class CallPrecision(NamedTuple):
    """How the script itself ran a model call."""

    weights: str | None
    around: str | None  # the dtype of an autocast around the call
    inside: str | None
    tf32: tuple[bool, bool]  # matmul, convolution


@dataclass
class _Phase:
    calls: dict[str, list[CallPrecision]] = field(default_factory=dict)  # by the token of a model call
    passes: int = 0  # backward


class Loop:
    def __init__(self, measuring: wire.Measuring, timer: BlockTimer, user_timers: UserTimerLog) -> None:
        self.finder = StepFinder(now, measuring.cycle, measuring.lowest_level)
        self.step_count, self.accumulation = 0, Accumulation()
        self.manual = False  # the script marks its steps itself
        self._timer, self._user_timers = timer, user_timers
        self._phases = [_Phase()]
        self._earlier_seen_at = 0  # the last step that ran in the precision of the phase before
        self._stand_ins: dict[tuple[int, int], int] = {}
        self._kinds: dict[tuple[int, int], Kind] = {}
        self._first_call = self._token = ""
        self._is_foreign = False

    @property
    def gradients_off(self) -> bool:
        return all(token.endswith("0") for token in self._phases[-1].calls)

    def is_in_step(self, number: int) -> bool:
        cycle = None if self.manual else self.finder.cycle
        return cycle is None or any(token.partition(":")[0] == str(number) for token in cycle.members)

    def model_called(self, number: int, kind: Kind, training: bool, with_gradients: bool) -> bool:
        """True when a step begins with this call. `call_begins` follows, once the boundary has been dealt with."""
        self._token = f"{self._number(MODEL, number, kind)}:{training:d}{with_gradients:d}"
        event = None if self.manual else self.finder.model_called(self._token, training and with_gradients)
        self._is_foreign = event is FOREIGN
        return event is BOUNDARY

    def call_begins(self) -> None:
        if not self.manual and (self._is_foreign or self._timer.in_foreign_call):
            self._timer.foreign(self._is_foreign)
        if not (self.manual or self._is_foreign):
            self._first_call = self._first_call or self._token

    def note_precision(self, precision: CallPrecision) -> None:
        """Of the latest model call."""
        token, phases = self._token, self._phases
        if precision not in phases[-1].calls.get(token, (precision,)) and len(phases) < _MOST_PHASES:
            is_back = any(precision in phase.calls.get(token, ()) for phase in phases[-2:-1])
            if is_back and self._are_one_phase(*phases[-2:]):
                self._join_phases()
            elif not is_back or self.step_count - self._earlier_seen_at > _STEPS_AWAY:
                phases.append(_Phase())
                self._user_timers.new_phase(self._user_timers.calls - 1)
            self._earlier_seen_at = self.step_count
        if token not in phases[-1].calls:
            phases[-1].calls[token] = [precision]

    @staticmethod
    def _are_one_phase(earlier: _Phase, later: _Phase) -> bool:
        """One has no backward pass of its own: it is a validation, or another call in the same step."""
        return later.passes == (0 if earlier.passes else 1)

    def _join_phases(self) -> None:
        later, earlier = self._phases.pop(), self._phases[-1]
        self._user_timers.phase_starts.pop()
        earlier.passes += later.passes
        for token, precisions in later.calls.items():
            earlier.calls[token] = list(dict.fromkeys([*earlier.calls.get(token, ()), *precisions]))

    def backward_done(self) -> bool:
        """True when that ends a step which has no model call to begin with."""
        token, self._first_call = self._first_call, ""
        self.accumulation.note_backward()
        self._phases[-1].passes += 1
        if [phase.passes for phase in self._phases[:3]] == [0, 2] and self._user_timers.phase_starts[1] <= _TRIAL_CALLS:
            self._phases[0].calls.clear()
            self._join_phases()
        return not self.manual and self.finder.closed(BACKWARD, token)

    def update_done(self, number: int, kind: Kind) -> bool:
        """As `backward_done`."""
        token = str(self._number(UPDATE, number, kind))
        return not self.manual and self.finder.closed(UPDATE, token)

    def next_step(self) -> None:
        self.accumulation.step_ended(self.step_count)
        self.step_count += 1
        self._timer.next_step()

    def phases(self, tf32: tuple[bool, bool]) -> list[wire.Phase]:
        """`tf32` stands for a phase in which no model has been called."""
        cycle = None if self.manual else self.finder.cycle
        return [
            wire.Phase(
                first_call,
                next((calls[0].tf32 for calls in phase.calls.values()), tf32),
                [
                    call[:3]
                    for token, calls in phase.calls.items()
                    for call in calls
                    if cycle is None or token in cycle.members
                ],
            )
            for first_call, phase in zip(self._user_timers.phase_starts, self._phases)
        ]

    def _number(self, level: int, number: int, kind: Kind) -> int:
        """A model or optimizer that is made anew for a later phase stands in for the first of its kind."""
        key = (level, number)
        if key not in self._kinds:
            if self.step_count > 1:
                alike = [other for other, known in self._kinds.items() if other[0] == level and known == kind]
                originals = [other[1] for other in alike if other not in self._stand_ins]
                if originals:
                    self._stand_ins[key] = originals[len(alike) % len(originals)]
                    self._timer.disturbed = True
            self._kinds[key] = kind
        return self._stand_ins.get(key, number)
