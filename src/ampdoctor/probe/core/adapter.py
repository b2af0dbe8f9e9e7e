"""The base of every framework's adapter. It hands control to ampdoctor's orders at each step boundary."""

from __future__ import annotations

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from .. import wire
from . import length, options, start_up, variables
from .channel import Channel, Ranks, connect
from .clocks import Clocks, now
from .device import Device
from .frames import site_of, user_frames, user_site
from .library import Library, left_for_adapter
from .loop import CallPrecision, Kind, Loop
from .status import StatusFile, summary_of
from .steps import BACKWARD, MODEL
from .timing import BlockTimer
from .user_timers import Markers, UserTimerLog


@dataclass(frozen=True)
class Surroundings:
    """Inside the user's own process there is no socket, and nothing needs to outlive a crash."""

    folder: str
    clocks: Clocks
    socket: str | None = None
    status: StatusFile | None = None
    adapters: list[Adapter] = field(default_factory=list)  # one for each framework that the script has imported
    libraries: list[Library] = field(default_factory=list)

    @property
    def leader(self) -> Adapter | None:
        """The first to reach a step boundary. The others only watch."""
        return next((adapter for adapter in self.adapters if adapter.loop.step_count), None)

    def fill_in(self, status: wire.Status) -> None:
        busiest = max(self.adapters, key=lambda adapter: (adapter.has_learned, adapter.user_timers.calls))
        (self.leader or busiest).fill_in(status)


