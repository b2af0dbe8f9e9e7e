"""Sets Dynamo up so that its guards can be relied on. Everything here uses private torch APIs."""

from __future__ import annotations

import importlib
import logging
import os
import threading
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache
from types import CodeType, FunctionType
from typing import Any

import torch

from ...core.patching import Function, Patches

_CAUTIOUS = {
    # These shortcuts leave out guards. With them, a new hook or an unfrozen weight goes unnoticed.
    "skip_nnmodule_hook_guards": False,
    "skip_tensor_guards_with_matching_dict_tags": False,
    "skip_no_tensor_aliasing_guards_on_parameters": False,
    "skip_guards_on_constant_func_defaults": False,
    "use_recursive_dict_tags_for_guards": False,
    "specialize_float": True,
    "trace_numpy": False,
    "record_runtime_overhead": False,
    "optimize_ddp": False,
}


def _module(name: str) -> Any:
    return importlib.import_module(f"torch.{name}")


def compile_own(function: Function, **options: Any) -> Function:
    """`torch.compile`, without the hook that takes its result for the script's."""
    compiled: Function = getattr(torch.compile, "__wrapped__", torch.compile)(function, **options)
    return compiled


def options_of_mode(mode: str) -> dict[str, Any]:
    return dict(_module("_inductor").list_mode_options(mode))


def with_kernels_combined(function: Function, options: dict[str, Any]) -> Function | None:
    """Independent kernels share a launch. That is experimental, so the backward pass is compiled, or fails, at once."""
    # Reductions can be very slow in a shared launch: on an H100 they took a third of BERT's step.
    combining = {"combo_kernels": True, "combo_kernels_pointwise_only": True}
    if not combining.keys() <= set(_module("_inductor").list_options()):
        return None
    compiled = compile_own(function, options={**options, **combining})
    return _with_autograd_option("force_non_lazy_backward_lowering", compiled)


def with_functions_cached(compiled: Function) -> Function:
    """A graph with an autograd function is otherwise differentiated anew in each process, and often compiled too."""
    return _with_autograd_option("autograd_cache_allow_custom_autograd_functions", compiled) or compiled


def _with_autograd_option(name: str, compiled: Function) -> Function | None:
    config = _module("_functorch.config")

    def call(*inputs: Any) -> Any:
        with config.patch(**{name: True}):
            return compiled(*inputs)

    return call if name in config._config else None


class _Caller(threading.local):
    most_traces = 0  # while one of our functions is being called
    suppresses_errors = True  # what cannot be traced runs as it is


_caller = _Caller()


def call_cautiously(most_traces: int, compiled: Function, *args: Any) -> Any:
    """Setting Dynamo up takes longer than a small model's replay, so that waits until it has something to trace."""
    _watch_tracing()
    before, _caller.most_traces = _caller.most_traces, most_traces
    try:
        return compiled(*args)
    finally:
        _caller.most_traces = before


class OneGraph:
    """A function that is traced whole, or not at all. While its guards hold, the way through Dynamo is left out."""

    def __init__(self, function: Function, backend: Function, most_traces: int) -> None:
        self._function, self._most_traces = function, most_traces
        self._compiled = compile_own(function, backend=backend, dynamic=False, fullgraph=True)

    def __call__(self, *values: Any) -> Any:
        if code := whole_trace(self._function, values):
            return FunctionType(code, self._function.__globals__)(*values)
        return call_cautiously(self._most_traces, self._compiled, *values)


def whole_trace(function: Function, values: Sequence[Any]) -> CodeType | None:
    """The code that Dynamo would run for these arguments, if it has traced them as one graph."""
    for trace in _trace_lister()(function.__code__):
        if trace.guard_manager.check(dict(zip(function.__code__.co_varnames, values))):
            code: CodeType = trace.code
            names = " ".join(code.co_names)
            # A break in a function's only call leaves it with neither a graph nor a place to resume at.
            return code if "__compiled_fn" in names and "__resume_at" not in names else None
    return None


@cache
def _trace_lister() -> Function:
    return getattr(_module("_dynamo.eval_frame"), "_debug_get_cache_entry_list", lambda _: ())


@cache
def _watch_tracing() -> None:
    def convert_frame(original: Function, *args: Any, **kwargs: Any) -> Any:
        with _cautious() if _caller.most_traces else nullcontext():
            return original(*args, **kwargs)

    Patches().wrap(_module("_dynamo.convert_frame").CatchErrorsWrapper, "__call__", convert_frame)


