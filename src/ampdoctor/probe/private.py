"""Every private or version-dependent torch API that the probe touches. Each fails softly, as its docstring says."""

from __future__ import annotations

import contextlib
import sys
from typing import Any

import torch

_torch: Any = torch
_HAS_DEVICE_ARGUMENT = hasattr(torch, "set_autocast_dtype")  # torch 2.4
_ONE_TENSOR, _POSITIONAL_TENSORS = object(), object()

# Without it, dynamo traces through the hooks, which then only cost a graph break.
is_compiling = (
    getattr(getattr(torch, "compiler", None), "is_dynamo_compiling", None)
    or getattr(_torch._utils, "is_compiling", None)
    or (lambda: False)
)


def autocast_dtype(device: str) -> torch.dtype | None:
    """The dtype of this thread's autocast state, or None when it is off."""
    if _HAS_DEVICE_ARGUMENT:
        return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
    is_on = torch.is_autocast_cpu_enabled() if device == "cpu" else torch.is_autocast_enabled()
    return autocast_default(device) if is_on else None


def autocast_default(device: str) -> torch.dtype:
    """The dtype of this thread's autocast state, on or off. A region that names none takes it."""
    if _HAS_DEVICE_ARGUMENT:
        return torch.get_autocast_dtype(device)
    return torch.get_autocast_cpu_dtype() if device == "cpu" else torch.get_autocast_gpu_dtype()


def set_autocast(device: str, enabled: bool, dtype: torch.dtype) -> None:
    """The dtype goes first, so that nothing has changed if it is refused."""
    if _HAS_DEVICE_ARGUMENT:
        torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_enabled(device, enabled)
    else:
        (torch.set_autocast_cpu_dtype if device == "cpu" else torch.set_autocast_gpu_dtype)(dtype)
        (torch.set_autocast_cpu_enabled if device == "cpu" else torch.set_autocast_enabled)(enabled)


def can_autocast_to_fp16(device: str) -> bool:
    """Early releases refuse it on the CPU."""
    enabled, dtype = autocast_dtype(device) is not None, autocast_default(device)
    try:
        set_autocast(device, enabled, torch.float16)
    except RuntimeError:
        return False
    set_autocast(device, enabled, dtype)
    return True


def is_region_enabled(region: Any) -> bool:
    """`autocast._enabled`. Without it, a CUDA autocast on a machine without CUDA goes unnoticed."""
    return bool(getattr(region, "_enabled", True))


def scaler_class() -> Any:
    return getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler


def new_scaler(device: str, initial_scale: float) -> Any:
    """None where this torch has no scaler for the device."""
    if hasattr(torch.amp, "GradScaler"):
        return scaler_class()(device, init_scale=initial_scale)
    return torch.cuda.amp.GradScaler(init_scale=initial_scale) if device == "cuda" else None


def enable_scaler(scaler: Any, enabled: bool) -> None:
    """`GradScaler._enabled`. Without it the scaler stays on, and its cost stays in every variant."""
    if hasattr(scaler, "_enabled") and scaler._enabled != enabled:
        scaler._enabled = enabled
        getattr(scaler, "_per_optimizer_states", {}).clear()


def let_optimizer_unscale(optimizer: Any, allowed: bool) -> None:
    """`_step_supports_amp_scaling`. Without it GradScaler synchronises before a fused step."""
    optimizer._step_supports_amp_scaling = allowed


def can_fuse_updates(device: str) -> bool:
    """`_get_fused_kernels_supported_devices`. Without it, only CUDA has fused optimizers."""
    listing = getattr(sys.modules.get("torch.utils._foreach_utils"), "_get_fused_kernels_supported_devices", None)
    return device in (listing() if listing else ["cuda"])


def loader_iterator_class() -> Any:
    """`_BaseDataLoaderIter`. Without it, the wait for input comes from the profile alone."""
    return getattr(torch.utils.data.dataloader, "_BaseDataLoaderIter", None)


def loader_workers(iterator: Any) -> int:
    """`_num_workers`; 0 without it."""
    return int(getattr(iterator, "_num_workers", 0))


def ready_batches(iterator: Any) -> int | None:
    """`_data_queue` and `_task_info`. Without them, a queue that an earlier block filled goes unnoticed."""
    try:
        return int(iterator._data_queue.qsize()) + sum(len(task) == 2 for task in list(iterator._task_info.values()))
    except (AttributeError, NotImplementedError):
        return None


def uncompiled_module_call() -> tuple[Any, str]:
    """`_call_impl`, to which `Module.__call__` only passes on unless the named attribute is set.

    Calling it directly makes up for the hook's own frame. Without it each submodule call takes 0.5 us longer.
    """
    passes_on = torch.nn.Module.__call__ is getattr(torch.nn.Module, "_wrapped_call_impl", None)
    return _torch.nn.Module._call_impl if passes_on else None, "_compiled_call_impl"


