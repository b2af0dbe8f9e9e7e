"""Holds torch's global switches at a remedy's values."""

from __future__ import annotations

from collections.abc import Callable


class HeldFlags:
    """The script's own choice at its first model call is overridden. A later one, such as a region, is respected."""

    def __init__(self, read: Callable[[], dict[str, bool]], write: Callable[[str, bool], None]) -> None:
        self._read, self._write = read, write
        self._scripts: dict[str, bool] | None = None

    def hold(self, wanted: dict[str, bool]) -> None:
        current = self._read()
        self._scripts = self._scripts or current
        if current == self._scripts:
            for name in wanted.keys() & current.keys():
                self._write(name, wanted[name])

    def release(self) -> None:
        for name, value in (self._scripts or {}).items():
            self._write(name, value)
