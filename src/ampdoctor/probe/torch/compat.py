"""Every private or version-dependent torch API that the probe touches. Each fails softly, as its docstring says."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import torch

_torch: Any = torch
_HAS_DEVICE_ARGUMENT = hasattr(torch, "set_autocast_dtype")  # torch 2.4
_dispatch_modes = getattr(_torch._C, "_len_torch_dispatch_stack", int)
_transform = getattr(getattr(_torch._C, "_functorch", None), "peek_interpreter_stack", int)
_GRADIENT_AND_HOOKS = attrgetter("grad", "_backward_hooks", "_post_accumulate_grad_hooks")
_GLOBAL_MODULE_HOOKS = attrgetter(
    *(f"_global_{way}{when}_hooks" for way in ("forward", "backward") for when in ("", "_pre"))
)
_STEP_HOOKS = attrgetter("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")
_GLOBAL_STEP_HOOKS = attrgetter("_global_optimizer_pre_hooks", "_global_optimizer_post_hooks")

# Without it every tensor counts as written.
is_unwritten: Callable[[torch.Tensor], bool] = getattr(_torch._C, "_is_cow_tensor", lambda _: False)
# `data_ptr` would count as a write.
address: Callable[[torch.Tensor], int] = getattr(_torch._C, "_data_address", torch.Tensor.data_ptr)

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


def enable_scaler(scaler: Any, enabled: bool) -> None:
    """`GradScaler._enabled`. Without it the scaler stays on, and its cost stays in every variant."""
    if hasattr(scaler, "_enabled") and scaler._enabled != enabled:
        scaler._enabled = enabled
        getattr(scaler, "_per_optimizer_states", {}).clear()


def let_optimizer_unscale(optimizer: Any, patches: Any) -> None:
    """`_step_supports_amp_scaling`. Without it GradScaler synchronises before a fused step."""
    patches.set_own(optimizer, "_step_supports_amp_scaling", True)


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


def dataset_of(iterator: Any) -> Any:
    """`_dataset`; None without it."""
    return getattr(iterator, "_dataset", None)


def batch_size(iterator: Any) -> int | None:
    """`_index_sampler`; None without it, or where the script batches by itself."""
    sampler = getattr(iterator, "_index_sampler", None)
    for _ in range(4):  # Accelerate and endless loaders wrap it
        is_plain = isinstance(sampler, torch.utils.data.BatchSampler)
        sampler = getattr(sampler, "batch_sampler", sampler if is_plain else getattr(sampler, "sampler", None))
    size = getattr(sampler, "batch_size", None) if isinstance(sampler, torch.utils.data.BatchSampler) else None
    return size if isinstance(size, int) else None


def batches_handed(iterator: Any) -> int:
    """`_num_yielded`; 0 without it."""
    return int(getattr(iterator, "_num_yielded", 0))


def ready_batches(iterator: Any) -> int | None:
    """`_data_queue` and `_task_info`. Without them, a queue that an earlier block filled goes unnoticed."""
    iterator = _working(iterator)
    try:
        return int(iterator._data_queue.qsize()) + sum(len(task) == 2 for task in list(iterator._task_info.values()))
    except (AttributeError, NotImplementedError):
        return None


def has_workers(iterator: Any) -> bool:
    """Its own, or those of `loader-workers`."""
    return loader_workers(_working(iterator)) > 0


def pinned_next_batch(iterator: Any) -> Any:
    """Leaves it in the queue. None if it is not ready, and without `_data_queue`, `_task_info` and `_rcvd_idx`."""
    iterator = _working(iterator)
    try:
        with iterator._data_queue.mutex:
            waiting = list(iterator._data_queue.queue)
        waiting += [(number, task[1]) for number, task in iterator._task_info.items() if len(task) == 2]
        return next((batch for number, batch in waiting if number == iterator._rcvd_idx), None)
    except (AttributeError, TypeError, ValueError):
        return None


def _working(iterator: Any) -> Any:
    ours = getattr(iterator, "prefetching_iterator", None)
    return iterator if ours is None else ours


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


def keep_dynamo_out(*functions: Any) -> None:
    """`skip_code`. Without it dynamo compiles the hooks' own frames after a graph break, and takes them for traced."""
    codes = [function.__code__ for function in functions if hasattr(function, "__code__")]
    for code in codes:
        codes += [inner for inner in code.co_consts if type(inner) is type(code)]
        with contextlib.suppress(Exception):
            sys.modules["torch._dynamo.eval_frame"].skip_code(code)


