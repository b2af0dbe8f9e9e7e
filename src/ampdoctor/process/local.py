"""Stands in for a launch when the step is a function in this very process."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from ampdoctor.changes import specs_of
from ampdoctor.errors import ScriptFailed
from ampdoctor.probe import wire
from ampdoctor.process.ended import Ended
from ampdoctor.record.setting import Setting

_Reply = TypeVar("_Reply")


class LocalLaunch:
    several_nodes = False

    def __init__(self, step: Callable[[], object], folder: Path, plan: wire.Measuring, setting: Setting) -> None:
        from ampdoctor.probe.torch.local import LocalAdapter

        # Within one process, the hashes that a twin run asks to be seeded are the same anyway.
        is_own = any(spec.own_process for spec in specs_of(setting))
        if setting.env.keys() - {"PYTHONHASHSEED"} or setting.edits or setting.args or is_own:
            raise Ended(None, "it needs a process of its own; use `ampdoctor run` on a script")
        self.progress = wire.Progress()
        self._is_as_written = plan.setting is None
        self._adapter = LocalAdapter(step, plan, str(folder))

    def greeting(self, timeout: float) -> None:
        try:
            self._adapter.first_step()
        except Exception as error:
            if not self._is_as_written:
                raise _ended_by(error) from error
            raise ScriptFailed(f"The step failed as written: {error!r}. Make it run on its own first.") from error

    def request(
        self, order: wire.Order[_Reply], setting: wire.Setting | None, timeout: float, stop_on_error: bool = False
    ) -> list[_Reply]:
        try:
            reply: _Reply = self._adapter.run(wire.Request(order, setting))
        except Exception as error:
            raise _ended_by(error) from error
        self.progress = wire.Progress(self._adapter.loop.step_count, self._adapter.phases())
        return [reply]

    def follow(self) -> None:
        """There is no other node to wait for."""

    def close(self) -> None:
        self._adapter.close()


def _ended_by(error: Exception) -> Ended:
    return Ended(None, f"{type(error).__name__}: {error}")
