"""Sends Python's own file functions through the overlay."""

from __future__ import annotations

import builtins
import errno
import io
import os
import stat
import sys
from collections.abc import Iterator
from typing import Any

from ..imports import when_imported
from ..patching import Builtin, Function
from .overlay import Overlay, real

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC | os.O_APPEND


def install(overlay: Overlay) -> None:
    guard = _Files(overlay)
    builtins.open = io.open = Builtin(io, "open", guard.open)
    routes: dict[str, Function] = {
        "open": guard.os_open,
        "stat": guard.look,
        "lstat": guard.look_at_link,
        "listdir": guard.listdir,
        "scandir": guard.scandir,
        "mkdir": guard.mkdir,
        "rmdir": guard.rmdir,
        "chdir": guard.look,
        "access": guard.access,
        "link": guard.link,
        "symlink": guard.link,
        "truncate": guard.truncate,
        **dict.fromkeys(("remove", "unlink"), guard.remove),
        **dict.fromkeys(("rename", "replace"), guard.rename),
        **dict.fromkeys(("chmod", "chown", "utime", "setxattr"), guard.change_metadata),
    }
    # Before Python 3.11, pathlib keeps its own references, if a .pth file has imported it already.
    accessor = getattr(sys.modules.get("pathlib"), "_NormalAccessor", None)
    for name, around in routes.items():
        if not hasattr(os, name):
            continue
        original, replacement = getattr(os, name), Builtin(os, name, around)
        setattr(os, name, replacement)
        for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
            if original in supported:
                supported.add(replacement)
        if hasattr(accessor, name):
            setattr(accessor, name, io.open if getattr(accessor, name) is io.open.__wrapped__ else replacement)
    when_imported("shutil", lambda shutil: setattr(shutil, "rmtree", Builtin(shutil, "rmtree", guard.rmtree)))


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))


class _Entries:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None: ...

    def close(self) -> None: ...