def scale_trace_limit(times: int, over: int) -> None:
    """`cache_size_limit`, of the traces that Dynamo keeps for one function. Without it nothing changes."""
    with contextlib.suppress(AttributeError, KeyError):
        config = sys.modules["torch._dynamo"].config
        config.cache_size_limit = config.cache_size_limit * times // over


def is_in_compiler() -> bool:
    """`TracingContext`: Dynamo or its backend is running this code. Without it, a variant may fail and say so."""
    context = getattr(sys.modules.get("torch._guards"), "TracingContext", None)
    return getattr(context, "try_get", lambda: None)() is not None


TRACED_CONTEXTS = "torch._dynamo.variables.ctx_manager"


def traced_autocast(contexts: Any) -> Any:
    """`AutocastModeVariable`. Without it, autocast in a script's compiled code is reported as not switched."""
    return getattr(contexts, "AutocastModeVariable", None)


def latest_traced_nodes(tracer: Any) -> Iterator[Any]:
    """Of the graph that Dynamo is building, last first."""
    yield from reversed(tracer.output.graph.nodes)


def guard_value(tracer: Any, module: str, *attributes: str) -> None:
    """`install_guard`, for tracing anew once that value changes. Without it a variant is reported as not switched."""
    with contextlib.suppress(AttributeError, KeyError):
        guards, sources = sys.modules["torch._dynamo.guards"], sys.modules["torch._dynamo.source"]
        source = tracer.import_source(module)
        for name in attributes:
            source = sources.AttrSource(source, name)
        guards.install_guard(source.make_guard(guards.GuardBuilder.EQUALS_MATCH))


def _compilations() -> int:
    """`torch._dynamo.utils.counters`. Without it, source lines are traced in compiled code too."""
    with contextlib.suppress(Exception):
        counters = sys.modules["torch._dynamo.utils"].counters
        return int(counters["frames"]["total"] + counters["stats"]["unique_graphs"])
    return 0


_out_of_use = 0  # a count of compilations, all of which were for remedies that are no longer in force


def has_compiled() -> bool:
    """Whether compiled code may run: the script's, or that of the remedies in force."""
    return _compilations() not in (0, _out_of_use)


@contextlib.contextmanager
def own_compiling(script_compiles: Callable[[], bool]) -> Iterator[None]:
    """Code that is compiled meanwhile runs only meanwhile."""
    global _out_of_use
    is_all_ours, _out_of_use = not has_compiled(), 0
    yield
    _out_of_use = _compilations() if is_all_ours and not script_compiles() else 0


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


def has_storage(tensor: torch.Tensor) -> bool:
    """`_has_storage`, which is false for the wrappers of `torch.func`. Without it their scripts get no memory table."""
    return bool(getattr(_torch._C, "_has_storage", torch.is_tensor)(tensor))


def direct_apply(function: Any) -> Any:
    """`_FunctionBase.apply`. Without it `Function.apply` first looks at every argument in Python."""
    return getattr(super(torch.autograd.Function, function), "apply", function.apply)


def is_exporting() -> bool:
    """Whether something other than Dynamo is recording or transforming operators: `torch.jit`, export, fx, `vmap`.

    `_len_torch_dispatch_stack`, `peek_interpreter_stack` and `_is_fx_tracing_flag`. Without them, only the exports
    that `hooks` knows by name are recognised.
    """
    return bool(_transform()) or _is_recorded()


def is_transformed() -> bool:
    """Whether that is `torch.func` alone."""
    return bool(_transform()) and not _is_recorded()


def _is_recorded() -> bool:
    return bool(
        _torch._C._is_tracing()
        or (_dispatch_modes() and not all(getattr(mode, "only_watches", False) for mode in _dispatch_stack()))
        or getattr(sys.modules.get("torch.fx._symbolic_trace"), "_is_fx_tracing_flag", False)
    )


def without_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    kept_out: Callable[..., Any] = _torch._dynamo.disable(function) if has_compiled() else function
    return kept_out


def _dispatch_stack() -> list[Any]:
    return list(_torch.utils._python_dispatch._get_current_dispatch_mode_stack())


def has_global_module_hooks() -> bool:
    """`_global_forward_hooks` and its siblings. Without them the answer is yes."""
    return _has_any(torch.nn.modules.module, _GLOBAL_MODULE_HOOKS)


def _has_any(owner: Any, tables: Callable[[Any], tuple[Any, ...]]) -> bool:
    try:
        return any(tables(owner))
    except AttributeError:
        return True


