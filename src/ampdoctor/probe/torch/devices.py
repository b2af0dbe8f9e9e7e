"""CUDA (and ROCm, which torch also calls cuda), MPS and the CPU."""

from __future__ import annotations

import platform

import torch

from .. import wire
from ..core.device import Device, describe_cpu


class _Cuda(Device):
    def __init__(self, index: int | None) -> None:
        self._index = index

    def synchronize(self) -> None:
        torch.cuda.synchronize(self._index)

    def memory_in_use(self) -> int:
        return torch.cuda.memory_allocated(self._index)

    def reset_peak_memory(self) -> None:
        torch.cuda.reset_peak_memory_stats(self._index)

    def peak_memory(self) -> int:
        return torch.cuda.max_memory_allocated(self._index)


class _Mps(Device):
    def synchronize(self) -> None:
        torch.mps.synchronize()

    def memory_in_use(self) -> int:
        return torch.mps.current_allocated_memory()

    def reset_peak_memory(self) -> None: ...

    def peak_memory(self) -> int:
        return torch.mps.driver_allocated_memory()


def device_of(kind: str, index: int | None = None) -> Device:
    return _Cuda(index) if kind == "cuda" else _Mps() if kind == "mps" else Device()


def describe(kind: str, index: int | None = None) -> wire.Device:
    if kind == "cpu":
        return describe_cpu(torch.get_num_threads())
    if kind != "cuda":
        return wire.Device(kind, platform.processor())
    card = torch.cuda.get_device_properties(torch.cuda.current_device() if index is None else index)
    kind = "rocm" if torch.version.hip else "cuda"
    memory_mb, uuid = card.total_memory / 2**20, str(getattr(card, "uuid", "")) or None
    return wire.Device(kind, card.name, (card.major, card.minor), card.multi_processor_count, memory_mb, uuid=uuid)


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def describe_default() -> wire.Device:
    return describe(best_device())


def allow_tf32(is_allowed: bool) -> None:
    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = is_allowed
