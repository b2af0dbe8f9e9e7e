"""Decides how many copies of the job may run at once. Where that is in any doubt, the answer is one."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import psutil

from ampdoctor.process.gpu import GpuMemory, memory_by_gpu

_MB = 2**20
_USABLE_SHARE = 0.5  # of the free memory, for all the copies together
_CONTEXT_MB = 1000.0  # that a process takes on a GPU beyond its tensors
_IDLE_SHARE = 0.02  # of a GPU's memory; more than this is somebody's job
_LIMIT_FILES = {"": ("memory.max", "memory.current"), "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes")}


class Room:
    def __init__(self) -> None:
        self.needs_gpu = False
        self._host_mb = self._tensors_mb = 0.0
        self._gpu_mb: dict[str, float] = {}  # by UUID

    def note_tensors(self, peak_mb: float) -> None:
        self._tensors_mb = max(self._tensors_mb, peak_mb)

    @contextlib.contextmanager
    def ending(self, processes: list[psutil.Process]) -> Iterator[None]:
        """A GPU's driver does not know a container's process ids. So the job's memory is what its end sets free."""
        self._host_mb = max(self._host_mb, sum(map(_peak_mb, processes)))
        before = self._gpus()
        yield
        for uuid, after in self._gpus().items():
            if uuid in before and (freed := before[uuid].used_mb - after.used_mb) > 0:
                self._gpu_mb[uuid] = max(freed, self._gpu_mb.get(uuid, 0.0))

    def copies(self) -> int:
        """While none is running."""
        if not self._host_mb or (self.needs_gpu and not self._gpu_mb):
            return 1
        fitting, gpus = [len(os.sched_getaffinity(0)), _USABLE_SHARE * free_host_mb() / self._host_mb], self._gpus()
        for uuid, job_mb in self._gpu_mb.items():
            gpu = gpus.get(uuid)
            if gpu is None or gpu.used_mb > _IDLE_SHARE * gpu.total_mb:
                return 1
            fitting.append(_USABLE_SHARE * gpu.total_mb / max(job_mb, self._tensors_mb + _CONTEXT_MB))
        return max(1, int(min(fitting)))

    def _gpus(self) -> dict[str, GpuMemory]:
        return memory_by_gpu() if self.needs_gpu else {}


def free_host_mb(membership: Path = Path("/proc/self/cgroup"), groups: Path = Path("/sys/fs/cgroup")) -> float:
    """Slurm and containers allow less than the machine has, and kill what goes beyond it."""
    free = [psutil.virtual_memory().available]
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controller, name = line.split(":", 2)
        for group in (Path(name), *Path(name).parents) if controller in _LIMIT_FILES else ():
            with contextlib.suppress(OSError, ValueError):  # no limit is set here
                folder = groups / controller / group.relative_to("/")
                limit, used = (int((folder / file).read_text()) for file in _LIMIT_FILES[controller])
                cached = re.search(r"^inactive_file (\d+)", (folder / "memory.stat").read_text(), re.MULTILINE)
                free.append(limit - used + (int(cached[1]) if cached else 0))
    return float(min(free)) / _MB


def _peak_mb(process: psutil.Process) -> float:
    """Loader workers share most of their pages, and loading a checkpoint may have taken more than is held now."""
    with contextlib.suppress(psutil.Error, OSError):
        now = process.memory_full_info()
        highest = re.search(rb"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_bytes())
        return float(now.pss + max(0, 1024 * int(highest[1]) - now.rss if highest else 0)) / _MB
    return 0.0