def _cautious() -> Patches:
    scope, config = Patches(), _module("_dynamo.config")
    known = {name: value for name, value in _CAUTIOUS.items() if name in config._config}
    chosen = {"cache_size_limit": _caller.most_traces, "suppress_errors": _caller.suppresses_errors}
    scope.enter_context(config.patch(**known, **chosen))
    classes = _module("_dynamo.variables").UserDefinedClassVariable
    if hasattr(classes, "var_getattr"):  # torch 2.14 has none, and guards those attributes by itself
        scope.set(classes, "var_getattr", _guarding_getattr())
    scope.set(_module("_dynamo.variables.misc").LoggingLoggerVariable, "call_method", _logging_once())
    scope.set(_module("_dynamo.trace_rules"), "check_file", _tracing_transformers())
    scope.set(logging.getLogger("torch._dynamo"), "level", logging.CRITICAL)
    return scope


@cache
def _guarding_getattr() -> Function:
    """torch 2.11 takes a class's plain attributes, as in `CFG.temperature`, for constants."""
    variables, guards = _module("_dynamo.variables"), _module("_dynamo.guards")
    original = variables.UserDefinedClassVariable.var_getattr

    def var_getattr(self: Any, tx: Any, name: str) -> Any:
        found = original(self, tx, name)
        is_constant = type(found).__name__ in ("ConstantVariable", "EnumVariable", "TupleVariable", "ListVariable")
        if is_constant and self.source is not None and found.source is None and not name.startswith("__"):
            source = _module("_dynamo.source").AttrSource(self.source, name)
            match = "ID_MATCH" if type(found).__name__ == "EnumVariable" else "CONSTANT_MATCH"
            guards.install_guard(source.make_guard(getattr(guards.GuardBuilder, match)))
        return found

    return var_getattr


@cache
def _logging_once() -> Function:
    """transformers' `warning_once` would end the graph, though it does nothing after the first time."""
    variables = _module("_dynamo.variables")
    original = variables.misc.LoggingLoggerVariable.call_method

    def call_method(self: Any, tx: Any, name: str, args: Any, kwargs: Any) -> Any:
        method = getattr(getattr(self, "value", None), name, None)
        is_transformers = str(getattr(method, "__module__", "")).startswith("transformers.")
        is_once = is_transformers and name.endswith("_once") and all(each.is_python_constant() for each in args)
        if method is None or kwargs or not is_once:
            return original(self, tx, name, args, kwargs)
        method(*[each.as_python_constant() for each in args])
        return variables.ConstantVariable.create(None)

    return call_method


@cache
def _tracing_transformers() -> Function:
    """`nn.TransformerEncoder` asks the device whether its mask is causal. Dynamo would then skip all its layers."""
    rules, file = _module("_dynamo.trace_rules"), torch.nn.TransformerEncoder.forward.__code__.co_filename
    original = rules.check_file

    def check_file(filename: str | None, *args: Any, **kwargs: Any) -> Any:
        return rules.SkipResult(False, "a model") if filename == file else original(filename, *args, **kwargs)

    return check_file


@cache
def obstacle() -> str | None:
    """Tries the guard that we add, which another release of torch might not take."""
    if torch.__version__ < "2.7":  # before it, no guard notices that a layer is unfrozen
        return "it needs torch 2.7"

    class Settings:
        gain = 1.0

    try:
        scaled = compile_own(lambda x: x * Settings.gain, backend="eager")
        call_cautiously(2, scaled, torch.ones(()))
        Settings.gain = 2.0
        is_guarded = call_cautiously(2, scaled, torch.ones(())) == 2
        return None if is_guarded else "this torch's guards miss a changed class attribute"
    except Exception as error:
        return f"Dynamo does not work here ({type(error).__name__})"


def environment() -> dict[Any, Any]:
    """`os.environ._data`, which is quick to compare."""
    return getattr(os.environ, "_data", None) or dict(os.environ)


def make_code(graph: Any) -> None:
    """A lazy graph's `forward` is only made by its first call."""
    getattr(graph, "real_recompile", bool)()


def cautious_compiler() -> Patches:
    """Inductor draws eager's random numbers, and leaves saved tensors alone so that a backward pass can be repeated."""
    scope = Patches()
    scope.enter_context(_module("_inductor.config").patch(fallback_random=True))
    scope.enter_context(_module("_functorch.config").patch(donated_buffer=False))
    # These settings must reach the backward pass, and some releases keep them by thread.
    scope.enter_context(torch.autograd.set_multithreading_enabled(False))
    return scope


def raising_errors() -> Patches:
    scope = Patches()
    scope.set(_caller, "suppresses_errors", False)
    return scope


def compiler_errors() -> type[Exception]:
    """They are raised before any of the graph has run."""
    found: type[Exception] = _module("_dynamo.exc").TorchDynamoException
    return found
