"""One start of the user's command, and the conversation with the probe inside it."""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from importlib.util import decode_source
from pathlib import Path
from typing import Any, Protocol, TypeVar, assert_never

import psutil

from ampdoctor import interrupts
from ampdoctor.edits.hunks import Conflict, edited_files
from ampdoctor.errors import BadInput
from ampdoctor.probe import codec, wire
from ampdoctor.process import tidy
from ampdoctor.process.attaching import start_up_files
from ampdoctor.process.ended import Ended
from ampdoctor.process.room import Room
from ampdoctor.process.sandbox.sandbox import Sandbox
from ampdoctor.process.target import Target
from ampdoctor.record.setting import Setting
from ampdoctor.text import without_colours

_Reply = TypeVar("_Reply")

_LOG_TAIL_LINES = 25
_EXITING_S = 40.0
_LAST_LOOK_S, _BUSY_SHARE = 0.3, 0.1
SCRATCH_FULL = "No space left on device for the job's writes"


class Outgrown(Exception):
    """What was taken for the step has turned out to be only a prelude to training."""

    def __init__(self, level: int, thread: str | None = None) -> None:
        self.level, self.thread = level, thread


class Follower(Exception):
    """This node is one of several, and another one leads."""


class Running(Protocol):
    """What the pool needs of the loop that it measures."""

    progress: wire.Progress  # with all readings so far
    several_nodes: bool

    def greeting(self, timeout: float) -> None:
        """Waits for the first step boundary."""

    def request(
        self, order: wire.Order[_Reply], setting: wire.Setting | None, timeout: float, stop_on_error: bool = False
    ) -> list[_Reply]:
        """One reply for each rank. `stop_on_error` gives up on an error in the model that the script might catch."""

    def follow(self) -> None:
        """Waits until the leading node has finished."""

    def close(self) -> None: ...


