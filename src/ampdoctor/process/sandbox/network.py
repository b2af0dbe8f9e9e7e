"""What a job needs to find itself without a network, and whether it needs one."""

import contextlib
import os
import re
import socket
from collections.abc import Mapping
from pathlib import Path

import psutil

_NODES_OPTION = re.compile(r"--(?:nnodes|num[_-]nodes|num[_-]machines)[= ](?:\d+:)?(\d+)")
# They ask a daemon or another machine to start the job's processes.
_REMOTE_LAUNCHERS = ("srun", "mpirun", "mpiexec")
_INTERFACE_VARIABLES = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME", "TP_SOCKET_IFNAME")


def spans_nodes(command: list[str], environment: Mapping[str, str]) -> bool:
    counts = _NODES_OPTION.findall(" ".join(command))
    counts += [environment.get(name, "") for name in ("SLURM_NNODES", "PET_NNODES", "NNODES")]
    # A rank that another launcher has started has its peers outside the sandbox.
    counts += [environment.get(name, "") for name in ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE")]
    return os.path.basename(command[0]) in _REMOTE_LAUNCHERS or any(each.isdigit() and int(each) > 1 for each in counts)


def own_addresses() -> list[str]:
    found = [
        each.address for listed in psutil.net_if_addrs().values() for each in listed if each.family == socket.AF_INET
    ]
    return [address for address in dict.fromkeys(found) if not address.startswith("127.")]


def hosts_file(environment: Mapping[str, str]) -> str:
    """No name server answers inside, and torchrun looks the machine's own name up."""
    known = ""
    with contextlib.suppress(OSError):
        known = Path("/etc/hosts").read_text(errors="replace")
    names = dict.fromkeys(filter(None, (socket.gethostname(), environment.get("MASTER_ADDR"))))
    return "".join(f"127.0.0.1 {name}\n" for name in names if name != "localhost") + known


def loopback_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Lightning imports mpi4py wherever it is installed, and Open MPI's helper daemon refuses a loopback interface."""
    return {
        "OMPI_MCA_ess_singleton_isolated": "1",
        **{name: "lo" for name in _INTERFACE_VARIABLES if name in environment},
    }
