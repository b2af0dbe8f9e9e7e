"""Runs a command as a container would that forbids some system calls.

python forbid.py namespaces[,landlock] COMMAND...
"""

import ctypes
import errno
import os
import platform
import struct
import sys

CALLS = {"namespaces": {"x86_64": 272, "aarch64": 97}[platform.machine()], "landlock": 444}
LOAD_NUMBER, IF_EQUAL, RETURN, REFUSE, ALLOW = 0x20, 0x15, 0x06, 0x50000 | errno.EPERM, 0x7FFF0000
NO_NEW_PRIVILEGES, SET_SECCOMP, FILTER = 38, 22, 2

program = [(LOAD_NUMBER, 0, 0, 0)]
for name in sys.argv[1].split(","):
    program += [(IF_EQUAL, 0, 1, CALLS[name]), (RETURN, 0, 0, REFUSE)]
program.append((RETURN, 0, 0, ALLOW))
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *line) for line in program))
prctl = ctypes.CDLL(None).prctl
assert prctl(NO_NEW_PRIVILEGES, 1, 0, 0, 0) == 0
assert prctl(SET_SECCOMP, FILTER, struct.pack("HP", len(program), ctypes.addressof(code)), 0, 0) == 0
os.execvp(sys.argv[2], sys.argv[2:])
