"""Decides where a path really is. Changes land in a copy under the scratch folder, which later reads then see.

All state is on disk, so the processes of one job agree: a layer mirrors absolute paths, as the kernel's overlay of
`/` would, and `deleted/` marks what the script believes gone. Nothing real is ever changed.
"""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
from types import SimpleNamespace
from typing import Any

# Captured before the guard replaces them.
real = SimpleNamespace(
    **{name: getattr(os, name) for name in ("stat", "lstat", "mkdir", "rmdir", "remove", "replace", "readlink")}
)
_open = open

_FOLDER_MARK = ".ampdoctor-deleted"
_LARGEST_COPY = 1 << 30
_UNGUARDED = re.compile(r"^/(dev(?!/shm/)|proc|sys)/")


class Overlay:
    def __init__(self, scratch: str) -> None:
        self._files, self._deleted = os.path.join(scratch, "layers", "%2F"), os.path.join(scratch, "deleted")
        self._free = os.path.join(scratch, "")

    def resolve(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str | None:
        """The absolute path, or None for what is not guarded."""
        try:
            name = os.fsdecode(path)
            if dir_fd is not None and not os.path.isabs(name):
                name = os.path.join(real.readlink(f"/proc/self/fd/{dir_fd}"), name)
            if not name or "\0" in name or _UNGUARDED.search(name):
                return None
            name = _real_path(name, follow=False)
            # A link that the script has removed or replaced no longer leads anywhere.
            if follow and not self.has_copy(name) and not self.is_deleted(name):
                name = _real_path(name, follow=True)
        except (TypeError, OSError):
            return None
        inside = os.path.join(name, "")
        return None if inside.startswith(self._free) or _UNGUARDED.search(name) else name

    def is_untouched(self) -> bool:
        return not _exists(self._files) and not _exists(self._deleted)

    def for_reading(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> Any:
        name = None if self.is_untouched() else self.resolve(path, dir_fd, follow)
        if name is None:
            return path
        if self.has_copy(name) or self.is_new_folder(name):
            return self._files + name
        if self.is_deleted(name):
            raise _missing(path)
        return path

    def for_writing(self, path: Any, keep: bool, dir_fd: int | None = None, follow: bool = True) -> Any:
        """`keep` is for a write that needs the present content."""
        name = self.resolve(path, dir_fd, follow)
        if name is None:
            return path
        if self.has_copy(name) or self.is_new_folder(name):
            return self._files + name
        if _exists(name) and not self.is_deleted(name):
            kind = real.lstat(name).st_mode
            if not stat.S_ISREG(kind) and not stat.S_ISLNK(kind):
                return path
            copy = self._new_copy(name)
            self._copy_up(name, copy) if keep else _open(copy, "wb").close()
            return copy
        self._need_parent(name, path)
        return self._new_copy(name)

    def is_new_folder(self, name: str) -> bool:
        return (
            _exists(self._files + name) and not _is_file(self._files + name) and (not _exists(name) or _is_file(name))
        )

    def make_folder(self, name: str, path: Any) -> None:
        if self.has_copy(name) or self.is_new_folder(name) or (_exists(name) and not self.is_deleted(name)):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), os.fspath(path))
        self._need_parent(name, path)
        if _is_file(os.path.join(self._deleted + name, _FOLDER_MARK)):
            real.remove(os.path.join(self._deleted + name, _FOLDER_MARK))
        else:
            _make_folders(self._files + name)

    def remove_folder(self, name: str) -> None:
        """It looks empty to the script."""
        if self.is_new_folder(name):
            real.rmdir(self._files + name)
        else:
            self._mark_deleted(os.path.join(self._deleted + name, _FOLDER_MARK))

    def _need_parent(self, name: str, path: Any) -> None:
        parent = os.path.dirname(name)
        if not self.is_new_folder(parent) and (not _exists(parent) or self.is_deleted(parent)):
            raise _missing(path)

    def copy(self, source: str, target: str) -> None:
        with _open(source, "rb") as reader, _open(target, "wb") as writer:
            while block := reader.read(1 << 20):
                writer.write(block)

    def has_copy(self, name: str) -> bool:
        return _is_file(self._files + name)

    def is_deleted(self, name: str) -> bool:
        marker = self._deleted + name
        return _is_file(marker) or _is_file(os.path.join(marker, _FOLDER_MARK))

    def remove(self, name: str) -> None:
        existed = self.has_copy(name)
        if existed:
            real.remove(self._files + name)
        if _exists(name) and not self.is_deleted(name):
            self._mark_deleted(self._deleted + name)
        elif not existed:
            raise _missing(name)

    def copies_in(self, name: str) -> str | None:
        return self._files + name if _exists(self._files + name) else None

    def _new_copy(self, name: str) -> str:
        _make_folders(os.path.dirname(self._files + name))
        return self._files + name

    def _mark_deleted(self, marker: str) -> None:
        _make_folders(os.path.dirname(marker))
        _open(marker, "w").close()

    def _copy_up(self, name: str, copy: str) -> None:
        if real.stat(name).st_size > _LARGEST_COPY:
            raise PermissionError(
                errno.EACCES,
                "ampdoctor does not let a measured script open a file over 1 GB for update; open it read-only",
                name,
            )
        self.copy(name, copy)


def _missing(path: Any) -> OSError:
    return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))


def _exists(name: str) -> bool:
    try:
        real.lstat(name)
    except OSError:
        return False
    return True


def _is_file(name: str) -> bool:
    try:
        return not stat.S_ISDIR(real.lstat(name).st_mode)
    except OSError:
        return False


def _make_folders(name: str) -> None:
    if not _exists(name):
        _make_folders(os.path.dirname(name))
        with contextlib.suppress(FileExistsError):
            real.mkdir(name)


def _real_path(name: str, follow: bool, depth: int = 0) -> str:
    """Like `os.path.realpath`, which would call back into the guard."""
    resolved = "/" if os.path.isabs(name) else os.getcwd()
    parts = [part for part in name.split("/") if part not in ("", ".")]
    for index, part in enumerate(parts):
        candidate = os.path.dirname(resolved) if part == ".." else os.path.join(resolved, part)
        if depth < 40 and (follow or index < len(parts) - 1):
            with contextlib.suppress(OSError):
                candidate = _real_path(os.path.join(resolved, real.readlink(candidate)), True, depth + 1)
        resolved = candidate
    return resolved
