"""Watches the GPUs through NVML: their clocks, what throttles them, and who else uses them."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ampdoctor.record.environment import GpuState

_INTERVAL_S = 0.25
# Bits of nvmlDeviceGetCurrentClocksThrottleReasons.
_REASONS = {"power": 0x4 | 0x80, "thermal": 0x20 | 0x40}
# An idle GPU lowers its clock of its own accord.
_BUSY_PERCENT = 50


class GpuMemory(NamedTuple):
    used_mb: float
    total_mb: float


def memory_by_gpu() -> dict[str, GpuMemory]:
    """By UUID. Empty where there is no NVIDIA driver."""
    found = {}
    with contextlib.suppress(Exception):
        nvml = _started_nvml()
        for uuid, handle in _handles(nvml):
            with contextlib.suppress(nvml.NVMLError):
                memory = nvml.nvmlDeviceGetMemoryInfo(handle, version=nvml.nvmlMemory_v2)  # without the driver's own
                found[uuid] = GpuMemory(memory.used / 2**20, memory.total / 2**20)
    return found


def _started_nvml() -> Any:
    import pynvml

    pynvml.nvmlInit()
    return pynvml


def _handles(nvml: Any) -> Iterator[tuple[str, Any]]:
    for index in range(nvml.nvmlDeviceGetCount()):
        with contextlib.suppress(nvml.NVMLError):  # a cluster may hide other jobs' cards
            handle = nvml.nvmlDeviceGetHandleByIndex(index)
            yield str(nvml.nvmlDeviceGetUUID(handle)).removeprefix("GPU-"), handle


@dataclass
class _Watched:
    handle: Any
    others: int  # counted before the job starts, since process ids inside a container are not the driver's
    samples: list[tuple[int, int]] = field(default_factory=list)  # the clock, and the reasons


class GpuWatch:
    """All of them, since only the running job knows which it uses, and NVML numbers them otherwise than CUDA."""

    def __init__(self) -> None:
        self._gpus: dict[str, _Watched] = {}  # by UUID
        self._stop = threading.Event()
        self._nvml: Any = None
        with contextlib.suppress(Exception):
            self._nvml = nvml = _started_nvml()
            for uuid, handle in _handles(nvml):
                with contextlib.suppress(nvml.NVMLError):
                    self._gpus[uuid] = _Watched(handle, len(nvml.nvmlDeviceGetComputeRunningProcesses(handle)))
            threading.Thread(target=self._sample, daemon=True).start()

    def state(self, uuid: str | None) -> GpuState | None:
        """None where there is no NVIDIA driver, or the job's GPU cannot be told from the others."""
        only = next(iter(self._gpus.values())) if len(self._gpus) == 1 else None
        gpu, nvml = self._gpus.get(uuid) if uuid else only, self._nvml
        if gpu is None:
            return None
        samples = list(gpu.samples)
        clocks = [clock for clock, _ in samples]
        shares = {
            name: sum(bool(bits & mask) for _, bits in samples) / max(1, len(samples))
            for name, mask in _REASONS.items()
        }
        with contextlib.suppress(nvml.NVMLError):
            return GpuState(
                str(nvml.nvmlDeviceGetName(gpu.handle)),
                str(nvml.nvmlSystemGetDriverVersion()),
                len(samples),
                (min(clocks), max(clocks)) if clocks else None,
                nvml.nvmlDeviceGetMaxClockInfo(gpu.handle, nvml.NVML_CLOCK_SM),
                {name: share for name, share in shares.items() if share},
                gpu.others,
            )
        return None

    def __enter__(self) -> "GpuWatch":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def _sample(self) -> None:
        nvml = self._nvml
        while not self._stop.wait(_INTERVAL_S):
            for gpu in self._gpus.values():
                with contextlib.suppress(Exception):
                    if nvml.nvmlDeviceGetUtilizationRates(gpu.handle).gpu > _BUSY_PERCENT:
                        clock = nvml.nvmlDeviceGetClockInfo(gpu.handle, nvml.NVML_CLOCK_SM)
                        gpu.samples.append((clock, nvml.nvmlDeviceGetCurrentClocksThrottleReasons(gpu.handle)))
