"""The Python API. Import these names from `ampdoctor` itself."""

import io
import os
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import msgspec

from ampdoctor.errors import AmpdoctorError as AmpdoctorError
from ampdoctor.errors import BadInput
from ampdoctor.record import run as records

if TYPE_CHECKING:
    from ampdoctor.process.pool import Launcher
    from ampdoctor.process.target import Target

_Path = str | os.PathLike[str]


class Diagnosis:
    """The result of `diagnose`, `tune` or `load`. It prints as a report, and renders as one in Jupyter."""

    def __init__(self, record: records.Record) -> None:
        self._record = record

    @property
    def verdict(self) -> str:
        return self._record.verdict

    @property
    def speedup(self) -> float | None:
        """Of half precision over fp32, where both were timed."""
        subject = self._record.variant(self._record.subject)
        return subject.versus_fp32.speedup if subject and subject.versus_fp32 else None

    @property
    def step_ms(self) -> dict[str, float]:
        """By the name of each variant that could run."""
        return {variant.name: variant.step_ms for variant in self._record.variants if variant.step_ms is not None}

    @property
    def rules(self) -> list[str]:
        """The rule of each finding, most important first."""
        return [finding.rule for finding in self._record.findings]

    @property
    def recipe(self) -> str | None:
        """The file that `tune` wrote, for `apply`. None where nothing beat the step as written."""
        return self._record.recipe.path if self._record.recipe else None

    def to_dict(self) -> dict[str, Any]:
        """The record, as `--json` writes it."""
        return dict(msgspec.json.decode(msgspec.json.encode(self._record)))

    def save(self, path: _Path) -> None:
        records.save(self._record, Path(path))

    def __repr__(self) -> str:
        from rich.console import Console

        from ampdoctor.report import terminal

        text = io.StringIO()
        terminal.show(self._record, Console(file=text, width=120, force_jupyter=False, color_system=None))
        return text.getvalue().rstrip()

    def _repr_html_(self) -> str:
        from ampdoctor.report import html

        return html.render(self._record, with_source=True, fragment=True)


def load(path: _Path) -> Diagnosis:
    """Open a record that a command or `Diagnosis.save` wrote."""
    return Diagnosis(records.load(Path(path)))


def diagnose(work: Callable[..., object], inputs: object = None, *, budget: float | None = None) -> Diagnosis:
    """Time a step in every precision in this process, and explain the result.

    `work` is a function that runs one step, or a model to call on `inputs`: a tensor, a tuple of arguments or a
    dict of keyword arguments. A model in training mode also gets a backward pass. Afterwards weights, optimizer
    state, random state and torch's settings are as they were. `budget` is in seconds.
    """
    from ampdoctor.process.pool import Options, ProcessPool
    from ampdoctor.workflows import run

    with (
        _in_this_process(work, inputs) as (target, folder, launcher),
        ProcessPool(target, folder, Options(budget), launcher) as pool,
    ):
        return _finished(run.diagnose(pool))


def tune(
    work: Callable[..., object], inputs: object = None, *, budget: float = 300, recipe: _Path | None = None
) -> Diagnosis:
    """Find the fastest setting that keeps a step's numbers, and write it as a recipe for `apply`.

    `work` and `inputs` are as for `diagnose`, and everything is put back afterwards. The step has to use the same data
    in every run from one seed, or its numbers cannot be compared. The recipe goes to a free name like ampdoctor.toml,
    unless you give one.
    """
    from ampdoctor.process.pool import Options
    from ampdoctor.process.workspace import free_name
    from ampdoctor.workflows.tune import TuneOptions, tune_script

    wanted = TuneOptions(budget, Path(recipe) if recipe else free_name("ampdoctor", ".toml"), None, 0)
    with _in_this_process(work, inputs) as (target, folder, launcher):
        record = tune_script(target, folder, Options(), wanted, launcher)
    if record and record.recipe and record.recipe.path != str(wanted.recipe):
        record.recipe.path = None
    return _finished(record)


@contextmanager
def _in_this_process(work: Callable[..., object], inputs: object) -> Iterator[tuple["Target", Path, "Launcher"]]:
    from ampdoctor.probe.torch.local import as_step
    from ampdoctor.process.local import LocalLaunch
    from ampdoctor.process.target import Target

    if not callable(work):
        raise BadInput(f"ampdoctor takes a step function or a model, and was given a {type(work).__name__}.")
    args = () if inputs is None or isinstance(inputs, Mapping) else inputs if isinstance(inputs, tuple) else (inputs,)
    step = as_step(work, args, dict(inputs) if isinstance(inputs, Mapping) else {})
    target = Target([sys.executable], [getattr(work, "__name__", type(work).__name__)])
    with tempfile.TemporaryDirectory(prefix="ampdoctor-") as folder:
        yield target, Path(folder), partial(LocalLaunch, step, Path(folder))


def _finished(record: records.Record | None) -> Diagnosis:
    if record is None or record.interrupted:
        raise KeyboardInterrupt
    record.log = None
    return Diagnosis(record)


def apply(recipe: _Path) -> None:
    """Run the rest of this process under a recipe from `ampdoctor tune`. Call it before the first model call."""
    from ampdoctor.tuning.recipe import read_recipe

    loaded = read_recipe(Path(recipe))
    if loaded.framework != "torch":
        raise BadInput(
            f"{recipe} is for {loaded.framework}, and must be in force before that is imported. "
            f"Start the script with `ampdoctor apply {recipe} SCRIPT`."
        )
    from ampdoctor.probe.torch.applying import apply_recipe

    loaded.warn_of_left_out()
    for name, value in loaded.setting().env.items():
        os.environ.pop(name, None) if value is None else os.environ.update({name: value})
    apply_recipe(loaded.for_probe())
