"""The recipe file: a setting in TOML."""

import dataclasses
import sys
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ampdoctor.changes import options_of, specs_of
from ampdoctor.errors import BadInput
from ampdoctor.probe import wire
from ampdoctor.record.environment import Environment
from ampdoctor.record.results import Tuning
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Precision, RemedyUse, Setting
from ampdoctor.remedies import catalog
from ampdoctor.remedies.spec import Scope
from ampdoctor.text import text_of

FORMAT = 1
_LARGEST_BYTES = 1 << 20
_HEADER = "# A recipe from `ampdoctor tune`. Run your job with it: ampdoctor apply THIS_FILE train.py\n"


class TunedOn(Struct, forbid_unknown_fields=True, omit_defaults=True):
    kind: Literal["", "cuda", "rocm", "mps", "tpu", "cpu"] = ""
    name: str = ""
    torch: str = ""
    speedup: float = 1.0


class Recipe(Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: int
    precision: Precision
    framework: Literal["torch", "jax", "keras"] = "torch"
    thread: str | None = None
    allow: list[str] = []
    unset: list[str] = []
    env: dict[str, str] = {}
    remedies: dict[str, dict[str, Any]] = {}
    tuned_on: TunedOn | None = None

    def setting(self) -> Setting:
        remedies = [RemedyUse(name, options) for name, options in self.remedies.items()]
        return Setting(self.precision, remedies, {**dict.fromkeys(self.unset), **self.env})

    def left_out(self) -> dict[str, str]:
        """The remedies that are unsafe in any real job, each with a sentence for the user."""
        reasons = {}
        for name, spec in zip(self.remedies, specs_of(self.setting()), strict=True):
            if spec.scope is Scope.SOURCE:
                reasons[name] = (
                    f"{name} is left out of the recipe: it is only safe as an edit. `ampdoctor run` shows it."
                )
            # In a recipe written by hand, the choice is the user's own.
            elif spec.allowance and self.tuned_on and spec.allowance not in self.allow:
                reasons[name] = (
                    f"{name} is left out of the recipe, since it changes results. To use it, add the line "
                    f'allow = ["{spec.allowance}"] at the top.'
                )
        return reasons

    def warn_of_left_out(self) -> None:
        for message in self.left_out().values():
            print(f"ampdoctor: {message}", file=sys.stderr, flush=True)

    def for_probe(self, unapplied_mark: str | None = None) -> wire.RecipePlan:
        remedies = [wire.RemedyUse(*use) for use in self.remedies.items() if use[0] not in self.left_out()]
        unset, device = [name for name in self.unset if name not in self.env], self.tuned_on or TunedOn()
        setting = wire.Setting(self.precision, remedies, in_recipe=True)
        return wire.RecipePlan(setting, unset, device.kind, device.name, unapplied_mark, self.framework, self.thread)


def recipe_text(tuning: Tuning, environment: Environment, script: Script) -> bytes:
    setting, device = tuning.setting, environment.device
    kind, name = ("", "") if device is None else (device.kind, device.name)
    fields = {
        "format": FORMAT,
        "precision": setting.precision,
        "framework": script.family,
        "thread": script.thread,
        "allow": tuning.allowed,
        "unset": [name for name, value in setting.env.items() if value is None],
        "env": {name: value for name, value in setting.env.items() if value is not None},
        "remedies": {use.name: use.options for use in setting.remedies},
        "tuned_on": {
            "kind": kind,
            "name": name,
            "torch": environment.versions.get("torch", ""),
            "speedup": round(tuning.speedup or 1.0, 2),
        },
    }
    return _HEADER.encode() + msgspec.toml.encode(msgspec.convert(fields, Recipe))


def read_recipe(path: Path) -> Recipe:
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise BadInput(f"{path} is over 1 MB, the limit for a recipe. Pass the file that `ampdoctor tune` wrote.")
        fields = msgspec.toml.decode(text_of(path.read_bytes()))
        if isinstance(fields.get("format"), int) and fields["format"] > FORMAT:
            raise BadInput(
                f"{path} has format {fields['format']}, and this ampdoctor reads up to {FORMAT}. Upgrade ampdoctor."
            )
        recipe = msgspec.convert(fields, Recipe)
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}. Make a recipe with `ampdoctor tune`.") from error
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not a valid recipe: {error}. Correct it, or run `ampdoctor tune` again.") from error
    for name, options in recipe.remedies.items():
        _check_remedy(path, name, options)
        if recipe.framework not in catalog()[name].frameworks and catalog()[name].scope is not Scope.SOURCE:
            raise BadInput(f"{path}: {name} is not written for {recipe.framework}. Remove it.")
    return recipe


def _check_remedy(path: Path, name: str, options: dict[str, Any]) -> None:
    if name not in catalog():
        usable = [known for known, spec in catalog().items() if spec.scope is not Scope.SOURCE]
        raise BadInput(f"{path}: there is no remedy {name!r}. {_suggest(name, usable)}")
    known = [field.name for field in dataclasses.fields(catalog()[name].options)]
    for option, value in options.items():
        if option not in known:
            raise BadInput(f"{path}: remedies.{name} has no option {option!r}. {_suggest(option, known)}")
        try:
            options_of(RemedyUse(name, {option: value}))
        except msgspec.ValidationError as error:
            raise BadInput(f"{path}: remedies.{name}.{option} has the wrong type or value. {error}.") from None


def _suggest(word: str, choices: list[str]) -> str:
    close = get_close_matches(word, choices, 1)
    return (
        f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}." if choices else "Remove it."
    )
