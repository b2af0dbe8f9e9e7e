from ..spec import Fidelity, NoOptions, Scope, Spec

SPEC = Spec(
    title="weights and averages in fp32",
    does="Stores the script's half-precision weights, and its copies of them such as moving averages, in fp32. Beside "
    "a half precision, the model then runs under autocast.",
    applies="Updates are too small for the weights' dtype.",
    numbers="More exact.",
    steps_aside="In a real job always, since its checkpoints would change their dtype.",
    options=NoOptions,
    scope=Scope.SOURCE,
    fidelity=Fidelity.ROUNDS,
    own_process=True,
    frameworks=("torch", "jax", "keras"),
)
