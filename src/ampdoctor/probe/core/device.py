"""What timing needs of a device. The base is the CPU, and adapters derive their accelerators from it."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import platform
import resource
import sys

from .. import wire

_CPU_FEATURES = {"amx_bf16", "amx_fp16", "avx512_bf16", "avx512_fp16", "avx512f", "avx2", "bf16", "asimdhp"}
_MAPPED, _IN_USE = 4, 7  # hblkhd and uordblks


class _MallInfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


class Device:
    def synchronize(self) -> None: ...

    def memory_in_use(self) -> int:
        """In bytes. On the CPU, what glibc has handed out, or else the resident size."""
        with contextlib.suppress(AttributeError):
            mallinfo = ctypes.CDLL(None).mallinfo2
            mallinfo.restype = _MallInfo
            counts = mallinfo().counts
            # It reads 0 where another allocator has been preloaded.
            if counts[_MAPPED] + counts[_IN_USE] > 1 << 20:
                return int(counts[_MAPPED] + counts[_IN_USE])
        with contextlib.suppress(OSError), open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE
        return self.peak_memory()

    def reset_peak_memory(self) -> None:
        with contextlib.suppress(OSError), open("/proc/self/clear_refs", "w") as file:
            file.write("5")

    def peak_memory(self) -> int:
        peak = _proc_field("/proc/self/status", "VmHWM")
        if peak:
            return int(peak.split()[0]) * 1024
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def describe_cpu(threads: int) -> wire.Device:
    flags = _proc_field("/proc/cpuinfo", "flags") or _proc_field("/proc/cpuinfo", "Features")
    memory = _proc_field("/proc/meminfo", "MemTotal")
    return wire.Device(
        "cpu",
        _proc_field("/proc/cpuinfo", "model name") or platform.processor() or platform.machine(),
        processors=threads,
        memory_mb=int(memory.split()[0]) / 1024 if memory else None,
        features=sorted(_CPU_FEATURES & set(flags.split())) if flags else None,
    )


def _proc_field(path: str, name: str) -> str | None:
    with contextlib.suppress(OSError), open(path) as file:
        for line in file:
            key, _, value = line.partition(":")
            if key.strip() == name:
                return value.strip()
    return None
