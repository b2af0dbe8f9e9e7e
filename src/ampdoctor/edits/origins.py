"""Follows the script's precision, loader workers and batch size back to the options or code that choose them."""

import ast
import contextlib
import re
from collections.abc import Iterator

from ampdoctor.edits.draft import Draft, NoEdit, is_literal, keyword
from ampdoctor.frameworks.options import names_precision, precision_in
from ampdoctor.probe.wire import Option
from ampdoctor.record.script import Origin, Script

_PRECISION = re.compile(r"precision|dtype|amp(?![a-z])|fp16|bf16|half", re.IGNORECASE)
_NOT_THE_STEPS = re.compile(r"eval|val(?![a-z])|valid|test|matmul|save|quant", re.IGNORECASE)
_CHOOSERS = {"Trainer": "precision", "Fabric": "precision", "Accelerator": "mixed_precision"}


def origins_of(script: Script, options: list[Option]) -> dict[str, list[Origin]]:
    """An option counts only if its name and its value both fit what the script was seen to do."""
    own = [
        Origin(each.kind, each.name, each.value, None, each.choices)
        for each in options
        if not _NOT_THE_STEPS.search(each.name)
    ]
    precision = [each for each in own if _PRECISION.search(each.name) and _fits(each, script.half or "fp32")]
    found = {"precision": precision + list(_precision_in_code(script))}
    if loader := script.loader:
        for setting, pattern, argument, value in (
            ("workers", "workers", "num_workers", loader.workers),
            ("batch_size", "batch.?size", "batch_size", loader.batch_size),
        ):
            named = [each for each in own if re.search(pattern, each.name, re.IGNORECASE) and each.value == str(value)]
            found[setting] = named[:1] or list(_loader_argument(script, argument))
    return {setting: origins for setting, origins in found.items() if origins}


def _fits(option: Origin, precision: str) -> bool:
    if option.value not in ("True", "False"):
        return precision_in(option.value) == precision
    is_on = option.kind == "given switch" or option.value == "True"
    named = names_precision(option.name)
    return (named in (None, precision) and precision != "fp32") if is_on else named not in (None, precision)


def _precision_in_code(script: Script) -> Iterator[Origin]:
    for file in script.files:
        with contextlib.suppress(NoEdit):
            draft = Draft(file)
            for call in draft.calls("from_pretrained", "from_config") if script.casts_weights else ():
                if name := next((each.arg for each in call.keywords if each.arg in ("dtype", "torch_dtype")), None):
                    yield Origin(
                        "loading", f"{ast.unparse(call.func).rpartition('.')[2]}({name}=", site=(file, call.lineno)
                    )
            for name, argument in _CHOOSERS.items():
                yield from _keys(draft, draft.calls(name), argument)


def _loader_argument(script: Script, argument: str) -> Iterator[Origin]:
    if script.loader and script.loader.made_at:
        with contextlib.suppress(NoEdit):
            draft = Draft(script.loader.made_at[0])
            yield from _keys(draft, draft.calls(line=script.loader.made_at[1]), argument)


def _keys(draft: Draft, calls: list[ast.Call], argument: str) -> Iterator[Origin]:
    for value in filter(None, (keyword(call, argument) for call in calls)):
        if not is_literal(value):
            yield Origin("key", ast.unparse(value), site=(draft.file, value.lineno))
