from ..spec import Fidelity, NoOptions, Scope, Spec

SPEC = Spec(
    title="activation checkpointing",
    does="Keeps only the inputs of the model's repeated blocks, and computes each block again in the backward pass. "
    "Random numbers, buffers and attributes are as without it.",
    applies="Activations fill the memory in training.",
    numbers="The same operators on the same values.",
    steps_aside="For a block that has hooks or its own random generator, writes into its input, changes an "
    "attribute, or "
    "is given anything but tensors and numbers. With FSDP, and where the script checkpoints by itself.",
    options=NoOptions,
    scope=Scope.MODEL,
    fidelity=Fidelity.EXACT,
    warm_up_steps=3,
)
