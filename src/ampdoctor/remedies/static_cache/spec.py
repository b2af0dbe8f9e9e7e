from __future__ import annotations

from ..spec import Fidelity, NoOptions, Scope, SetKeywords, Spec, Start

SPEC = Spec(
    title="a static cache and CUDA graphs for decoding",
    does="Gives `generate()` a key-value cache of a fixed size, which is the next power of two, so that every new "
    "token has the same shapes. `cuda-graphs` comes with it, and replays each token's kernels with one launch. "
    "`compile` then reaches those too. Where none of your code runs between tokens, the model is checked for changes "
    "only at the start of each answer, and from the fourth token a loop with less work on the host takes over from "
    "transformers'. A patch has only the cache and transformers' own compiling.",
    applies="Greedy or sampled `generate()` of a transformers decoder is launch-bound.",
    numbers="Attention also runs over the cache's empty places, which are masked.",
    steps_aside="For beam search, assistants, streamers, hooks, sliding windows and encoder-decoder models; where the "
    "script passes a cache or asks for more than the tokens; and beyond 4,096 tokens or a tenth of the free memory.",
    options=NoOptions,
    scope=Scope.MODEL,
    fidelity=Fidelity.ROUNDS,
    suggest=lambda workload: NoOptions() if workload.generates and workload.on_gpu else None,
    promise=lambda workload: 1 - workload.busy_share,
    edit=lambda _, workload: [SetKeywords("generate", {"cache_implementation": '"static"'}, workload.step_line)],
    implies=lambda _: ["cuda-graphs"],
    start=Start.TRACES,
)
