"""Notes where the step calls its models, and by which names, for edits of those lines."""

from __future__ import annotations

from dataclasses import replace
from types import CodeType, FrameType

import torch

from .. import wire
from ..core.frames import site_of, user_frames
from .job import Job
from .models import Model, unwrapped

_MOST_CALLS = 16


class CallSites:
    def __init__(self, job: Job) -> None:
        self._job = job
        self._calls: dict[tuple[wire.Site, int], tuple[wire.ModelCall, Model]] = {}
        self._first_code: CodeType | None = None

    def note(self, model: Model, module: torch.nn.Module) -> None:
        frame = next(user_frames(), None)
        if frame is None or (site_of(frame), model.number) in self._calls or len(self._calls) >= _MOST_CALLS:
            return
        self._first_code = self._first_code or frame.f_code
        autocasting, device = self._job.precision.autocasting, self._job.device
        call = wire.ModelCall(
            site_of(frame),
            name_of(module, frame),
            beside_first=frame.f_code is self._first_code,
            is_torchs=type(unwrapped(module)).__module__.startswith("torch.nn."),
            sets_autocast=autocasting.is_turned_off(device) or autocasting.requested(device) is not None,
        )
        self._calls[call.site, model.number] = call, model

    def calls(self) -> list[wire.ModelCall]:
        return [replace(call, returns_fp32=model.returns_fp32) for call, model in self._calls.values()]


def name_of(module: object, frame: FrameType) -> str | None:
    scope = {**frame.f_globals, **frame.f_locals}
    owner = getattr(scope.pop("self", None), "__dict__", {})
    members = {f"self.{name}": value for name, value in {**owner, **owner.get("_modules", {})}.items()}
    return next((name for name, value in {**scope, **members}.items() if value is module), None)
