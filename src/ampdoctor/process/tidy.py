"""Looks at a launch's processes."""

import contextlib
import os
import re
from pathlib import Path

import psutil

from ampdoctor.probe.core import open_files

_TORCH_SEGMENT = re.compile(r"torch_(\d+)_")


def job_processes(supervisor: int) -> list[psutil.Process]:
    """The supervisor adopts daemons that lose their parent."""
    with contextlib.suppress(psutil.Error):
        return psutil.Process(supervisor).children(recursive=True)
    return []


def processor_seconds(processes: list[psutil.Process]) -> float:
    seconds = 0.0
    for process in processes:
        with contextlib.suppress(psutil.Error):
            times = process.cpu_times()
            seconds += times.user + times.system
    return seconds


def files_being_written(processes: list[psutil.Process]) -> set[str]:
    return {path for process in processes for path in open_files.files_being_written(process.pid)}


def shared_memory_of(processes: list[psutil.Process], before: set[str]) -> list[Path]:
    """New segments that the job holds, for where it has no /dev/shm of its own."""
    new = {f"/dev/shm/{name}" for name in shared_memory_names() - before}
    held = files_being_written(processes)
    for process in processes if new else ():
        with contextlib.suppress(OSError):
            held |= {
                line.rpartition(" ")[2]
                for line in Path(f"/proc/{process.pid}/maps").read_text(errors="replace").splitlines()
            }
    numbers = {str(process.pid) for process in processes}
    named = {
        path
        for path in new
        if (found := _TORCH_SEGMENT.search(path)) and (found[1] in numbers or not psutil.pid_exists(int(found[1])))
    }
    return [Path(path) for path in new & held | named]


def shared_memory_names() -> set[str]:
    return set(os.listdir("/dev/shm")) if os.path.isdir("/dev/shm") else set()
