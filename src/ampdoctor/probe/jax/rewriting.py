"""Evaluates a jaxpr in another precision."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.extend import source_info_util

from ..core.patching import Function
from ..queued.arrays import HALF, dtype_name
from . import equations
from .equations import HEAVY, PRODUCT, is_jaxpr, is_literal, opened

DTYPES = {"fp32": jax.numpy.float32, "fp16": jax.numpy.float16, "bf16": jax.numpy.bfloat16}
_CALLS = ("jit", "pjit", "closed_call", "core_call")
_OWN_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call", "custom_vjp_call_jaxpr")
_CONTROL = ("scan", "while", "cond", "checkpoint", "remat", "remat2", *_CALLS)
# These mean something else in another dtype, or have a kernel for one alone.
_TIED_TO_DTYPE = ("bitcast", "callback", "ffi", "pallas", "attention", "custom", "rng", "nextafter", "debug")

Product = Callable[[Function, Any, Any, dict[str, Any]], Any]  # in place of `bind(left, right, **parameters)`
Watcher = Callable[[Any, str, Sequence[Any], Sequence[Any]], None]  # an equation, its scope, inputs and results
Label = Callable[[Any, str, "str | None"], str]  # a name for an equation in its scope, which runs in that dtype


@dataclass(frozen=True)
class Plan:
    """None leaves that choice to the script."""

    half_as: str | None = None  # the dtype of every value that the script has in half precision
    products: str | None = None  # and of its fp32 products and convolutions
    matmul_precision: str | None = None
    product: Product | None = None
    keeps_state: bool = True  # in the script's dtypes, from one call to the next


@dataclass(frozen=True)
class Rewriter:
    plan: Plan
    label: Label | None = None
    watcher: Watcher | None = None
    keeps_derivatives: bool = False  # the result will be differentiated

    def dtype(self, dtype: Any) -> Any:
        return DTYPES[self.plan.half_as] if self.plan.half_as and dtype_name(dtype) in HALF else dtype

    def evaluate(self, closed: Any, arguments: Sequence[Any], outer: str = "") -> list[Any]:
        jaxpr, constants = opened(closed)
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*constants, *arguments]))

        def read(atom: Any) -> Any:
            return cast(atom.val if is_literal(atom) else known[atom], self.dtype(getattr(atom.aval, "dtype", None)))

        for equation in jaxpr.eqns:
            scope, info = equations.scope_of(equation, outer), equation.source_info
            names = source_info_util.current_name_stack() + info.name_stack
            with source_info_util.user_context(info.traceback, name_stack=names), equation.ctx.manager:
                known.update(zip(equation.outvars, self._equation(equation, scope, list(map(read, equation.invars)))))
        return list(map(read, jaxpr.outvars))

    def _equation(self, equation: Any, scope: str, inputs: list[Any]) -> Sequence[Any]:
        name, parameters = equation.primitive.name, dict(equation.params)
        if self._can_inline(equation):
            return self.evaluate(next(filter(is_jaxpr, parameters.values())), inputs, scope)
        if name == "shard_map" and hasattr(jax, "shard_map"):
            return self._over_shards(parameters, scope, inputs)
        bind: Function = lambda *values, **given: _bind(equation.primitive, values, given)  # noqa: E731
        given = inputs
        if name in _CONTROL:
            parameters = {key: self._rewritten(value, scope) for key, value in parameters.items()}
        elif any(part in name for part in _TIED_TO_DTYPE) or equations.inner_jaxprs(equation):
            inputs = [cast(value, getattr(atom.aval, "dtype", None)) for value, atom in zip(inputs, equation.invars)]
        else:
            parameters = {key: self._parameter(key, value) for key, value in parameters.items()}
            if name in HEAVY and self._lowers(equation, inputs):
                half = DTYPES[str(self.plan.products)]
                inputs, parameters["preferred_element_type"] = (
                    [cast(each, half) for each in inputs],
                    jax.numpy.dtype(half),
                )
        dtype = equations.widest([dtype_name(getattr(each, "dtype", None)) for each in inputs])
        is_idle_cast = name == equations.CAST and dtype == dtype_name(parameters["new_dtype"])
        label = self.label(equation, scope, dtype) if self.label and not is_idle_cast else None
        with jax.named_scope(label) if label else contextlib.nullcontext():
            if name == PRODUCT and self.plan.product and dtype in HALF:
                results = [self.plan.product(bind, inputs[0], inputs[1], parameters)]
            else:
                results = bind(*inputs, **parameters)
                results = results if equation.primitive.multiple_results else [results]
        if self.watcher:
            self.watcher(equation, scope, given, results)
        return results

    def _over_shards(self, parameters: dict[str, Any], scope: str, inputs: list[Any]) -> Sequence[Any]:
        inner = Rewriter(self.plan, self.label, None, self.keeps_derivatives)
        mapped = jax.shard_map(
            lambda *shards: tuple(inner.evaluate(parameters["jaxpr"], shards, scope)),
            mesh=parameters["mesh"],
            in_specs=tuple(parameters["in_specs"]),
            out_specs=tuple(parameters["out_specs"]),
            axis_names=next(value for key, value in parameters.items() if key.endswith("manual_axes")),
            check_vma=parameters["check_vma"],
        )
        return list(mapped(*inputs))

    def _can_inline(self, equation: Any) -> bool:
        name, parameters = equation.primitive.name, equation.params
        shardings = (*parameters.get("in_shardings", ()), *parameters.get("out_shardings", ()))
        is_plain_call = name in _CALLS and all(type(each).__name__ == "UnspecifiedValue" for each in shardings)
        return is_plain_call or (name in _OWN_DERIVATIVES and not self.keeps_derivatives)

    def _lowers(self, equation: Any, inputs: list[Any]) -> bool:
        """A product whose precision the script has chosen itself stays as it is."""
        precision = equation.params.get("precision")
        is_chosen = precision is not None and (type(precision) is not tuple or "HIGHEST" in str(precision))
        dtypes = [dtype_name(each.dtype) for each in inputs]
        return bool(self.plan.products) and not is_chosen and None not in dtypes and equations.widest(dtypes) == "fp32"

    def _parameter(self, key: str, value: Any) -> Any:
        names_dtype = key.endswith(("dtype", "element_type")) and dtype_name(value) in HALF
        return jax.numpy.dtype(self.dtype(value)) if names_dtype else value

    def _rewritten(self, value: Any, scope: str) -> Any:
        if type(value) is tuple:
            return tuple(self._rewritten(each, scope) for each in value)
        if not is_jaxpr(value):
            return value
        # A watcher's values could not leave a loop's body.
        inner = Rewriter(self.plan, self.label, None, self.keeps_derivatives)
        avals = [atom.aval for atom in opened(value)[0].invars]
        avals = [
            aval.update(dtype=self.dtype(aval.dtype)) if dtype_name(getattr(aval, "dtype", None)) else aval
            for aval in avals
        ]
        closed = jax.make_jaxpr(lambda *arguments: inner.evaluate(value, arguments, scope))(*avals)
        if hasattr(value, "consts"):
            return closed
        if closed.consts:
            raise NotImplementedError("a checkpointed block has constants")
        return closed.jaxpr


def cast(value: Any, dtype: Any) -> Any:
    """Floating values alone."""
    if dtype_name(dtype) is None or dtype_name(getattr(value, "dtype", None)) == dtype_name(dtype):
        return value
    return jax.lax.convert_element_type(value, dtype)


def _bind(primitive: Any, values: Sequence[Any], parameters: dict[str, Any]) -> Any:
    given = primitive.get_bind_params(parameters)
    functions, keywords = given if type(given) is tuple else ((), given)  # a tuple before JAX 0.10
    return primitive.bind(*functions, *values, **keywords)
