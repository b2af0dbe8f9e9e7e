"""Leaves files that tell ampdoctor how far this process got, should it end or hang before its first step."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import mmap
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable
from types import TracebackType

from .. import codec
from ..wire import Status
from .open_files import files_being_written

# File times advance in steps of up to this.
_CLOCK_TICK_S = 0.01
_RESERVE, _RESERVE_FOR_LEDGER = 4 << 20, 64 << 20


class StatusFile:
    def __init__(self, folder: str, follows_memory: bool) -> None:
        self._folder = folder
        # Address space for the last status of a script that has used up its own. Never written, it takes no RAM.
        self._reserve = mmap.mmap(-1, _RESERVE_FOR_LEDGER if follows_memory else _RESERVE, mmap.MAP_PRIVATE)
        self._open = open  # the one from before the file guard
        self._status = Status(sys.executable)
        self._fill_in: Callable[[Status], None] = lambda _: None
        self.write()
        # SIGURG is ignored by default, so it is safe to send to every process of the job.
        self._stacks = open(os.path.join(folder, "stacks.txt"), "a")  # noqa: SIM115
        faulthandler.register(signal.SIGURG, self._stacks, all_threads=False)
        self._print_exception = sys.excepthook
        sys.excepthook = self._note_exception
        atexit.register(self.write)

    def attached(self, framework: str, fill_in: Callable[[Status], None]) -> None:
        self._status.framework, self._fill_in = framework, lambda _: None
        self.write()
        self._fill_in = fill_in

    def write(self) -> None:
        self._fill_in(self._status)
        path = os.path.join(self._folder, f"status.{os.getpid()}.json")
        with contextlib.suppress(OSError), self._open(path, "wb") as file:
            file.write(codec.encode(self._status))

    def note_work(self, kind: str) -> None:
        """Files that were complete before the job's first work of this kind are its preprocessing."""
        time.sleep(_CLOCK_TICK_S)
        with contextlib.suppress(OSError):
            self._open(os.path.join(self._folder, f"began.{kind}"), "x").close()
            with self._open(os.path.join(self._folder, "unfinished"), "ab") as log:
                log.write(b"".join(os.fsencode(path) + b"\0" for path in files_being_written("self")))

    def _note_exception(self, kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        self._reserve.close()
        status = self._status
        status.error, status.causes, status.failed_at = summary_of(error), _causes(error), os.times().elapsed
        self.write()
        # The script's error should read as it does without ampdoctor.
        self._print_exception(kind, error.with_traceback(_without_probe(trace)), error.__traceback__)


def summary_of(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(type(error), error)).strip()[:2000]


def _causes(error: BaseException | None) -> str:
    """A client library wraps the system's error in several of its own."""
    chain: list[BaseException] = []
    while error is not None and len(chain) < 10:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return "\n".join(map(summary_of, chain))


def _without_probe(trace: TracebackType | None) -> TracebackType | None:
    entries = []
    while trace is not None:
        if not trace.tb_frame.f_globals.get("__name__", "").startswith("_ampdoctor.") or trace.tb_next is None:
            entries.append(trace)
        trace = trace.tb_next
    for entry in reversed(entries):
        trace = TracebackType(trace, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return trace


def headline_of(error: BaseException) -> str:
    """A line that ends in a colon leads up to the cause."""
    return summary_of(error).replace(":\n", ": ").splitlines()[0][:200]
