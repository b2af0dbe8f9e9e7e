from __future__ import annotations

import weakref
from typing import Any, NamedTuple

import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from ...probe.core.patching import Function, Patches
from ...probe.torch import compat
from ...probe.torch.autocasting import no_autocast_cache, own_autocast
from ...probe.torch.operators import Operators, Replacement
from ...probe.torch.remedy import Remedy
from ...probe.torch.tensors import is_plain
from .spec import Options

_KEEP_THE_ROWS = ("ToCopyBackward0", "ViewBackward0", "UnsafeViewBackward0", "ReshapeAliasBackward0")
_MARK = "ampdoctor head"
_PLAIN_OPTIONS = {"weight": None, "size_average": None, "reduce": None}


class _Head(NamedTuple):
    linear: Function
    operands: tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]
    versions: list[int | None]
    autocast: torch.dtype | None
    output: weakref.ref[torch.Tensor]


class Implementation(Remedy[Options]):
    def activate(self, undo: Patches) -> None:
        # The loss is often outside the model's call. It acts only on logits that `_linear` has marked.
        undo.enter_context(Operators([Replacement(functional, "cross_entropy", self._loss, compiles=False)]))
        self._latest: _Head | None = None

    def replacements(self) -> list[Replacement]:
        return [Replacement(functional, "linear", self._linear, compiles=False)]

    def enter_backward(self, scope: Patches) -> None:
        self._latest = None

    def _linear(self, linear: Function, input: torch.Tensor, weight: torch.Tensor, bias: Any = None) -> Any:
        output = linear(input, weight, bias)
        is_large = is_plain(output) and 4 * output.numel() >= self.options.smallest_mb << 20
        if is_large and output.grad_fn is not None and compat.backward_node() is None:
            output.grad_fn.metadata[_MARK] = id(self._note(linear, (input, weight, bias), output))
        return output

    def _note(self, linear: Function, operands: Any, output: torch.Tensor) -> _Head:
        dtype = compat.autocast_dtype(output.device.type)
        self._latest = _Head(linear, operands, _versions(operands), dtype, weakref.ref(output))
        return self._latest

    def _loss(self, loss: Function, input: torch.Tensor, target: torch.Tensor, *args: Any, **options: Any) -> Any:
        head, reduction = self._latest, options.get("reduction", "mean")
        is_plain_call = not any(each is not None for each in (*args, *map(options.get, _PLAIN_OPTIONS)))
        if head is None or not is_plain_call or target.is_floating_point() or not _comes_from(input, head):
            return loss(input, target, *args, **options)
        hidden, weight, bias = head.operands
        device, dtype = input.device.type, input.dtype
        around_loss = compat.autocast_dtype(device)

        def part(rows: torch.Tensor, labels: torch.Tensor) -> Any:
            with own_autocast(device, head.autocast):
                logits = head.linear(rows, weight, bias)
            with own_autocast(device, around_loss):
                return loss(logits.type(dtype), labels, **{**options, "reduction": "none"})

        chunks = zip(hidden.reshape(len(input), -1).chunk(self.options.chunks), target.chunk(self.options.chunks))
        losses = torch.cat(
            [checkpoint(_uncached, part, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks]
        )
        if reduction == "none":
            return losses
        total = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32))
        return (total if reduction == "sum" else total / (target != options.get("ignore_index", -100)).sum()).type(
            losses.dtype
        )


def _uncached(part: Function, *args: Any) -> Any:
    """Both passes must make the same casts."""
    with no_autocast_cache():
        return part(*args)


def _versions(operands: Any) -> list[int | None]:
    return [None if each is None else compat.tensor_version(each) for each in operands]


def _comes_from(logits: torch.Tensor, head: _Head) -> bool:
    hidden, weight, _ = head.operands
    node: Any = logits.grad_fn
    while node is not None and _MARK not in node.metadata and node.name() in _KEEP_THE_ROWS:
        node = node.next_functions[0][0]
    if node is None or node.metadata.get(_MARK) != id(head) or not torch.is_grad_enabled():
        return False
    seen = [each for each in (logits, head.output()) if each is not None]
    is_watched = any(each.retains_grad or compat.tensor_hooks(each) or compat.tensor_version(each) for each in seen)
    has_its_rows = logits.shape == (hidden.numel() // hidden.shape[-1], len(weight)) and logits.is_contiguous()
    return (
        has_its_rows and logits.device == hidden.device and not is_watched and _versions(head.operands) == head.versions
    )
