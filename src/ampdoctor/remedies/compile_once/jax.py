from __future__ import annotations

from ...probe.jax.jitting import Call
from ...probe.jax.program import Program
from ...probe.jax.signatures import History
from ...probe.queued.arrays import numpy, on_host


def steadied(call: Call, program: Program, history: History) -> Call:
    first = history.first
    args = tuple(own if old is None else old for own, old in zip(call.args, first.args))
    call = Call(first.function, args, {**call.kwargs, **first.kwargs})
    if not history.varying:
        return call
    leaves = call.leaves
    for number, index in enumerate(program.batch):
        # On the host, since padding on the device would itself be compiled for each shape.
        sizes = enumerate(leaves[index].shape)
        widths = [(0, _bucket(size) - size if (number, axis) in history.varying else 0) for axis, size in sizes]
        if any(after for _, after in widths):
            leaves[index] = numpy.pad(on_host(leaves[index]), widths)
    return call.with_leaves(leaves)


def _bucket(size: int) -> int:
    return 1 << max(0, size - 1).bit_length()
