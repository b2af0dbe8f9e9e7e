"""On a stand-in for NVML, whose handles are indices."""

import sys
from types import SimpleNamespace

import pytest

from ampdoctor.process.gpu import GpuWatch


@pytest.mark.parametrize(
    ("count", "uuid", "seen"),
    [(2, "1", ("card 1", 1)), (2, "0", ("card 0", 0)), (2, None, None), (1, None, ("card 0", 0)), (1, "a slice", None)],
)
def test_only_the_jobs_own_gpu_is_reported(monkeypatch, count, uuid, seen):
    nvml = SimpleNamespace(
        NVMLError=LookupError,
        NVML_CLOCK_SM=1,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: count,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetUUID="GPU-{}".format,
        nvmlDeviceGetName="card {}".format,
        nvmlDeviceGetComputeRunningProcesses=range,
        nvmlSystemGetDriverVersion=lambda: "570",
        nvmlDeviceGetMaxClockInfo=lambda *_: 1980,
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    with GpuWatch() as watch:
        state = watch.state(uuid)
    assert (state and (state.name, state.other_processes)) == seen
