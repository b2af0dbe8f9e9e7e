"""The remedies that are in force, and the operators that they replace."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..core.patching import Patches
from ..wire import Setting
from . import compat
from .job import Job
from .operators import Operators, Replacement
from .remedy import Remedy, create


class _Prepared:
    """A setting's remedies are kept between blocks, with whatever they have captured or compiled."""

    def __init__(self, remedies: list[Remedy[Any]]) -> None:
        self.remedies = remedies
        self.operators: Operators | None = None
        self.graph_runners: dict[Any, Any] = {}


class ActiveRemedies:
    def __init__(self, job: Job, tell: Callable[[str, str], None]) -> None:
        """`tell` gets the name of a remedy that steps aside, and the reason."""
        self.remedies: list[Remedy[Any]] = []  # those that have not stepped aside
        self.undo: dict[Remedy[Any], Patches] = {}
        self.operators = self.lasting_operators = Operators()
        self._job, self._tell = job, tell
        self._lasting: list[Replacement] = []
        self._prepared = _Prepared([])
        self._known: dict[str, _Prepared] = {}
        self._compiling = Patches()

    @property
    def problem(self) -> str | None:
        return next((remedy.problem for remedy in self._prepared.remedies if remedy.problem), None)

    @property
    def spares_other_calls(self) -> bool:
        return not self.operators and all(remedy.traces or not remedy.acts_on_calls for remedy in self.remedies)

    def deactivate(self) -> None:
        for remedy in reversed(self.remedies):
            self.undo.pop(remedy).close()
        self._compiling.close()

    def activate(self, setting: Setting) -> None:
        if setting.key not in self._known:
            self._known[setting.key] = _Prepared(create(setting.remedies, self._job, self))
        self._prepared = self._known[setting.key]
        self._job.graph_runners = self._prepared.graph_runners
        self.remedies = [remedy for remedy in self._prepared.remedies if remedy.problem is None]
        self.undo = {remedy: Patches() for remedy in self.remedies}
        if any(remedy.traces for remedy in self.remedies):
            self._compiling.enter_context(compat.own_compiling(lambda: self._job.script_compiles))
        for remedy in self.remedies:
            remedy.activate(self.undo[remedy])
        self._gather_operators()

    def replace_for_good(self, replacements: list[Replacement]) -> None:
        """Under every setting that is switched to afterwards."""
        self._lasting = replacements
        self.operators = self.lasting_operators = Operators(replacements)

    def drop(self, remedy: Remedy[Any]) -> None:
        if remedy in self.undo:
            self.remedies = [other for other in self.remedies if other is not remedy]
            self.undo.pop(remedy).close()
            self.renew_operators()
        self._tell(remedy.name, remedy.problem or "")

    def renew_operators(self) -> None:
        self._prepared.operators = None
        self._gather_operators()
        self._job.graph_runners.clear()

    def passed_over(self, remedy: Remedy[Any], reason: str) -> None:
        self._tell(remedy.name, reason)

    def fixed_decoding(self, model: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
        return next(filter(None, (remedy.fix_decoding(model, args, kwargs) for remedy in self.remedies)), None)

    def note_token(self, inputs: dict[str, Any]) -> None:
        for remedy in self.remedies:
            remedy.note_token(inputs)

    def finished(self, output: Any) -> Any:
        for remedy in self.remedies:
            output = remedy.finish(output)
        return output

    def forget_all_but(self, kept: list[Setting]) -> None:
        keys = {setting.key for setting in kept}
        self._known = {key: prepared for key, prepared in self._known.items() if key in keys}

    def _gather_operators(self) -> None:
        """The same functions serve each time, or a model that the script has compiled would be compiled again."""
        if self._prepared.operators is None:
            replacements = [each for remedy in self.remedies for each in remedy.replacements()]
            self._prepared.operators = Operators([*replacements, *self._lasting])
        self.operators = self._prepared.operators
