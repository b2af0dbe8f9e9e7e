"""Finds the derivative that spoils the gradients of a finite loss.

torch's own derivatives make infinities and then mask them, so each is followed to see whether it reaches a weight.
"""

from __future__ import annotations

from typing import Any

import torch

from ... import wire
from .. import compat
from ..job import Job
from ..tensors import DTYPE_NAMES
from .lead_up import with_lead_up
from .places import OperatorWatch, not_finite, outputs_of, values_in
from .ranges import extremes, meets_zero


class Derivatives(OperatorWatch):
    def __init__(self, paths: dict[int, str], job: Job) -> None:
        super().__init__(paths)
        self.cause: wire.Overflow | None = None
        self._job = job
        self._latest: wire.Overflow | None = None  # in a backward pass that has not ended
        self._origins: dict[int, wire.Overflow] = {}  # by the storage of a tensor that is not finite

    def run(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if compat.backward_node() is None:
            if torch.is_grad_enabled():
                self.places.here(name)
            return operator(*args, **kwargs)
        if "empty" in name or getattr(operator, "is_view", False):
            return operator(*args, **kwargs)
        inherited, at_zero = self._origin_of((args, kwargs)), meets_zero(name, args)
        low, high = extremes((args, kwargs))
        result = operator(*args, **kwargs)
        for values in not_finite(outputs_of(args, result)):
            origin = inherited or self._made_here(name, max(-low, high), values.dtype, at_zero)
            self._origins[compat.storage_id(values)] = self._latest = origin
        return result

    @property
    def unfinished(self) -> wire.Overflow | None:
        """Anomaly detection ends the backward pass at its first NaN."""
        is_from_finite = self._latest is not None and self._latest.largest_input is not None
        return self._latest if is_from_finite and torch.is_anomaly_enabled() and not self._is_scaled() else None

    def after_backward(self, losses: list[torch.Tensor]) -> None:
        self._latest = None
        if self.cause is None and not self._is_scaled() and not not_finite(losses):
            modules = self._job.registry.modules()
            self.cause = self._origin_of([weight.grad for module in modules for weight in module.parameters()])

    def _is_scaled(self) -> bool:
        """A loss scale overflows on purpose, until it has collapsed."""
        with compat.without_operator_watch():
            return (self._job.precision.scaling.scale() or 0) >= 2

    def _origin_of(self, value: Any) -> wire.Overflow | None:
        suspects = [values for values in values_in(value) if compat.storage_id(values) in self._origins]
        return next((self._origins[compat.storage_id(values)] for values in not_finite(suspects)), None)

    def _made_here(self, name: str, largest: float, dtype: torch.dtype, at_zero: bool) -> wire.Overflow:
        node = compat.running_node()
        forward = self.places.of_node(node)
        found = wire.Overflow(
            self.places.here(name),
            largest if largest < torch.inf else None,
            DTYPE_NAMES.get(dtype),
            backward=True,
            at_zero=at_zero,
            derivative_of=forward.op if forward else None,
        )
        return with_lead_up(found, self.places, [node]) if forward else found