def tensor_hooks(tensor: torch.Tensor) -> dict[int, Any]:
    """`_backward_hooks`, the very table from which autograd calls them."""
    return _torch.Tensor._backward_hooks.__get__(tensor) or {}


def only_await_gradients(leaves: list[torch.Tensor]) -> bool:
    """Whether autograd would do no more than set their `grad`.

    `_use_count` and the tables of hooks, which every torch that is traced has. Whoever hooks an accumulator keeps it,
    and with it a use of its leaf.
    """
    is_bare = list(map(_GRADIENT_AND_HOOKS, leaves)) == [(None, None, None)] * len(leaves)
    return is_bare and max(map(_torch.Tensor._use_count, leaves)) == 1


def saves_tensors(node: Any) -> bool:
    """An autograd node's `_raw_saved_` attributes. Without them none does."""
    return any(name.startswith("_raw_saved_") and getattr(node, name) for name in dir(node))


def is_backward_replaced() -> bool:
    """Whether some code has put a function of its own in place of `Tensor.backward`."""
    return getattr(torch.Tensor.backward, "__globals__", None) is not vars(_torch._tensor)


def keeps_graph() -> bool:
    """Whether the running backward pass has `retain_graph`. Without `_get_current_graph_task_keep_graph`, yes."""
    return bool(getattr(_torch._C._autograd, "_get_current_graph_task_keep_graph", lambda: True)())


def has_chosen_inputs() -> bool:
    """Whether the running backward pass is `grad`'s, or has `inputs`. Without `_is_checkpoint_valid`, yes."""
    return not getattr(torch.autograd, "_is_checkpoint_valid", bool)()


def watch_for_writes(tensor: torch.Tensor) -> bool:
    """Makes the storage copy-on-write, so that any write through any alias shows in `is_unwritten`.

    Nothing is copied, since the storage has one owner. Without `_lazy_clone` (torch 2.3), or for memory that torch
    does not own or shares with NumPy, the answer is False.
    """
    try:
        if not tensor.untyped_storage().resizable():
            return False
        _torch._lazy_clone(tensor.detach())
    except (AttributeError, RuntimeError, NotImplementedError):
        return False
    return is_unwritten(tensor)


def returns_alias(name: str) -> bool:
    """`_jit_get_schemas_for_operator`: whether the operator may return a view of an argument, or write into one."""
    schemas = _torch._C._jit_get_schemas_for_operator(f"aten::{name}")
    usual = [schema for schema in schemas if not any(argument.kwarg_only for argument in schema.arguments[-1:])]
    return any(result.alias_info is not None for schema in usual or schemas[:1] for result in schema.returns)


def has_step_hooks(optimizer: Any) -> bool:
    """The tables of step hooks. Without them the answer is yes."""
    return _has_any(optimizer, _STEP_HOOKS) or _has_any(sys.modules.get("torch.optim.optimizer"), _GLOBAL_STEP_HOOKS)


def has_communication_hook(model: torch.nn.Module) -> bool:
    """`_get_ddp_logging_data`, which also knows the built-in hooks. Without it, any DDP has one."""
    wrappers = [part for part in model.modules() if isinstance(part, torch.nn.parallel.DistributedDataParallel)]
    return any(getattr(part, "_get_ddp_logging_data", lambda: {"comm_hook": 1})().get("comm_hook") for part in wrappers)


def has_fused_adam_kernel() -> bool:
    """`_fused_adamw_`. Without it the optimizer's own `step` runs."""
    return hasattr(torch, "_fused_adamw_")


def fused_adam(tensors: list[list[Any]], steps: list[Any], group: dict[str, Any], decoupled: bool) -> None:
    """A fused Adam's `step`, for weights, gradients and both moments. `has_fused_adam_kernel` says if it is there."""
    options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
    beta1, beta2 = group["betas"]
    _torch._foreach_add_(steps, 1)
    kernel = _torch._fused_adamw_ if decoupled else _torch._fused_adam_
    kernel(*tensors, [], steps, beta1=beta1, beta2=beta2, **options)


