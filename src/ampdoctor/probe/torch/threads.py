"""The one thread whose model calls are the job's steps. Those of any other run as written."""

from __future__ import annotations

from threading import current_thread, get_ident, main_thread

from torch.utils.data import get_worker_info

from . import compat
from .job import Job

_MAIN = "MainThread"


def thread_name() -> str:
    """The same in every start of the script, and on every rank."""
    return _MAIN if current_thread() is main_thread() else current_thread().name


class StepThread:
    """It is the first to call a model, unless an earlier start has shown that another one trains."""

    def __init__(self, job: Job, name: str | None) -> None:
        self._job, self._name = job, name
        self._ident: int | None = None
        self._thread = main_thread()

    def claim(self) -> None:
        if self._ident != get_ident():
            self._ident, self._thread = get_ident(), current_thread()

    def is_here(self) -> bool:
        return self._ident == get_ident() and get_worker_info() is None

    def is_elsewhere(self) -> bool:
        """True in loader workers too."""
        return (self._ident != get_ident() and not self._may_claim()) or get_worker_info() is not None

    def has_a_better_claim(self) -> bool:
        """Asked as a backward pass begins. Autograd's own threads begin one only inside another."""
        is_first = not self._job.backward_passes and compat.backward_node() is None
        return is_first and get_worker_info() is None and self.is_elsewhere()

    def _may_claim(self) -> bool:
        if self._name is not None:
            return thread_name() == self._name
        if self._ident is None:
            return True
        if self._job.measuring or self._job.busy or (self._job.trains and self._thread.is_alive()):
            return False
        # A real job cannot be started again, so its main thread takes over from one that only prepares data.
        return current_thread() is main_thread()
