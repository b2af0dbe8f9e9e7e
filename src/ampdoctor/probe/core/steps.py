"""Finds the step: the shortest repeating cycle of model calls, backward passes and optimizer updates."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from itertools import groupby

from ..wire import Cycle

MODEL, BACKWARD, UPDATE = 0, 1, 2
BOUNDARY, FOREIGN, INSIDE = "boundary", "foreign", "inside"

# How long to hold out for a fuller cycle, such as an optimizer that exists and has not stepped yet.
_PATIENCE_S = 20.0
_PATIENCE_CYCLES = 50
_LONGEST_PERIOD = 512
_HISTORY = 20_000
_STALL_CALLS, _STALL_STEPS = 200, 10
# Backward passes and updates within one step. A count and no time, so that all ranks agree.
_MOST_EVENTS = 200


class StepFinder:
    def __init__(self, clock: Callable[[], float], cycle: Cycle | None = None, lowest_level: int = MODEL) -> None:
        self.cycle = cycle
        self.optimizers = 0  # how many the script has made
        self.outgrown = 0  # a level above the cycle's at which an event has turned up
        self.unanswered = 0  # the step's forward passes since the last backward pass or update
        self.passed_over = 0  # forward or backward passes beyond the step's usual ones, as after a loss of NaN
        self.has_moved_on = False  # to another stage of training
        self._events = 0  # since the cycle last came round
        self._awaits_update = False  # a backward pass has run since the last
        self._clock, self._lowest_level = clock, lowest_level
        self._history: list[tuple[int, str]] = []
        self._tokens: list[list[str]] = [[], [], []]  # by level
        self._early_calls: deque[tuple[str, float]] = deque(maxlen=_HISTORY)  # those that learn nothing, and when
        self._learners: set[str] = set()
        self._strangers: set[str] = set()  # calls with gradients that are no members, since the last member
        self._began: float | None = None
        self._position = 0
        self._armed = cycle is not None
        # In a later launch, until the loop begins: a constructor may call its layers to learn their sizes.
        self._is_setting_up = cycle is not None

    @property
    def may_be_stalled(self) -> bool:
        """True now and then, while forward passes go on and nothing learns from them."""
        every = _STALL_CALLS + _STALL_STEPS * self.cycle.calls if self.cycle else 0
        return self.unanswered >= every > 0 and self.unanswered % every == 0

    def model_called(self, token: str, learns: bool) -> str:
        """`learns` is False for a call in eval mode or without gradients, as in validation."""
        cycle = self.cycle
        if cycle is None:
            if not learns:
                self._early_calls.append((token, self._clock()))
            else:
                self._learners.add(token)
            self._remember(MODEL, token)
            return INSIDE
        if token not in cycle.members and (cycle.level == MODEL or not learns or self._is_setting_up):
            if token.endswith("1") and not self._is_setting_up:
                self._strangers.add(token)
            return FOREIGN
        self._strangers.clear()
        begins, self._armed, self._is_setting_up = self._armed, False, False
        self.unanswered += learns and cycle.level > MODEL
        self.passed_over += learns and self.unanswered > cycle.longest_run
        self._advance(cycle, MODEL, token)
        return BOUNDARY if begins else INSIDE

    def closed(self, level: int, token: str) -> bool:
        """Notes a backward pass or an update. True when it ends a step that has no model call to begin with."""
        self._is_setting_up, unanswered, self.unanswered = False, self.unanswered, 0
        if self.cycle is None:
            self._remember(level, token)
        elif level > self.cycle.level:
            self.outgrown = level
        else:
            self._count_left_out(self.cycle, level, unanswered)
            if self._strangers and self._armed and level == self.cycle.level and token in self.cycle.closers:
                # It has learned from these alone, as when a script leaves its model in eval mode after validating.
                self.cycle = replace(self.cycle, members=sorted({*self.cycle.members, *self._strangers}))
            self._events += 1
            self._advance(self.cycle, level, token)
            if self._events > _MOST_EVENTS + _STALL_STEPS * (self.cycle.passes + len(self.cycle.closers)):
                # Steps must go on ending, or the order that is under way would wait for ever.
                self.has_moved_on = self._armed = True
        if self.cycle is not None and not self.cycle.members and self._armed:
            self._armed = False
            return True
        return False

    def early_pause_s(self) -> float:
        """What validation or sampling took before the step was found. A median leaves the first, cold calls out."""
        times = [time for token, time in self._early_calls if self.cycle and token not in self.cycle.members]
        gaps = sorted(later - earlier for earlier, later in zip(times, times[1:]))
        return len(times) * gaps[len(gaps) // 2] if len(gaps) > 2 else 0.0

    def best_guess(self) -> Cycle | None:
        """For a script that has ended: its highest repeating cycle, however short-lived."""
        if self.cycle is not None:
            return self.cycle
        for level in (UPDATE, BACKWARD, MODEL):
            tokens = self._tokens[level]
            for end in range(2, min(len(tokens), 4 * _LONGEST_PERIOD) + 1):
                period = _period(tokens[:end], 2, len(set(tokens))) or (end == len(tokens) and _period(tokens, 2, 1))
                if period:
                    return self._cycle(level, period, end)
        return None

    def _count_left_out(self, cycle: Cycle, level: int, unanswered: int) -> None:
        lacks_update = level == BACKWARD and self._awaits_update
        lacks_backward = level == UPDATE and unanswered > 0 and not self._awaits_update
        self._awaits_update = level == BACKWARD
        # With accumulation, an epoch's last batches may join the next step or end this one.
        if cycle.level == UPDATE and cycle.passes == 1:
            self.passed_over += lacks_update or lacks_backward

    def _advance(self, cycle: Cycle, level: int, token: str) -> None:
        if level != cycle.level:
            return
        if token == cycle.closers[self._position]:
            self._position += 1
        elif token == cycle.closers[0] and self._position and cycle.closers[self._position - 1] != token:
            self._position = 1
        if self._position == len(cycle.closers):
            self._position, self._events, self._armed = 0, 0, True

    def _remember(self, level: int, token: str) -> None:
        if len(self._history) > _HISTORY:
            del self._history[: _HISTORY // 2]
            self._tokens = [[token for at, token in self._history if at == kind] for kind in (MODEL, BACKWARD, UPDATE)]
        self._history.append((level, token))
        tokens = self._tokens[level]
        tokens.append(token)
        self._began = self._clock() if self._began is None else self._began
        waited = self._clock() - self._began
        if level < self._lowest_level or any(self._tokens[level + 1 :]):
            return
        if level == UPDATE:
            patient = waited < _PATIENCE_S and len(tokens) < _PATIENCE_CYCLES
            period = _period(tokens, 2, max(self.optimizers if patient else 0, len(set(tokens[-_PATIENCE_CYCLES:]))))
        elif self.optimizers and (waited < _PATIENCE_S or len(tokens) < _PATIENCE_CYCLES):
            return
        elif level == BACKWARD:
            period = _period(tokens, 2, 1)
        else:
            # One module called a few times in a row may be a shared layer and not the loop.
            period = _period(tokens, 3, len(set(tokens[-8:]))) if len(tokens) >= 8 or waited > 1 else 0
        if period:
            self.cycle, self._armed = self._cycle(level, period, len(tokens)), True

    def _cycle(self, level: int, period: int, end: int) -> Cycle:
        """The cycle whose last repeat ends with the `end`-th event of its level."""
        marks = [index for index, (at, _) in enumerate(self._history) if at == level][:end]

        start = marks[-2 * period - 1] if len(marks) > 2 * period else -1
        edges = (start, marks[-period - 1]), (marks[-period - 1], marks[-1])
        repeats = [self._history[first + 1 : last + 1] for first, last in edges]
        before, last = ([token for at, token in events if at == MODEL] for events in repeats)
        # A validation pass, or a batch that was passed over, may have fallen into one of the two repeats.
        members = [token for token in last if token in before] or last
        return Cycle(
            level,
            self._tokens[level][end - period : end],
            sorted(set(members)),
            max(1, len(members)),
            min(map(self._longest_run, repeats)),
            min(sum(at == BACKWARD for at, _ in events) for events in repeats),
        )

    def _longest_run(self, events: list[tuple[int, str]]) -> int:
        runs = (run for is_call, run in groupby(events, lambda event: event[0] == MODEL) if is_call)
        return max((sum(token in self._learners for _, token in run) for run in runs), default=0)


def _period(tokens: list[str], repeats: int, distinct: int) -> int:
    """The shortest period with which `tokens` ends, that has this many distinct tokens; 0 when there is none."""
    for period in range(1, min(len(tokens) // repeats, _LONGEST_PERIOD) + 1):
        if tokens[-1] != tokens[-1 - period]:
            continue
        tail = tokens[-period:]
        if tokens[-period * repeats :] == tail * repeats and len(set(tail)) >= distinct:
            return period
    return 0
