"""A loss scale for a script that has none, which exists only inside each backward pass.

The gradients are computed from the scaled loss, unscaled, and only then handed to autograd's accumulators. So
`.grad`, hooks on weights, DDP and every optimizer get true gradients, and ranks need not agree on a scale.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..core.patching import Function, Patches
from . import compat
from .gradients import leaves_of, nodes_behind

# The scale brings the largest norm of a gradient near this, which leaves 64 times as much below fp16's limit.
_TARGET_NORM = 1024.0
_FIRST_SCALE, _LARGEST_SCALE, _LARGEST_FOR_HALF_LOSS = 1024.0, 2.0**60, 2.0**15
_SMALLEST_SCALE = 2.0**-60  # fp32 must hold its reciprocal, however long the gradients stay broken
_PEAK_DECAY = 0.98
# A new kind of graph is kept for this many passes, which can then be repeated with another scale.
_CAREFUL_PASSES, _MOST_TRIES, _JUMP = 3, 6, 2.0**8
_MOST_KINDS = 256


class Unscalable(Exception):
    """Some code of the script's would see a scaled gradient."""


class _Scale:
    def __init__(self) -> None:
        self.value, self.careful = _FIRST_SCALE, _CAREFUL_PASSES
        self._peak, self._target = 0.0, _TARGET_NORM

    def follow(self, norm: float) -> None:
        self._peak = max(norm, _PEAK_DECAY * self._peak)
        if self._peak:
            self.value = min(_LARGEST_SCALE, 2.0 ** math.floor(math.log2(self._target / self._peak)))

    def back_off(self) -> None:
        if self._peak:
            self._target = max(1.0, self._target / 4)
        self.value, self.careful = max(_SMALLEST_SCALE, self.value / _JUMP), _CAREFUL_PASSES


