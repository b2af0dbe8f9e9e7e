"""Gives the job its own mounts, processes, shared memory and network."""

import fcntl
import os
import socket
import struct

from ampdoctor.process.sandbox.inside.system import NEW_IPC, NEW_MOUNTS, NEW_NETWORK, NEW_PIDS, NEW_USERS, call

_SET_FLAGS, _SET_ADDRESS, _UP_AND_LOOPBACK = 0x8914, 0x8916, 0x49


def unshare(with_network: bool, with_own_processes: bool) -> bool:
    """Tells whether this process is privileged. If not, it goes into a user namespace, as itself."""
    kinds = NEW_MOUNTS | NEW_IPC | (0 if with_network else NEW_NETWORK) | (NEW_PIDS if with_own_processes else 0)
    user, group = os.geteuid(), os.getegid()
    try:
        call("unshare", kinds)
    except PermissionError:
        call("unshare", kinds | NEW_USERS)
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            with open(f"/proc/self/{name}", "w") as file:
                file.write(text)
        return False
    with open("/proc/self/uid_map") as file:
        return file.read().split() == ["0", "0", "4294967295"]


def start_loopback(addresses: list[str]) -> None:
    """The machine's own addresses lead to the job's loopback, so that its ranks find one another."""
    with socket.socket() as control:
        fcntl.ioctl(control, _SET_FLAGS, struct.pack("16sH22x", b"lo", _UP_AND_LOOPBACK))
        for number, address in enumerate(addresses):
            request = struct.pack("16sH2x4s16x", f"lo:{number}".encode(), socket.AF_INET, socket.inet_aton(address))
            fcntl.ioctl(control, _SET_ADDRESS, request)
