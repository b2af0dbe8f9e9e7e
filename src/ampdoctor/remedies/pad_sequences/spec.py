from __future__ import annotations

import math
from dataclasses import dataclass

from ..spec import Fidelity, Scope, Spec, Start, Workload

_SMALLEST_LAUNCH_SHARE = 0.5  # or the padding would cost the GPU more than the graph saves the host
_MULTIPLE = 32


@dataclass(frozen=True)
class Options:
    length: int = 128


def _suggest(workload: Workload) -> Options | None:
    varies = workload.usual_length and not (workload.fixed_shapes or workload.generates)
    may_gain = workload.on_gpu and workload.launch_share > _SMALLEST_LAUNCH_SHARE
    length = _MULTIPLE * math.ceil(workload.usual_length / _MULTIPLE)
    return Options(length) if varies and may_gain and "transformers" in workload.packages else None


SPEC = Spec(
    title="padded sequences and CUDA graphs",
    does="Pads each batch of a transformers model to `length` tokens, masks the padding, and cuts it off the outputs. "
    "`cuda-graphs` comes with it, and one recording then serves all these batches. Longer ones run as written. `tune` "
    "chooses a length that nine batches in ten fit.",
    applies="The step is launch-bound, and its sequences vary in length. The model is BERT, RoBERTa, DistilBERT, "
    "ELECTRA, GPT-2, GPT-NeoX, Llama, Mistral, Qwen2, Qwen3 or Phi-3, with or without LoRA adapters.",
    numbers="No token attends to the padding, and the loss leaves it out. Dropout draws other masks.",
    steps_aside="As `cuda-graphs` does. Also for a model with hooks, parts or a loss of your own, a head that pools "
    "over the tokens, or positions that depend on the length; and for a call that passes more than tokens, masks and "
    "labels.",
    options=Options,
    scope=Scope.MODEL,
    fidelity=Fidelity.ROUNDS,
    suggest=_suggest,
    promise=lambda workload: 1 - workload.busy_share,
    implies=lambda _: ["cuda-graphs"],
    start=Start.TRACES,
    warm_up_steps=10,
    makes_own_plans=True,
)
