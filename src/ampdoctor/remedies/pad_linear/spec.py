from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec

_MULTIPLE = 64
# Below this many multiplications the two extra copies cost more than alignment saves.
SMALLEST_PRODUCT = 1 << 26


def padding(size: int) -> int:
    return -size % _MULTIPLE if size % 8 else 0


SPEC = Spec(
    title="linear layers padded",
    does="Pads a large linear layer's sizes with zeros to a multiple of 64 on each call, and cuts the output back. "
    "Parameters and checkpoints keep their shapes.",
    applies="A layer's input or output size is not a multiple of 8.",
    numbers="The same products and sums, in another order.",
    steps_aside="For small layers, and for sparse, nested or sharded tensors.",
    options=NoOptions,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.ROUNDS,
    frameworks=("torch", "jax"),
)
