"""Keeps the user's command running for as long as there is something to measure, restarting it as needed."""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import msgspec

from ampdoctor.errors import AmpdoctorError, ScriptFailed
from ampdoctor.measure import failures, refusals, stats
from ampdoctor.measure.arms import Arm
from ampdoctor.measure.launch import Ended, Launch, Message, Outgrown, Running
from ampdoctor.measure.target import Target
from ampdoctor.measure.turns import Turns
from ampdoctor.record.setting import Setting
from ampdoctor.sandbox.sandbox import Sandbox

# Observation goes on for this long after the step is found.
_OBSERVED_STEPS, _OBSERVED_S = 4, 0.5
_STEPS_TO_FIND = 2


@dataclass(frozen=True)
class Options:
    budget: float | None = None
    timeout: float = 300.0
    prove: bool = True
    progress: Callable[[str], None] = lambda _: None
    network: bool = False
    sandbox: bool = True
    launcher: Callable[[Target, Path, Message, Mapping[str, str | None]], Running] | None = (
        None  # by default, a process
    )


class NoRestart(Exception):
    """A job on several nodes cannot be started again from one of them."""


class Session:
    def __init__(self, target: Target, folder: Path, options: Options) -> None:
        self.target, self.folder, self.options = target, folder, options
        self.sandbox = Sandbox(folder, target.command, options.network, options.sandbox)
        self._launcher = options.launcher or partial(Launch, self.sandbox)
        self.launch: Running | None = None
        self.launches = 0
        self.own_end: int | None = None  # the step boundaries that the script reaches, once known
        self.memory_end: int | None = None  # fewer, while arms that leak are running
        self.steps_seen = 0
        self.start_up_s = 0.0
        self.checking_s = 0.0  # in twin runs, besides their start-ups
        self.several_nodes = False
        self.phases: list[Message] = []
        self.readings: list[list[Message]] = []  # by launch
        self.notes: dict[str, str] = {}  # by topic: the first trouble of its kind that measuring went on after
        self.cycle: Message | None = None
        self.warm: set[str] = set()  # the keys of settings that are warm in this launch
        self.profiled = False  # the profiler leaves this launch's host slower for good
        self.longest_wait: float | None = None  # for a remedy that compiles
        self.turns = Turns(lambda: options.progress("Waiting for another run of ampdoctor to finish its timing"))
        self._key: str | None = None
        self._relaxed, self._searched, self._lowest_level = False, True, 0
        self._began = time.monotonic()

    @property
    def lifetime(self) -> int | None:
        return min(filter(None, (self.own_end, self.memory_end)), default=self.own_end)

    def clock(self) -> float:
        """Seconds spent measuring, without the script's own start-up, twin runs and the waits for other runs."""
        return time.monotonic() - self._began - self.start_up_s - self.checking_s - self.turns.waited_s

    def observe(self) -> Message:
        """Starts the script as written and finds its step. Raises the user's error if that fails."""
        while True:
            try:
                launch = self._start(Arm("as-written", Setting()))
                with self.turns.take():
                    began = time.monotonic()
                    for _ in range(max(1, min(_OBSERVED_STEPS, self.steps_left()))):
                        observed = launch.request({"do": "observe", "steps": 1}, self.options.timeout)[0]
                        self.cycle = observed["cycle"]
                        if time.monotonic() - began > _OBSERVED_S:
                            break
                self.note_progress(launch)
                return observed
            except Outgrown as outgrown:
                self.start_over(outgrown)
            except Ended as ended:
                self._learn_from(ended)

    def note_end(self, steps: int) -> None:
        """A launch that had to find its step first has missed some boundaries, which the next one will reach."""
        self.own_end = steps + (_STEPS_TO_FIND if self._searched and self.cycle else 0)

    def replay(self, steps: int) -> None:
        """Runs the script as written for some steps, for the sake of its clock readings."""
        with contextlib.suppress(Ended):
            launch = self._start(Arm("as-written", Setting()))
            with self.turns.take():
                launch.request({"do": "observe", "steps": steps}, self.options.timeout)
        self.stop()

    def follow(self) -> None:
        """Waits until the node that leads has finished."""
        assert self.launch is not None
        try:
            self.launch.follow()
        except Ended as ended:
            if not ended.is_clean:
                raise self._explain(ended) from None

    def start_over(self, outgrown: Outgrown) -> None:
        self.stop()
        self.cycle, self.own_end, self._lowest_level = None, None, outgrown.level
        self.readings.clear()
        self.phases = []

    def steps_left(self) -> int:
        if self.lifetime is None:
            return 1 << 60
        return self.lifetime - (self.launch.step if self.launch else 1)

    def serves(self, arm: Arm) -> bool:
        return self.launch is not None and self._key == arm.process_key

    def launch_for(self, arm: Arm, fresh: bool = False, twin: Message | None = None) -> Running:
        if self.launch is not None and self.serves(arm) and not fresh:
            return self.launch
        return self._start(arm, twin)

    def request(self, arm: Arm, order: Message, steps: int) -> list[Message]:
        launch = self.launch_for(arm)
        timeout = self.options.timeout
        if arm.starts_slowly and self.longest_wait is not None:
            timeout = self.longest_wait
        elif arm.setting.remedies and not arm.starts_slowly:
            timeout = min(timeout, 60 + 20 * steps * (arm.step_s or 1))
        order = order | {"setting": self.for_probe(arm.setting)}
        return launch.request(order, timeout, stop_on_error=not arm.is_as_written)

    def stop(self) -> None:
        launch, self.launch = self.launch, None
        if launch is not None:
            self.note_progress(launch)
            self.readings.append(launch.readings)
            launch.close()

    def note_progress(self, launch: Running) -> None:
        self.steps_seen = max(self.steps_seen, launch.step)
        if len(launch.phases) > len(self.phases) or not any(phase["models"] for phase in self.phases):
            self.phases = launch.phases

    def _start(self, arm: Arm, twin: Message | None = None) -> Running:
        if self.several_nodes:
            raise NoRestart
        began = time.monotonic()
        self.stop()
        self.launches += 1
        self.options.progress(
            "Starting the script" if self.launches == 1 else f"Starting the script again, for {arm.name}"
        )
        plan = {
            "cycle": self.cycle,
            "relaxed": self._relaxed,
            "lowest_level": self._lowest_level,
            "setting": self.for_probe(arm.setting) if arm.from_the_start else None,
            "twin": twin,
        }
        self._searched = self.cycle is None
        self._key, self.warm, self.profiled = arm.process_key, set(), False
        try:
            self.launch = self._greeted(plan, arm.setting.env)
        finally:
            self.start_up_s += time.monotonic() - began
        self.several_nodes = self.launch.several_nodes
        return self.launch

    def _greeted(self, plan: Message, env: Mapping[str, str | None]) -> Running:
        """Starts again where the sandbox itself may be why the script did not reach its first step."""
        while True:
            has_files = self.sandbox.carries_files()
            self.launch = launch = self._launcher(self.target, self.folder, plan, env)
            stats.load_while_waiting()
            try:
                launch.greeting(self.options.timeout)
                return launch
            except Ended as ended:
                is_owners_fault = refusals.prepare_for(ended, self.sandbox)
                if ended.hung or not (is_owners_fault or (has_files and not ended.status.get("calls"))):
                    raise
            self.launch = None
            launch.close()
            if not is_owners_fault:
                self.sandbox.stop_carrying()

    def close(self) -> None:
        self.stop()
        self.sandbox.close()

    def _learn_from(self, ended: Ended) -> None:
        """A script that ends before it is measured is started again, now that its cycle is known."""
        self.stop()
        if refusals.prepare_for(ended, self.sandbox):
            return
        cycle, steps = ended.status.get("cycle"), ended.status.get("steps", 0)
        if ended.is_clean and self.launches <= 3:
            if cycle and self._searched:
                self.cycle = cycle
                return
            if steps >= 3 and self.own_end is None:
                self.own_end = steps
                return
            if not self._relaxed and not cycle and "torch" in ended.status:
                self._relaxed = True
                return
        raise self._explain(ended)

    def _explain(self, ended: Ended) -> AmpdoctorError:
        log = self.folder / "script.log"
        if sentence := refusals.explain(ended, self.sandbox):
            return ScriptFailed(f"{sentence}\n\n{ended.error or ended.output}\n\nIts whole output is in {log}.")
        return failures.explain(ended, self.target, log, self.options.timeout)

    @staticmethod
    def for_probe(setting: Setting) -> Message:
        return {
            "precision": setting.precision,
            "remedies": msgspec.to_builtins(setting.remedies),
            "in_recipe": setting.in_recipe,
        }
