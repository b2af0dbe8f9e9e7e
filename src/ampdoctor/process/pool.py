"""The one owner of the user's command: it starts it, starts it again as needed, and ends it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TypeVar

from ampdoctor.errors import AmpdoctorError, ScriptFailed
from ampdoctor.probe import wire
from ampdoctor.process import failures, refusals, start_errors
from ampdoctor.process.clock import BudgetClock
from ampdoctor.process.configuration import Configuration, for_probe
from ampdoctor.process.device_lock import DeviceLock
from ampdoctor.process.ended import Ended
from ampdoctor.process.failures import Blame, Circumstances, Failure, Mishap
from ampdoctor.process.launch import Launch, Running
from ampdoctor.process.room import Room
from ampdoctor.process.sandbox.sandbox import Sandbox
from ampdoctor.process.spares import Spares, Start
from ampdoctor.process.target import Target
from ampdoctor.record.setting import AS_WRITTEN, Setting

_Reply = TypeVar("_Reply")
Launcher = Callable[[wire.Measuring, Setting], Running]

ENDLESS = 1 << 60
# Observation goes on for this long after the step is found.
_OBSERVED_STEPS, _OBSERVED_S = 4, 0.5
_STEPS_TO_FIND, _STEPS_TO_FAIL = 2, 30
_MOST_SEARCHES = 3
_WRITTEN = Configuration(AS_WRITTEN, Setting(), is_as_written=True)
_NO_RESTART = "it needs a restart, which a job on several nodes does not allow"
_CHANGES = (
    "At step {:,} the script changed how it updates: its optimizer, or the number of backward passes in a step. "
    "The figures are for the steps before it."
)
_PAUSE_SHARE = 0.9  # of the timeout
_LONG_PAUSE = (
    "At step {:,} the script spent over {:.0f} s outside its step, as in a long validation. The figures are for the "
    "steps before it, and leave that time out."
)
_NO_TURN = "Another run of ampdoctor kept this device for minutes, and may have disturbed these timings."


@dataclass(frozen=True)
class Options:
    budget: float | None = None
    timeout: float = 300.0
    prove: bool = True
    progress: Callable[[str], None] = lambda _: None
    network: bool = False
    sandbox: bool = True
    twin_runs: bool = True  # of the script's half precision against fp32


class LaunchLost(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


@dataclass(frozen=True)
class History:
    """What the launches so far have seen of the script."""

    steps_seen: int = 0  # the most in any one launch
    phases: list[wire.Phase] = field(default_factory=list)
    readings: list[list[wire.Reading]] = field(default_factory=list)  # by launch

    def including(self, progress: wire.Progress) -> "History":
        is_fuller = len(progress.phases) > len(self.phases) or not any(phase.models for phase in self.phases)
        phases = progress.phases if is_fuller else self.phases
        return History(max(self.steps_seen, progress.step), phases, [*self.readings, progress.readings])


@dataclass
class _Process:
    launch: Running
    key: str
    has_searched: bool  # it had to find its step first
    warm: set[str] = field(default_factory=set)  # the keys of settings
    is_profiled: bool = False  # the profiler leaves its host slower for good
    setting_key: str | None = None  # of the latest request
    switched_at: int | None = None  # the step at which that setting followed another


class ProcessPool:
    def __init__(self, target: Target, folder: Path, options: Options, launcher: Launcher | None = None) -> None:
        """By default a launch is a process in a sandbox."""
        self.target, self.folder, self.options = target, folder, options
        self.sandbox = Sandbox(folder, target.command, options.network, options.sandbox)
        self.is_sandboxed = launcher is None
        self.clock = BudgetClock()
        self.lock = DeviceLock(self._waiting)
        self.launches = 0
        self.own_precision = AS_WRITTEN  # the variant that runs exactly as the script does
        self.start_up_s = 0.0
        self.gpu_uuid: str | None = None
        self.several_nodes = False  # such a job cannot be started again from one of them
        self.room = Room()
        self._launcher = launcher or partial(Launch, target, folder, self.room, self.sandbox)
        self._spares = Spares(
            self.sandbox, self.room, partial(Launch, target, folder, self.room), options.progress, options.timeout
        )
        self.may_start_together = False
        self._process: _Process | None = None
        self._plan = wire.Measuring(longest_pause_s=_PAUSE_SHARE * options.timeout)
        self._history = History()
        self._own_end: int | None = None  # the step boundaries that the script reaches, once known
        self._memory_end: int | None = None
        self.changes_at: int | None = None  # later steps hold other work, and cannot be compared with earlier ones
        self.mishaps: list[Mishap] = []  # under no remedy
        self.early_end: Ended | None = None  # of a script that could not be observed
        self._crash: str | None = None
        self._pause: str | None = None
        self._doubted_step: int | None = None
        self._restarts = False  # for each precision

    def __enter__(self) -> "ProcessPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.release()
        self._spares.close()
        self.sandbox.close()

    @property
    def log(self) -> Path:
        return self.folder / "script.log"

    @property
    def lifetime(self) -> int | None:
        """The steps that one launch can take."""
        return min(filter(None, (self._own_end, self._memory_end)), default=self._own_end)

    @property
    def step(self) -> int:
        return self._process.launch.progress.step if self._process else 1

    @property
    def history(self) -> History:
        return self._history.including(self._process.launch.progress) if self._process else self._history

    @property
    def calls_per_step(self) -> int:
        return self._plan.cycle.calls if self._plan.cycle else 1

    @property
    def notes(self) -> dict[str, str]:
        """By topic: the troubles that measuring went on after."""
        changes = self.changes_at and _CHANGES.format(self.changes_at)
        notes = {"turns": self.lock.gave_up and _NO_TURN, "crash": self._crash, "changing-step": changes}
        notes["long-pause"] = self._pause
        return {topic: text for topic, text in notes.items() if text}

    @property
    def restarts(self) -> bool:
        """For each precision."""
        return self._restarts

    def note_mishap(self, running: Configuration, mishap: Mishap | None) -> None:
        if mishap and not (running.setting.remedies or running.setting.edits):
            self.mishaps.append(mishap)

    def limit_steps(self, steps: int | None) -> None:
        """For as long as settings run whose memory grows."""
        self._memory_end = steps

    def process_key(self, configuration: Configuration) -> str:
        """Configurations with the same key can take turns in one process."""
        return configuration.lasting_key + configuration.setting.precision * self._needs_restart(configuration)

    def can_share(self, first: Configuration, second: Configuration) -> bool:
        return self.process_key(first) == self.process_key(second)

    def serves(self, configuration: Configuration, for_timing: bool = False) -> bool:
        process = self._process
        if process is None or (for_timing and process.is_profiled and not self.several_nodes):
            return False
        return process.key == self.process_key(configuration)

    def steps_left(self, configuration: Configuration) -> int:
        end = min(filter(None, (self.lifetime, self.changes_at)), default=self.lifetime)
        return ENDLESS if end is None else end - (self.step if self.serves(configuration) else 1)

    def is_warm(self, configuration: Configuration) -> bool:
        return bool(self._process and self.serves(configuration) and configuration.setting.key in self._process.warm)

    def note_warm(self, configuration: Configuration) -> None:
        if self._process is not None:
            self._process.warm.add(configuration.setting.key)

    def reserve(self, configuration: Configuration, steps: int, for_timing: bool = False) -> None:
        """Sees to it that the next request goes to a process with room for `steps`, as far as any has."""
        is_spoilt = self.serves(configuration) and not self.serves(configuration, for_timing)
        if is_spoilt or self.steps_left(configuration) < steps:
            self.release()

    def release(self) -> None:
        """Ends the running process, if there is one."""
        self._history, process, self._process = self.history, self._process, None
        if process is not None:
            process.launch.close()

    def observe(self) -> wire.Observation:
        """Starts the script as written and finds its step. Raises the user's error if that fails."""
        while True:
            try:
                launch = self._start(_WRITTEN).launch
                with self.lock.take():
                    began = time.monotonic()
                    for _ in range(max(1, min(_OBSERVED_STEPS, self.steps_left(_WRITTEN)))):
                        observed = launch.request(wire.Observe(1), None, self.options.timeout)[0]
                        self._plan = replace(
                            self._plan,
                            cycle=observed.cycle,
                            framework=observed.framework,
                            by_library=observed.by_library,
                        )
                        self._restarts, self.gpu_uuid = observed.restarts, observed.environment.device.uuid
                        if time.monotonic() - began > _OBSERVED_S:
                            break
                # Other frameworks take most of a GPU's memory whatever they need, and ranks do not wait for long.
                self.may_start_together = (
                    self.is_sandboxed and observed.framework == "torch" and not observed.script.parallel
                )
                self.room.needs_gpu = self.may_start_together and observed.environment.device.kind != "cpu"
                self.early_end = None
                return observed
            except Ended as ended:
                self._prepare_another_search(ended)

    def request(
        self, configuration: Configuration, order: wire.Order[_Reply], timeout: float, earlier_crashes: int = 0
    ) -> list[_Reply]:
        """One reply for each rank. It starts a process if none serves the configuration."""
        try:
            process = self._process if self._process and self.serves(configuration) else self._start(configuration)
            process.is_profiled = process.is_profiled or isinstance(order, wire.Profile)
            if process.setting_key not in (None, configuration.setting.key):
                process.switched_at = self.step
            process.setting_key = configuration.setting.key
            setting = for_probe(configuration.setting)
            timeout = min(timeout, self._patience_s(configuration, order) or timeout)
            replies = process.launch.request(order, setting, timeout, stop_on_error=not configuration.is_as_written)
        except Ended as ended:
            raise LaunchLost(self._failure(ended, configuration, order, earlier_crashes)) from None
        if (changed_at := process.launch.progress.changed_at) and not self.several_nodes:
            self.changes_at = min(changed_at, self.changes_at or ENDLESS)
            self.release()
            raise LaunchLost(Failure(Blame.NOTHING))
        return replies

    def forget_all_but(self, kept: list[Setting]) -> None:
        """Frees the graphs and compiled code of every other setting."""
        if self._process is not None:
            self._process.warm &= {setting.key for setting in kept}
            try:
                self._process.launch.request(wire.Forget(list(map(for_probe, kept))), None, self.options.timeout)
            except Ended:
                self.release()

    def replay(self, steps: int) -> None:
        """Runs the script as written for some steps, for the sake of its clock readings."""
        with contextlib.suppress(Ended):
            launch = self._start(_WRITTEN, is_expected=False).launch
            with self.lock.take():
                launch.request(wire.Observe(steps), None, self.options.timeout)
        self.release()

    def expect(self, configurations: Sequence[Configuration], twin: wire.Conditions | None = None) -> None:
        """Their processes are started along with the next one, as far as there is room. Twin runs go first."""
        starts = [self._start_of(configuration, twin) for configuration in configurations]
        self._spares.expect(starts if self.may_start_together else [])

    @contextlib.contextmanager
    def twin(self, configuration: Configuration, conditions: wire.Conditions) -> Iterator[Running]:
        """A process of its own, outside the budget."""
        with self.clock.stopped():
            try:
                yield self._start(configuration, conditions).launch
            finally:
                if not self.several_nodes:
                    self.release()

    def until_it_ends(self, follows_memory: bool = False, follows_values: bool = False) -> Ended | None:
        """Runs a script again that has ended in its first steps. None if it goes on this time."""
        plan = self._plan
        self._plan = replace(plan, follows_memory=follows_memory, follows_values=follows_values)
        try:
            self._start(_WRITTEN).launch.request(wire.Observe(_STEPS_TO_FAIL), None, self.options.timeout)
            return None
        except Ended as ended:
            return ended
        finally:
            self._plan = plan
            self.release()

    def start_over(self, lowest_level: int, thread: str | None) -> None:
        """Forgets the step, which was only a prelude."""
        self.release()
        self._plan = replace(self._plan, cycle=None, lowest_level=lowest_level, framework=None, by_library=False)
        self._plan = replace(self._plan, thread=thread or self._plan.thread)
        self._restarts = False
        self._own_end, self._history = None, History(self._history.steps_seen)

    def follow(self) -> None:
        """Waits until the node that leads has finished."""
        assert self._process is not None
        try:
            self._process.launch.follow()
        except Ended as ended:
            if not ended.is_clean:
                raise self._explain(ended) from None

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        self.options.progress("Waiting for another run of ampdoctor to finish its timing")
        with self.clock.stopped():
            yield

    def _start(
        self, configuration: Configuration, twin: wire.Conditions | None = None, is_expected: bool = True
    ) -> _Process:
        if self.several_nodes:
            raise LaunchLost(Failure(Blame.THIS_SETTING, _NO_RESTART))
        start = self._start_of(configuration, twin)
        with self._starting():
            self.launches += 1
            spare = self._spares.take(start, is_expected)
            if spare is None:
                again = f" again, for {configuration.name}" if self.launches > 1 else ""
                self.options.progress(f"Starting the script{again}")
                process = self._greeted(configuration, start.plan)
            else:
                self._process = process = _Process(spare, self.process_key(configuration), has_searched=False)
        self.several_nodes = process.launch.several_nodes
        return process

    def _start_of(self, configuration: Configuration, twin: wire.Conditions | None = None) -> Start:
        from_the_start = configuration.from_the_start or self._needs_restart(configuration)
        setting = for_probe(configuration.setting) if from_the_start else None
        return Start(replace(self._plan, setting=setting, twin=twin), configuration.lasting_key, configuration.setting)

    @contextlib.contextmanager
    def _starting(self) -> Iterator[None]:
        began = time.monotonic()
        try:
            with self.clock.stopped():
                self.release()
                yield
        finally:
            self.start_up_s += time.monotonic() - began

    def _patience_s(self, configuration: Configuration, order: object) -> float | None:
        """Only for the first step, since a later one that is slow has met the script's validation or saving."""
        return configuration.patience_s if isinstance(order, wire.CheckFinite) and not self.several_nodes else None

    def _needs_restart(self, configuration: Configuration) -> bool:
        return self._restarts and configuration.setting.precision not in (AS_WRITTEN, self.own_precision)

    def _greeted(self, configuration: Configuration, plan: wire.Measuring) -> _Process:
        """Starts again where the sandbox itself may be why the script did not reach its first step."""
        while True:
            has_files = self.sandbox.carries_files()
            launch = self._launcher(plan, configuration.setting)
            self._process = _Process(launch, self.process_key(configuration), plan.cycle is None)
            try:
                launch.greeting(self.options.timeout)
                return self._process
            except Ended as ended:
                is_owners_fault = refusals.prepare_for(ended, self.sandbox)
                if ended.hung or not (is_owners_fault or (has_files and not ended.status.calls)):
                    raise
            self._process = None
            launch.close()
            if not is_owners_fault:
                self.sandbox.stop_carrying()

    def _release_ended(self, ended: Ended) -> None:
        if ended.is_in_pause:
            self._pause = _LONG_PAUSE.format(ended.status.progress.step, self._plan.longest_pause_s)
        self.release()

    def _failure(self, ended: Ended, running: Configuration, order: object, earlier_crashes: int) -> Failure:
        process, key = self._process, running.setting.key
        warm = process.warm if process else set()
        reached = ended.status.progress.step or (self.step if process else 0)
        self._release_ended(ended)
        if refusals.prepare_for(ended, self.sandbox):
            return Failure(Blame.NOTHING)
        follows_another = process is not None and process.switched_at == reached
        may_be_the_watching = isinstance(order, (wire.Inspect, wire.MeasureMemory)) and not ended.is_clean
        may_be_only_slow = ended.hung and key not in warm
        if ended.status.overflow or not (may_be_the_watching or may_be_only_slow):
            self.note_mishap(running, failures.mishap_of(ended, key, reached))
        if may_be_the_watching:
            return Failure(Blame.NOTHING if follows_another else Blame.THIS_SETTING, ended.headline)
        circumstances = Circumstances(
            reached,
            was_warm=key in warm,
            was_first=not warm - {key},
            began_as_written=not (running.is_as_written or running.from_the_start or self._needs_restart(running)),
            follows_another=follows_another,
            was_timing=isinstance(order, wire.TimeBlock),
            has_remedies=bool(running.setting.remedies),
            earlier_crashes=earlier_crashes,
            is_doubted_step=reached == self._doubted_step,
            refusal=refusals.explain(ended, self.sandbox),
            patience_s=self._patience_s(running, order),
        )
        failure = failures.classify(ended, circumstances)
        self._doubted_step = reached if failure.blame is Blame.ANOTHER_SETTING else None
        if failure.blame is Blame.NOTHING:
            # A launch that had to find its step first has missed some boundaries, which the next one will reach.
            missed = _STEPS_TO_FIND if process and process.has_searched and self._plan.cycle else 0
            # Estimates only ever fall, so that a script whose length varies is not retried for ever.
            self._own_end = min(reached + missed, self._own_end or ENDLESS)
        elif failure.blame is Blame.THE_STEP:
            self._own_end = failure.last_step
        may_be_its_own = failure.blame in (Blame.THE_STEP, Blame.ANOTHER_SETTING) and not failure.is_left_over
        if may_be_its_own and not (running.setting.remedies or self._crash):
            self._crash = (
                f"After about {reached:,} steps, in {running.name}, the script failed and was restarted: "
                f"{failure.detail}"
            )
        return failure

    def _prepare_another_search(self, ended: Ended) -> None:
        """A script that ends before it is measured is started again, now that its cycle is known."""
        self.early_end = ended
        has_searched, status = bool(self._process and self._process.has_searched), ended.status
        self._release_ended(ended)
        if refusals.prepare_for(ended, self.sandbox):
            return
        if not ended.is_clean or self.launches > _MOST_SEARCHES:
            raise self._explain(ended)
        if status.cycle and has_searched and not status.generates:
            self._plan = replace(self._plan, cycle=status.cycle, framework=status.framework)
        elif status.progress.step >= wire.FEWEST_STEPS and self._own_end is None and not status.generates:
            self._own_end = status.progress.step
        elif status.generates and not (self._plan.repeat_generate or self._plan.any_module):
            self._plan, self._own_end = replace(self._plan, repeat_generate=True, cycle=None), None
        elif status.framework and not (self._plan.any_module or status.cycle or status.calls_elsewhere):
            self._plan = replace(self._plan, any_module=True)
        else:
            raise self._explain(ended)

    def _explain(self, ended: Ended) -> AmpdoctorError:
        if sentence := refusals.explain(ended, self.sandbox):
            return ScriptFailed(f"{sentence}\n\n{ended.error or ended.output}\n\nIts whole output is in {self.log}.")
        return start_errors.explain(ended, self.target, self.log, self.options.timeout)
