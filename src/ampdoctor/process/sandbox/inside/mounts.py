"""Builds a root in which every file system is an overlay. What cannot be overlaid stays read-only."""

import contextlib
import errno
import os
import stat

from ampdoctor.process.sandbox.inside.system import (
    BIND,
    NO_DEVICES,
    NO_EXEC,
    NO_SUID,
    PRIVATE,
    READ_ONLY,
    RECURSIVE,
    REMOUNT,
    call,
    mount,
    unmount,
)

_KERNELS_OWN = ("/proc", "/sys", "/dev")
_NO_FILES = ("autofs", "binfmt_misc", "nsfs", "rpc_pipefs", "cgroup", "cgroup2", "mqueue", "proc", "sysfs")
_KEPT_FLAGS = {"nosuid": NO_SUID, "nodev": NO_DEVICES, "noexec": NO_EXEC}
# A folder that holds a mount point cannot be overlaid by an ordinary user. Its own files are copied, within limits.
_LARGEST_COPY, _MOST_COPIED = 8 << 20, 64 << 20


def layer_name(path: str) -> str:
    return path.replace("%", "%25").replace("/", "%2F")


def layer_path(name: str) -> str:
    return name.replace("%2F", "/").replace("%25", "%")


def is_within(path: str, folder: str) -> bool:
    return (path + "/").startswith(folder.rstrip("/") + "/")


def _mounts() -> dict[str, tuple[str, list[str]]]:
    """The type and options of the topmost mount at each point."""
    with open("/proc/self/mountinfo", "rb") as table:
        rows = [line.split(b" ") for line in table]
    return {
        os.fsdecode(row[4].decode("unicode_escape").encode("latin-1")): (
            row[row.index(b"-") + 1].decode(),
            row[5].decode().split(","),
        )
        for row in rows
    }


