"""What a jitted function is, from its jaxpr: whether it learns, which arguments are weights, and its precision."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from ..core.loop import CallPrecision
from ..queued.arrays import HALF, dtype_name
from ..wire import Site
from . import equations
from .equations import CAST, HEAVY, dtype_of, is_literal
from .jitting import Call, is_array


class _Value(NamedTuple):
    """What is known of a variable."""

    sources: int = 0  # a bit for each argument that it is computed from, through floating values alone
    carried: int = 0  # the same, through operators that keep the shape
    is_result: bool = False  # of a forward product or convolution, likewise
    is_gradient: bool = False
    widened_at: tuple[int, Site] | None = None  # the first cast from half to fp32 that nothing has undone, in order


@dataclass
class Program:
    learns: bool = False
    has_half: bool = False
    multiplications: Counter[str] = field(default_factory=Counter)  # by dtype
    promotions: Counter[Site] = field(default_factory=Counter)  # the multiplications that each puts in fp32
    asked: str | None = None  # the half dtype that it casts to
    # Positions among the leaves of the arguments, or of the result.
    dtypes: list[Any] = field(default_factory=list)  # as written
    state: list[int] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)
    batch: list[int] = field(default_factory=list)
    loss: int | None = None
    telling: list[int] = field(default_factory=list)  # small results that are weights or their gradients
    small_weights: list[int] = field(default_factory=list)
    scalars: list[int] = field(default_factory=list)  # floating arguments, of which one may be a loss scale
    parameters: int = 0
    weights_dtype: str | None = None
    state_shapes: set[tuple[int, ...]] = field(default_factory=set)  # of the arrays that it takes and gives back
    result_shapes: set[tuple[int, ...]] = field(default_factory=set)

    def precision(self, tf32: bool) -> CallPrecision:
        ran = max(self.multiplications, key=self.multiplications.__getitem__, default=None)
        # Half weights whose products run in fp32 are not what the half variant makes of them.
        inside = (ran if self.weights_dtype in HALF else self.asked) if self.has_half else None
        return CallPrecision(self.weights_dtype or "fp32", None, inside, (tf32, tf32))


def program_of(call: Call) -> Program:
    """One for each choice of plain switches, such as `train=False`."""
    switches = tuple(each for each in (*call.args, *call.kwargs.values()) if each is None or type(each) in (bool, str))
    kept = call.function.kept
    if switches not in kept:
        try:
            kept[switches] = _read(call)
        except Exception:  # the call itself then raises the script's own error, or runs as it is
            return Program()
    program: Program = kept[switches]
    return program


def _read(call: Call) -> Program:
    leaves, program = call.leaves, Program()
    jaxpr, constants = equations.opened(call.function.jaxpr(call))
    walk = _Walk(program)
    results = walk.through(jaxpr, [_Value(1 << number, 1 << number) for number in range(len(jaxpr.invars))], "", 1)
    # Static arguments are among the leaves and not among the jaxpr's inputs, whose arrays come in the same order.
    inputs = [(number, atom.aval) for number, atom in enumerate(jaxpr.invars) if getattr(atom.aval, "shape", ())]
    arrays = [index for index, leaf in enumerate(leaves) if is_array(leaf) and leaf.shape]
    numbers = dict(zip(arrays, (number for number, _ in inputs[len(inputs) - len(arrays) :])))
    outputs = [(tuple(getattr(atom.aval, "shape", ())), dtype_of(atom)) for atom in jaxpr.outvars]
    program.dtypes = [leaf.dtype if is_array(leaf) else None for leaf in leaves]
    floating = [index for index in arrays if dtype_name(leaves[index].dtype)]
    # A function that only applies gradients has state too, and one that only predicts has none.
    if program.learns or not program.multiplications:
        carried, unmatched = _merged(results).carried, Counter(outputs)
        # Labels may have a weight's shape by chance, so each result stands for one argument, by choice its source.
        for index in sorted(floating, key=lambda each: not carried >> numbers.get(each, 0) & 1):
            form = leaves[index].shape, dtype_name(leaves[index].dtype)
            unmatched[form] -= 1
            program.state += [index] * (unmatched[form] >= 0)
    program.state_shapes = {leaves[index].shape for index in program.state}
    program.result_shapes = {shape for shape, dtype in outputs if dtype}
    multiplied = [index for index in floating if index in numbers and walk.multiplied >> numbers[index] & 1]
    program.weights = [index for index in multiplied if index in program.state]
    program.batch = [each for each in arrays if each not in program.state and not _is_key(leaves[each])]
    weights = [leaves[index] for index in program.weights or multiplied]
    weights += [] if program.weights else [each for each in constants if is_array(each) and dtype_name(each.dtype)]
    program.parameters = sum(math.prod(weight.shape) for weight in weights)
    program.weights_dtype = dtype_name(max(weights, key=lambda each: math.prod(each.shape)).dtype) if weights else None
    if program.learns:
        scalars = (number for number, (shape, dtype) in enumerate(outputs) if dtype and not shape)
        program.loss = next(
            (each for each in scalars if results[each].is_result and not results[each].is_gradient), None
        )
        shapes = {leaves[index].shape for index in program.weights}
        like_weights = [number for number, (shape, dtype) in enumerate(outputs) if dtype and shape in shapes]
        program.telling = sorted(like_weights, key=lambda number: math.prod(outputs[number][0]))[:2]
        program.small_weights = sorted(program.weights, key=lambda index: math.prod(leaves[index].shape))[:2]
        program.scalars = [index for index, leaf in enumerate(leaves) if _is_real_number(leaf)]
    return program


def _is_real_number(leaf: Any) -> bool:
    return isinstance(leaf, float) or (is_array(leaf) and not leaf.shape and dtype_name(leaf.dtype) is not None)


def _is_key(leaf: Any) -> bool:
    return bool(jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key))


class _Walk:
    def __init__(self, program: Program) -> None:
        self.multiplied = 0  # a bit for each argument that reaches a forward product or convolution
        self._program, self._casts = program, 0

    def through(self, jaxpr: Any, arguments: list[_Value], outer: str, times: int) -> list[_Value]:
        known: dict[Any, _Value] = dict(zip(jaxpr.invars, arguments))

        def read(atom: Any) -> _Value:
            return _Value() if is_literal(atom) or not dtype_of(atom) else known.get(atom, _Value())

        for equation in jaxpr.eqns:
            scope, given = equations.scope_of(equation, outer), list(map(read, equation.invars))
            values = [self._value(equation, scope, given, times)] * len(equation.outvars)
            for inner in equations.inner_jaxprs(equation):
                handed = given[1:] if equation.primitive.name == "cond" else given
                handed = handed if len(handed) == len(inner.invars) else [_merged(given)] * len(inner.invars)
                found = self.through(inner, handed, scope, times * (equation.params.get("length") or 1))
                values = found if len(found) == len(values) else [_merged([*found, *values])] * len(values)
            known.update(zip(equation.outvars, values))
        return list(map(read, jaxpr.outvars))

    def _value(self, equation: Any, scope: str, given: list[_Value], times: int) -> _Value:
        program, name, value = self._program, equation.primitive.name, _merged(given)
        inputs, made = list(map(dtype_of, equation.invars)), dtype_of(equation.outvars[0]) if equation.outvars else None
        is_backward = equations.is_backward(scope)
        program.learns = program.learns or is_backward
        if half := next((dtype for dtype in (made, *inputs) if dtype in HALF), None):
            program.has_half, program.asked = True, program.asked or half
        if made in HALF:
            value = value._replace(widened_at=None)
        elif half and made == "fp32" and not is_backward and name in (CAST, *HEAVY) and value.widened_at is None:
            self._casts += 1
            site = equations.site_of(equation)
            value = value._replace(widened_at=(self._casts, site) if site else None)
        if name in HEAVY and (dtype := equations.widest(inputs)):
            count = times * equations.multiplications(equation)
            program.multiplications[dtype] += count
            if not is_backward:
                self.multiplied |= value.sources
                if dtype == "fp32" and value.widened_at:
                    program.promotions[value.widened_at[1]] += count
        shape = getattr(equation.outvars[0].aval, "shape", None) if equation.outvars and name not in HEAVY else None
        alike = [each for each, atom in zip(given, equation.invars) if getattr(atom.aval, "shape", ()) == shape]
        value = value._replace(carried=_merged(alike).carried)
        is_result = value.is_result or (name in HEAVY and not is_backward)
        return value._replace(is_result=is_result, is_gradient=value.is_gradient or is_backward)


def _merged(values: list[_Value]) -> _Value:
    sources = carried = 0
    for value in values:
        sources, carried = sources | value.sources, carried | value.carried
    return _Value(
        sources,
        carried,
        any(value.is_result for value in values),
        any(value.is_gradient for value in values),
        min((value.widened_at for value in values if value.widened_at), default=None),
    )
