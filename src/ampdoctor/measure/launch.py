"""One start of the user's command, and the conversation with the probe inside it."""

import contextlib
import json
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import psutil

from ampdoctor import interrupts
from ampdoctor.errors import BadInput
from ampdoctor.measure import tidy
from ampdoctor.measure.attaching import start_up_files
from ampdoctor.measure.target import Target
from ampdoctor.sandbox.sandbox import Sandbox

Message = dict[str, Any]

_LOG_TAIL_LINES = 25
_EXITING_S = 40.0
SCRATCH_FULL = "No space left on device for the job's writes"


@dataclass
class Ended(Exception):
    """The script stopped answering. `code` is None when it is still running."""

    code: int | None
    error: str | None = None
    hung: bool = False
    statuses: list[Message] = field(default_factory=list)  # one for each Python process, busiest first
    output: str = ""
    causes: str = ""  # the errors behind `error`, a line each

    @property
    def status(self) -> Message:
        return self.statuses[0] if self.statuses else {}

    @property
    def is_clean(self) -> bool:
        return self.code == 0 and self.error is None

    @property
    def reason(self) -> str:
        if self.error:
            return self.error
        if self.hung:
            return "it hung"
        if self.code is not None and (self.code < 0 or 128 < self.code < 128 + signal.NSIG):
            number = -self.code if self.code < 0 else self.code - 128
            hint = ", which the system does when memory runs out" if number == signal.SIGKILL else ""
            return f"it was killed by signal {int(number)}{hint}"
        return f"it exited with code {self.code}"

    @property
    def headline(self) -> str:
        return self.reason.strip().splitlines()[0][:300]


class Outgrown(Exception):
    """What was taken for the step has turned out to be only a prelude to training."""

    def __init__(self, level: int) -> None:
        self.level = level


class Follower(Exception):
    """This node is one of several, and another one leads."""


class Running(Protocol):
    """What a session needs of the loop that it measures."""

    step: int
    readings: list[Message]
    phases: list[Message]
    several_nodes: bool

    def greeting(self, timeout: float) -> list[Message]: ...

    def request(self, order: Message, timeout: float, stop_on_error: bool = False) -> list[Message]: ...

    def follow(self) -> None: ...

    def close(self) -> None: ...


