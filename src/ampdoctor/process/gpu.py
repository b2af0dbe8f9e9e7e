"""Watches the GPU through NVML: its clock, what throttles it, and who else uses it."""

import contextlib
import os
import threading
from typing import Any

from ampdoctor.record.environment import GpuState

_INTERVAL_S = 0.25
# Bits of nvmlDeviceGetCurrentClocksThrottleReasons.
_REASONS = {"power": 0x4 | 0x80, "thermal": 0x20 | 0x40}


class GpuWatch:
    """`state()` is None where there is no NVIDIA driver."""

    def __init__(self) -> None:
        self._samples: list[tuple[int, int]] = []
        self._stop = threading.Event()
        self._nvml: Any = None
        self._others = 0
        with contextlib.suppress(Exception):
            import pynvml

            pynvml.nvmlInit()
            chosen = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0].strip()
            if chosen.isdigit():
                self._handle = pynvml.nvmlDeviceGetHandleByIndex(int(chosen))
            else:
                self._handle = pynvml.nvmlDeviceGetHandleByUUID(chosen)
            # Counted before the job starts, since process ids inside a container are not the driver's.
            self._others = len(pynvml.nvmlDeviceGetComputeRunningProcesses(self._handle))
            self._nvml = pynvml
            threading.Thread(target=self._sample, daemon=True).start()

    def state(self) -> GpuState | None:
        nvml, samples = self._nvml, list(self._samples)
        with contextlib.suppress(Exception):
            clocks = [clock for clock, _ in samples]
            shares = {
                name: sum(bool(bits & mask) for _, bits in samples) / max(1, len(samples))
                for name, mask in _REASONS.items()
            }
            return GpuState(
                str(nvml.nvmlDeviceGetName(self._handle)),
                str(nvml.nvmlSystemGetDriverVersion()),
                len(samples),
                (min(clocks), max(clocks)) if clocks else None,
                nvml.nvmlDeviceGetMaxClockInfo(self._handle, nvml.NVML_CLOCK_SM),
                {name: share for name, share in shares.items() if share},
                self._others,
            )
        return None

    def __enter__(self) -> "GpuWatch":
        return self

    def __exit__(self, *_: object) -> None:
        self._stop.set()

    def _sample(self) -> None:
        nvml = self._nvml
        with contextlib.suppress(Exception):
            while not self._stop.wait(_INTERVAL_S):
                # An idle GPU lowers its clock of its own accord.
                if nvml.nvmlDeviceGetUtilizationRates(self._handle).gpu > 50:
                    clock = nvml.nvmlDeviceGetClockInfo(self._handle, nvml.NVML_CLOCK_SM)
                    self._samples.append((clock, nvml.nvmlDeviceGetCurrentClocksThrottleReasons(self._handle)))
