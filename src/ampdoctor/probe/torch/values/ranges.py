"""The largest value that each operator makes, and the first one that is not finite."""

from __future__ import annotations

import math
from typing import Any

import torch

from ... import wire
from .. import compat
from ..tensors import DTYPE_NAMES, HALF, floats_in
from .lead_up import with_lead_up
from .places import OperatorWatch, outputs_of, values_in

# Their results are not computed from their inputs: memory as it was, views, and the constants of masks.
_NOT_COMPUTED = ("empty", "new_empty", "full", "new_full", "fill", "masked_fill", "scalar_tensor", "resize", "set")
_MOST_RANGES = 400
# Which argument must not be zero.
_SINGULAR = {"div": 1, "reciprocal": 0, "rsqrt": 0, "log": 0, "log2": 0, "log10": 0, "pow": 0}


class Ranges(OperatorWatch):
    def __init__(self, paths: dict[int, str]) -> None:
        super().__init__(paths)
        self.overflow: wire.Overflow | None = None
        self._largest: dict[wire.Place, tuple[str, float]] = {}
        self._negative: wire.Overflow | None = None  # minus infinity, which counts only once it has done harm
        self._log_of_zero: wire.Overflow | None = None  # likewise, and last, since masks are also made that way

    def ranges(self) -> list[wire.Range]:
        """In the order in which they ran."""
        found = [wire.Range(place, *entry) for place, entry in self._largest.items()]
        smallest = sorted((each.largest for each in found), reverse=True)[:_MOST_RANGES][-1:]
        return [each for each in found if each.largest >= smallest[0]]

    def note_output(self, output: Any) -> None:
        """Of a model. An overflow to minus infinity has done harm if it gets this far."""
        if self._negative and not self.overflow and extremes(output)[0] == -math.inf:
            self.overflow = self._negative

    def note_losses(self, losses: Any) -> None:
        """Minus infinity in a loss is the cause of whatever its backward pass has made."""
        if (self.overflow is None or self.overflow.backward) and extremes(losses)[0] == -math.inf:
            self.overflow = self._negative or self._log_of_zero or self.overflow

    def run(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name.startswith(_NOT_COMPUTED) or getattr(operator, "is_view", False) or self.overflow:
            return operator(*args, **kwargs)
        before = extremes((args, kwargs)) if compat.writes_in_place(operator) else None
        result = operator(*args, **kwargs)
        # Fused attention also returns statistics, whose padding is never written.
        outputs = outputs_of(args, result)[: 1 if "attention" in name else None]
        if not outputs:
            return result
        place, (low, high) = self.places.here(name), extremes(outputs)
        is_backward = compat.backward_node() is not None
        if not (low > -math.inf and high < math.inf):
            given = before or extremes((args, kwargs))
            largest = max(-given[0], given[1])
            is_clean = largest < math.inf
            dtype, at_zero = DTYPE_NAMES.get(outputs[0].dtype), is_clean and meets_zero(name, args)
            found = wire.Overflow(place, largest if is_clean else None, dtype, is_backward, at_zero=at_zero)
            if is_clean and not is_backward:
                nodes = [each.grad_fn for each in floats_in(args) if torch.is_grad_enabled() and each.grad_fn]
                found = with_lead_up(found, self.places, nodes)
            if not high < math.inf and given[1] < math.inf:
                self.overflow = found if is_clean else self._negative or self._log_of_zero or found
            elif at_zero and name.startswith("log"):
                self._log_of_zero = found
            elif is_clean and outputs[0].dtype in HALF and name not in ("_to_copy", "where", "log"):
                self._negative = self._negative or found
        elif outputs[0].dtype in HALF and not is_backward and before is None:
            # Masks are large negative numbers, so only the positive side tells.
            known = self._largest.get(place, ("", 0.0))[1]
            self._largest[place] = DTYPE_NAMES[outputs[0].dtype], max(known, high)
        return result


def meets_zero(name: str, args: Any) -> bool:
    if name == "pow" and not (isinstance(args[1], (int, float)) and args[1] < 0):
        return False
    return name in _SINGULAR and any(bool((values == 0).any()) for values in values_in(args[_SINGULAR[name]]))


def extremes(value: Any) -> tuple[float, float]:
    """Both infinite where there is a NaN."""
    found: dict[tuple[torch.device, torch.dtype], list[torch.Tensor]] = {}
    for values in values_in(value):
        found.setdefault((values.device, values.dtype), []).extend(torch.aminmax(values))
    # Each reading waits for the device, and an optimizer's operators have hundreds of tensors.
    bounds = [bound for alike in found.values() for bound in torch.stack(alike).tolist()]
    return (-math.inf, math.inf) if any(map(math.isnan, bounds)) else (min(bounds, default=0), max(bounds, default=0))


def is_broken(value: Any) -> bool:
    # Minus infinity is how masks are written.
    return not all(bool(values.max() < math.inf) for values in values_in(value))
