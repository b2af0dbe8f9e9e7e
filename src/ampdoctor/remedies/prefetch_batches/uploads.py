"""The calls into CUDA that a copy on a second stream needs."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch


def gpu_named(moving: str, args: Any, kwargs: Any) -> torch.device | None:
    """By the arguments of `Tensor.to` or `Tensor.cuda`."""
    named = kwargs.get("device", args[0] if args else None)
    if named is None and moving == "cuda":
        named = "cuda"
    if type(named) not in (str, int, torch.device) or torch.device(named).type != "cuda":
        return None
    index = torch.device(named).index
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)


class Upload:
    def __init__(self, tensor: torch.Tensor, device: torch.device) -> None:
        self.device, stream = device, _second_stream(device)
        with torch.cuda.stream(stream):
            self._copy = tensor.to(device, non_blocking=True)
        self._done = stream.record_event()

    def result(self, blocks: bool) -> torch.Tensor:
        """A blocking copy also waits for all earlier work, on which a script may rely."""
        stream = torch.cuda.current_stream(self.device)
        stream.wait_event(self._done)
        self._copy.record_stream(stream)
        if blocks:
            stream.synchronize()
        return self._copy


@cache
def _second_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device)
