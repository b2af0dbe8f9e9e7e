"""Carries out ampdoctor's orders. Each is a generator that yields to let the script run one step."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING

import torch

from . import environment, holders, overflow, private, profiling, variables
from .channel import Channel, Message, is_distributed
from .clocks import now
from .frames import all_frames, user_frames
from .remedy import implementation
from .tensors import DTYPE_NAMES

if TYPE_CHECKING:
    from .loop import Loop

Order = Generator[None, None, Message]

# Outermost first: the Hugging Face Trainer runs on Accelerate.
_FRAMEWORKS = {
    "transformers.trainer": "transformers",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
}


def follow(loop: Loop, channel: Channel) -> Iterator[None]:
    reply: Message = {}
    while True:
        # The greeting carries no readings, since fetching them would empty the device's queue in mid-observation.
        reply.update(step=loop.step_count, phases=phases(loop), readings=loop.witness.drain() if reply else [])
        asked = now()
        order = channel.exchange(reply)
        loop.witness.paused += now() - asked
        reply = yield from carry_out(loop, order)


def carry_out(loop: Loop, order: Message) -> Order:
    if "setting" in order:
        loop.witness.stop_watching()
        loop.job.switch(order["setting"])
    return _ORDERS[order["do"]](loop, order)


def phases(loop: Loop) -> list[Message]:
    """The precision in which the script itself runs each of its phases."""

    def in_step(token: str) -> bool:
        return loop.manual or loop.steps.cycle is None or token in loop.steps.cycle.members

    return [
        {
            "first_call": first_call,
            "tf32": next((style[3] for style in styles.values()), loop.job.precision.tf32.scripts),
            "models": [list(map(DTYPE_NAMES.get, style[:3])) for token, style in styles.items() if in_step(token)],
        }
        for first_call, styles in zip(loop.witness.phase_starts, loop.styles)
    ]


def _observe(loop: Loop, order: Message) -> Order:
    """Lets the script run as written, and tells what it does."""
    for _ in range(order["steps"]):
        yield
    job = loop.job
    models = sorted(job.registry.models(), key=lambda model: -model.size)
    parts = {type(part).__name__ for module in job.registry.modules() for part in module.modules()}
    cycle = loop.steps.cycle
    return {
        "environment": environment.fingerprint(job.device, job.device_index),
        "has_fp16": private.can_autocast_to_fp16(job.device),
        "cycle": cycle.as_json() if cycle and not loop.manual else None,
        "script": {
            "site": loop.site,
            "models": [model.name for model in models[:5]],
            "variable": _variable_of(models[0].reference()) if models else None,
            "parameters": sum(model.size for model in models),
            "trains": job.trains,
            "gradients_off": all(token.endswith("0") for token in loop.styles[-1]),
            "optimizers": [
                {"name": type(each).__name__, "fused": all(group.get("fused") for group in each.param_groups)}
                for each in job.registry.optimizers()
            ],
            "scaler": job.precision.scaling.script_scales,
            "autocast": [
                [device, DTYPE_NAMES[dtype], site] for (device, dtype), site in job.precision.autocasting.asked.items()
            ],
            "turns_autocast_off": job.precision.turned_off,
            "loader": loop.meter.loader,
            "framework": "fabric" if "_FabricModule" in parts else _framework(),
            "apex": _uses_apex(),
            "compiled": job.tracer.script_compiles or private.has_compiled(),
            "parallel": sorted(part for part in parts if "DataParallel" in part or part.startswith("FSDP")),
            "ranks": torch.distributed.get_world_size() if is_distributed() else 1,
            "manual_steps": loop.manual,
            "sets_variables": {name: site for name, site in variables.set_at.items() if name in environment.VARIABLES},
            "other_calls": loop.meter.foreign_calls,
        },
    }


def _variable_of(module: object) -> str | None:
    frame = next(user_frames(), None)
    scope = {**frame.f_globals, **frame.f_locals} if frame else {}
    return next((name for name, value in scope.items() if value is module and name != "self"), None)


def _uses_apex() -> bool:
    """Libraries import apex wherever it is installed, so only an initialised one counts."""
    state = getattr(sys.modules.get("apex.amp._amp_state"), "_amp_state", None)
    return getattr(getattr(state, "opt_properties", None), "opt_level", None) not in (None, "O0")


def _framework() -> str | None:
    running = {frame.f_globals.get("__name__") for frame in all_frames()}
    found = next((name for module, name in _FRAMEWORKS.items() if module in running), None)
    state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
    return found or ("accelerate" if getattr(state, "_shared_state", None) else None)


def _block(loop: Loop, order: Message) -> Order:
    for _ in range(order["settle"]):
        yield
    return (yield from loop.meter.time_block(order["steps"]))


def _forget(loop: Loop, order: Message) -> Order:
    """Frees the graphs and compiled code of settings that are no longer needed."""
    loop.job.forget_other_settings(order["kept"])
    gc.collect()
    torch.cuda.empty_cache()
    yield from ()
    return {}


def _twin(loop: Loop, order: Message) -> Order:
    assert loop.twin is not None
    loop.tap = loop.twin
    return loop.twin.follow(order)


def _obstacles(loop: Loop, order: Message) -> Order:
    """Each remedy's preconditions, applied to the job as it is."""
    yield from ()
    return {"obstacles": {name: implementation(name).obstacles(loop.job) for name in order["remedies"]}}


def _stop(loop: Loop, order: Message) -> Order:
    """ampdoctor is about to end the job."""
    yield from ()
    time.sleep(60)
    return {}


_ORDERS = {
    "observe": _observe,
    "block": _block,
    "profile": profiling.profile,
    "inspect": overflow.inspect,
    "holders": holders.find,
    "twin": _twin,
    "obstacles": _obstacles,
    "forget": _forget,
    "stop": _stop,
}
