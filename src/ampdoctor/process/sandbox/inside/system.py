"""The system calls that Python lacks."""

import ctypes
import os

NEW_MOUNTS, NEW_IPC, NEW_USERS, NEW_PIDS, NEW_NETWORK = 0x20000, 0x8000000, 0x10000000, 0x20000000, 0x40000000
READ_ONLY, REMOUNT, BIND, RECURSIVE, PRIVATE = 1, 32, 4096, 16384, 1 << 18
NO_SUID, NO_DEVICES, NO_EXEC = 2, 4, 8
DIE_WITH_PARENT, ADOPT_ORPHANS, NO_NEW_PRIVILEGES = 1, 36, 38
_DETACH = 2

_libc = ctypes.CDLL(None, use_errno=True)


def call(name: str, *args: object) -> int:
    given = [
        ctypes.c_long(arg) if isinstance(arg, int) else os.fsencode(arg) if isinstance(arg, str) else arg
        for arg in args
    ]
    result: int = getattr(_libc, name)(*given)
    if result < 0:
        number = ctypes.get_errno()
        raise OSError(number, f"{name}: {os.strerror(number)}")
    return result


def mount(source: str, target: str, kind: str | None = None, flags: int = 0, options: str | None = None) -> None:
    call("mount", source, target, kind, flags, options)


def unmount(target: str) -> None:
    call("umount2", target, _DETACH)


def set_process(option: int, value: int) -> None:
    call("prctl", option, value, 0, 0, 0)
