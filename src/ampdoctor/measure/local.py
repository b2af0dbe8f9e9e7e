"""Stands in for a launch when the step is a function in this very process."""

from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from ampdoctor.errors import ScriptFailed
from ampdoctor.measure.launch import Ended, Message
from ampdoctor.measure.target import Target


class LocalLaunch:
    several_nodes = False

    def __init__(
        self, step: Callable[[], object], target: Target, folder: Path, plan: Message, env: Mapping[str, str | None]
    ) -> None:
        from ampdoctor.probe.local import LocalLoop

        if env or (plan["setting"] and plan["setting"]["remedies"]):
            raise Ended(None, "it needs a process of its own; use `ampdoctor run` on a script")
        self.step = 0
        self.readings: list[Message] = []
        self.phases: list[Message] = []
        self._is_as_written = not plan["setting"]
        self._loop = LocalLoop(step, plan | {"folder": str(folder)})

    def greeting(self, timeout: float) -> list[Message]:
        try:
            self._loop.first_step()
        except Exception as error:
            if not self._is_as_written:
                raise _ended_by(error) from error
            raise ScriptFailed(f"The step failed as written: {error!r}. Make it run on its own first.") from error
        return []

    def request(self, order: Message, timeout: float, stop_on_error: bool = False) -> list[Message]:
        try:
            reply: Message = msgspec.json.decode(msgspec.json.encode(self._loop.carry_out(order)))
        except Exception as error:
            raise _ended_by(error) from error
        self.step, self.phases = reply["step"], reply["phases"]
        return [reply]

    def follow(self) -> None:
        """There is no other node to wait for."""

    def close(self) -> None:
        self._loop.close()


def _ended_by(error: Exception) -> Ended:
    return Ended(None, f"{type(error).__name__}: {error}")
