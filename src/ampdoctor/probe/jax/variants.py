"""Runs the script's jitted functions under a setting."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import count
from typing import Any

import jax
from jax.extend.core import jaxpr_as_fun

from ..core.clocks import now
from ..core.patching import ByIdentity, Function
from ..core.policy import policy_for
from ..core.status import headline_of
from ..queued.arrays import HALF, dtype_name
from ..wire import Setting
from .jitting import Call, is_array, is_transformed
from .program import Program
from .rewriting import Label, Plan, Rewriter, cast

_NO_LOSS_SCALE = "fp16 needs a loss scale, which cannot be added to a jitted step"
_NO_CUDA_GRAPHS = {"xla_gpu_enable_command_buffer": ""}
_serial = count()


def plan_for(setting: Setting, remedies: list[Any]) -> Plan:
    policy = policy_for(setting.precision, setting.in_recipe)
    plan = Plan(
        policy.compute,
        policy.compute if policy.compute in HALF else None,
        {True: "tensorfloat32", False: "float32", None: None}[policy.tf32],
        keeps_state=policy.masters,
    )
    for remedy in remedies:
        plan = remedy.planned(plan) if hasattr(remedy, "planned") else plan
    return plan


class Variants:
    def __init__(
        self, on_problem: Callable[[str], None], on_rewritten: Callable[[float], None] = lambda _: None
    ) -> None:
        self.plan, self.in_recipe = Plan(), False
        self.label: Label | None = None
        self.labels_all = False  # also a function that the plan leaves as it is
        self._on_problem, self._on_rewritten = on_problem, on_rewritten
        self._has_recast = False
        self._copies: ByIdentity[Any] = ByIdentity()

    def prepared(self, call: Call, program: Program) -> tuple[Call, Function]:
        """The call with its state in the plan's dtypes, and the jitted function to give it to."""
        plan = self._plan_for(program)
        self._has_recast = self._has_recast or not plan.keeps_state
        if self._has_recast and program.has_half:
            call = self._recast(call, program, plan)
        if plan == Plan() and not self.labels_all:
            return call, call.function.as_written
        rewriter, kept = Rewriter(plan, self.label, None, is_transformed()), call.function.kept
        # In a CUDA graph, the profile would not say which instruction a library's kernel belongs to.
        is_unrolled = self.labels_all and jax.default_backend() == "gpu" and not is_transformed()
        is_unrolled = is_unrolled and not call.function.is_mapped  # which takes no options for the compiler
        key, options = (id(program), rewriter, is_unrolled), dict(call.function.options)
        if key not in kept:
            if is_unrolled:
                options["compiler_options"] = {**(options.get("compiler_options") or {}), **_NO_CUDA_GRAPHS}
            kept[key] = call.function.jit(self._rewritten(call, program, rewriter), **options)
        return call, kept[key]

    def rewriter(self, program: Program) -> Rewriter:
        return Rewriter(self._plan_for(program))

    def _plan_for(self, program: Program) -> Plan:
        """Without what would change nothing, so that such a function is not compiled again."""
        plan = self.plan
        if self.in_recipe and program.learns and plan.products == "fp16" and program.asked != "fp16":
            self._on_problem(_NO_LOSS_SCALE)
            return Plan()
        if not program.has_half or plan.half_as == program.asked:
            plan = replace(plan, half_as=None, keeps_state=True)
        if not program.multiplications:
            plan = replace(plan, product=None, matmul_precision=None)
        return plan if "fp32" in program.multiplications or plan.half_as else replace(plan, products=None)

    def _recast(self, call: Call, program: Program, plan: Plan) -> Call:
        """Outside the jitted function, so that weights which do not change are cast only once."""
        leaves, rewriter = call.leaves, Rewriter(Plan() if plan.keeps_state else plan)
        if len(leaves) != len(program.dtypes):
            return call
        stale = [
            (index, rewriter.dtype(dtype))
            for index, dtype in enumerate(program.dtypes)
            if dtype_name(dtype) in HALF and leaves[index].dtype != rewriter.dtype(dtype)
        ]
        for index, dtype in stale:
            leaves[index] = self._copy(leaves[index], dtype)
        return call.with_leaves(leaves) if stale else call

    def _copy(self, array: Any, dtype: Any) -> Any:
        if not isinstance(array, jax.Array) or is_transformed():
            return array.astype(dtype)
        copy = self._copies.get(array)
        if copy is None or copy.dtype != dtype or copy.is_deleted():
            copy = self._copies[array] = array.astype(dtype)
        return copy

    def _rewritten(self, first: Call, program: Program, rewriter: Rewriter) -> Function:
        function = first.function
        state_shapes = program.state_shapes | {shape[1:] for shape in program.state_shapes if function.is_mapped} - {()}

        @functools.wraps(function.function, updated=())
        def rewritten(*args: Any, **kwargs: Any) -> Any:
            closed, result = trace(Call(function, args, kwargs), program, rewriter.plan)
            began = now()
            try:
                closed = jax.make_jaxpr(lambda: _results(closed, state_shapes, rewriter))()
            except Exception as error:  # an operator that takes no other dtype
                self._on_problem(f"{function.name} cannot be rewritten ({headline_of(error)})")
            results = jaxpr_as_fun(closed)()
            self._on_rewritten(now() - began)  # a script that keeps compiling would be charged with it
            return jax.tree_util.tree_unflatten(result, results)

        # A profile tells programs apart by their names.
        rewritten.__name__ = f"{function.name}_{next(_serial)}"
        return rewritten


def trace(call: Call, program: Program, plan: Plan) -> tuple[Any, Any]:
    """The jaxpr of the script's code, which meets its arguments in the dtypes that it knows, and its result's tree."""

    def as_written() -> Any:
        leaves = call.leaves
        if not plan.keeps_state and len(leaves) == len(program.dtypes):
            narrowed = [
                cast(*pair) if is_array(pair[0]) and dtype_name(pair[1]) in HALF else pair[0]
                for pair in zip(leaves, program.dtypes)
            ]
            return call.with_leaves(narrowed).run(call.function.function)
        return call.run(call.function.function)

    with jax.default_matmul_precision(plan.matmul_precision) if plan.matmul_precision else contextlib.nullcontext():
        closed, result = jax.make_jaxpr(as_written, return_shape=True)()
    return closed, jax.tree_util.tree_structure(result)


def _results(closed: Any, state_shapes: set[tuple[int, ...]], rewriter: Rewriter) -> list[Any]:
    """State may stay in the plan's dtype. All else goes back to the script as it expects it."""
    stays = set() if rewriter.plan.keeps_state else state_shapes
    results = zip(rewriter.evaluate(closed, []), closed.out_avals)
    return [
        value if getattr(aval, "shape", ()) in stays else cast(value, getattr(aval, "dtype", None))
        for value, aval in results
    ]
