"""The clock against which a budget is spent."""

import contextlib
import time
from collections.abc import Iterator


class BudgetClock:
    """It stands still during the script's start-ups, twin runs and the waits for other runs."""

    def __init__(self) -> None:
        self._began = time.monotonic()
        self._stopped_at: float | None = None

    def __call__(self) -> float:
        return (time.monotonic() if self._stopped_at is None else self._stopped_at) - self._began

    @contextlib.contextmanager
    def stopped(self) -> Iterator[None]:
        if self._stopped_at is not None:
            yield
            return
        self._stopped_at = stopped_at = time.monotonic()
        try:
            yield
        finally:
            self._began += time.monotonic() - stopped_at
            self._stopped_at = None
