from __future__ import annotations

from dataclasses import dataclass

from ..spec import AroundCall, Fidelity, Scope, Spec, Start, Workload

# Below this size, finding the scales costs more than the matmul saves on any device.
_NARROWEST = 1024
_SMALLEST_SHARE, _SMALLEST_ADDED_SHARE = 0.2, 0.05
_CLASS = '''\
from torchao.float8 import convert_to_float8_training


class WideLayersInFp8(torch.overrides.TorchFunctionMode):
    """In training, runs wide half-precision linear layers in FP8. Each lends its weight to torchao's layer."""

    layer = convert_to_float8_training(torch.nn.Linear(16, 16, bias=False, device="meta"))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is torch.nn.functional.linear and len(args) == 3 and torch.is_grad_enabled():
            (x, weight, bias), device = args, args[0].device.type
            dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
            sizes = (*weight.shape, x.numel() // x.shape[-1])
            if dtype in (torch.bfloat16, torch.float16) and all(size >= SMALLEST and size % 16 == 0 for size in sizes):
                y = torch.func.functional_call(self.layer, {"weight": weight}, (x.to(dtype),))
                return y if bias is None else y + bias.to(dtype)
        return function(*args, **(kwargs or {}))
'''


@dataclass(frozen=True)
class Options:
    smallest: int = 2048


def _widening(workload: Workload) -> list[Options]:
    """The widest layers gain most. Each later choice takes narrower ones in, and is kept only if that is faster."""
    choices, covered = [], 0.0
    for size in sorted((size for size in workload.matmul_shares if size >= _NARROWEST), reverse=True):
        share = workload.share_of_matmuls(size) * workload.busy_share
        if share > max(_SMALLEST_SHARE, covered + _SMALLEST_ADDED_SHARE):
            choices.append(Options(size))
            covered = share
    return choices if "torchao" in workload.packages else []


SPEC = Spec(
    title="FP8 linear layers",
    does="Runs linear layers through torchao's FP8 training with dynamic scaling, where their inputs, outputs and rows "
    "all number at least `smallest`. Weights stay as they are. `tune` begins with the widest layers, and adds narrower "
    "ones where that measures faster.",
    applies="torchao is installed, the GPU has compute capability 8.9 or more, and the model is compiled.",
    numbers="Inputs, weights and gradients are rounded to 2 or 3 mantissa bits inside those layers.",
    steps_aside="For narrower layers, for sizes that are no multiple of 16, and outside half precision.",
    options=Options,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.CHANGES,
    allowance="fp8",
    suggest=lambda workload: next(iter(_widening(workload)), None),
    refine=lambda workload: _widening(workload)[1:],
    promise=lambda workload: 0.3 * workload.share_of_matmuls(Options.smallest),
    needs="compile",
    edit=lambda options, _: [AroundCall("WideLayersInFp8", _CLASS.replace("SMALLEST", str(options.smallest)))],
    edit_may_fail=True,
    start=Start.COMPILES,
    half_only=True,
)