class _Files:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def open(self, original: Function, file: Any, mode: Any = "r", *args: Any, **kwargs: Any) -> Any:
        # An opener ends in os.open, which is guarded too.
        if isinstance(file, int) or not isinstance(mode, str) or kwargs.get("opener"):
            return original(file, mode, *args, **kwargs)
        if "x" in mode and os.path.lexists(file):
            raise _error(errno.EEXIST, file)
        if "r" in mode and "+" not in mode:
            path = self._overlay.for_reading(file)
        else:
            path = self._overlay.for_writing(file, keep="w" not in mode)
        stream = original(path, mode, *args, **kwargs)
        if path is not file:
            raw: Any = getattr(stream, "buffer", stream)
            getattr(raw, "raw", raw).name = os.fspath(file)
        return stream

    def os_open(
        self, original: Function, path: Any, flags: int, mode: int = 0o777, *, dir_fd: int | None = None
    ) -> Any:
        if not flags & _WRITING:
            return original(self._overlay.for_reading(path, dir_fd), flags, mode, dir_fd=dir_fd)
        if flags & os.O_EXCL and dir_fd is None and os.path.lexists(path):
            raise _error(errno.EEXIST, path)
        return original(self._overlay.for_writing(path, not flags & os.O_TRUNC, dir_fd), flags, mode, dir_fd=dir_fd)

    def look(self, original: Function, path: Any, **options: Any) -> Any:
        follow = options.get("follow_symlinks", True)
        return original(self._overlay.for_reading(path, options.get("dir_fd"), follow), **options)

    def look_at_link(self, original: Function, path: Any, **options: Any) -> Any:
        return original(self._overlay.for_reading(path, options.get("dir_fd"), follow=False), **options)

    def listdir(self, original: Function, path: Any = ".") -> Any:
        if self._overlay.is_untouched() or not isinstance(path, (str, os.PathLike)):
            return original(path)
        return [entry.name for entry in os.scandir(os.fsdecode(path))]

    def scandir(self, original: Function, path: Any = ".") -> Any:
        overlay = self._overlay
        name = None if overlay.is_untouched() or not isinstance(path, (str, os.PathLike)) else overlay.resolve(path)
        if name is None:
            return original(path)
        with original(overlay.for_reading(path)) as listing:
            entries = {entry.name: entry for entry in listing if not overlay.is_deleted(os.path.join(name, entry.name))}
        copies = overlay.copies_in(name)
        if copies:
            with original(copies) as listing:
                entries.update({entry.name: entry for entry in listing if self._is_own(name, entry)})
        return _Entries(list(entries.values()))

    def _is_own(self, folder: str, entry: Any) -> bool:
        """Folders in the layer that only lead to a copy are no entries of their own."""
        return not entry.is_dir(follow_symlinks=False) or self._overlay.is_new_folder(os.path.join(folder, entry.name))

    def access(self, original: Function, path: Any, *args: Any, **options: Any) -> Any:
        try:
            return original(self._overlay.for_reading(path, options.get("dir_fd")), *args, **options)
        except FileNotFoundError:
            return False

    def mkdir(self, original: Function, path: Any, mode: int = 0o777, *, dir_fd: int | None = None) -> None:
        name = self._overlay.resolve(path, dir_fd, follow=False)
        original(path, mode, dir_fd=dir_fd) if name is None else self._overlay.make_folder(name, path)

    def rmdir(self, original: Function, path: Any, *, dir_fd: int | None = None) -> None:
        name = self._overlay.resolve(path, dir_fd, follow=False)
        if name is not None and os.listdir(name):
            raise _error(errno.ENOTEMPTY, path)
        original(path, dir_fd=dir_fd) if name is None else self._overlay.remove_folder(name)

    def remove(self, original: Function, path: Any, *, dir_fd: int | None = None) -> None:
        name = self._overlay.resolve(path, dir_fd, follow=False)
        if name is None:
            original(path, dir_fd=dir_fd)
        elif self._is_folder(name):
            raise _error(errno.EISDIR, path)
        else:
            self._overlay.remove(name)

    def rmtree(self, original: Function, path: Any, ignore_errors: bool = False, *args: Any, **kwargs: Any) -> None:
        name = self._overlay.resolve(path, kwargs.get("dir_fd"), follow=False)
        if name is None or not self._is_folder(name):
            original(path, ignore_errors, *args, **kwargs)
            return
        for child in (os.path.join(name, entry) for entry in os.listdir(name)):
            self.rmtree(original, child) if self._is_folder(child) else os.remove(child)
        os.rmdir(name)

    def rename(self, original: Function, src: Any, dst: Any, **options: Any) -> None:
        overlay = self._overlay
        source = overlay.resolve(src, options.get("src_dir_fd"), follow=False)
        target = overlay.resolve(dst, options.get("dst_dir_fd"), follow=False)
        if source is None and target is None:
            original(src, dst, **options)
            return
        source_path, target_path = source or os.fsdecode(src), target or os.fsdecode(dst)
        if source == target:
            return
        if self._is_folder(source_path):
            os.makedirs(target_path, exist_ok=True)
            for entry in os.listdir(source_path):
                os.replace(os.path.join(source_path, entry), os.path.join(target_path, entry))
            os.rmdir(source_path)
            return
        present = overlay.for_reading(source_path, follow=False)
        real.lstat(present)
        destination = overlay.for_writing(target_path, keep=False, follow=False)
        if source is None or present is not source_path:
            try:
                real.replace(present, destination)
            except OSError as error:
                if error.errno != errno.EXDEV:
                    raise
                overlay.copy(present, destination)
                real.remove(present)
        else:
            overlay.copy(present, destination)
        if source is not None and os.path.lexists(source):
            overlay.remove(source)

    def link(self, original: Function, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        if os.path.lexists(dst):
            raise _error(errno.EEXIST, dst)
        overlay = self._overlay
        target = overlay.for_writing(dst, False, options.get("dir_fd", options.get("dst_dir_fd")), follow=False)
        if target is dst and original.__name__ == "symlink":
            original(src, dst, *args, **options)
            return
        # A write through a hard link, or through a link in the overlay, would reach the user's file.
        source = os.path.join(os.path.dirname(dst), src) if original.__name__ == "symlink" else src
        if os.path.isfile(source):
            overlay.copy(overlay.for_reading(source), target)

    def truncate(self, original: Function, path: Any, length: int) -> None:
        original(self._overlay.for_writing(path, keep=length > 0), length)

    def change_metadata(self, original: Function, path: Any, *args: Any, **options: Any) -> None:
        overlay = self._overlay
        name = overlay.resolve(path, options.get("dir_fd"))
        present = overlay.for_reading(path, options.get("dir_fd"))
        if name is None or present is not path:
            original(present, *args, **options)
        else:
            real.stat(name)

    def _is_folder(self, name: str) -> bool:
        try:
            return stat.S_ISDIR(os.lstat(name).st_mode)
        except OSError:
            return False
