"""Finds the folders that an ordinary user may write to, and that the overlay cannot copy up by itself.

Those lie inside a folder of another user or group, as `/data/team/me` does.
"""

import contextlib
import os
import time
from collections import deque

_SYSTEMS_OWN = ("/proc", "/sys", "/dev", "/usr", "/etc", "/run", "/snap", "/boot", "/var/lib")
_SEARCH_S, _MOST_FOLDERS, _DEEPEST = 3.0, 300, 5


def writable_among_others() -> set[str]:
    own, deadline = (os.geteuid(), os.getegid()), time.monotonic() + _SEARCH_S
    found: set[str] = set()
    pending = deque([(os.getcwd(), 0), ("/", 0)])
    while pending and len(found) < _MOST_FOLDERS and time.monotonic() < deadline:
        folder, depth = pending.popleft()
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False) or entry.path in _SYSTEMS_OWN:
                    continue
                status = entry.stat()
                if os.access(entry.path, os.W_OK):
                    found.add(entry.path)
                if (status.st_uid, status.st_gid) != own and depth < _DEEPEST:
                    pending.append((entry.path, depth + 1))
    return found
