from dataclasses import dataclass

from ..spec import Fidelity, Scope, Spec


@dataclass(frozen=True)
class Options:
    chunks: int = 8
    smallest_mb: int = 16


SPEC = Spec(
    title="the loss in chunks",
    does="Computes `cross_entropy` of a linear layer's output in chunks of rows, and each chunk's logits again in the "
    "backward pass. The whole logits are still made once, but neither they nor their softmax are kept.",
    applies="The logits of a large vocabulary fill the memory.",
    numbers="The same sums, in another order.",
    steps_aside="Where anything but a cast or a reshaping lies between the layer and the loss, where the logits have a "
    "hook, and for class weights or soft targets.",
    options=Options,
    scope=Scope.OPERATOR,
    fidelity=Fidelity.ROUNDS,
)