class Adapter(wire.Probe, ABC):
    """A subclass tells `loop` what the script does, calls `boundary` when the loop says so, and carries out orders."""

    restarts = False  # its precision can be set only from the script's start

    def __init__(self, framework: str, measuring: wire.Measuring, surroundings: Surroundings, markers: Markers) -> None:
        self.framework, self.measuring, self.surroundings = framework, measuring, surroundings
        self.has_learned = False
        self.user_timers = UserTimerLog(surroundings.clocks, markers)
        self.timer = BlockTimer(self.device)
        self.loop = Loop(measuring, self.timer, self.user_timers)
        self.site: wire.Site | None = None  # where a step begins
        self.generates = False  # a step is a call of transformers' `generate`
        self._first_position: tuple[int, int] | None = None
        self._channel: Channel | None = None
        self._connecting = threading.Lock()
        self._orders: Iterator[None] | None = None
        surroundings.adapters.append(self)
        if surroundings.status is not None:
            surroundings.status.attached(framework, surroundings.fill_in)

    def start(self) -> None:
        """The last thing that a subclass's constructor does."""
        if self.measuring.setting is not None:
            self._take_on(self.measuring.setting)

    @property
    def library(self) -> Library | None:
        return next((library for library in self.surroundings.libraries if library.in_use), None)

    def as_library_has_it(self, precision: CallPrecision) -> CallPrecision:
        return library.precision(precision) if (library := self.library) else precision

    def script_with_library(self) -> wire.Script:
        library = self.library
        return library.describe(self.script(), self.environment().device.kind) if library else self.script()

    @abstractmethod
    def device(self) -> Device:
        """The one on which the model runs."""

    @abstractmethod
    def switch(self, setting: wire.Setting) -> None: ...

    @abstractmethod
    def environment(self) -> wire.Environment: ...

    @abstractmethod
    def script(self) -> wire.Script:
        """What only the framework can tell. The core adds the rest."""

    def ranks(self) -> Ranks | None:
        return None

    def unavailable(self) -> dict[str, str]:
        """By precision: why this build cannot run it."""
        return {}

    def phases(self) -> list[wire.Phase]:
        return self.loop.phases((False, False))

    def loader_position(self, loader: Any) -> tuple[int, int] | None:
        """The batches that it has handed over before this step's, and their number in all."""
        return None

    def job_steps(self) -> int | None:
        """From how fast the script's loops have advanced since the first boundary."""
        first, latest = self._first_position, length.position(self.loader_position)
        if first is None or latest is None or latest[0] <= first[0] or latest[1] != first[1]:
            return None
        return round(latest[1] * (self.loop.step_count - 1) / (latest[0] - first[0]))

    def model_begins(self, number: int, kind: Kind, training: bool, with_gradients: bool) -> None:
        if not self.user_timers.calls:
            self.note_work("calls")
        if self.loop.model_called(number, kind, training, with_gradients):
            self.boundary()
        self.loop.call_begins()
        self.user_timers.model_called()
        if self.timer.in_foreign_call and self._channel is not None:
            self._note_long_pause(self._channel)

    def _note_long_pause(self, channel: Channel) -> None:
        longest_s = self.measuring.longest_pause_s
        if longest_s and self.timer.pause_s > longest_s and self.loop.step_count >= wire.FEWEST_STEPS:
            channel.send(wire.LongPause(self.loop.step_count))

    def boundary_outside_model(self) -> None:
        self.boundary()

    def mark_step(self) -> None:
        # The first step shows what the script does; there is nothing to tell before it.
        if self.loop.manual or self.measuring.setting is not None:
            self.boundary_outside_model()
        self.loop.manual = True

    def next_step(self) -> None:
        self.loop.next_step()

    def boundary(self) -> None:
        if self._orders is None and self.surroundings.leader not in (None, self):
            return
        self.next_step()
        began = now()
        if self._orders is None:
            self.site, self._first_position = user_site(), length.position(self.loader_position)
            self.note_work("calls")
            self._orders = self._follow(self._connected())
        next(self._orders)
        self.user_timers.paused += now() - began

    def closed(self, is_boundary: bool) -> None:
        """Takes what `loop` has said of a backward pass or an update."""
        if not self.has_learned:
            self.has_learned, leader = True, self.surroundings.leader
            self.note_work("training")
            cycle = leader.loop.finder.cycle if leader and leader is not self else None
            if leader and leader._channel and cycle and cycle.level == MODEL:
                leader._channel.send(wire.Outgrown(BACKWARD))  # its framework only prepares this one's data
        if is_boundary:
            self.boundary_outside_model()
        if self.loop.finder.outgrown and self._channel is not None:
            self._channel.send(wire.Outgrown(self.loop.finder.outgrown))

    def start_over(self, outgrown: wire.Outgrown) -> None:
        """From any thread, and before the first step too."""
        if self.surroundings.socket is not None and self.surroundings.leader in (None, self):
            self._connected().send(outgrown)

    def _connected(self) -> Channel:
        assert self.surroundings.socket is not None
        with self._connecting:
            self._channel = self._channel or connect(self.surroundings.socket, self.surroundings.folder, self.ranks())
        return self._channel

    def update_skipped(self, optimizer: Any) -> None:
        """By a library's loss scale. It ends a step as an update does."""
        raise NotImplementedError

    def model_failed(self, error: Exception) -> None:
        if self._channel is not None:
            self._channel.send(wire.Raised(summary_of(error)))

    def refuse(self, reason: str) -> None:
        if self._channel is not None:
            self._channel.send(wire.Unmeasurable(reason))

    def note_work(self, kind: str) -> None:
        if self.surroundings.status is not None:
            start_up.finish()
            self.surroundings.status.note_work(kind)

    def carry_out(self, request: wire.Request) -> wire.Steps[Any]:
        if request.setting is not None:
            self._take_on(request.setting)
        if request.order.round is not None:
            self.draw_batches_of(request.order.round)
        reply = yield from request.order.carry_out(self)
        self.timer.same_batches.end()
        return reply

    def draw_batches_of(self, round_: int) -> None:
        self.timer.same_batches.begin(round_, 0)

    def _take_on(self, setting: wire.Setting) -> None:
        self.user_timers.stop_watching()
        self.timer.switch(setting)
        self.switch(left_for_adapter(setting) if self.measuring.by_library else setting)

    def observe(self, order: wire.Observe) -> wire.Steps[wire.Observation]:
        yield from pass_steps(order.steps)
        return self.observation()

    def observation(self) -> wire.Observation:
        script = replace(
            self.script_with_library(),
            site=self.site,
            gradients_off=self.loop.gradients_off,
            manual_steps=self.loop.manual,
            sets_variables={name: site for name, site in variables.set_at.items() if name in variables.RECORDED},
            other_calls=self.timer.foreign_calls,
            job_steps=self.job_steps(),
        )
        cycle = None if self.loop.manual else self.loop.finder.cycle
        files = list(dict.fromkeys(site_of(frame)[0] for frame in user_frames()))
        environment, library = self.environment(), self.library
        return wire.Observation(
            replace(environment, versions={**environment.versions, **(library.versions() if library else {})}),
            script,
            cycle,
            self.unavailable(),
            options.seen(),
            files,
            self.framework,
            restarts=self.restarts or library is not None,
            by_library=library is not None and library.sets_variants,
            early_pause_s=self.loop.finder.early_pause_s() if cycle else 0.0,
        )

    def locate(self, order: wire.Locate) -> wire.Steps[wire.Sites]:
        yield from ()
        return wire.Sites({})

    def inspect(self, order: wire.Inspect) -> wire.Steps[wire.Inspection]:
        yield
        return wire.Inspection(self.loop.step_count)

    def measure_memory(self, order: wire.MeasureMemory) -> wire.Steps[wire.Memory]:
        yield from pass_steps(order.length)
        return wire.Memory(None)

    def stop(self, order: wire.Stop) -> wire.Steps[wire.Done]:
        yield from ()
        time.sleep(60)
        return wire.Done()

    def _follow(self, channel: Channel) -> Iterator[None]:
        reply: object = None
        while True:
            # The greeting carries no readings, since fetching them would empty the device's queue in mid-observation.
            readings = [] if reply is None else self.user_timers.drain()
            progress = wire.Progress(self.loop.step_count, self.phases(), readings, self.loop.changed_at)
            request = channel.exchange(reply, progress)
            reply = yield from self.carry_out(request)

    def fill_in(self, status: wire.Status) -> None:
        """As the process ends."""
        status.calls, status.cycle = self.user_timers.calls, self.loop.finder.best_guess()
        status.framework, status.generates = self.framework, self.generates
        status.is_in_mid_step = self.loop.finder.unanswered > 0
        readings = status.progress.readings + self.user_timers.drain_safely()
        status.progress = wire.Progress(self.loop.step_count, self.phases(), readings)


def pass_steps(count: int) -> wire.Steps[None]:
    for _ in range(count):
        yield
