from __future__ import annotations

import re
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch.nn import functional

from ...probe.core.patching import Function, Patches
from ...probe.core.status import headline_of
from ...probe.torch import compat
from ...probe.torch.job import Job
from ...probe.torch.operators import Replacement
from ...probe.torch.remedy import Obstacles, Remedy
from ...probe.torch.tensors import ORDINARY
from ..spec import NoOptions
from .kernels import Kernel

DEVICES = ("cuda",)
# These families share the code of both layers.
_LAYER = re.compile(r"transformers\.models\.\w+\.modeling_\w+\.(Llama|Mistral|Qwen2|Qwen3)(RMSNorm|MLP)")
# Their outputs are new tensors that no backward pass reads.
_PROJECTIONS = ("torch.nn.modules.linear.Linear", "peft.tuners.lora.layer.Linear")
_SILUS = ("torch.nn.modules.activation.SiLU", "transformers.activations.SiLUActivation")


def _name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__name__}"


def _layers_of(*models: torch.nn.Module) -> set[type]:
    return {kind for model in models for kind in set(map(type, model.modules())) if _LAYER.fullmatch(_name(kind))}


class Implementation(Remedy[NoOptions]):
    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        if job.device not in DEVICES or not find_spec("liger_kernel"):
            return Obstacles("it needs a GPU, and liger-kernel installed")
        return Obstacles(None if _layers_of(*job.registry.modules()) else "the model has none of the layers it knows")

    def set_up(self) -> None:
        self._layers: set[type] = set()

    def prepare(self, model: torch.nn.Module, undo: Patches) -> None:
        layers = _layers_of(model)
        if layers <= self._layers:
            return
        if reason := self.obstacles(self.job).remedy:
            return self.step_aside(reason)
        try:
            from liger_kernel.ops.rms_norm import LigerRMSNormFunction
            from liger_kernel.ops.swiglu import LigerSiLUMulFunction
        except ImportError as error:
            return self.step_aside(f"liger-kernel cannot be imported ({headline_of(error)})")
        self._rms_norm, self._gate = LigerRMSNormFunction, Kernel(LigerSiLUMulFunction, (), _gated)
        self._layers |= layers
        self.renew_replacements()

    def replacements(self) -> list[Replacement]:
        return [
            Replacement(kind, "forward", self._mlp if kind.__name__.endswith("MLP") else self._norm, compiles=False)
            for kind in self._layers
        ]

    def _norm(self, forward: Function, layer: Any, hidden_states: torch.Tensor) -> Any:
        weight, epsilon = layer.weight, layer.variance_epsilon
        if not (_suits(hidden_states, weight) and weight.shape == hidden_states.shape[-1:]):
            return forward(layer, hidden_states)
        options = epsilon, 0.0, "llama", False  # no offset, its way of casting, and the cotangent is left alone
        return Kernel(self._rms_norm, options, partial(_normalised, epsilon))(hidden_states, weight)

    def _mlp(self, forward: Function, layer: Any, x: torch.Tensor) -> Any:
        is_known = all(_name(type(each)) in _PROJECTIONS for each in (layer.gate_proj, layer.up_proj))
        is_watched = compat.has_global_module_hooks() or any(
            map(compat.has_hooks_either_way, compat.all_parts(layer)[1:])
        )
        if is_watched or not is_known or _name(type(layer.act_fn)) not in _SILUS:
            return forward(layer, x)
        gate, up = layer.gate_proj(x), layer.up_proj(x)
        return layer.down_proj((self._gate if _suits(gate, up) and gate.shape == up.shape else _gated)(gate, up))


def _suits(first: torch.Tensor, second: torch.Tensor) -> bool:
    is_alike = first.dtype == second.dtype != torch.float64 and first.device == second.device
    return is_alike and first.device.type in DEVICES and first.numel() > 0 and {type(first), type(second)} <= ORDINARY


def _gated(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return functional.silu(gate) * up


def _normalised(epsilon: float, values: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    wide = values.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + epsilon)).to(values.dtype)
