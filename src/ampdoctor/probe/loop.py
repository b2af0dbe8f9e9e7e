"""Follows the script's own loop, and hands control to ampdoctor's orders at each step boundary."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch

from . import hooks, orders
from .channel import Channel, connect
from .clocks import Clocks, now
from .frames import Site, user_site
from .job import Job, Listener
from .models import Model
from .patching import Function
from .status import Status, summary_of
from .steps import BACKWARD, BOUNDARY, FOREIGN, UPDATE, Cycle, Steps
from .taps import Tap
from .tensors import tensors_in, weights_of
from .timing import Meter
from .twin.run import Twin
from .witness import Witness


class Loop(Listener):
    def __init__(self, plan: dict[str, Any], clocks: Clocks, status: Status | None) -> None:
        """`status` is None inside the user's own process, where nothing needs to outlive a crash."""
        self.plan, self.status = plan, status
        self.job = Job(self, measuring=True)
        self.job.any_module = plan["relaxed"]
        self.witness = Witness(clocks, self.job.patches)
        self.meter = Meter(self.job)
        self.steps = Steps(now, Cycle(**plan["cycle"]) if plan["cycle"] else None, plan["lowest_level"])
        self.step_count = 0
        self.site: Site | None = None
        self.manual = False
        self.styles: list[dict[str, tuple[Any, ...]]] = [{}]  # for each phase, by the token of a model call
        self.tap: Tap | None = None
        self.channel: Channel | None = None
        self._orders: Iterator[None] | None = None
        self._stand_ins: dict[tuple[int, int], int] = {}
        self._kinds: dict[tuple[int, int], tuple[str, int]] = {}
        self._first_call = self._token = ""
        hooks.install(self.job, whole_generate=not plan["relaxed"], late=status is None)
        if status is not None:
            status.describe = self._describe
            status.write(torch=str(torch.__version__))
        self.twin = Twin(self.job, plan["twin"]) if plan["twin"] else None
        if plan["setting"] is not None:
            self.witness.stop_watching()
            self.job.switch(plan["setting"])

    def mark_step(self) -> None:
        # The first step shows what the script does; there is nothing to tell before it.
        if (self.manual or self.plan["setting"] is not None) and not self.job.busy and not self.job.is_elsewhere():
            self._boundary_outside_model()
        self.manual = True

    def before_model(self, model: Model, module: torch.nn.Module, inputs: Any) -> None:
        number = model.number
        if self._stand_ins or (0, number) not in self._kinds:
            number = self._number(0, number, (model.name, model.size))
        with_gradients = torch.is_grad_enabled()
        learns = module.training and with_gradients
        token = self._token = f"{number}:{module.training:d}{with_gradients:d}"
        if not self.witness.calls and self.status:
            self.status.note_work("calls")
        if not self.manual:
            if self.steps.cycle is None:
                self.steps.optimizers = len(self.job.registry.optimizers())
            event = self.steps.model_called(token, learns)
            if event is BOUNDARY:
                self._boundary()
            if event is FOREIGN or self.meter.in_foreign_call:
                self.meter.foreign(event is FOREIGN)
            if event is not FOREIGN:
                self._first_call = self._first_call or token
        self.meter.note_shapes(inputs)
        self.witness.model_called(self.job.device == "cuda")

    def around_model(self, model: Model, module: torch.nn.Module, call: Function) -> Function:
        if self.tap is not None and not self.meter.in_foreign_call:
            call = self.tap.around_model(model, module, call)
        return call

    def model_failed(self, error: Exception) -> None:
        """Some scripts catch errors and go on, which would look like a hang."""
        if self.channel is not None:
            self.channel.send({"raised": summary_of(error)})

    def after_model(self, model: Model, style: tuple[Any, ...]) -> None:
        self.witness.work_queued()
        # A remedy may replay the model without running its Python.
        if self.meter.in_foreign_call or self.job.remedies:
            return
        key = self._token
        known = self.styles[-1].get(key, style)
        if known != style and self._is_new_phase(key, style):
            self.styles.append({})
            self.witness.new_phase(self.witness.calls - 1)
        self.styles[-1].setdefault(key, style)

    def after_backward(self, losses: Any) -> None:
        self.witness.work_queued()
        if self.job.backward_passes == 1 and self.status:
            self.status.note_work("training")
        if self.tap is not None:
            self.tap.after_backward(tensors_in(losses))
        token, self._first_call = self._first_call, ""
        self._closed(BACKWARD, token)

    def after_grad(self, losses: Any) -> None:
        if self.twin is not None:
            self.twin.after_backward(tensors_in(losses))

    def after_update(self, optimizer: Any) -> None:
        self.witness.work_queued()
        inner = getattr(optimizer, "optimizer", optimizer)
        number = self.job.registry.optimizer_number(inner)
        if (1, number) not in self._kinds:
            size = sum(weight.numel() for weight in weights_of(inner))
            self._number(1, number, (type(inner).__name__, size))
        if self.steps.cycle is None:
            self.steps.optimizers = len(self.job.registry.optimizers())
        self._closed(UPDATE, str(self._stand_ins.get((1, number), number)))

    def around_loader(self, fetch: Function, iterator: Any) -> Any:
        return self.meter.fetch(partial(self.twin.fetch, fetch) if self.twin else fetch, iterator)

    def _is_new_phase(self, key: str, style: tuple[Any, ...]) -> bool:
        """A style that comes and goes within every step is part of the step."""
        return len(self.styles) < 20 and not any(phase.get(key) == style for phase in self.styles[-2:-1])

    def _number(self, group: int, number: int, kind: tuple[str, int]) -> int:
        """A model or optimizer that is made anew for a later phase stands in for the first of its kind."""
        key = (group, number)
        if key not in self._kinds:
            if self._orders is not None and self.step_count > 1:
                twins = [other for other, known in self._kinds.items() if other[0] == group and known == kind]
                originals = [other[1] for other in twins if other not in self._stand_ins]
                if originals:
                    self._stand_ins[key] = originals[len(twins) % len(originals)]
                    self.meter.disturbed = True
            self._kinds[key] = kind
        return self._stand_ins.get(key, number)

    def _closed(self, level: int, token: str) -> None:
        if self.manual:
            return
        if self.steps.closed(level, token):
            self._boundary_outside_model()
        if self.steps.outgrown and self.channel is not None:
            self.channel.send({"outgrown": self.steps.outgrown})

    def hold_autocast_without_model(self) -> None:
        """A loop of plain functions has no model call around which a variant could put its autocast."""
        if not self.job.registry.models():
            self.job.device = "cuda" if torch.cuda.is_initialized() else "cpu"
            self.job.precision.autocasting.held_for = self.job.device

    def _boundary_outside_model(self) -> None:
        self.hold_autocast_without_model()
        self._boundary()
        self.job.precision.autocasting.refresh_held()

    def _boundary(self) -> None:
        self.step_count += 1
        self.meter.next_step()
        if self._orders is None:
            self.site = user_site()
            if self.status:
                self.status.note_work("calls")
            self.channel = connect(self.plan["socket"], self.plan["folder"])
            self._orders = orders.follow(self, self.channel)
        next(self._orders)

    def _describe(self) -> dict[str, Any]:
        guess = self.steps.best_guess()
        return {
            "calls": self.witness.calls,
            "steps": self.step_count,
            "cycle": guess.as_json() if guess else None,
            "readings": self.witness.drain_safely(),
            "phases": orders.phases(self),
        }
