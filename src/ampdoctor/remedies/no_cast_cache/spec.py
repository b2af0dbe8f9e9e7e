from ..spec import Fidelity, NoOptions, Scope, SetKeywords, Spec

SPEC = Spec(
    title="autocast's cache off",
    does="Calls the model with autocast's cache off, so that each half copy of a weight is freed after its use.",
    applies="The cache keeps a copy of every weight until the block ends: in inference, or across updates.",
    numbers="The same products. The gradients of a weight that is used twice are added in fp32.",
    steps_aside="Never.",
    options=NoOptions,
    scope=Scope.MODEL,
    fidelity=Fidelity.ROUNDS,
    edit=lambda _, __: [SetKeywords("autocast", {"cache_enabled": "False"})],
)
