"""On a stand-in for NVML, with this process as the job."""

import os
import sys
from types import SimpleNamespace

import psutil
import pytest

from ampdoctor.process import room

MB = 2**20


def room_after_a_job(monkeypatch, job_mb, others_mb=0, tensors_mb=0, host_share=0.001, has_driver=True):
    used = [others_mb + job_mb, 70_000]  # the second GPU is another user's
    nvml = SimpleNamespace(
        NVMLError=LookupError,
        nvmlMemory_v2=2,
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetUUID=str,
        nvmlDeviceGetMemoryInfo=lambda index, version: SimpleNamespace(used=used[index] * MB, total=80_000 * MB),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml if has_driver else None)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    monkeypatch.setattr(room, "free_host_mb", lambda: room._peak_mb(psutil.Process()) / host_share)
    found = room.Room()
    found.needs_gpu = True
    found.note_tensors(tensors_mb)
    with found.ending([psutil.Process()]):
        used[0] = others_mb
    return found


@pytest.mark.parametrize(
    ("job", "copies"),
    [
        ({"job_mb": 1500}, 16),
        ({"job_mb": 12_000}, 3),
        ({"job_mb": 30_000}, 1),
        ({"job_mb": 1500, "tensors_mb": 18_000}, 2),  # it had emptied its cache
        ({"job_mb": 1500, "others_mb": 3000}, 1),
        ({"job_mb": 1500, "host_share": 0.2}, 2),
        ({"job_mb": 1500, "has_driver": False}, 1),
    ],
)
def test_copies_take_half_of_what_is_free_and_never_share_a_gpu_with_others(monkeypatch, job, copies):
    assert room_after_a_job(monkeypatch, **job).copies() == copies


@pytest.mark.parametrize(
    ("line", "folder", "names"),
    [
        ("0::/slurm/job/step", "slurm/job", ("memory.max", "memory.current")),
        ("4:memory:/slurm/job/step", "memory/slurm/job", ("memory.limit_in_bytes", "memory.usage_in_bytes")),
    ],
)
def test_the_limit_of_an_enclosing_group_counts(tmp_path, line, folder, names):
    (tmp_path / "own").write_text(f"3:cpu:/\n{line}\n")
    for group, limit in ((tmp_path / folder, 100 * MB), (tmp_path / folder / "step", "max")):
        group.mkdir(parents=True)
        (group / names[0]).write_text(f"{limit}\n")
        (group / names[1]).write_text(f"{70 * MB}\n")
        (group / "memory.stat").write_text(f"anon 1\ninactive_file {10 * MB}\n")
    assert room.free_host_mb(tmp_path / "own", tmp_path) == 40
