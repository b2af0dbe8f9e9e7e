from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec

SPEC = Spec(
    title="the step compiled once",
    does="Pads each size of the batch that varies to a power of two. It also reuses the first of functions that are "
    "jitted anew in every step, and the first value of a static number.",
    applies="JAX compiles the step again and again.",
    numbers="The model sees zeros that nothing masks, or old values.",
    steps_aside="In a real job always.",
    options=NoOptions,
    scope=Scope.SOURCE,
    fidelity=Fidelity.CHANGES,
    frameworks=("jax", "keras"),
    makes_own_plans=True,
    fixes_shapes=True,
    warm_up_steps=12,
)