def route_cross_entropy(patches: Any, around: Callable[..., Any]) -> None:
    """`_nn.cross_entropy_loss`, which `cross_entropy` calls under any name, with all its arguments in order."""

    def route(loss: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return around(loss, *args) if len(args) == 6 and not is_compiling() else loss(*args, **kwargs)

    patches.wrap(_torch._C._nn, "cross_entropy_loss", route)


def scaled_copies(tensors: list[torch.Tensor], factor: float) -> list[torch.Tensor]:
    """`_foreach_mul`, which launches a few kernels for any number of tensors."""
    return list(_torch._foreach_mul(tensors, factor)) if tensors else []


def norms(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """`_foreach_norm`."""
    return list(_torch._foreach_norm(tensors))


def storage_id(tensor: torch.Tensor) -> int:
    """`_cdata`, which unlike an address does not count as a write."""
    return int(tensor.untyped_storage()._cdata)


def use_counter(storages: list[Any]) -> Callable[[], tuple[list[int], list[int]]]:
    """`_storage_Use_Count`, which every torch that is traced has, and their sizes, which are zero once emptied."""
    count, size = _torch._C._storage_Use_Count, torch.UntypedStorage.nbytes
    handles = [storage._cdata for storage in storages]
    return lambda: (list(map(count, handles)), list(map(size, storages)))


def layout_guard(tensors: list[Any]) -> Callable[..., bool]:
    """`TensorGuards`: whether other tensors have these classes, dtypes, devices and strides. Without it none have."""
    try:
        guards = _torch._C._dynamo.guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    except (AttributeError, TypeError, RuntimeError):
        return lambda *_: False
    count = len(tensors)
    return lambda *others: len(others) == count and bool(guards.check(*others))


def raw_bytes(tensor: torch.Tensor) -> bytes:
    """Of a contiguous tensor on the CPU, with no need for NumPy."""
    return ctypes.string_at(tensor.data_ptr(), tensor.numel() * tensor.element_size())


def running_node() -> Any:
    return getattr(_torch._C, "_current_autograd_node", lambda: None)()


def node_number(node: Any) -> int:
    """-1 if it has none."""
    return int(getattr(node, "_sequence_nr", lambda: -1)())


def backward_node() -> int | None:
    """The number of the autograd node that is running, or None outside a backward pass."""
    node = running_node()
    return None if node is None else node_number(node)


def latest_node() -> int:
    """The number of the autograd node that was made last. Without it, backward operators have no source line."""
    return int(getattr(_torch._C._autograd, "_get_sequence_nr", lambda: -1)()) - 1


def can_follow_storages() -> bool:
    """From torch 2.2, a storage keeps one Python object, to which a weak reference can point."""
    tensor = torch.empty(1, device="cpu")
    return tensor.untyped_storage() is tensor.untyped_storage()


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)


def scale_of(scaler: Any) -> torch.Tensor | None:
    """On the device, where reading `get_scale` would wait for it."""
    return getattr(scaler, "_scale", None)


def hooks_on_results(module: torch.nn.Module) -> list[dict[int, Any]]:
    return [module._forward_hooks, module._backward_hooks, module._backward_pre_hooks]


def has_module_hooks(module: torch.nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_hooks_either_way(module: torch.nn.Module) -> bool:
    return has_module_hooks(module) or bool(module._backward_hooks or module._backward_pre_hooks)


def all_parts(module: torch.nn.Module) -> list[torch.nn.Module]:
    """As `modules()`, and several times as fast through `_modules`. A part that is shared comes more than once."""
    parts = [module]

    def add(children: Any) -> None:
        for child in children.values():
            if child is not None:
                parts.append(child)
                if below := child._modules:
                    add(below)

    add(module._modules)
    return parts


def parameters_of(parts: list[torch.nn.Module]) -> list[torch.nn.Parameter]:
    """Each part's own, once, through `_parameters`."""
    tables = filter(None, map(attrgetter("_parameters"), parts))
    return list({id(each): each for table in tables for each in table.values() if each is not None}.values())


def without_operator_watch() -> contextlib.AbstractContextManager[Any]:
    scope: contextlib.AbstractContextManager[Any] = _torch.utils._python_dispatch._disable_current_modes()
    return scope


@contextlib.contextmanager
def profiled(activities: list[Any]) -> Iterator[Any]:
    """As it starts, the profiler asks whether torch has a compiler, and that question alone takes seconds to import."""
    lazy: set[str] = getattr(torch, "_lazy_modules", set())
    hidden = lazy & {"_inductor"}
    with contextlib.ExitStack() as stack:
        lazy -= hidden
        try:
            profiler = stack.enter_context(torch.profiler.profile(activities=activities, record_shapes=True))
        finally:
            lazy |= hidden
        # The first mark in a process imports a part of torch too, which would pass for the script's own time.
        with torch.autograd.profiler.record_function("ampdoctor::start"):
            pass
        yield profiler
