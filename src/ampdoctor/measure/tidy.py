"""Cleans up after a launch: its processes, and the files that it made before its first step."""

import contextlib
import os
import shutil
import signal
import time
from pathlib import Path

import psutil

from ampdoctor.measure.target import PLAN_VARIABLE

# A file this large is kept even if it was not seen being read: native code may have read it.
_DOWNLOAD_BYTES = 1 << 20
# A process that is stuck in a driver outlives SIGKILL, and must not cost the user the record.
_DYING_S = 30.0


def job_processes(root: int, plan: Path) -> list[psutil.Process]:
    """Launchers start new sessions and daemons lose their parent, but all of them inherit the plan's variable."""
    found = set()
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(root)
        if parent.ppid() == os.getpid():
            found = {parent, *parent.children(recursive=True)}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(PLAN_VARIABLE) == str(plan):
                found.add(process)
    return list(found)


def kill_job(root: int, plan: Path) -> None:
    """SIGKILL, so that no handler of the script's saves or uploads anything."""
    deadline = time.monotonic() + _DYING_S
    while time.monotonic() < deadline:
        alive = [process for process in job_processes(root, plan) if _is_alive(process)]
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(root, signal.SIGKILL)
        if not alive:
            return
        for process in alive:
            with contextlib.suppress(psutil.Error):
                process.kill()
        _wait_until_dead(alive, deadline)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def _wait_until_dead(processes: list[psutil.Process], deadline: float) -> None:
    while any(map(_is_alive, processes)) and time.monotonic() < deadline:
        time.sleep(0.02)


def remove_outputs(log: Path) -> None:
    """Of what the script really created, downloads and caches stay: it read them back. Logs and configs go."""
    entries: dict[bytes, list[Path]] = {b"made": [], b"read": [], b"temporary": []}
    with contextlib.suppress(OSError):
        for entry in log.read_bytes().split(b"\0")[:-1]:
            what, _, name = entry.partition(b" ")
            entries.setdefault(what, []).append(Path(os.fsdecode(name)))
    for path in entries[b"temporary"]:
        with contextlib.suppress(OSError):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    made = set(entries[b"made"])

    def top(path: Path) -> Path:
        return next((parent for parent in reversed(path.parents) if parent in made), path)

    kept = {top(path) for path in entries[b"read"]}
    kept |= {top(path) for path in made if path.is_file() and path.stat().st_size >= _DOWNLOAD_BYTES}
    for path in sorted(made, reverse=True):
        with contextlib.suppress(OSError):
            if path.is_dir() and not path.is_symlink():
                path.rmdir()
            elif top(path) not in kept:
                path.unlink()
