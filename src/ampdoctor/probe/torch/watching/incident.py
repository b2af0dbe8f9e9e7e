"""Repeats the model call that failed on a copy of the model, and writes down what it shows."""

from __future__ import annotations

import copy
import json
import os
import shlex
import sys
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ... import wire
from .. import compat
from ..autocasting import own_autocast
from ..models import named_modules, unwrapped
from ..ranks import own_rank, rank_count
from ..tensors import floats_in, map_tensors, tensors_in
from ..values.places import not_finite
from ..values.replay import can_repeat, leaving_no_trace
from .recording import Recording


@dataclass
class Call:
    """What it takes to make a model call again."""

    step: int
    module: torch.nn.Module
    inputs: Any
    device: str
    autocast: torch.dtype | None
    is_training: bool
    random_state: torch.Tensor
    site: wire.Site | None


def repeat(call: Call, weights: dict[int, torch.Tensor], backward: bool) -> Recording | None:
    """`weights` take the place of the model's own, by id. The job's model, hooks and gradients stay out of it."""
    module = unwrapped(call.module)
    if not can_repeat(module):
        return None
    shared: dict[int, Any] = {}
    for part in module.modules():
        shared.update({id(hooks): type(hooks)() for hooks in compat.hooks_on_results(part)})
        for name, value in vars(part).items():
            if not name.startswith("_") and not isinstance(value, (list, dict, torch.nn.Module)):
                shared[id(value)] = value  # such as a trainer or a logger
        shared.update(
            {
                id(tensor): tensor.detach()
                for tensor in tensors_in(
                    [value for value in vars(part).values() if type(value) in (list, torch.Tensor)]
                )
            }
        )
    for weight in module.parameters():
        if backward or id(weight) in weights:  # a weight's own hooks must not see our gradients
            values = weights.get(id(weight), weight).detach().to(weight.device)
            shared[id(weight)] = torch.nn.Parameter(values, weight.requires_grad)
        else:
            shared[id(weight)] = weight
    twin = (
        copy.deepcopy(module, shared).train(call.is_training)
        if call.is_training != module.training
        else copy.deepcopy(module, shared)
    )
    recording = Recording({id(part): path or type(twin).__name__ for path, part in named_modules(twin)}, whole=True)
    device = next(module.parameters()).device
    args, kwargs = map_tensors(lambda tensor: tensor.detach().to(device, copy=True), call.inputs)
    with leaving_no_trace(twin, call.device), own_autocast(call.device, call.autocast):
        torch.cuda.set_rng_state(call.random_state) if call.device == "cuda" else torch.set_rng_state(call.random_state)
        with recording, torch.set_grad_enabled(backward):
            output = twin(*args, **kwargs)
    if backward and (recording.overflow or not _spoils_gradients(twin, output, recording)):
        return None
    return recording if recording.overflow else None


def _spoils_gradients(module: torch.nn.Module, output: Any, recording: Recording) -> bool:
    """The loss's gradient is not known, so zero stands for it. A derivative that spoils zero spoils any."""
    outputs = [each for each in floats_in(output) if each.requires_grad]
    trained = [weight for weight in module.parameters() if weight.requires_grad]
    with recording:
        gradients = torch.autograd.grad(outputs, trained, list(map(torch.zeros_like, outputs)), allow_unused=True)
    return bool(not_finite(gradients))


def save(
    folder: str,
    what: str,
    call: Call,
    recording: Recording | None,
    weights: dict[int, torch.Tensor],
    weights_step: int | None,
) -> None:
    found = recording.overflow if recording else None
    stem = os.path.join(folder, f"step-{call.step}" + (f"-rank-{own_rank()}" if rank_count() > 1 else ""))
    tell(f"in step {call.step:,}, {what}. {_where(found, call.site)}")
    module = unwrapped(call.module)
    tensors = [*module.named_parameters(), *module.named_buffers()]
    state = {
        "batch": [tensor.detach().cpu() for tensor in tensors_in(call.inputs)],
        "weights": {name: weights.get(id(each), each).detach().cpu() for name, each in tensors}
        if can_repeat(module)
        else {},
        "random_state": call.random_state,
        "calls": recording.calls if recording else [],
        "tensors": recording.tensors if recording else {},
    }
    os.makedirs(folder, 0o700, exist_ok=True)
    with open(f"{stem}.pt", "xb") as file:
        torch.save(state, file)
    with open(f"{stem}.json", "x") as text:
        json.dump(
            {
                "watched": 1,
                "step": call.step,
                "weights_step": weights_step,
                "what": what,
                "first": found and asdict(found),
            },
            text,
        )
    again = f" To replay it: ampdoctor repro {shlex.quote(f'{stem}.json')}" if found else ""
    tell(f"the batch and the weights are in {stem}.pt.{again}")


def tell(message: str) -> None:
    rank = f" on rank {own_rank()}" if rank_count() > 1 else ""
    print(f"ampdoctor watch{rank}: {message}", file=sys.stderr, flush=True)


def _where(found: wire.Overflow | None, site: wire.Site | None) -> str:
    if found is None:
        called = f"; the model is called at {site[0]}:{site[1]}" if site else ""
        return f"The operator was not found{called}. `ampdoctor run` also looks into the loss and its derivatives."
    place = found.place
    file, line = (place.file, place.line) if place.file else site or ("?", 0)
    parts = [f"{place.op} in {found.dtype}", "in the backward pass" * found.backward, f"at {file}:{line}"]
    parts += [f"in module {place.module}"] if place.module else []
    given = f" Its largest input is {found.largest_input:,.0f}." if found.largest_input else ""
    return f"The first such value comes from {', '.join(filter(None, parts))}.{given}"
