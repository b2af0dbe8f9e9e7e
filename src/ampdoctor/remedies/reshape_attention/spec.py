from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec

SPEC = Spec(
    title="attention inputs reshaped",
    does="Gives `scaled_dot_product_attention` what its fused kernels need: four dimensions, a contiguous last one, a "
    "head size that is a multiple of 8, and as many key heads as query heads.",
    applies="It falls to its math path.",
    numbers="The same function, since zero padding adds nothing to a score. The fused kernels round differently and "
    "draw different dropout masks.",
    steps_aside="For a mask of a class of its own, such as `CausalBias`, and once the script differentiates by the "
    "model's input.",
    options=NoOptions,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.ROUNDS,
)