class AddedScale:
    def __init__(self, grad: Function, overflowed: Callable[[], None]) -> None:
        self._grad, self._overflowed = grad, overflowed
        self._scales: dict[int, _Scale] = {}  # by the size of the graph, which tells a script's losses apart
        self._is_watched = False

    def notice_hooks(self, patches: Patches) -> None:
        def on_tensor(register: Function, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            self._is_watched = self._is_watched or not tensor.is_leaf
            return register(tensor, *args, **kwargs)

        def on_module(register: Function, *args: Any, **kwargs: Any) -> Any:
            self._is_watched = True
            return register(*args, **kwargs)

        patches.wrap(torch.Tensor, "register_hook", on_tensor)
        patches.wrap(torch.Tensor, "retain_grad", on_tensor)
        patches.wrap(torch.nn.Module, "register_backward_hook", on_module)

    def check(self) -> None:
        if self._is_watched:
            raise Unscalable("the script looks at the gradient of an activation")

    def backward(
        self, backward: Function, losses: list[torch.Tensor], seeds: list[Any], retain: bool, only: list[torch.Tensor]
    ) -> None:
        if not all(tensor.is_leaf for tensor in only):
            raise Unscalable("the script asks for the gradient of an activation")
        leaves, gradients = self._gradients(losses, seeds, retain, only)
        leaves = [leaf for leaf, gradient in zip(leaves, gradients) if gradient is not None]
        # Autograd takes a gradient over without a copy only if nothing else refers to it.
        gradients[:] = [gradient for gradient in gradients if gradient is not None]
        if leaves:
            with torch.enable_grad():
                backward(_deliver(gradients, *leaves))

    def grad(
        self, outputs: list[torch.Tensor], seeds: list[Any], retain: bool, inputs: list[torch.Tensor]
    ) -> list[Any]:
        if not all(tensor.is_leaf and not compat.tensor_hooks(tensor) for tensor in inputs):
            raise Unscalable("the script asks for the gradient of an activation, or of a tensor with a hook")
        return self._gradients(outputs, seeds, retain, inputs)[1]

    def _gradients(
        self, outputs: list[torch.Tensor], seeds: list[Any], retain: bool, inputs: list[torch.Tensor]
    ) -> tuple[list[torch.Tensor], list[Any]]:
        self.check()
        nodes = nodes_behind(outputs)
        inputs = inputs or leaves_of(nodes)
        if not inputs or not all(output.grad_fn for output in outputs):
            raise Unscalable("a loss has no autograd graph")
        if len(self._scales) > _MOST_KINDS:
            self._scales.clear()
        scale = self._scales.setdefault(len(nodes), _Scale())
        can_repeat = _inspect(nodes, closely=scale.careful > 0) and scale.careful > 0
        scale.careful -= scale.careful > 0
        highest = _LARGEST_FOR_HALF_LOSS if any(each.dtype is torch.float16 for each in outputs) else _LARGEST_SCALE
        seeds = [torch.ones_like(output) if seed is None else seed for output, seed in zip(outputs, seeds)]
        with Patches() as silenced:
            for hooks in filter(None, map(compat.tensor_hooks, inputs)):
                silenced.callback(hooks.update, dict(hooks))
                hooks.clear()
            for tries_left in reversed(range(_MOST_TRIES if can_repeat else 1)):
                value = min(scale.value, highest)
                scaled = [seed * value for seed in seeds]
                found = self._grad(outputs, inputs, scaled, retain_graph=retain or can_repeat, allow_unused=True)
                gradients, norm = _unscaled(found, value)
                if not math.isfinite(norm):
                    scale.back_off()
                    highest = value / 2
                    continue
                scale.follow(norm)
                if norm * value >= 1 or not tries_left or 2 * value > highest:
                    return inputs, gradients
                # Where all have vanished, they give no hint of how far to go.
                scale.value = max(scale.value, value * _JUMP) if not norm else scale.value
        # As under a GradScaler, this batch teaches nothing.
        self._overflowed()
        return inputs, [gradient if gradient is None else torch.zeros_like(gradient) for gradient in gradients]


def _inspect(nodes: list[Any], closely: bool) -> bool:
    """Only torch's own backward functions are known to be linear. Tells whether the graph may be run twice."""
    can_repeat = True
    for kind in set(map(type, nodes)):
        function = getattr(kind, "_forward_cls", None)
        if function is not None and function.__module__.startswith("torch._functorch"):
            can_repeat = False  # the script's own compiled code, which may reuse its saved tensors
        elif function is not None and not getattr(function, "is_linear", False):
            raise Unscalable(f"the backward pass runs the Python function {function.__name__}")
    if closely and any(_has_hooks(node) for node in nodes if type(node).__name__ != "AccumulateGrad"):
        raise Unscalable("the script has a hook inside the backward pass")
    return can_repeat


def _has_hooks(node: Any) -> bool:
    """A node keeps all its hooks in one table, which the handle of a new one leads to."""
    count = 0
    for register in (node.register_hook, node.register_prehook):
        with register(lambda *_: None) as handle:
            count += len(handle.hooks_dict_ref()) - 1
    return count > 0


def _unscaled(gradients: Sequence[Any], scale: float) -> tuple[list[Any], float]:
    """New tensors, since autograd may give two inputs the same one, and the largest of their norms."""
    present = [gradient for gradient in gradients if gradient is not None]
    if not present:
        return list(gradients), 0.0
    unscaled = compat.scaled_copies(present, 1 / scale)
    norms = compat.norms([each.coalesce().values() if each.is_sparse else each for each in present])
    largest = float(torch.stack([norm.to(norms[0].device) for norm in norms]).max())
    taken = iter(unscaled)
    return [None if gradient is None else next(taken) for gradient in gradients], largest / scale


class _Deliver(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: list[torch.Tensor], *leaves: torch.Tensor) -> torch.Tensor:
        context.gradients = gradients
        return leaves[0].new_zeros(())

    @staticmethod
    def backward(context: Any, _: torch.Tensor) -> Any:
        delivered = (None, *context.gradients)
        context.gradients.clear()
        return delivered


_deliver = compat.direct_apply(_Deliver)
