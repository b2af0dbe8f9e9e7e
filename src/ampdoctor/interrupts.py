"""Ctrl-C, SIGTERM and SIGHUP, which all become one KeyboardInterrupt.

Raised at any point, it could leak a lock of `subprocess`, be dropped in a finalizer, or cut short the ending of the job
and the saving of the record. So a command that runs a script defers it to where ampdoctor waits.
"""

import signal
import time

# Impatient repeats are ignored for this long. A later one is raised at once, in case the way out is stuck.
_GRACE_S = 10.0

_asked_at: float | None = None
_is_deferred = False


def listen() -> None:
    signal.signal(signal.SIGINT, _on_signal)
    signal.signal(signal.SIGTERM, _on_signal)
    # nohup has set SIGHUP to be ignored.
    if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
        signal.signal(signal.SIGHUP, _on_signal)


def defer() -> None:
    """From here on, the first signal waits for `raise_if_asked`."""
    global _is_deferred
    _is_deferred = True


def was_asked() -> bool:
    return _asked_at is not None


def raise_if_asked() -> None:
    if was_asked():
        raise KeyboardInterrupt


def _on_signal(*_: object) -> None:
    global _asked_at
    if _asked_at is None:
        _asked_at = time.monotonic()
        if not _is_deferred:
            raise KeyboardInterrupt
    elif time.monotonic() - _asked_at > _GRACE_S:
        raise KeyboardInterrupt
