"""Has the kernel refuse every write outside some folders. It cannot redirect them: the probe does that for Python."""

import os
import struct

from ampdoctor.process.sandbox.inside.system import NO_NEW_PRIVILEGES, call, set_process

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION, _PATH_BENEATH = 1, 1
_WRITE_FILE, _REMOVE_AND_MAKE, _MOVE, _TRUNCATE = 1 << 1, 0b1_1111_1111 << 4, 1 << 13, 1 << 14


def restrict(writable: list[str]) -> None:
    version = call("syscall", _CREATE_RULESET, None, 0, _ASK_VERSION)
    to_files = _WRITE_FILE | (_TRUNCATE if version >= 3 else 0)
    everything = to_files | _REMOVE_AND_MAKE | (_MOVE if version >= 2 else 0)
    ruleset = call("syscall", _CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    devices = [entry.path for entry in os.scandir("/dev") if entry.name != "shm" and not entry.is_symlink()]
    # A shell's `> /dev/stderr` opens the log anew.
    files = [*devices, "/proc", os.path.realpath("/proc/self/fd/2")]
    for path, access in [*((path, everything) for path in writable), *((path, to_files) for path in files)]:
        if os.path.exists(path):
            handle = os.open(path, os.O_PATH)
            call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", access, handle), 0)
            os.close(handle)
    set_process(NO_NEW_PRIVILEGES, 1)
    call("syscall", _RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)
