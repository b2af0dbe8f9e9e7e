"""Starts the job several times at once, for stages that would each wait for a start of their own.

Each spare has a sandbox to itself. It is stopped at its first step, so that none of its threads disturbs a timing. One
that fails on the way there is forgotten: the usual start then meets the same failure, and explains it.
"""

import contextlib
import signal
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from ampdoctor.errors import BadInput
from ampdoctor.probe import wire
from ampdoctor.process.ended import Ended
from ampdoctor.process.launch import Follower, Launch, Outgrown
from ampdoctor.process.room import Room
from ampdoctor.process.sandbox.sandbox import Sandbox
from ampdoctor.record.setting import Setting

_FAILURES = (Ended, Outgrown, Follower, BadInput, OSError)
_MOST_AT_ONCE = 6
_LEAST_WAIT_S = 30.0


@dataclass(frozen=True)
class Start:
    """Equal ones give the same process."""

    plan: wire.Measuring
    lasting_key: str
    setting: Setting = field(compare=False)


@dataclass
class Spares:
    sandbox: Sandbox
    room: Room
    launcher: Callable[[Sandbox, wire.Measuring, Setting], Launch]
    progress: Callable[[str], None]
    timeout: float
    _expected: list[Start] = field(default_factory=list)
    _waiting: list[tuple[Start, Launch]] = field(default_factory=list)
    _copies: int = 1

    def expect(self, starts: Sequence[Start]) -> None:
        known, ahead = [start for start, _ in self._waiting], [*starts, *self._expected]
        self._expected = [start for at, start in enumerate(ahead) if start not in (*known, *ahead[:at])]

    def take(self, wanted: Start, is_expected: bool) -> Launch | None:
        """None where it is to be started alone. No other launch may be running."""
        if is_expected:
            self._expected = [start for start in self._expected if start != wanted]
        if not is_expected or self._index(wanted) is None:
            self._start_with_expected(wanted)
        if (index := self._index(wanted)) is None:
            return None
        launch = self._waiting.pop(index)[1]
        launch.send_signal(signal.SIGCONT)
        return launch

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop()[1].close()

    def _index(self, wanted: Start) -> int | None:
        return next((index for index, (start, _) in enumerate(self._waiting) if start == wanted), None)

    def _start_with_expected(self, wanted: Start) -> None:
        if self._expected and not self._waiting:
            self._copies = min(_MOST_AT_ONCE, self.room.copies())
        while self._waiting and len(self._waiting) >= self._copies:
            self._waiting.pop()[1].close()
        others = self._expected[: self._copies - len(self._waiting) - 1]
        if not others or not self.sandbox.keeps_launches_apart():
            return
        self._expected = self._expected[len(others) :]
        self.progress(f"Starting the script again, {len(others) + 1} times side by side")
        began, timeout, earlier = time.monotonic(), self.timeout, len(self._waiting)
        for start in (wanted, *others):
            with contextlib.suppress(*_FAILURES):
                self._waiting.append((start, self.launcher(self.sandbox.beside(), start.plan, start.setting)))
        for start, launch in self._waiting[earlier:]:
            try:
                launch.greeting(timeout)
                launch.send_signal(signal.SIGSTOP)
            except _FAILURES:
                self._waiting.remove((start, launch))
                launch.close()
            # The others may never be needed, so one that hangs must not hold the run up.
            timeout = min(timeout, max(_LEAST_WAIT_S, time.monotonic() - began))
