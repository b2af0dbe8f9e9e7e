"""The base of the adapters whose framework hands work to a queue."""

from __future__ import annotations

import contextlib
import importlib
import platform
import sys
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import median
from typing import Any

from .. import wire
from ..core import variables
from ..core.adapter import Adapter, Surroundings, pass_steps
from ..core.device import Device, describe_cpu, usable_cores
from ..core.frames import user_site
from ..core.patching import Function
from .arrays import HALF, dtype_name, is_finite, sample
from .lines import Lines
from .recording import LOADER, Recording
from .twin import Twin
from .waiters import Waiters

_REMEDIES = __name__.partition(".")[0] + ".remedies"


class QueuedDevice(Device):
    """The frameworks keep no peak that can be reset, and the process's own would hold every variant's."""

    def __init__(self, synchronize: Callable[[], None], in_use: Callable[[], int | None]) -> None:
        self._synchronize, self._in_use = synchronize, in_use

    def synchronize(self) -> None:
        self._synchronize()

    def memory_in_use(self) -> int:
        return self._in_use() or super().memory_in_use()

    def reset_peak_memory(self) -> None: ...

    def peak_memory(self) -> int:
        return 0


class QueuedAdapter(Adapter):
    packages: tuple[str, ...] = ()  # whose versions bear on the result

    def __init__(self, framework: str, measuring: wire.Measuring, surroundings: Surroundings) -> None:
        super().__init__(framework, measuring, surroundings, Waiters(self.pending))
        self._problems: dict[str, str] = {}  # by setting: why some part of it is not in force
        self._setting = wire.Setting()
        self.recording: Recording | None = None
        self.twin = Twin(measuring.twin, lambda: self.script_with_library().scaler) if measuring.twin else None
        self.finiteness: wire.Finiteness | None = None  # while it is being checked
        self.waits = 0  # of the script, for the device
        self.is_weighing = False  # `weigh` wants the weights before each update
        self._weighed: list[list[Any]] = []
        self._device = QueuedDevice(self.synchronize, self.device_memory)
        self._is_replaying, self._replayed = False, None
        self._loader: wire.Loader | None = None

    @abstractmethod
    def synchronize(self) -> None: ...

    @abstractmethod
    def described_device(self) -> wire.Device: ...

    @abstractmethod
    def profiler(self, recording: Recording) -> contextlib.AbstractContextManager[None]:
        """The framework's own, whose findings it adds to the recording as it ends."""

    def pending(self) -> Callable[[], None] | None:
        """As `Waiters` takes it."""
        return None

    def device_memory(self) -> int | None:
        """The bytes in use on an accelerator."""
        return None

    def has_gpu(self) -> bool:
        return self.described_device().kind != "cpu"

    def telling_weights(self) -> list[Any]:
        """A few small ones. A gradient that is not finite soon reaches them all."""
        return []

    def is_data(self, array: Any) -> bool:
        """Whether an array that the script has just made may be the next step's input."""
        return True

    def device(self) -> Device:
        return self._device

    def switch(self, setting: wire.Setting) -> None:
        self._setting = setting
        self._is_replaying = any(use.name == "replay-batch" for use in setting.remedies)

    def note_problem(self, problem: str) -> None:
        self._problems.setdefault(self._setting.key, problem)

    @property
    def problem(self) -> str | None:
        return self._problems.get(self._setting.key)

    def implementations(self, setting: wire.Setting) -> list[Any]:
        """The module of each remedy that is written for this framework."""
        found = []
        for use in setting.remedies:
            try:
                found.append(remedy_module(use.name, self.framework))
            except ModuleNotFoundError:
                if use.name != "replay-batch":
                    self.note_problem(f"{use.name} is not written for {self.framework}")
        return found

    def environment(self) -> wire.Environment:
        versions = {name: str(getattr(sys.modules.get(name), "__version__", "")) for name in self.packages}
        return wire.Environment(
            self.described_device(),
            describe_cpu(usable_cores()),
            self.has_gpu(),
            f"{platform.system()} {platform.machine()}",
            {"python": platform.python_version(), **{name: each for name, each in versions.items() if each}},
            {},
            variables.recorded(),
        )

    def script(self) -> wire.Script:
        return wire.Script(framework=self.framework, loader=self._loader, queued=True)

    def batches_of(self, batches: Iterator[Any], workers: int = 0) -> Iterator[Any]:
        self.timer.loader_passes += 1
        with contextlib.suppress(StopIteration):
            while True:
                yield self.fetch(next, batches, workers)

    def fetch(self, fetch: Function, iterator: Any, workers: int = 0) -> Any:
        if self.timer.in_loader or threading.current_thread() is not threading.main_thread():
            return fetch(iterator)
        self._loader = self._loader or wire.Loader(workers, user_site(), None, None)
        if not self._is_replaying or self._replayed is None:
            with self.recorded(LOADER):
                batch = self.timer.same_batches.instead_of(self.timer.fetch(fetch, iterator), "loader")
            self._replayed = batch if self._is_replaying else None
            return batch
        return self._replayed

    def recorded(self, name: str) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext() if self.recording is None else self.recording.span(name)

    def note_results(self, arrays: list[Any], find_first: Callable[[], wire.Overflow | None]) -> None:
        """While finiteness is being checked. `find_first` is asked for the operator only if one is not."""
        if self.finiteness and self.finiteness.finite and not all(map(is_finite, arrays)):
            self.note_not_finite(find_first)

    def note_not_finite(self, find_first: Callable[[], wire.Overflow | None]) -> None:
        if self.finiteness and self.finiteness.finite:
            first = find_first() or wire.Overflow(wire.Place(*(user_site() or ())))
            self.finiteness = wire.Finiteness(False, replace(first, step=self.loop.step_count))

    def time_block(self, order: wire.TimeBlock) -> wire.Steps[wire.BlockResult]:
        yield from pass_steps(order.settle)
        result = yield from self.timer.time_block(order.steps)
        if self._is_replaying and self._loader is None:
            self.note_problem("its batches come from no loader that ampdoctor can reach")
        return replace(result, problem=self.problem, weights_finite=all(map(is_finite, self.telling_weights())))

    def profile(self, order: wire.Profile) -> wire.Steps[wire.Trace]:
        yield from pass_steps(order.settle)
        self.synchronize()
        interruptions, shapes = self.timer.interruptions, self.timer.shapes_seen
        with self._recording() as recording:
            for number in range(order.steps):
                with recording.span(f"ProfilerStep#{number}"):
                    recording.line(user_site())
                    yield
        path = recording.save(self.surroundings.folder, self.described_device().kind)
        is_interrupted = self.timer.interruptions > interruptions
        compiling_s = sum(end - start for start, end in recording.compiling)
        return wire.Trace(path, is_interrupted, self.timer.new_shapes_since(shapes), compiling_s)

    def check_finite(self, order: wire.CheckFinite) -> wire.Steps[wire.Finiteness]:
        self.finiteness = wire.Finiteness(True)
        yield from pass_steps(order.steps)
        found, self.finiteness = self.finiteness, None
        return found

    def inspect(self, order: wire.Inspect) -> wire.Steps[wire.Inspection]:
        self.is_weighing, self._weighed = True, []
        yield from pass_steps(2)
        self.is_weighing, weighed, self._weighed = False, self._weighed, []
        pairs = zip(weighed[0], weighed[len(weighed) // 2]) if len(weighed) > 1 else ()
        # The median, since most rows of an embedding table get no gradient.
        unmoved = [float((before == after).mean()) for before, after in pairs if before.shape == after.shape]
        return wire.Inspection(self.loop.step_count, unmoved=median(unmoved) if unmoved else None)

    def weigh(self, weights: list[Any]) -> None:
        matrices = [each for each in weights if dtype_name(each.dtype) in HALF and len(each.shape) > 1]
        self._weighed.append([sample(each) for each in matrices])

    def fill_in(self, status: wire.Status) -> None:
        super().fill_in(status)
        status.overflow = self.finiteness.first if self.finiteness else None
        if status.overflow and self.measuring.follows_values:
            status.observed = self.observation()

    def follow_twin(self, order: wire.FollowTwin) -> wire.Steps[wire.TwinSteps]:
        assert self.twin is not None
        return self.twin.follow(order, lambda: self.problem)

    def find_holders(self, order: wire.FindHolders) -> wire.Steps[wire.Holders]:
        yield from pass_steps(order.length)
        return wire.Holders([])

    def find_obstacles(self, order: wire.FindObstacles) -> wire.Steps[wire.Obstacles]:
        yield from ()
        return wire.Obstacles()

    def forget(self, order: wire.Forget) -> wire.Steps[wire.Done]:
        yield from ()
        return wire.Done()

    @contextlib.contextmanager
    def _recording(self) -> Iterator[Recording]:
        recording = Recording(self.framework)
        lines = Lines(recording, lambda: self.user_timers.work + self.waits, self.is_data)
        with self.profiler(recording):
            self.recording = recording
            lines.start()
            yield recording
            lines.stop()
            self.recording = None
            self.synchronize()


def remedy_module(name: str, framework: str) -> Any:
    return importlib.import_module(f"{_REMEDIES}.{name.replace('-', '_')}.{framework}")
