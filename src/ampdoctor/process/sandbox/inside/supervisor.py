"""Starts the job under its protection, and ends all of it when the job's command or ampdoctor ends, however that is."""

import contextlib
import json
import os
import select
import signal
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ampdoctor.process.sandbox.inside import landlock, namespaces
from ampdoctor.process.sandbox.inside.mounts import Root
from ampdoctor.process.sandbox.inside.system import ADOPT_ORPHANS, DIE_WITH_PARENT, set_process

SET_UP_FAILED = 125
_DYING_S = 30.0

Orders = dict[str, Any]  # the fields of `sandbox.Orders`


def main() -> NoReturn:
    """Standard input is a pipe that only ampdoctor holds open. Its first line has the orders."""
    orders = json.loads(sys.stdin.buffer.readline())
    ended, on_signal = os.pipe()
    os.set_blocking(on_signal, False)
    signal.set_wakeup_fd(on_signal)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if sys.platform == "linux":
        set_process(ADOPT_ORPHANS, 1)
    job = _fork(lambda: _protect(orders))
    code = None
    while code is None and 0 not in select.select([0, ended], [], [])[0]:
        os.read(ended, 256)
        code = _reap(job, os.WNOHANG)
    _kill_descendants(job)
    os._exit(code or 0)


def _fork(work: Callable[[], object]) -> int:
    child = os.fork()
    if child:
        return child
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        work()
    except OSError as error:
        print(f"ampdoctor: {error}", file=sys.stderr, flush=True)
    finally:
        os._exit(SET_UP_FAILED)


def _reap(awaited: int, options: int = 0) -> int | None:
    """Collects orphans too. A signal's code is a shell's."""
    while (found := os.waitpid(-1, options))[0]:
        if found[0] == awaited:
            code = os.waitstatus_to_exitcode(found[1])
            return code if code >= 0 else 128 - code
    return None


def _protect(orders: Orders) -> None:
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for handle in orders["held"]:
        os.close(handle)
    if orders["protection"] == "namespaces":
        is_privileged = namespaces.unshare(orders["network"], orders["own_processes"])
        set_process(DIE_WITH_PARENT, signal.SIGKILL)
        os._exit(_reap(_fork(lambda: _be_first_process(orders, is_privileged))) or 0)
    if orders["protection"] == "landlock":
        landlock.restrict(orders["shared"])
    _become_job(orders)


def _be_first_process(orders: Orders, is_privileged: bool) -> None:
    """When the first process of a namespace ends, the kernel ends all the others."""
    set_process(DIE_WITH_PARENT, signal.SIGKILL)
    root = Root(orders["scratch"], is_privileged, orders["prepared"])
    root.build(orders["shared"])
    if not orders["network"]:
        namespaces.start_loopback(orders["addresses"])
    root.enter(orders["own_processes"], orders["files"])
    os._exit(_reap(_fork(lambda: _become_job(orders))) or 0)


def _become_job(orders: Orders) -> None:
    os.setsid()
    for ignored in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored, signal.SIG_DFL)
    if not orders["command"]:
        os._exit(0)  # a trial of the protection
    os.execve(orders["command"][0], orders["command"], orders["environment"])


def _kill_descendants(job: int) -> None:
    """SIGKILL, so that no handler of the script's saves or uploads anything. Orphans become this process's children."""
    with contextlib.suppress(OSError):
        os.killpg(job, signal.SIGKILL)
    deadline = time.monotonic() + _DYING_S
    with contextlib.suppress(ChildProcessError):
        while time.monotonic() < deadline:
            for child in _children():
                with contextlib.suppress(OSError):
                    os.kill(child, signal.SIGKILL)
            _reap(0, os.WNOHANG)
            time.sleep(0.002)


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc") if os.path.isdir("/proc") else ()):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as status:
            if int(status.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found
