"""Times blocks of steps, with a synchronisation at each edge and none between."""

from __future__ import annotations

import math
import weakref
from collections.abc import Generator
from typing import Any

import torch

from . import devices, private
from .clocks import now
from .frames import Site, user_site
from .job import Job, setting_key
from .patching import Function
from .tensors import tensors_in

_MOST_SHAPES = 10_000
# The usual batch and the last one, of training and of validation.
_FEW_SHAPES = 4


class Meter:
    def __init__(self, job: Job) -> None:
        self.job = job
        self.disturbed = False  # the script did something in this block that is no part of a step
        self.in_foreign_call = self.in_loader = False
        self.foreign_calls = self._passes = 0
        self.loader: dict[str, Any] | None = None
        self._iterator: weakref.ref[Any] | None = None
        self._iterators: weakref.WeakSet[Any] = weakref.WeakSet()  # a step may draw from several
        self._loader_s = self._paused_s = 0.0
        self._paused_at: float | None = None
        self._timing = self._wants_shapes = False
        self._shapes: set[Any] = set()
        self._recent_shapes: set[Any] = set()
        self._shapes_by_setting: dict[str, set[Any]] = {}
        self._loader_sites: dict[int, Site | None] = {}  # by the id of the data set
        job.patches.wrap(torch.utils.data.DataLoader, "__init__", self._loader_made)

    def _loader_made(self, construct: Function, loader: Any, *args: Any, **kwargs: Any) -> None:
        construct(loader, *args, **kwargs)
        self._loader_sites.setdefault(id(loader.dataset), user_site())

    @property
    def interruptions(self) -> int:
        """Calls that are no part of the step, and new passes over a loader."""
        return self.foreign_calls + self._passes

    @property
    def shapes_seen(self) -> int:
        return len(self._shapes)

    def new_shapes_since(self, seen: int) -> int:
        """The very first shape is not new."""
        return self.shapes_seen - max(1, seen)

    def next_step(self) -> None:
        self._wants_shapes = len(self._shapes) < _MOST_SHAPES

    def note_shapes(self, inputs: Any) -> None:
        if self._wants_shapes:
            self._wants_shapes = False
            args, kwargs = inputs
            first = args[0] if args else None
            tensors = (first,) if type(first) is torch.Tensor and len(args) + len(kwargs) == 1 else tensors_in(inputs)
            shapes = tuple([tensor.shape for tensor in tensors if not tensor.is_nested])
            self._shapes.add(shapes)
            self._recent_shapes.add(shapes)

    def foreign(self, is_foreign: bool) -> None:
        """Stops the clock for calls that are not the step's, such as a validation pass."""
        self.in_foreign_call = is_foreign
        self.foreign_calls += is_foreign
        if not is_foreign:
            self._resume()
        elif self._timing and self._paused_at is None:
            devices.synchronize(self.job.device, self.job.device_index)
            self._paused_at = now()

    def fetch(self, fetch: Function, iterator: Any) -> Any:
        if self._iterator is None or self._iterator() is not iterator:
            self.job.registry.latest_iterator = self._iterator = weakref.ref(iterator)
            self._passes += iterator not in self._iterators
            self._iterators.add(iterator)
            site: Site | None = user_site()
            made_at = self._loader_sites.get(id(private.dataset_of(iterator)))
            self.loader = self.loader or {"workers": private.loader_workers(iterator), "site": site, "made_at": made_at}
        begin, self.in_loader = now(), True
        try:
            return fetch(iterator)
        finally:
            self.in_loader = False
            if self._paused_at is None:
                self._loader_s += now() - begin

    def time_block(self, steps: int) -> Generator[None, None, dict[str, Any]]:
        job = self.job
        devices.synchronize(job.device, job.device_index)
        scale, skipped, shapes = job.precision.scaling.scale(), job.precision.scaling.skipped, self.shapes_seen
        queued, memory = self._ready_batches(), devices.memory_in_use(job.device, job.device_index)
        devices.reset_peak_memory(job.device, job.device_index)
        self._loader_s = self._paused_s = 0.0
        self._recent_shapes.clear()
        self._timing = True
        begin = now()
        for _ in range(steps):
            yield
        self._resume()
        devices.synchronize(job.device, job.device_index)
        seconds = now() - begin - self._paused_s
        self._timing = False
        disturbed, self.disturbed = self._met_rare_shape() or self.disturbed, False
        shadowed = job.precision.recasting.shadowed_bytes()
        return {
            "seconds": seconds,
            "loader_seconds": self._loader_s,
            "peak_bytes": devices.peak_memory(job.device, job.device_index) - shadowed,
            "bytes_in_use": [memory, devices.memory_in_use(job.device, job.device_index)],
            "queued": [queued, self._ready_batches()],
            "skipped": max(
                job.precision.scaling.skipped - skipped, _halvings(scale, job.precision.scaling.scale(), steps)
            ),
            "new_shapes": self.new_shapes_since(shapes),
            "disturbed": disturbed,
            "profiling": private.is_profiling(),
            "weights_finite": self._weights_finite(),
            "problem": job.problem,
            "edit_obstacles": {each.name: each.edit_obstacle for each in job.remedies if each.edit_obstacle},
        }

    def _met_rare_shape(self) -> bool:
        """A setting plans, autotunes or compiles once for an epoch's short last batch, which is no part of a step."""
        if len(self._shapes) > _FEW_SHAPES:
            return False
        known = self._shapes_by_setting.setdefault(setting_key(self.job.setting), set())
        is_cold = bool(known) and not self._recent_shapes <= known
        known |= self._recent_shapes
        return is_cold

    def _resume(self) -> None:
        if self._paused_at is not None:
            devices.synchronize(self.job.device, self.job.device_index)
            self._paused_s += now() - self._paused_at
            self._paused_at = None

    def _ready_batches(self) -> int | None:
        iterator = self._iterator() if self._iterator else None
        return private.ready_batches(iterator) if iterator is not None else None

    def _weights_finite(self) -> bool:
        weights = [model.weight for model in self.job.registry.models() if model.weight is not None]
        plain = [weight.detach() for weight in weights if type(weight) is torch.nn.Parameter and not weight.is_meta]
        try:
            return not self.job.trains or all(bool(weight.sum(dtype=torch.float32).isfinite()) for weight in plain)
        except RuntimeError:  # a sharded weight whose storage is freed
            return True


def _halvings(before: float | None, after: float | None, steps: int) -> int:
    """A fused optimizer skips on the device, where only the falling scale shows it."""
    if before is None or after is None or after > before:
        return 0
    return steps if after == 0 else min(steps, round(math.log2(before / after)))
