"""Settings and changes, as the remedies' specifications see them."""

import math
from typing import Any

import msgspec

from ampdoctor.record.setting import AS_WRITTEN, Change, RemedyUse, Setting
from ampdoctor.remedies import catalog
from ampdoctor.remedies.spec import Fidelity, Spec


def specs_of(change: Change | Setting) -> list[Spec[Any]]:
    return [catalog()[use.name] for use in change.remedies]


def changes_results(change: Change | Setting) -> bool:
    return any(spec.fidelity is Fidelity.CHANGES for spec in specs_of(change))


def options_of(use: RemedyUse) -> Any:
    return msgspec.convert(use.options, catalog()[use.name].options)


def describe(change: Change | Setting) -> str:
    parts = [change.precision] if change.precision and change.precision != AS_WRITTEN else []
    parts += [_describe_use(use) for use in change.remedies]
    parts += [f"{name} unset" if value is None else f"{name}={value}" for name, value in change.env.items()]
    parts += [edit.summary for edit in change.edits]
    parts += [" ".join(change.args)] if change.args else []
    return " + ".join(parts) or AS_WRITTEN


def _describe_use(use: RemedyUse) -> str:
    if use.name in catalog() and (label := catalog()[use.name].label):
        return label(options_of(use))
    title = catalog()[use.name].title if use.name in catalog() else use.name
    options = [
        ", ".join(value) if isinstance(value, list) else f"{name}={value}" for name, value in use.options.items()
    ]
    return f"{title} ({', '.join(options)})" if options else title


def is_written_for(change: Change | Setting, framework: str) -> bool:
    return all(framework in spec.frameworks for spec in specs_of(change))


def work_of(change: Change | Setting) -> int:
    """How many of the script's own steps one step is meant to stand for."""
    return math.prod(catalog()[use.name].work(options_of(use)) for use in change.remedies)
