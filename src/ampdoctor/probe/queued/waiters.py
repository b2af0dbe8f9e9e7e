"""Learns when queued work was done, from threads that wait for it while the script goes on."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable

from ..core.clocks import now
from ..core.user_timers import Markers


class _Waiter(threading.Thread):
    def __init__(self, wait: Callable[[], None]) -> None:
        super().__init__(daemon=True)
        self.done_at, self._wait = now(), wait

    def run(self) -> None:
        with contextlib.suppress(Exception):  # the script meets the same error, or has given the array away
            self._wait()
            self.done_at = now()
        del self._wait  # it holds the step's results


class Waiters(Markers):
    def __init__(self, pending: Callable[[], Callable[[], None] | None]) -> None:
        """`pending` gives a function that waits for all that has been queued, or None if nothing has."""
        self._pending = pending

    def mark(self) -> _Waiter | None:
        wait = self._pending()
        self.unsynced = wait is not None
        if wait is None:
            return None
        waiter = _Waiter(wait)
        waiter.start()
        return waiter

    def reached_at(self, mark: _Waiter) -> float:
        mark.join()
        return mark.done_at
