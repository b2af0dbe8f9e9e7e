"""Chooses the protection that this machine offers, and starts each launch of the job under it."""

import contextlib
import copy
import json
import os
import re
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from ampdoctor.errors import BadInput
from ampdoctor.probe.wire import Guarding
from ampdoctor.process.sandbox import network
from ampdoctor.process.sandbox.carrying import carry_over
from ampdoctor.process.sandbox.inside.mounts import layer_name
from ampdoctor.process.sandbox.owners import writable_among_others
from ampdoctor.process.sandbox.uploaders import write_stand_ins
from ampdoctor.record.run import Protection

_SUPERVISOR = (
    "import sys; sys.path.append(sys.argv[1]); from ampdoctor.process.sandbox.inside.supervisor import main; main()",
    str(Path(__file__).parents[3]),
)
# It waits until ampdoctor and every supervisor have gone, so it also tidies up after a SIGKILL.
_JANITOR = 'cat > /dev/null; chmod -R u+rwX "$@"; rm -rf "$@"'
_TRIAL_S, _EXITING_S = 30.0, 40.0
_LEAST_FREE_BYTES, _RESERVE_BYTES = 16 << 20, 1 << 30
_LARGEST_COPY_BYTES = 512 << 20
_SHARED_MEMORY = Path("/dev/shm")
_PASSING_SEGMENT = re.compile(r"sem\.|torch_|psm_|nccl-|cuda\.shm|pulse-|__KMP_")
_MPS_PIPES = "/tmp/nvidia-mps"


@dataclass
class Orders:
    """What the supervisor is told."""

    protection: Protection
    scratch: str
    network: bool
    own_processes: bool = True
    command: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    shared: list[str] = field(default_factory=list)
    prepared: list[str] = field(default_factory=list)
    addresses: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)
    held: list[int] = field(default_factory=list)


