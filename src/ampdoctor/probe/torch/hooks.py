"""Routes torch's model calls, backward passes, optimizer steps and loaders through a `SettingRunner`."""

from __future__ import annotations

import functools
import gc
import inspect
from typing import Any

import torch

from ..core import frames, patching
from ..core.imports import when_imported
from ..core.patching import Function
from . import autocasting, compat, operators, scaling, threads
from .compat import is_compiling
from .compiled_regions import follow_the_precision
from .runner import SettingRunner


def install(runner: SettingRunner, whole_generate: bool = True, late: bool = False) -> None:
    """`late` is for a script that may already have made its optimizers."""
    _hook_modules(runner)
    _hook_exports(runner)
    _hook_optimizers(runner, late)
    _route(runner, torch.autograd, "backward", runner.backward)
    _route(runner, torch.autograd, "grad", runner.grad)
    _route(runner, compat.scaler_class(), "step", runner.scaler_update)
    runner.job.patches.wrap(compat.loader_iterator_class(), "__next__", runner.next_batch)
    if whole_generate:
        # A change of dtype between two tokens would meet a key-value cache of the old one.
        when_imported("transformers.generation.utils", lambda module: _hook_generate(runner, module.GenerationMixin))


def _route(runner: SettingRunner, owner: Any, name: str, around: Function) -> None:
    """Like `Patches.wrap`, except while dynamo traces."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def route(*args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) if is_compiling() else around(original, *args, **kwargs)

    runner.job.patches.set(owner, name, route)


def _hook_exports(runner: SettingRunner) -> None:
    """These also run the model outside their tracer, to check the result."""

    def export(original: Function, *args: Any, **kwargs: Any) -> Any:
        with runner.paused():
            return original(*args, **kwargs)

    def hook(module: Any) -> None:
        if _is_installed():
            runner.job.patches.wrap(module, "export", export)

    for name in ("trace", "trace_module"):
        runner.job.patches.wrap(torch.jit, name, export)
    for module in ("torch.export", "torch.onnx"):
        when_imported(module, hook)


def _is_installed() -> bool:
    """The job may have ended before a later import."""
    return "__wrapped__" in vars(torch.nn.Module.__call__)


def _hook_modules(runner: SettingRunner) -> None:
    job, original = runner.job, torch.nn.Module.__call__
    direct, compiled_attribute = compat.uncompiled_module_call()

    # Runs for every submodule, so the first lines are all that a timed step pays.
    @functools.wraps(original)
    def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_compiling():
            return original(module, *args, **kwargs)
        if job.busy:
            if runner.nested is not None:
                return runner.nested(original, module, *args, **kwargs)
            return (direct if direct and compiled_attribute not in module.__dict__ else original)(
                module, *args, **kwargs
            )
        return runner.call_model(module, functools.partial(original, module), args, kwargs)

    runner.job.patches.set(torch.nn.Module, "__call__", call)
    when_imported("torch._dynamo", lambda _: compat.keep_dynamo_out(call, _route, *_run_inside_models()))
    runner.job.patches.wrap(torch, "compile", functools.partial(_compile, runner))
    follow_the_precision(job.precision.autocasting, lambda: job.script_compiles, job.patches)


def _run_inside_models() -> list[Any]:
    classes = (autocasting.Autocasting, patching.Patches, SettingRunner, scaling.Scaling, threads.StepThread)
    values = [value for owner in (*classes, autocasting, compat, frames, operators) for value in vars(owner).values()]
    return [inspect.unwrap(value) for value in values if "probe" in str(getattr(value, "__module__", ""))]


class CompiledFunction(torch.nn.Module):
    """Stands for a compiled function, whose calls of the real model dynamo inlines and hides."""

    def __init__(self, function: Function) -> None:
        super().__init__()
        owner = getattr(function, "__self__", None)
        closure = [cell.cell_contents for cell in getattr(function, "__closure__", None) or () if _is_filled(cell)]
        names = getattr(getattr(function, "__code__", None), "co_names", ())
        used = [getattr(function, "__globals__", {}).get(name) for name in names]
        defaults = getattr(function, "__defaults__", None) or ()
        members = () if isinstance(owner, torch.nn.Module) else getattr(owner, "__dict__", {}).values()
        self._candidates = [owner, *members, *closure, *defaults, *used]

    def with_models(self, arguments: Any) -> CompiledFunction:
        found = [value for value in (*self._candidates, *arguments) if isinstance(value, torch.nn.Module)]
        for number, module in enumerate(found):
            self.add_module(str(number), module)
        return self


def _is_filled(cell: Any) -> bool:
    try:
        return cell.cell_contents is not None
    except ValueError:
        return False


def _compile(runner: SettingRunner, compile_: Function, function: Any = None, **options: Any) -> Any:
    if "model" in options:
        function = options.pop("model")
    if function is None:
        return functools.partial(_compile, runner, compile_, **options)
    compiled = compile_(function, **options)
    runner.job.script_compiles = runner.job.script_compiles or not runner.job.busy
    if isinstance(function, (torch.nn.Module, type)):
        return compiled
    stand_ins: list[CompiledFunction] = []

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or runner.job.busy:
            return compiled(*args, **kwargs)
        if not stand_ins:
            stand_ins.append(CompiledFunction(function).with_models(args))
        return runner.call_model(stand_ins[0], compiled, args, kwargs, whole=False)

    return call


def _hook_optimizers(runner: SettingRunner, late: bool) -> None:
    hooked: set[type] = set()

    # Each class has a `step` of its own, and torch's hooks can neither skip a step nor see a closure.
    def construct(original: Function, optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        watch(optimizer)

    def watch(optimizer: Any) -> None:
        runner.job.registry.optimizer_number(optimizer)
        if type(optimizer) not in hooked:
            hooked.add(type(optimizer))
            _route(runner, type(optimizer), "step", runner.update)

    # A copied or unpickled optimizer is never constructed.
    for name in ("__init__", "__setstate__"):
        runner.job.patches.wrap(torch.optim.Optimizer, name, construct)
    for candidate in gc.get_objects() if late else ():
        if issubclass(type(candidate), torch.optim.Optimizer) and "param_groups" in vars(candidate):
            watch(candidate)
            # A scheduler has put a `step` on the object itself, which bypasses the class's.
            if "step" in vars(candidate):
                runner.job.patches.wrap(candidate, "step", functools.partial(_update_bound, runner, candidate))


def _update_bound(runner: SettingRunner, optimizer: Any, step: Function, *args: Any, **kwargs: Any) -> Any:
    return runner.update(lambda _, *rest, **options: step(*rest, **options), optimizer, *args, **kwargs)


def _hook_generate(runner: SettingRunner, mixin: Any) -> None:
    def generate(original: Function, module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if runner.job.busy:
            return original(module, *args, **kwargs)

        def call(*args: Any, **kwargs: Any) -> Any:
            return runner.call_model(module, functools.partial(original, module), args, kwargs, whole=False)

        return runner.listener.around_generate(call, module, args, kwargs)

    if _is_installed():
        runner.job.patches.wrap(mixin, "generate", generate)