def tf32_flags() -> tuple[bool, bool] | None:
    """`_get_fp32_precision_getter`. Without it the flags are read through `torch.backends`, ten times slower."""
    try:
        get = _torch._C._get_fp32_precision_getter
        return get("cuda", "matmul") == "tf32", get("cuda", "conv") == "tf32"
    except (AttributeError, RuntimeError, TypeError):
        return None


def keep_dynamo_out(function: Any) -> None:
    """`skip_code`. Without it dynamo compiles the hooks' own frames, and recompiles more often."""
    with contextlib.suppress(Exception):
        sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)


def has_compiled() -> bool:
    """`torch._dynamo.utils.counters`. Without it, source lines are traced in compiled code too."""
    with contextlib.suppress(Exception):
        counters = sys.modules["torch._dynamo.utils"].counters
        return bool(counters["frames"]["total"] or counters["stats"]["unique_graphs"])
    return False


def is_profiling() -> bool:
    """`_profiler_enabled`. Without it, a profiler of the script's own goes unnoticed."""
    return bool(getattr(torch.autograd, "_profiler_enabled", bool)())


def default_store() -> Any:
    """`_get_default_store`. Without it a distributed job cannot be measured, and ampdoctor says so."""
    getter = getattr(torch.distributed.distributed_c10d, "_get_default_store", None)
    return getter() if getter else None


def tensor_version(tensor: torch.Tensor) -> int | None:
    """`_version`, which inference tensors lack. Without it a constant input is cast again on every step."""
    try:
        return int(tensor._version)
    except (RuntimeError, AttributeError):
        return 0 if tensor.is_inference() else None


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """`torch.utils._pytree`, which knows the output classes of transformers. Without it CUDA graphs are refused."""
    # The usual arguments and result are told apart here, since the general way takes 50 us.
    if type(tree) is torch.Tensor:
        return [tree], _ONE_TENSOR
    is_call = type(tree) is tuple and list(map(type, tree)) == [tuple, dict]
    if is_call and not tree[1] and all(type(leaf) is torch.Tensor for leaf in tree[0]):
        return list(tree[0]), _POSITIONAL_TENSORS
    return _torch.utils._pytree.tree_flatten(tree)  # type: ignore[no-any-return]


def unflatten(leaves: list[Any], structure: Any) -> Any:
    if structure is _ONE_TENSOR:
        return leaves[0]
    if structure is _POSITIONAL_TENSORS:
        return tuple(leaves), {}
    return _torch.utils._pytree.tree_unflatten(leaves, structure)


def direct_apply(function: Any) -> Any:
    """`_FunctionBase.apply`. Without it `Function.apply` first looks at every argument in Python."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def hook_tables(module: torch.nn.Module) -> list[Any]:
    """`_forward_hooks` and its three siblings. Without them CUDA graphs are refused."""
    names = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return [getattr(module, name, True) for name in names]


def member_tables(module: torch.nn.Module) -> list[dict[str, Any]]:
    """`_parameters`, `_buffers` and `_modules`. Without them a CUDA graph outlives a part that is replaced."""
    return [table for table in map(vars(module).get, ("_parameters", "_buffers", "_modules")) if table]


def swap_parameter(module: torch.nn.Module, name: str, value: Any) -> None:
    """`_parameters`, without the hooks of `setattr`. Without it CUDA graphs are refused."""
    module._parameters[name] = value


def keep_flat_weights(layer: torch.nn.Module, patches: Any) -> None:
    """`_flat_weights` and `_flat_weight_refs`. A recurrent layer would copy swapped weights into a new buffer."""
    patches.callback(vars(layer).pop, "flatten_parameters")
    vars(layer)["flatten_parameters"] = lambda: None
    for name in {"_flat_weights", "_flat_weight_refs"} & set(vars(layer)):
        patches.set(layer, name, list(vars(layer)[name]))


def can_skip_adam_step(optimizer: Any) -> bool:
    """The tables of step hooks, and `_fused_adamw_`. Without them the optimizer's own `step` runs."""
    module = sys.modules.get("torch.optim.optimizer")
    tables = [getattr(optimizer, f"_optimizer_step_{when}_hooks", True) for when in ("pre", "post")]
    tables += [getattr(module, f"_global_optimizer_{when}_hooks", True) for when in ("pre", "post")]
    return not any(tables) and hasattr(torch, "_fused_adamw_") and not hasattr(optimizer, "found_inf")


def fused_adam(weights: list[Any], states: list[Any], group: dict[str, Any], decoupled: bool) -> None:
    """What a fused Adam's `step` comes down to. `can_skip_adam_step` says whether it is there."""
    means, squares, steps = ([state[name] for state in states] for name in ("exp_avg", "exp_avg_sq", "step"))
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    beta1, beta2 = group["betas"]
    _torch._foreach_add_(steps, 1)
    kernel = _torch._fused_adamw_ if decoupled else _torch._fused_adam_
    kernel(weights, [weight.grad for weight in weights], means, squares, [], steps, beta1=beta1, beta2=beta2, **options)