class Sandbox:
    """One for all the launches of a command. It makes nothing until `open`."""

    def __init__(self, folder: Path, command: list[str], with_network: bool, is_wanted: bool) -> None:
        self.has_network = with_network or network.spans_nodes(command, os.environ)
        self.protection: Protection = "python"
        self.scratch = self.sockets = folder
        self._folder, self._is_wanted, self._own_processes = folder, is_wanted, True
        self._janitor: subprocess.Popen[bytes] | None = None
        self._reserve = 0
        self._parent: Sandbox | None = None
        self._may_carry, self._has_searched = True, False
        named = (word.rpartition("=")[2] for word in command[1:])
        self._prepared = {os.getcwd(), os.path.expanduser("~"), tempfile.gettempdir(), *filter(os.path.isdir, named)}

    @property
    def exchange(self) -> Path:
        """A folder that the job can really write to, and that lasts from launch to launch."""
        return (self._parent or self).scratch / "exchange"

    @property
    def is_beside(self) -> bool:
        return self._parent is not None

    @property
    def _compiled(self) -> Path:
        """What launches beside this sandbox have compiled. A layer that is in use cannot take it."""
        return (self._parent or self).scratch / "compiled"

    def keeps_launches_apart(self) -> bool:
        """Their files and their ports. Each needs a copy of what earlier launches have left."""
        if self.protection != "namespaces" or self.has_network:
            return False
        return sum(path.lstat().st_size for path in (self.scratch / "layers").rglob("*")) < _LARGEST_COPY_BYTES

    def beside(self) -> "Sandbox":
        """For one launch, which passes on only compiled code. This sandbox must have no launch running."""
        self._take_compiled()
        other = copy.copy(self)
        other._parent, other.scratch = self, Path(tempfile.mkdtemp(prefix="beside-", dir=self.scratch))
        shutil.copytree(self.scratch / "layers", other.scratch / "layers", symlinks=True)
        _lay_out(other.scratch)
        return other

    def open(self) -> None:
        if self._janitor is not None:
            return
        try:
            # A socket's path holds about 100 bytes.
            self.sockets = Path(
                tempfile.mkdtemp(prefix="ampdoctor-", dir=None if len(tempfile.gettempdir()) < 60 else "/tmp")
            )
            self._choose()
        except BaseException:
            if self.sockets != self._folder:
                _remove(self.sockets)
            raise
        self._reserve = max(_LEAST_FREE_BYTES, min(_RESERVE_BYTES, shutil.disk_usage(self.scratch).free // 10))
        command = ["/bin/sh", "-c", _JANITOR, "sh", str(self.scratch), str(self.sockets)]
        quiet: dict[str, Any] = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self._janitor = subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True, **quiet)

    def close(self) -> None:
        janitor, self._janitor = self._janitor, None
        if janitor is not None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                janitor.communicate(timeout=_EXITING_S)

    def for_probe(self) -> Guarding:
        return Guarding(self.protection, self.has_network, str(self.scratch))

    def start(
        self,
        command: list[str],
        environment: dict[str, str],
        own_folder: Path,
        files: Mapping[str, str],
        log: IO[bytes],
    ) -> "subprocess.Popen[bytes]":
        """Closing the result's standard input ends the job. `files` exist for the job alone, where that is possible."""
        assert self._janitor is not None and self._janitor.stdin is not None
        if self._parent is None:
            self._take_compiled()
        orders = Orders(self.protection, str(self.scratch), self.has_network, self._own_processes, command, environment)
        orders.shared, orders.held = (
            [str(own_folder), str(self.sockets), str(self.exchange)],
            [self._janitor.stdin.fileno()],
        )
        if self.protection == "namespaces":
            orders.shared += filter(os.path.isdir, [os.environ.get("CUDA_MPS_PIPE_DIRECTORY", _MPS_PIPES)])
            orders.prepared, orders.files = list(map(os.path.realpath, self._prepared)), dict(files)
            if not self.has_network:
                orders.addresses = network.own_addresses()
                orders.files["/etc/hosts"] = network.hosts_file(environment)
                environment |= network.loopback_variables(environment)
        else:
            orders.shared = [
                str(self.scratch),
                str(self.sockets),
                *([] if _kept_in_shared_memory() else [str(_SHARED_MEMORY)]),
            ]
            environment |= self._writable_places()
        if self.has_network or self.protection != "namespaces":
            search_path = environment.get("PATH", os.defpath)
            write_stand_ins(self.exchange / "programs", search_path)
            environment["PATH"] = f"{self.exchange / 'programs'}{os.pathsep}{search_path}"
        return _supervise(orders, log)

    def finish_launch(self, work_began_ns: int, unfinished: Collection[str]) -> None:
        """Once the job's processes have gone."""
        layers, kept = self.scratch / "layers", self.scratch / "kept"
        if self._parent is not None:
            carry_over(layers, self._compiled, 0, unfinished)
            _remove(self.scratch)
            return
        if self._may_carry:
            carry_over(layers, kept, work_began_ns, unfinished)
        for name in ("layers", "work", "deleted", "temporary"):
            _remove(self.scratch / name)
        if kept.exists():
            kept.rename(layers)
        _lay_out(self.scratch)

    def as_the_job_sees(self, paths: set[str]) -> set[str]:
        """Python's guard opens a file in the layer itself."""
        return {path.removeprefix(str(self.scratch / "layers" / layer_name("/"))) for path in paths}

    def carries_files(self) -> bool:
        return any(path.is_file() and "__pycache__" not in path.parts for path in (self.scratch / "layers").rglob("*"))

    def stop_carrying(self) -> None:
        """For a script that fails on what its last start left, such as an output folder that it wants to make."""
        self._may_carry = False
        self.finish_launch(0, ())

    def prepare(self, path: str | None) -> bool:
        """For a path, if known, that the job could not write to because of its owner. Tells whether that is news."""
        known = len(self._prepared)
        if path is None:
            self._prepared |= set() if self._has_searched else writable_among_others()
            self._has_searched = True
        else:
            self._prepared.add(next(filter(os.path.exists, map(str, (path, *Path(path).parents)))))
        return len(self._prepared) > known

    def is_nearly_full(self) -> bool:
        """Other programs may need that disk too."""
        return shutil.disk_usage(self.scratch).free < self._reserve

    def _take_compiled(self) -> None:
        if self._may_carry:
            carry_over(self._compiled, self.scratch / "layers", 0, ())

    def _choose(self) -> None:
        reasons: dict[Protection, str] = {}
        for protection, own_processes, base in self._ways():
            try:
                self.scratch = Path(tempfile.mkdtemp(prefix="ampdoctor-scratch-", dir=base)).resolve()
                _lay_out(self.scratch)
            except OSError as error:
                reasons.setdefault(protection, f"no scratch folder can be made in {base}: {error.strerror}")
                continue
            self.protection, self._own_processes = protection, own_processes
            reason = None if protection == "python" else self._trial()
            if reason is None:
                return
            reasons.setdefault(protection, reason)
            _remove(self.scratch)
        if not self._is_wanted:
            raise BadInput(
                f"The script was not started, since {reasons['python']}. Set AMPDOCTOR_HOME to a disk with space."
            )
        raise BadInput(
            "The script was not started, since this system offers no sandbox that would keep it from your files. "
            f"Namespaces: {reasons['namespaces']}. Landlock: {reasons['landlock']}. "
            "Pass --no-sandbox to go on with a guard that sees only Python's own writes."
        )

    def _ways(self) -> Iterator[tuple[Protection, bool, str]]:
        """An overlay's scratch cannot lie on a network file system, or on another overlay."""
        bases = list(dict.fromkeys([str(self._folder), tempfile.gettempdir(), "/var/tmp"]))
        if self._is_wanted:
            # Some containers hide parts of /proc, and then allow no new one.
            yield from (("namespaces", own, base) for own in (True, False) for base in [*bases, str(_SHARED_MEMORY)])
        yield from (("landlock" if self._is_wanted else "python", False, base) for base in bases)

    def _trial(self) -> str | None:
        """Why this protection does not work."""
        if sys.platform != "linux":
            return "they need Linux"
        with tempfile.TemporaryFile(dir=self.sockets) as log:
            trial = _supervise(Orders(self.protection, str(self.scratch), self.has_network, self._own_processes), log)
            with trial, contextlib.suppress(subprocess.TimeoutExpired):
                trial.wait(_TRIAL_S)
            log.seek(0)
            said = log.read().decode(errors="replace").strip().removeprefix("ampdoctor: ")
        if trial.returncode or said:
            return said or "it did not start"
        self.finish_launch(0, ())
        return None

    def _writable_places(self) -> dict[str, str]:
        """Native code is not redirected here, so it is told where it may write."""
        compiled = self.exchange / "compiled"
        names = (
            "TORCHINDUCTOR_CACHE_DIR",
            "TRITON_CACHE_DIR",
            "TORCH_EXTENSIONS_DIR",
            "CUDA_CACHE_PATH",
            "PYTORCH_KERNEL_CACHE_PATH",
        )
        compiled.mkdir(exist_ok=True)
        # Through a short link, since multiprocessing puts its sockets there.
        if not (link := self.sockets / "tmp").is_symlink():
            link.symlink_to(self.scratch / "temporary")
        return {
            "TMPDIR": str(link),
            "PYTHONDONTWRITEBYTECODE": "1",
            **{name: str(compiled / name.lower()) for name in names},
        }


def _supervise(orders: Orders, log: IO[bytes]) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [sys.executable, "-I", "-S", "-c", *_SUPERVISOR],
        stdin=subprocess.PIPE,
        stdout=log,
        stderr=log,
        pass_fds=orders.held,
        start_new_session=True,
    )
    assert process.stdin is not None
    process.stdin.write(json.dumps(asdict(orders)).encode() + b"\n")
    process.stdin.flush()
    return process


def _lay_out(scratch: Path) -> None:
    for name in ("root", "layers", "work", "memory", "exchange", "temporary"):
        (scratch / name).mkdir(exist_ok=True)


def _kept_in_shared_memory() -> bool:
    """Landlock can open that folder to loader workers only as a whole."""
    entries = _SHARED_MEMORY.iterdir() if _SHARED_MEMORY.is_dir() else ()
    return any(os.access(entry, os.W_OK) and not _PASSING_SEGMENT.match(entry.name) for entry in entries)


def _remove(folder: Path) -> None:
    """The job, and the kernel's overlay, leave folders that not even their owner may enter."""
    for parent, folders, _ in os.walk(folder):
        for inner in (Path(parent, name) for name in folders):
            with contextlib.suppress(OSError):
                if not inner.is_symlink():
                    inner.chmod(stat.S_IRWXU)
    shutil.rmtree(folder, ignore_errors=True)
