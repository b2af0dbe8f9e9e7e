from dataclasses import dataclass

from ..spec import Fidelity, Scope, Spec


@dataclass(frozen=True)
class Options:
    times: int = 2


SPEC = Spec(
    title="a larger batch",
    does="Multiplies the batch size of each DataLoader, or repeats the prompts of `generate()`. Its step time is given "
    "for as many samples as the script's own step has.",
    applies="The step is launch-bound.",
    numbers="Training makes fewer updates, each from more samples.",
    steps_aside="In a real job always, since the learning rate has to suit the batch size.",
    options=Options,
    scope=Scope.SOURCE,
    fidelity=Fidelity.CHANGES,
    label=lambda options: f"a batch {options.times} times as large",
    work=lambda options: options.times,
    own_process=True,
)
