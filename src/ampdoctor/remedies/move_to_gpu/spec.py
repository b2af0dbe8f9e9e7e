from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, Spec

SPEC = Spec(
    title="model moved to the GPU",
    does="Moves the model to the GPU, and copies its inputs there and its outputs back on every call.",
    applies="The model runs on the CPU while a GPU idles.",
    numbers="GPU kernels round differently, and draw other random numbers.",
    steps_aside="In a real job always, since its other code would meet the weights on the wrong device.",
    options=NoOptions,
    scope=Scope.SOURCE,
    fidelity=Fidelity.ROUNDS,
    own_process=True,
)
