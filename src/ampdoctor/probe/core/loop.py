"""Follows the script's own loop, from the model calls, backward passes and updates that an adapter reports."""

from __future__ import annotations

from collections import Counter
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
    learned: Counter[int] = field(default_factory=Counter)  # its backward passes and updates, by level


class Loop:
    def __init__(self, measuring: wire.Measuring, timer: BlockTimer, user_timers: UserTimerLog) -> None:
        self.finder = StepFinder(now, measuring.cycle, measuring.lowest_level)
        self.step_count, self.accumulation = 0, Accumulation()
        self.changed_at: int | None = None  # the first step that holds other work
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
            # One without an update of its own is a validation, or another call in the same step.
            if is_back and (learned := _learned_in(phases[-2:]))[1] == (0 if learned[0] else 1):
                self._join_phases()
            elif not is_back or self.step_count - self._earlier_seen_at > _STEPS_AWAY:
                phases.append(_Phase())
                self._user_timers.new_phase(self._user_timers.calls - 1)
            self._earlier_seen_at = self.step_count
        if token not in phases[-1].calls:
            phases[-1].calls[token] = [precision]

    def _note_learning(self, level: int) -> None:
        phases, timers = self._phases, self._user_timers
        phases[-1].learned[level] += 1
        # Calls before training only try the model out, unless the script times them.
        has_begun, calls = len(phases) == 2 and _learned_in(phases) == [0, 2], timers.phase_starts[-1]
        if has_begun and (calls <= _TRIAL_CALLS or not timers.times_first(calls)):
            phases[0].calls.clear()
            self._join_phases()

    def _join_phases(self) -> None:
        later, earlier = self._phases.pop(), self._phases[-1]
        self._user_timers.phase_starts.pop()
        earlier.learned += later.learned
        for token, precisions in later.calls.items():
            earlier.calls[token] = list(dict.fromkeys([*earlier.calls.get(token, ()), *precisions]))

    def backward_done(self) -> bool:
        """True when that ends a step which has no model call to begin with."""
        token, self._first_call = self._first_call, ""
        self.accumulation.note_backward()
        self._note_learning(BACKWARD)
        return not self.manual and self.finder.closed(BACKWARD, token)

    def update_done(self, number: int, kind: Kind) -> bool:
        """As `backward_done`."""
        token = str(self._number(UPDATE, number, kind))
        self._note_learning(UPDATE)
        return not self.manual and self.finder.closed(UPDATE, token)

    def next_step(self) -> None:
        self.accumulation.step_ended(self.step_count)
        if self.changed_at is None:
            self.changed_at = self.step_count if self.finder.has_moved_on else self.accumulation.changed_at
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


def _learned_in(phases: list[_Phase]) -> list[int]:
    """The updates of each, or the backward passes where none has an update."""
    level = UPDATE if any(phase.learned[UPDATE] for phase in phases) else BACKWARD
    return [phase.learned[level] for phase in phases]