class Launch:
    def __init__(
        self, sandbox: Sandbox, target: Target, run_folder: Path, plan: Message, env: Mapping[str, str | None]
    ) -> None:
        self._sandbox = sandbox
        self.step = 0
        self.readings: list[Message] = []
        self.phases: list[Message] = []
        self.several_nodes = False
        self._log = run_folder / "script.log"
        self._connection: socket.socket | None = None
        self._received = bytearray()
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()
        try:
            sandbox.open()
            self._start(target, plan, env)
        except OSError as error:
            self.close()
            raise BadInput(
                f"Cannot start {target.command[0]}: {error}. Check it, and the space in {run_folder}."
            ) from error

    def _start(self, target: Target, plan: Message, env: Mapping[str, str | None]) -> None:
        sandbox = self._sandbox
        self.folder = Path(tempfile.mkdtemp(prefix="launch-", dir=sandbox.scratch))
        self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
        address = sandbox.sockets / "socket"
        self._listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(address))
        self._cleanup.callback(address.unlink, missing_ok=True)
        self._listener.listen()
        unset = [name for name, value in {**target.env, **env}.items() if value is None]
        own = {"socket": str(address), "folder": str(self.folder), "unset": unset}
        (self.folder / "plan.json").write_text(json.dumps(plan | own | sandbox.for_probe()))
        environment = target.environment(self.folder / "plan.json", env) | {"PYTHONUNBUFFERED": "1"}
        files = start_up_files(target.command, environment) if target.is_wrapped else {}
        self._shared_memory = tidy.shared_memory_names()
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            self._process = sandbox.start(target.command, environment, self.folder, files, log)

    def greeting(self, timeout: float) -> list[Message]:
        """Waits for the first step boundary."""
        self._wait(self._listener, time.monotonic() + timeout)
        self._connection = self._cleanup.enter_context(self._listener.accept()[0])
        return self._reply(timeout, stop_on_error=False)

    def request(self, order: Message, timeout: float, stop_on_error: bool = False) -> list[Message]:
        """One reply for each rank. `stop_on_error` gives up on an error in the model that the script might catch."""
        assert self._connection is not None
        with contextlib.suppress(OSError):
            self._connection.sendall(json.dumps(order).encode() + b"\n")
        return self._reply(timeout, stop_on_error)

    def follow(self) -> None:
        """Waits until the leading node has finished."""
        self._reply(float("inf"), stop_on_error=False)

    def close(self) -> None:
        if self._process is not None:
            if self.several_nodes and self._connection is not None:
                with contextlib.suppress(OSError):
                    self._connection.sendall(b'{"do": "stop"}\n')
                    time.sleep(2)  # for the other nodes to read it from this one's store
            self._end_job(self._process)
            self._process = None
        self._cleanup.close()

    def _end_job(self, supervisor: "subprocess.Popen[bytes]") -> None:
        processes = tidy.job_processes(supervisor.pid)
        unfinished = tidy.files_being_written(processes)
        is_private = self._sandbox.protection == "namespaces"
        segments = [] if is_private else tidy.shared_memory_of(processes, self._shared_memory)
        # A process that is stuck in a driver outlives SIGKILL, and must not cost the user the record.
        with contextlib.suppress(subprocess.TimeoutExpired):
            supervisor.communicate(timeout=_EXITING_S)
        for segment in segments:
            segment.unlink(missing_ok=True)
        with contextlib.suppress(OSError):
            unfinished |= set(map(os.fsdecode, (self.folder / "unfinished").read_bytes().split(b"\0")))
        # A model may do the preprocessing of a job that then trains.
        marks = [mark for kind in ("training", "calls") if (mark := self.folder / f"began.{kind}").exists()]
        self._sandbox.finish_launch(
            marks[0].stat().st_ctime_ns if marks else 0, self._sandbox.as_the_job_sees(unfinished)
        )

    def _reply(self, timeout: float, stop_on_error: bool) -> list[Message]:
        deadline = time.monotonic() + timeout
        while True:
            message = self._message(deadline)
            if "ranks" in message:
                first = message["ranks"][0]
                self.step, self.phases = first["step"], first["phases"]
                self.readings += first["readings"]
                self.several_nodes = message.get("several_nodes", False)
                return list(message["ranks"])
            if "finished" in message:
                return []
            if "follows" in message:
                raise Follower
            if "outgrown" in message:
                raise Outgrown(message["outgrown"])
            if "error" in message or stop_on_error:
                raise Ended(None, message.get("error") or message["raised"])

    def _message(self, deadline: float) -> Message:
        assert self._connection is not None
        while b"\n" not in self._received:
            self._wait(self._connection, deadline)
            try:
                data = self._connection.recv(1 << 20)
            except OSError:
                data = b""
            if not data:
                raise self._ended(self._exit_code())
            self._received += data
        line, _, self._received = self._received.partition(b"\n")
        return dict(json.loads(line))

    def _wait(self, source: socket.socket, deadline: float) -> None:
        assert self._process is not None
        while True:
            interrupts.raise_if_asked()
            if select.select([source], [], [], 0.1)[0]:
                return
            if self._process.poll() is not None:
                raise self._ended(self._process.returncode)
            if self._sandbox.is_nearly_full():
                raise Ended(None, SCRATCH_FULL, causes=SCRATCH_FULL)
            if time.monotonic() > deadline:
                raise self._hung()

    def _exit_code(self) -> int | None:
        """Of a script that has closed its socket. None if it lives on."""
        assert self._process is not None
        deadline = time.monotonic() + _EXITING_S
        while self._process.poll() is None and time.monotonic() < deadline:
            interrupts.raise_if_asked()
            time.sleep(0.02)
        return self._process.returncode

    def _ended(self, code: int | None) -> Ended:
        statuses = []
        for path in sorted(self.folder.glob("status.*.json"), key=lambda path: path.stat().st_mtime):
            with contextlib.suppress(OSError, ValueError):
                statuses.append(json.loads(path.read_bytes()))
        # The first process to fail has the cause; the others, and the launcher, report its consequences.
        failed = sorted((status for status in statuses if "error" in status), key=lambda status: status["failed_at"])
        statuses.sort(key=lambda status: (-status.get("steps", 0), -status.get("calls", 0), "torch" not in status))
        ended = Ended(
            code, failed[0]["error"] if failed and code != 0 else None, statuses=statuses, output=self._output()
        )
        ended.causes = failed[0].get("causes", "") if ended.error else ""
        self.readings += ended.status.get("readings", [])
        self.phases = ended.status.get("phases", self.phases)
        return ended

    def _hung(self) -> Ended:
        assert self._process is not None
        for process in tidy.job_processes(self._process.pid):
            with contextlib.suppress(psutil.Error):
                process.send_signal(signal.SIGURG)
        time.sleep(0.3)
        ended = self._ended(None)
        ended.hung = True
        with contextlib.suppress(OSError):
            stack = (self.folder / "stacks.txt").read_text(errors="replace").splitlines()
            ended.output = "\n".join([line for line in stack if f"{os.sep}probe{os.sep}" not in line][:_LOG_TAIL_LINES])
        return ended

    def _output(self) -> str:
        try:
            with self._log.open("rb") as log:
                log.seek(max(self._log_start, self._log.stat().st_size - 20_000))
                return "\n".join(log.read().decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:])
        except OSError:
            return ""