class Launch:
    def __init__(
        self, target: Target, run_folder: Path, room: Room, sandbox: Sandbox, plan: wire.Measuring, setting: Setting
    ) -> None:
        self._sandbox, self._room = sandbox, room
        self.progress = wire.Progress()
        self.several_nodes = False
        self._log = run_folder / "script.log"
        self._connection: socket.socket | None = None
        self._received = bytearray()
        self._process: subprocess.Popen[bytes] | None = None
        self._cleanup = contextlib.ExitStack()
        try:
            sandbox.open()
            self._start(target, plan, setting)
        except Conflict as conflict:
            raise Ended(None, str(conflict)) from None
        except OSError as error:
            self.close()
            raise BadInput(
                f"Cannot start {target.command[0]}: {error}. Check it, and the space in {run_folder}."
            ) from error

    def _start(self, target: Target, plan: wire.Measuring, setting: Setting) -> None:
        sandbox, env = self._sandbox, setting.env
        sources = target.sources | {
            os.path.realpath(file): decode_source(text) for file, text in edited_files(setting.edits).items()
        }
        self.folder = Path(tempfile.mkdtemp(prefix="launch-", dir=sandbox.scratch))
        self._cleanup.callback(shutil.rmtree, self.folder, ignore_errors=True)
        address = sandbox.sockets / self.folder.name.removeprefix("launch-")
        if sandbox.is_beside:  # the others' output must not pass for its own
            self._cleanup.callback(_move_to_end, own_log := self._log.with_name(f"{self.folder.name}.log"), self._log)
            self._log = own_log
        self._listener = self._cleanup.enter_context(socket.socket(socket.AF_UNIX))
        self._listener.bind(str(address))
        self._cleanup.callback(address.unlink, missing_ok=True)
        self._listener.listen()
        unset = [name for name, value in {**target.env, **env}.items() if value is None]
        whole_plan = wire.MeasuringPlan(plan, sandbox.for_probe(), str(address), str(self.folder), unset, sources)
        (self.folder / "plan.json").write_bytes(codec.encode(whole_plan))
        environment = target.environment(self.folder / "plan.json", env) | {"PYTHONUNBUFFERED": "1"}
        files = start_up_files(target.command, environment) if target.is_wrapped else {}
        self._shared_memory = tidy.shared_memory_names()
        with self._log.open("ab") as log:
            self._log_start = log.tell()
            self._process = sandbox.start([*target.command, *setting.args], environment, self.folder, files, log)

    def greeting(self, timeout: float) -> None:
        self._wait(self._listener, time.monotonic() + timeout)
        self._connection = self._cleanup.enter_context(self._listener.accept()[0])
        self._replies(timeout, stop_on_error=False)

    def request(
        self, order: wire.Order[_Reply], setting: wire.Setting | None, timeout: float, stop_on_error: bool = False
    ) -> list[_Reply]:
        assert self._connection is not None
        with contextlib.suppress(OSError):
            self._connection.sendall(codec.encode(wire.Request(order, setting)))
        return [codec.convert(reply, order.reply) for reply in self._replies(timeout, stop_on_error)]

    def follow(self) -> None:
        self._replies(float("inf"), stop_on_error=False)

    def send_signal(self, number: int) -> None:
        """To every process of the job."""
        for process in tidy.job_processes(self._process.pid) if self._process else ():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def close(self) -> None:
        if self._process is not None:
            if self.several_nodes and self._connection is not None:
                with contextlib.suppress(OSError):
                    self._connection.sendall(codec.encode(wire.Request(wire.Stop())))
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
        with self._room.ending(processes if is_private else []), contextlib.suppress(subprocess.TimeoutExpired):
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

    def _replies(self, timeout: float, stop_on_error: bool) -> list[Any]:
        deadline = time.monotonic() + timeout
        while True:
            match self._event(deadline):
                case wire.Replied(replies, progress, several_nodes):
                    self._advance(progress)
                    self.several_nodes = several_nodes
                    return replies
                case wire.Finished():
                    return []
                case wire.Follows():
                    raise Follower
                case wire.LongPause(step):
                    self._advance(wire.Progress(step))
                    raise Ended(0, statuses=[wire.Status(progress=wire.Progress(step))], is_in_pause=True)
                case wire.Outgrown(level, thread):
                    raise Outgrown(level, thread)
                case wire.Unmeasurable(reason):
                    raise BadInput(reason)
                case wire.Raised(error):
                    if stop_on_error:
                        raise Ended(None, error)
                case unknown:
                    assert_never(unknown)

    def _advance(self, progress: wire.Progress) -> None:
        known = self.progress
        step, phases = max(known.step, progress.step), progress.phases or known.phases
        self.progress = wire.Progress(step, phases, known.readings + progress.readings, progress.changed_at)

    def _event(self, deadline: float) -> wire.Event:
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
        try:
            event: wire.Event = codec.decode(bytes(line))
        except codec.OtherVersion as error:
            raise BadInput(f"The job speaks another protocol: {error}. Install one release, and run again.") from None
        return event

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
        statuses: list[wire.Status] = []
        for path in sorted(self.folder.glob("status.*.json"), key=lambda path: path.stat().st_mtime):
            with contextlib.suppress(OSError, ValueError, codec.OtherVersion):
                statuses.append(codec.decode(path.read_bytes()))
        # The first process to fail has the cause; the others, and the launcher, report its consequences.
        failed = min((each for each in statuses if each.error and code != 0), key=lambda s: s.failed_at, default=None)
        statuses.sort(key=lambda status: (-status.progress.step, -status.calls, status.framework is None))
        error, causes = (without_colours(failed.error or ""), failed.causes) if failed else (None, "")
        ended = Ended(code, error, statuses=statuses, output=self._output(), causes=causes)
        self._advance(ended.status.progress)
        return ended

    def _hung(self) -> Ended:
        assert self._process is not None
        processes = tidy.job_processes(self._process.pid)
        self.send_signal(signal.SIGURG)
        used_s = tidy.processor_seconds(processes)
        time.sleep(_LAST_LOOK_S)
        ended = self._ended(None)
        ended.hung, ended.was_busy = True, tidy.processor_seconds(processes) - used_s > _BUSY_SHARE * _LAST_LOOK_S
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


def _move_to_end(part: Path, whole: Path) -> None:
    with contextlib.suppress(OSError), part.open("rb") as source, whole.open("ab") as target:
        shutil.copyfileobj(source, target)
        part.unlink()
