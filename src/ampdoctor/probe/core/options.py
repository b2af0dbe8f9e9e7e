"""Notes the script's own options that may choose its precision, its loader workers or its batch size."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any

from ..wire import Option, OptionKind
from .frames import locals_of, user_frames
from .imports import when_imported
from .patching import Function, Patches

# No other option is ever recorded: arguments hold secrets.
_TELLING = re.compile(r"precision|dtype|amp(?![a-z])|fp16|bf16|half|workers|batch_?size", re.IGNORECASE)
_DEEPEST = 4

_flags: dict[str, Option] = {}


def watch() -> None:
    def parse(original: Function, parser: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(parser, *args, **kwargs)
        for action in parser._actions:
            value = getattr(result[0], action.dest, None)
            if action.option_strings and _TELLING.search(action.dest) and type(value) in (str, int, bool):
                is_switch = action.nargs == 0
                given = [flag for flag in action.option_strings if flag in sys.argv] if is_switch else []
                flag = given[0] if given else max(action.option_strings, key=len)
                choices = [str(choice) for choice in action.choices or ()]
                kind: OptionKind = "flag" if not is_switch else "given switch" if given else "switch"
                _flags[flag] = Option(kind, flag, str(value), choices)
        return result

    when_imported("argparse", lambda module: Patches().wrap(module.ArgumentParser, "parse_known_args", parse))


def seen() -> list[Option]:
    return [*_flags.values(), *_hydra_keys()]


def _hydra_keys() -> Iterator[Option]:
    omegaconf = sys.modules.get("omegaconf")
    if omegaconf is None or "hydra" not in sys.modules:
        return
    for frame in reversed(list(user_frames())):
        for value in locals_of(frame).values():
            if type(value) is omegaconf.DictConfig and value._get_parent() is None:
                yield from _keys(omegaconf.OmegaConf.to_container(value), "")
                return


def _keys(table: dict[Any, Any], prefix: str) -> Iterator[Option]:
    for key, value in table.items():
        if isinstance(value, dict) and prefix.count(".") < _DEEPEST:
            yield from _keys(value, f"{prefix}{key}.")
        elif _TELLING.search(str(key)) and type(value) in (str, int, bool):
            yield Option("override", f"{prefix}{key}", str(value), [])
