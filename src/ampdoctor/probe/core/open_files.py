"""Asks Linux which files a process has open for writing."""

from __future__ import annotations

import contextlib
import os
import stat


def files_being_written(process: int | str) -> set[str]:
    """By their paths as that process sees them, which need not exist outside its sandbox."""
    found = set()
    with contextlib.suppress(OSError), os.scandir(f"/proc/{process}/fd") as links:
        for link in links:
            with contextlib.suppress(OSError):
                if link.stat(follow_symlinks=False).st_mode & stat.S_IWUSR:
                    found.add(os.readlink(link.path))
    return found
