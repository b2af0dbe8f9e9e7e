"""The recipe file: a setting in TOML."""

import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from ampdoctor.errors import BadInput
from ampdoctor.record.environment import Environment
from ampdoctor.record.setting import Precision, RemedyUse, Setting
from ampdoctor.remedies import catalog, moves_to_gpu

FORMAT = 1
_LARGEST_BYTES = 1 << 20
_TYPES: dict[str, Any] = {"bool": bool, "int": int, "str": str, "list": list[str]}
_HEADER = "# A recipe from `ampdoctor tune`. Run your job with it: ampdoctor apply THIS_FILE train.py\n"


class TunedOn(Struct, forbid_unknown_fields=True):
    kind: Literal["", "cuda", "rocm", "mps", "cpu"] = ""
    name: str = ""
    torch: str = ""
    speedup: float = 1.0


class Recipe(Struct, forbid_unknown_fields=True, omit_defaults=True):
    format: int
    precision: Precision
    unset: list[str] = []
    env: dict[str, str] = {}
    remedies: dict[str, dict[str, Any]] = {}
    tuned_on: TunedOn | None = None

    def setting(self) -> Setting:
        remedies = [RemedyUse(name, options) for name, options in self.remedies.items()]
        return Setting(self.precision, remedies, {**dict.fromkeys(self.unset), **self.env})

    def for_probe(self) -> dict[str, Any]:
        setting = {"precision": self.precision, "remedies": self.setting().remedies}
        unset = [name for name in self.unset if name not in self.env]
        return dict(msgspec.to_builtins({"setting": setting, "unset": unset, "device": self.tuned_on or TunedOn()}))


def recipe_text(setting: Setting, environment: Environment, speedup: float) -> bytes:
    device = environment.device
    moved = moves_to_gpu(setting)
    kind, name = ("", "") if device is None or moved else (device.kind, device.name)
    fields = {
        "format": FORMAT,
        "precision": setting.precision,
        "unset": [name for name, value in setting.env.items() if value is None],
        "env": {name: value for name, value in setting.env.items() if value is not None},
        "remedies": {use.name: use.options for use in setting.remedies},
        "tuned_on": {
            "kind": kind,
            "name": name,
            "torch": environment.versions.get("torch", ""),
            "speedup": round(speedup, 2),
        },
    }
    return _HEADER.encode() + msgspec.toml.encode(msgspec.convert(fields, Recipe))


def read_recipe(path: Path) -> Recipe:
    try:
        if path.stat().st_size > _LARGEST_BYTES:
            raise BadInput(f"{path} is over 1 MB, the limit for a recipe. Pass the file that `ampdoctor tune` wrote.")
        raw = path.read_bytes()
        fields = msgspec.toml.decode(raw.decode(json.detect_encoding(raw)).replace("\r\n", "\n").replace("\r", "\n"))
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
    return recipe


def _check_remedy(path: Path, name: str, options: dict[str, Any]) -> None:
    known = {known: about for known, about in catalog().items() if not about.proof_only}
    if name not in known:
        raise BadInput(f"{path}: there is no remedy {name!r}. {_suggest(name, list(known))}")
    for option, value in options.items():
        if option not in known[name].options:
            raise BadInput(
                f"{path}: remedies.{name} has no option {option!r}. {_suggest(option, list(known[name].options))}"
            )
        try:
            msgspec.convert(value, _TYPES[known[name].options[option]])
        except msgspec.ValidationError as error:
            raise BadInput(f"{path}: remedies.{name}.{option} has the wrong type. {error}.") from None


def _suggest(word: str, choices: list[str]) -> str:
    close = get_close_matches(word, choices, 1)
    return (
        f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices)}." if choices else "Remove it."
    )
