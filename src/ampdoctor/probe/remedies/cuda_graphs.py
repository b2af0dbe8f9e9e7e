from __future__ import annotations

from functools import partial
from operator import attrgetter
from typing import Any

import torch

from .. import private
from ..channel import is_distributed
from ..graphs import Refused
from ..graphs.candidate import Candidate
from ..noise import are_samples_fixed
from ..patching import Function, Patches
from . import Remedy

ABOUT = {
    "title": "CUDA graphs",
    "does": "Records the model's forward and backward kernels once, and replays each with one launch. A call with "
    "other shapes or arguments, such as a last short batch, runs as usual.",
    "applies": "The step is launch-bound, its shapes repeat, and the model has no hooks, keeps no state in Python "
    "and does not synchronise.",
    "numbers": "The same kernels, and so the same numbers.",
    "options": {},
}

# Each graph keeps its activations for good.
_MOST_GRAPHS = 4
_MOST_SIGNATURES = 64
_CONSTANTS = (type(None), bool, int, float, str, torch.dtype, torch.device)
_IS_TRAINING, _LEARNS = attrgetter("training"), attrgetter("requires_grad")


class Implementation(Remedy):
    order = 20

    def set_up(self) -> None:
        self._candidates: dict[Any, Candidate] = {}
        self._parts: dict[int, list[torch.nn.Module]] = {}
        self._weights: dict[int, list[torch.Tensor]] = {}

    def activate(self, undo: Patches) -> None:
        # Handing a backward pass to the device's thread, and back, takes longer than its replay.
        undo.enter_context(torch.autograd.set_multithreading_enabled(False))

    def wrap(self, model: torch.nn.Module, call: Function) -> Function:
        if self.job.device != "cuda" or is_distributed():
            self.problem = "CUDA graphs are tried on single-process CUDA jobs only"
        elif id(model) not in self._parts and any(any(private.hook_tables(part)) for part in model.modules()):
            self.problem = "the model has hooks, which a replay would not call"
        return call if self.problem else partial(self._call, model, call)

    def _call(self, model: torch.nn.Module, call: Function, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = private.flatten((args, kwargs))
        signature = self._signature(model, leaves, structure)
        candidate = self._candidates.get(signature)
        if candidate is None:
            graphs = sum(known.is_captured for known in self._candidates.values())
            if signature is None or graphs >= _MOST_GRAPHS or len(self._candidates) >= _MOST_SIGNATURES:
                if not graphs:
                    self.problem = "the model's arguments keep changing, or are not tensors on the GPU"
                return call(*args, **kwargs)
            candidate = self._candidates[signature] = Candidate(model, structure, self.job)
        try:
            return candidate.call(call, leaves)
        except Refused as refusal:
            self.problem = str(refusal)
            return call(*args, **kwargs)

    def _signature(self, model: torch.nn.Module, leaves: list[Any], structure: Any) -> Any:
        """Everything that a replay would freeze. None for a call that cannot be recorded."""
        described: list[Any] = []
        for leaf in leaves:
            if isinstance(leaf, torch.Tensor) and leaf.is_cuda and leaf.layout == torch.strided:
                described.append((leaf.shape, leaf.dtype, leaf.requires_grad))
            elif isinstance(leaf, _CONSTANTS):
                described.append(leaf)
            else:
                return None
        if id(model) not in self._parts:
            self._parts[id(model)], self._weights[id(model)] = list(model.modules()), list(model.parameters())
        weights = self._weights[id(model)]
        return (
            id(model),
            tuple(described),
            repr(structure),
            tuple(map(_IS_TRAINING, self._parts[id(model)])),
            tuple(map(_LEARNS, weights)),
            tuple(map(torch.Tensor.data_ptr, weights)),
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            private.autocast_dtype("cuda"),
            are_samples_fixed(),
        )
