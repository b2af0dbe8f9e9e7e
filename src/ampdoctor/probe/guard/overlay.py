"""Decides where a path really is. Changes land in a copy under the scratch folder, which later reads then see.

All state is on disk, so the processes of one job agree: `files/` mirrors absolute paths, `deleted/` marks the
files that the script believes gone, and `made.log` lists what it really created, for ampdoctor to tidy up.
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
    **{name: getattr(os, name) for name in ("stat", "lstat", "mkdir", "remove", "replace", "readlink")}
)
_open = open

_FOLDER_MARK = ".ampdoctor-deleted"
_LARGEST_COPY = 1 << 30
_UNGUARDED = re.compile(
    r"^/(dev|proc|sys)/|/__pycache__(/|$)|/torchinductor_[^/]*(/|$)|/\.triton(/|$)|/torch_extensions(/|$)"
)
_OUTPUT = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp|log)$|events\.out\.tfevents|checkpoint", re.I)
_CACHE_VARIABLES = (
    "XDG_CACHE_HOME",
    "HF_HOME",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "TORCH_HOME",
    "TRANSFORMERS_CACHE",
)
_COMPILER_VARIABLES = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TORCH_EXTENSIONS_DIR")


def _folders(*paths: str | None) -> tuple[str, ...]:
    return tuple(os.path.join(os.path.realpath(path), "") for path in paths if path)


class Overlay:
    def __init__(self, own_folder: str, scratch: str) -> None:
        self._files, self._deleted = os.path.join(scratch, "files"), os.path.join(scratch, "deleted")
        self._log, self._running = os.path.join(own_folder, "made.log"), os.path.join(own_folder, "running")
        self._free = _folders(own_folder, scratch, *map(os.environ.get, _COMPILER_VARIABLES))
        self._caches = _folders(os.path.expanduser("~/.cache"), *map(os.environ.get, _CACHE_VARIABLES))
        self._made: set[str] = set()
        self._temporary: tuple[str, ...] = ()
        self._read: set[str] = set()

    def resolve(self, path: Any, dir_fd: int | None = None, follow: bool = True) -> str | None:
        """The absolute path, or None for what is not guarded."""
        try:
            name = os.fsdecode(path)
            if dir_fd is not None and not os.path.isabs(name):
                name = os.path.join(real.readlink(f"/proc/self/fd/{dir_fd}"), name)
            if not name or "\0" in name or name.startswith(("/dev/", "/proc/")):
                return None
            name = _real_path(name, follow=False)
            # A link that the script has removed or replaced no longer leads anywhere.
            if follow and not self.has_copy(name) and not self.is_deleted(name):
                name = _real_path(name, follow=True)
        except (TypeError, OSError):
            return None
        inside = os.path.join(name, "")
        return None if inside.startswith(self._free + self._temporary) or _UNGUARDED.search(name) else name

    def is_untouched(self) -> bool:
        return not _exists(self._files) and not _exists(self._deleted)

    def for_reading(self, path: Any, dir_fd: int | None = None, follow: bool = True, opens: bool = False) -> Any:
        noting = opens and bool(self._made)
        name = self.resolve(path, dir_fd, follow) if noting or not self.is_untouched() else None
        if name is None:
            return path
        if noting and name in self._made and name not in self._read:
            self._read.add(name)
            self._note("read", name)
        if self.has_copy(name):
            return self._files + name
        if self.is_deleted(name):
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        return path

    def for_writing(
        self, path: Any, keep: bool, dir_fd: int | None = None, output: bool = False, follow: bool = True
    ) -> Any:
        """`keep` is for a write that needs the present content; `output` for one that is known to be a checkpoint."""
        name = self.resolve(path, dir_fd, follow)
        if name is None or (name in self._made and not output):
            return path
        if self.has_copy(name):
            return self._files + name
        if _exists(name) and name not in self._made:
            kind = real.lstat(name).st_mode
            if not stat.S_ISREG(kind) and not stat.S_ISLNK(kind):
                return path
            copy = self._new_copy(name)
            if not self.is_deleted(name):
                self._copy_up(name, copy) if keep else _open(copy, "wb").close()
            return copy
        if not _exists(os.path.dirname(name)):
            return path  # let it fail as it would
        cached = name.startswith(self._caches)
        # Until the first step a new file is a download or a cache; from then on it is an output.
        if not cached and (output or _OUTPUT.search(os.path.basename(name)) or _exists(self._running)):
            return self._new_copy(name)
        self.made(name)
        return path

    def for_download(self, name: str) -> str | None:
        """A new file that is to stay where the script puts it."""
        if _exists(name):
            return None
        self._made.add(name)
        return name

    def copy(self, source: str, target: str) -> None:
        with _open(source, "rb") as reader, _open(target, "wb") as writer:
            while block := reader.read(1 << 20):
                writer.write(block)

    def made(self, name: str) -> None:
        self._made.add(name)
        if not name.startswith(self._caches):
            self._note("made", name)

    def was_made(self, name: str) -> bool:
        return name in self._made

    def made_temporary(self, name: str) -> None:
        self._temporary += (os.path.join(name, ""),)
        self._note("temporary", name)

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
            if name in self._made:
                self._made.discard(name)
                real.remove(name)
            else:
                self._mark_deleted(self._deleted + name)
        elif not existed:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), name)

    def hide_folder(self, name: str) -> None:
        self._mark_deleted(os.path.join(self._deleted + name, _FOLDER_MARK))

    def show_folder(self, name: str) -> None:
        real.remove(os.path.join(self._deleted + name, _FOLDER_MARK))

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

    def _note(self, what: str, name: str) -> None:
        with contextlib.suppress(OSError), _open(self._log, "ab") as log:
            log.write(what.encode() + b" " + os.fsencode(name) + b"\0")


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
