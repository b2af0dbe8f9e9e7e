from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec

SPEC = Spec(
    title="model and data on the GPU",
    does="Moves the model to the GPU, uploads a constant input once, and leaves the outputs there.",
    applies="The model runs on the CPU while a GPU idles.",
    numbers="GPU kernels round differently, and draw other random numbers.",
    steps_aside="In a real job always, since its other code may expect the results on the CPU.",
    options=NoOptions,
    scope=Scope.SOURCE,
    fidelity=Fidelity.ROUNDS,
    own_process=True,
)
