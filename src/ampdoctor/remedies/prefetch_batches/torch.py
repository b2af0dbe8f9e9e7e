from __future__ import annotations

import weakref
from functools import partial
from typing import Any

import torch

from ...probe.core.patching import ByIdentity, Function, Patches
from ...probe.torch import compat
from ...probe.torch.job import Job
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.tensors import is_plain, tensors_in, those_of_class
from ..spec import NoOptions
from .uploads import Upload, gpu_named

# A smaller copy takes less time than the calls that would hide it.
SMALLEST_BYTES = 2**20
_MOVES = {torch.Tensor.to: "to", torch.Tensor.cuda: "cuda"}
_ONLY_LOOK = {getattr(torch.Tensor, name) for name in ("size", "dim", "numel", "__len__", "shape", "dtype", "device")}


class Fresh(torch.Tensor):
    """A batch's tensor until its first use, which shows that nothing has changed it since it was copied."""

    moved_by: Function

    @classmethod
    def __torch_function__(cls, func: Function, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunctionSubclass():
            if func in _ONLY_LOOK or getattr(func, "__self__", None) in _ONLY_LOOK:
                return func(*args, **kwargs)
            move = args[0].moved_by if func in _MOVES and type(args[0]) is Fresh else None
            for tensor in those_of_class(Fresh, tensors_in((args, kwargs)), func):
                _settle(tensor)
        return move(func, *args, **kwargs) if move else func(*args, **kwargs)


def _settle(tensor: torch.Tensor | None) -> None:
    if type(tensor) is Fresh:
        del tensor.moved_by
        tensor.__class__ = torch.Tensor  # type: ignore[assignment]


def _large(batch: Any) -> list[torch.Tensor]:
    tensors = [each for each in tensors_in(batch) if type(each) is torch.Tensor and each.is_cpu and is_plain(each)]
    return [each for each in tensors if each.numel() * each.element_size() >= SMALLEST_BYTES and not each.requires_grad]


def _kind(tensor: torch.Tensor) -> Any:
    return tensor.dtype, tensor.dim()


class Implementation(Remedy[NoOptions]):
    order, acts_on_calls = 30, False

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        return Obstacles(None if job.registry.latest_iterator() is not None else "the script has no DataLoader")

    def set_up(self) -> None:
        self._ahead: ByIdentity[Upload] = ByIdentity()
        self._handed: list[weakref.ref[torch.Tensor]] = []
        self._targets: dict[Any, torch.device] = {}  # where the script moved each kind of tensor of the latest batch

    def activate(self, undo: Patches) -> None:
        undo.callback(self._ahead.clear)
        undo.callback(self._settle_handed)

    def before_call(self, model: torch.nn.Module, undo: Patches) -> None:
        self._settle_handed()  # a tracer must meet only ordinary tensors

    def wrap_loader(self, fetch: Function) -> Function:
        return partial(self._fetch, fetch)

    def _fetch(self, fetch: Function, iterator: Any) -> Any:
        batch = fetch(iterator)
        if not compat.has_workers(iterator):
            return batch
        self._settle_handed()
        for tensor in _large(batch):
            upload = self._ahead.get(tensor)
            self._ahead.discard(tensor)
            vars(tensor)["moved_by"], tensor.__class__ = partial(self._move, upload), Fresh
            self._handed.append(weakref.ref(tensor))
        targets, self._targets = self._targets, {}
        try:
            for tensor in _large(compat.pinned_next_batch(iterator)):
                if _kind(tensor) in targets:
                    self._ahead[tensor] = Upload(tensor, targets[_kind(tensor)])
        except torch.cuda.OutOfMemoryError:
            self.step_aside("the GPU has no room for another batch")
        return batch

    def _settle_handed(self) -> None:
        """A tensor that the script never moves must not keep its copy."""
        while self._handed:
            _settle(self._handed.pop()())

    def _move(self, upload: Upload | None, move: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        device = gpu_named(_MOVES[move], args, kwargs)
        if device is None:
            return move(tensor, *args, **kwargs)
        self._targets[_kind(tensor)] = device
        upload = upload if upload and upload.device == device else Upload(tensor, device)
        return move(upload.result(blocks=not kwargs.get("non_blocking")), *args, **kwargs)
