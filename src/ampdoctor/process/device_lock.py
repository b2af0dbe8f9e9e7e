"""Two runs on one device would spoil each other's timings, so they take turns."""

import contextlib
import fcntl
import hashlib
import os
import socket
import time
from collections.abc import Callable, Iterator
from typing import BinaryIO

from ampdoctor import interrupts
from ampdoctor.process.workspace import home

# A run that was suspended keeps its turn. This is under the time for which ranks wait for one another.
_LONGEST_WAIT_S = 240.0
_POLL_S = 0.02


class DeviceLock:
    def __init__(
        self,
        waiting: Callable[[], contextlib.AbstractContextManager[None]] = contextlib.nullcontext,
        longest_wait_s: float = _LONGEST_WAIT_S,
    ) -> None:
        self.gave_up = False
        self._waiting, self._longest_wait_s = waiting, longest_wait_s
        # The home folder may be shared between a cluster's machines.
        device = f"{socket.gethostname()} {os.environ.get('CUDA_VISIBLE_DEVICES', '0')}"
        self._path = home() / f"turn-{hashlib.sha256(os.fsencode(device)).hexdigest()[:12]}.lock"

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            # Where no lock can be had, as in a read-only folder, the run goes on without.
            with contextlib.suppress(OSError):
                lock = stack.enter_context(self._path.open("ab"))
                self._wait_for(lock)
                # Closing would not do: a loader worker forked meanwhile shares the lock.
                stack.callback(fcntl.flock, lock, fcntl.LOCK_UN)
            yield

    def _wait_for(self, lock: BinaryIO) -> None:
        if self.gave_up or _try_lock(lock):
            return
        began = time.monotonic()
        with self._waiting():
            while not (self.gave_up or _try_lock(lock)):
                interrupts.raise_if_asked()
                time.sleep(_POLL_S)
                self.gave_up = time.monotonic() - began > self._longest_wait_s


def _try_lock(lock: BinaryIO) -> bool:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
