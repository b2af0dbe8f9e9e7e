"""The user's command, and the environment that attaches the probe to it."""

import os
import shutil
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from ampdoctor.errors import BadInput
from ampdoctor.notebooks import is_notebook, script_of
from ampdoctor.process.attaching import BOOT, PLAN_VARIABLE, through_wrappers

_FRAMEWORKS = ("torch", "jax", "tensorflow", "mxnet")


@dataclass(frozen=True)
class Target:
    command: list[str]
    shown: list[str]  # as the user typed it
    env: dict[str, str | None] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)  # by real path: the script to run in place of a notebook

    @property
    def is_wrapped(self) -> bool:
        """The user's own command starts Python, in a way that may keep the probe out."""
        return self.shown[:1] == ["--"]

    def environment(self, plan: Path | str, changes: Mapping[str, str | None]) -> dict[str, str]:
        merged = {**os.environ, **self.env, **changes}
        search = [str(BOOT), *filter(None, [merged.get("PYTHONPATH")])]
        merged |= {"PYTHONPATH": os.pathsep.join(search), PLAN_VARIABLE: str(plan)}
        environment = {name: value for name, value in merged.items() if value is not None}
        return environment | (through_wrappers(environment) if self.is_wrapped else {})


def target_of(words: list[str], python: str | None = None, env: dict[str, str | None] | None = None) -> Target:
    """`words` is `script.py args`, `-m module args` or `-- command args`."""
    if not words or words in (["--"], ["-m"]):
        raise BadInput(
            "Nothing to run. Give a script (train.py), a module (-m package) or a command (-- torchrun ...)."
        )
    if words[0] == "--":
        command = words[1:]
        if command[0].endswith(".py") and not os.access(command[0], os.X_OK):
            return target_of(command, python, env)
        # Tools such as torchrun come from the chosen interpreter's environment first.
        folders = [os.path.dirname(interpreter(python))] if python else []
        folders += [os.environ.get("PATH", ""), os.path.dirname(sys.executable)]
        program = shutil.which(command[0], path=os.pathsep.join(folders))
        if program is None:
            raise BadInput(
                f"There is no command {command[0]!r} on PATH. Activate its environment, or give its full path."
            )
        return Target([program, *command[1:]], words, env or {})
    if words[0] != "-m" and not os.path.exists(words[0]):
        hint = f"For a command, write `-- {words[0]} ...`." if shutil.which(words[0]) else "Check the path."
        raise BadInput(f"There is no script {words[0]!r} in {os.getcwd()}. {hint}")
    sources = {os.path.realpath(words[0]): script_of(words[0])} if is_notebook(words[0]) else {}
    return Target([interpreter(python), *words], words, env or {}, sources)


def interpreter(python: str | None) -> str:
    """By default that of the active environment. With none active, our own if it has a framework, or else PATH's."""
    if python is None:
        on_path = shutil.which("python") or shutil.which("python3")
        active = [os.environ.get(name) for name in ("VIRTUAL_ENV", "CONDA_PREFIX")]
        # conda's base environment is active in every shell, whatever the user meant.
        is_chosen = bool(active[0]) or os.environ.get("CONDA_DEFAULT_ENV", "base") != "base"
        is_active = is_chosen and any(folder and on_path and on_path.startswith(folder + os.sep) for folder in active)
        return on_path if on_path and (is_active or not any(map(find_spec, _FRAMEWORKS))) else sys.executable
    found = shutil.which(python) or shutil.which(os.path.join(python, "bin", "python"))
    if found is None:
        raise BadInput(
            f"There is no interpreter {python!r}. Give --python a Python executable or a virtual environment."
        )
    return os.path.abspath(found)


def has_module(python: str, name: str) -> bool:
    code = f"import importlib.util, sys; sys.exit(importlib.util.find_spec({name!r}) is None)"
    return subprocess.run([python, "-c", code], capture_output=True, check=False).returncode == 0
