"""Starts the job several times at once, for stages that would each wait for a start of their own.

Each spare has a sandbox to itself, and waits at its first step. One that fails on the way there is forgotten, so that
the usual start meets the same failure and explains it.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ampdoctor.errors import BadInput
from ampdoctor.probe import wire
from ampdoctor.process.configuration import Configuration
from ampdoctor.process.ended import Ended
from ampdoctor.process.launch import Follower, Outgrown, Running
from ampdoctor.process.sandbox.sandbox import Sandbox
from ampdoctor.record.setting import Setting

_FAILURES = (Ended, Outgrown, Follower, BadInput, OSError)


@dataclass(frozen=True)
class Start:
    configuration: Configuration
    plan: wire.Measuring

    def suits(self, other: "Start") -> bool:
        return self.plan == other.plan and self.configuration.lasting_key == other.configuration.lasting_key


class Spares:
    def __init__(self, sandbox: Sandbox, launcher: Callable[[Sandbox, wire.Measuring, Setting], Running]) -> None:
        self._sandbox, self._launcher = sandbox, launcher
        self._waiting: list[tuple[Start, Running]] = []

    def start(self, starts: Sequence[Start], timeout: float) -> None:
        for start in starts:
            try:
                launch = self._launcher(self._sandbox.beside(), start.plan, start.configuration.setting)
            except _FAILURES:
                continue
            self._waiting.append((start, launch))
        for start, launch in list(self._waiting):
            try:
                launch.greeting(timeout)
            except _FAILURES:
                self._waiting.remove((start, launch))
                launch.close()

    def has(self, wanted: Start) -> bool:
        return any(start.suits(wanted) for start, _ in self._waiting)

    def take(self, wanted: Start) -> Running | None:
        index = next((index for index, (start, _) in enumerate(self._waiting) if start.suits(wanted)), None)
        return None if index is None else self._waiting.pop(index)[1]

    def close(self) -> None:
        while self._waiting:
            self._waiting.pop()[1].close()
