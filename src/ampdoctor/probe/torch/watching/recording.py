"""Records operators as data, up to the first whose result is not finite, so that torch alone can run them again."""

from __future__ import annotations

from typing import Any

import torch

from ...core.patching import ByIdentity
from ..tensors import tensors_in
from ..values.ranges import Ranges

_RANDOM = ("dropout", "bernoulli", "rand", "normal", "uniform", "multinomial", "exponential")


class Recording(Ranges):
    """With `whole`, every operator is kept, and the tensors that none of them made. Otherwise only the last."""

    def __init__(self, paths: dict[int, str], whole: bool) -> None:
        super().__init__(paths)
        self.calls: list[tuple[str, Any, dict[str, Any], list[int]]] = []  # with the numbers of their results
        self.tensors: dict[int, tuple[torch.Tensor, str]] = {}  # with their devices
        self._whole = whole
        self._numbers: ByIdentity[int] = ByIdentity()
        self._count = 0

    def run(self, operator: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.overflow:
            return operator(*args, **kwargs)
        if self._whole and "c10d" in str(operator):
            raise RuntimeError("one rank alone cannot repeat a collective")
        is_drawn = any(word in name for word in _RANDOM) and "backward" not in name
        given = self._encoded_call(args, kwargs) if self._whole and not is_drawn else None
        result = super().run(operator, name, args, kwargs)
        if self.overflow and given is None:
            given = self._encoded_call(args, kwargs)
        if given is not None:
            self.calls.append((str(operator), *given, list(map(self._number, tensors_in(result)))))
        else:
            # What was drawn at random is stored like a weight, when it is first used.
            for tensor in tensors_in(result):
                self._numbers.discard(tensor)
        return result

    def _number(self, tensor: torch.Tensor) -> int:
        self._numbers[tensor] = self._count = self._count + 1
        return self._count

    def _encoded_call(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        return self._encoded(args), {name: self._encoded(value) for name, value in kwargs.items()}

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if value not in self._numbers:
                self.tensors[self._number(value)] = value.detach().to("cpu", copy=True), value.device.type
            return {"tensor": self._numbers.get(value)}
        if isinstance(value, (list, tuple)):
            return list(map(self._encoded, value))
        if isinstance(value, torch.device):
            return {"device": value.type}
        is_constant = isinstance(value, (torch.dtype, torch.layout, torch.memory_format))
        return {"constant": str(value).removeprefix("torch.")} if is_constant else value
