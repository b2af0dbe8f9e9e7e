"""One interface to CUDA (and ROCm, which torch also calls cuda), MPS and the CPU."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import platform
import resource
import sys
from typing import Any

import torch

_CPU_FEATURES = {"amx_bf16", "amx_fp16", "avx512_bf16", "avx512_fp16", "avx512f", "avx2", "bf16", "asimdhp"}


_MAPPED, _IN_USE = 4, 7  # hblkhd and uordblks


class _MallInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def synchronize(device: str, index: int | None = None) -> None:
    if device == "cuda":
        torch.cuda.synchronize(index)
    elif device == "mps":
        torch.mps.synchronize()


def memory_in_use(device: str, index: int | None = None) -> int:
    """Bytes in tensors on a GPU. On the CPU, what glibc has handed out, or else the resident size."""
    if device == "cuda":
        return torch.cuda.memory_allocated(index)
    if device == "mps":
        return torch.mps.current_allocated_memory()
    with contextlib.suppress(AttributeError):
        mallinfo = ctypes.CDLL(None).mallinfo2
        mallinfo.restype = _MallInfo
        counts = mallinfo().counts
        # It reads 0 where another allocator has been preloaded.
        if counts[_MAPPED] + counts[_IN_USE] > 1 << 20:
            return int(counts[_MAPPED] + counts[_IN_USE])
    with contextlib.suppress(OSError), open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * mmap.PAGESIZE
    return peak_memory(device)


def reset_peak_memory(device: str, index: int | None = None) -> None:
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats(index)
    elif device == "cpu":
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
            file.write("5")


def peak_memory(device: str, index: int | None = None) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated(index)
    if device == "mps":
        return torch.mps.driver_allocated_memory()
    peak = _proc_field("/proc/self/status", "VmHWM")
    if peak:
        return int(peak.split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def describe(device: str, index: int | None = None) -> dict[str, Any]:
    if device == "cuda":
        card = torch.cuda.get_device_properties(torch.cuda.current_device() if index is None else index)
        return {
            "kind": "rocm" if torch.version.hip else "cuda",
            "name": card.name,
            "capability": [card.major, card.minor],
            "processors": card.multi_processor_count,
            "memory_mb": card.total_memory / 2**20,
        }
    if device != "cpu":
        return {"kind": device, "name": platform.processor()}
    flags = _proc_field("/proc/cpuinfo", "flags") or _proc_field("/proc/cpuinfo", "Features")
    memory = _proc_field("/proc/meminfo", "MemTotal")
    return {
        "kind": "cpu",
        "name": _proc_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine(),
        "processors": torch.get_num_threads(),
        "memory_mb": int(memory.split()[0]) / 1024 if memory else None,
        "features": sorted(_CPU_FEATURES & set(flags.split())) if flags else None,
    }


def best_device() -> str:
    if torch.cuda.is_available():
        return "cuda"
    return "mps" if torch.backends.mps.is_available() else "cpu"


def _proc_field(path: str, name: str) -> str | None:
    with contextlib.suppress(OSError), open(path) as file:
        for line in file:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return None
