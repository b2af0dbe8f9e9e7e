"""Notes where the step calls its models, and by which names, for edits of those lines."""

from __future__ import annotations

import ast
import linecache
from dataclasses import replace
from functools import cache
from types import CodeType, FrameType

import torch

from .. import wire
from ..core.frames import site_of, user_frames, variables_of
from .job import Job
from .models import Model, unwrapped

_MOST_CALLS = 16


class CallSites:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._calls: dict[tuple[wire.Site, int], tuple[wire.ModelCall, Model]] = {}
        self._loop_code: CodeType | None = None
        self.loop_site: wire.Site | None = None

    def note(self, model: Model, module: torch.nn.Module) -> None:
        frames = list(user_frames())
        if not frames or (site_of(frames[0]), model.number) in self._calls or len(self._calls) >= _MOST_CALLS:
            return
        # A trainer's loop lies in its library.
        frame, looping = frames[0], next(filter(_is_in_loop, frames), frames[-1])
        self._loop_code, self.loop_site = self._loop_code or looping.f_code, self.loop_site or site_of(looping)
        autocasting, device = self._job.precision.autocasting, self._job.device
        call = wire.ModelCall(
            site_of(frame),
            name_of(module, frame),
            name_at_loop=name_of(module, looping) if looping.f_code is self._loop_code else None,
            is_torchs=type(unwrapped(module)).__module__.startswith("torch.nn."),
            sets_autocast=autocasting.is_turned_off(device) or autocasting.requested(device) is not None,
        )
        self._calls[call.site, model.number] = call, model

    def calls(self) -> list[wire.ModelCall]:
        return [replace(call, returns_fp32=model.returns_fp32) for call, model in self._calls.values()]


def name_of(module: object, frame: FrameType) -> str | None:
    scope = variables_of(frame)
    owner = getattr(scope.pop("self", None), "__dict__", {})
    members = {f"self.{name}": value for name, value in {**owner, **owner.get("_modules", {})}.items()}
    return next((name for name, value in {**scope, **members}.items() if value is module), None)


def _is_in_loop(frame: FrameType) -> bool:
    code, line = frame.f_code, frame.f_lineno
    return any(code.co_firstlineno <= first <= line <= last for first, last in _loops_in(code.co_filename))


@cache
def _loops_in(file: str) -> list[tuple[int, int]]:
    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except SyntaxError:
        return []
    return [(node.lineno, node.end_lineno or 0) for node in ast.walk(tree) if isinstance(node, (ast.For, ast.While))]