class Root:
    def __init__(self, scratch: str, is_privileged: bool, prepared: list[str]) -> None:
        """The folders of `prepared` paths are made in the scratch layer now, since their owners may be unknown here."""
        self._scratch, self._is_privileged, self._prepared = scratch, is_privileged, prepared
        self._root = os.path.join(scratch, "root")
        self._mounts = _mounts()
        self._copied = 0

    def build(self, shared: list[str]) -> None:
        """`shared` are ampdoctor's own folders, which stay really writable."""
        mount("none", "/", None, RECURSIVE | PRIVATE)
        self._show("/")
        self._cover("/")
        if not os.access(self._root + os.getcwd(), os.F_OK):
            raise OSError(errno.ENOENT, "the working directory cannot be reached in the sandbox")
        self._private_shared_memory()
        mount("tmpfs", self._root + self._scratch, "tmpfs")
        for folder in shared:
            os.makedirs(self._root + folder, exist_ok=True)
            mount(folder, self._root + folder, None, BIND)

    def enter(self, has_own_processes: bool, files: dict[str, str]) -> None:
        """`files` are written where the job alone sees them."""
        folder = os.getcwd()
        for path, text in files.items():
            with contextlib.suppress(OSError):
                self._place(path, text)
        if has_own_processes:
            mount("proc", self._root + "/proc", "proc", NO_SUID | NO_DEVICES | NO_EXEC)
        os.chdir(self._root)
        call("pivot_root", ".", ".")
        unmount(".")
        os.chdir(folder)

    def _place(self, path: str, text: str) -> None:
        exists = os.path.exists(path)
        own = os.path.join(self._scratch, "work", "own" + layer_name(path)) if exists else self._root + path
        with open(own, "w") as file:
            file.write(text)
        if exists:
            mount(own, self._root + path, None, BIND)

    def _holder(self, path: str) -> str:
        """The mount point that `path` lies on."""
        return max((point for point in self._mounts if is_within(path, point)), key=len)

    def _show(self, path: str) -> None:
        """Puts the real `path` in its place, read-only, with all that is mounted below it."""
        mount(path, self._root + path, None, BIND | RECURSIVE)
        holder = self._holder(path)
        for point in {path, *(point for point in self._mounts if is_within(point, path))}:
            kind, options = self._mounts.get(point) or self._mounts[holder]
            if "ro" in options or kind == "autofs" or is_within(point, "/proc"):
                continue
            try:
                mount(
                    "none",
                    self._root + point,
                    None,
                    REMOUNT | BIND | READ_ONLY | sum(_KEPT_FLAGS.get(name, 0) for name in options),
                )
            except OSError as error:
                # The job cannot reach it either, or another mount hides it.
                if error.errno not in (errno.EACCES, errno.ENOENT, errno.ENOTCONN, errno.ESTALE, errno.EINVAL):
                    raise

    def _cover(self, path: str) -> None:
        """`path` is shown already."""
        kind, options = self._mounts[self._holder(path)]
        below = [point for point in self._mounts if point != path and is_within(point, path)]
        nearest = [point for point in below if not any(other != point and is_within(point, other) for other in below)]
        if any(is_within(path, own) for own in _KERNELS_OWN) or (kind == "autofs" and not below):
            return
        if not os.path.isdir(path):
            self._copy_over(path)
        elif "ro" in options or kind in _NO_FILES:
            for point in nearest:
                self._cover(point)
        elif (self._is_privileged or not below) and self._overlay(path, os.path.join(self._scratch, "layers")):
            for point in nearest:
                with contextlib.suppress(FileNotFoundError, PermissionError, NotADirectoryError):
                    self._show(point)
                    self._cover(point)
        elif below:
            self._cover_entries(path)

    def _cover_entries(self, path: str) -> None:
        try:
            entries = list(os.scandir(path))
        except OSError:
            return
        is_rebuilt = os.access(path, os.W_OK) and path != "/"
        if is_rebuilt:
            mount(self._layer(path, os.path.join(self._scratch, "layers")), self._root + path, None, BIND)
        for entry in entries:
            with contextlib.suppress(FileNotFoundError, PermissionError, FileExistsError):
                if is_rebuilt:
                    self._rebuild(entry)
                if entry.is_dir(follow_symlinks=False) or entry.path in self._mounts:
                    self._cover(entry.path)

    def _rebuild(self, entry: os.DirEntry[str]) -> None:
        place = self._root + entry.path
        if entry.is_symlink():
            os.symlink(os.readlink(entry.path), place)
        elif entry.is_dir():
            os.makedirs(place, exist_ok=True)
            self._show(entry.path)
        elif entry.is_file() and not self._copy(entry.path, place):
            open(place, "ab").close()
            self._show(entry.path)

    def _copy_over(self, path: str) -> None:
        """For a file that is mounted on its own."""
        copy = os.path.join(self._scratch, "work", layer_name(path))
        if os.access(path, os.W_OK) and self._copy(path, copy):
            mount(copy, self._root + path, None, BIND)

    def _copy(self, source: str, target: str) -> bool:
        status = os.stat(source)
        is_small = status.st_size <= _LARGEST_COPY and self._copied + status.st_size <= _MOST_COPIED
        if not (stat.S_ISREG(status.st_mode) and is_small and os.access(source, os.R_OK)):
            return False
        self._copied += status.st_size
        with open(source, "rb") as reader, open(target, "wb") as writer:
            writer.write(reader.read())
        os.chmod(target, stat.S_IMODE(status.st_mode))
        os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
        return True

    def _layer(self, path: str, layers: str) -> str:
        layer = os.path.join(layers, layer_name(path))
        os.makedirs(layer, exist_ok=True)
        if self._is_privileged:
            status = os.stat(path)
            os.chown(layer, status.st_uid, status.st_gid)
            os.chmod(layer, stat.S_IMODE(status.st_mode))
        return layer

    def _overlay(self, path: str, layers: str) -> bool:
        work = os.path.join(os.path.dirname(layers), "work", layer_name(path))
        try:
            upper = self._layer(path, layers)
            os.makedirs(work, exist_ok=True)
            self._prepare(path, upper)
            # By descriptor, since a comma or a colon in a name would split the options.
            folders = [os.open(folder, os.O_PATH) for folder in (path, upper, work)]
        except OSError:
            return False
        options = "lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}".format(*folders)
        try:
            mount(
                "overlay",
                self._root + path,
                "overlay",
                0,
                f"{options},{'redirect_dir=on' if self._is_privileged else 'userxattr'}",
            )
        except OSError:
            # Where even the working directory has no overlay, this way of protection does not work.
            if is_within(os.getcwd(), path) and not any(
                p != path and is_within(p, path) and is_within(os.getcwd(), p) for p in self._mounts
            ):
                raise
            return False
        finally:
            for folder in folders:
                os.close(folder)
        return True

    def _prepare(self, path: str, upper: str) -> None:
        """The kernel cannot copy up what belongs to a user or group that this namespace has no number for."""
        for wanted in () if self._is_privileged else self._prepared:
            if is_within(wanted, path):
                place = os.path.join(upper, os.path.relpath(wanted, path))
                os.makedirs(place if os.path.isdir(wanted) else os.path.dirname(place), exist_ok=True)
                if os.path.isfile(wanted) and os.access(wanted, os.W_OK):
                    self._copy(wanted, place)

    def _private_shared_memory(self) -> None:
        """Data sets that lie there stay readable, and what is written stays in memory, as loader workers need."""
        if not os.path.isdir("/dev/shm"):
            return
        memory, real = os.path.join(self._scratch, "memory"), os.path.realpath("/dev/shm")
        size = os.statvfs(real)
        options = f"size={size.f_blocks * size.f_frsize},mode=1777"
        mount("tmpfs", memory, "tmpfs", 0, options)
        if not (os.listdir(real) and self._overlay(real, os.path.join(memory, "layers"))):
            mount("tmpfs", self._root + real, "tmpfs", 0, options)
