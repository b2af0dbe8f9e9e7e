from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from ..spec import BeforeLoop, CallInstead, Define, Edit, Fidelity, Scope, Spec, Start, Workload

_SMALLEST_HEAVY_SHARE = 0.25
# About twice what a transformer of 12 layers launches. Beyond it, compiling the whole model takes minutes.
_MANY_OPERATORS = 2000
_WHY_UNTRACED = "# While it is compiled, transformers cannot leave out a mask that only slows attention down."

_IN_THE_TRAINER = '''\
import functools
import transformers
compiled_once = functools.lru_cache(1)(lambda model: torch.compile({0}))
plain_training_step = transformers.Trainer.training_step
def compiled_training_step(trainer, model, *args, **kwargs):
    """Unlike the Trainer's own torch_compile, this leaves evaluation and TF32 as they are."""
    return plain_training_step(trainer, compiled_once(model), *args, **kwargs)
transformers.Trainer.training_step = compiled_training_step
'''


@dataclass(frozen=True)
class Options:
    mode: Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"] = "default"
    regional: bool = False

    @property
    def has_graphs(self) -> bool:
        return self.mode in ("reduce-overhead", "max-autotune")

    @property
    def autotunes(self) -> bool:
        return self.mode.startswith("max-autotune")


def _suggest(workload: Workload) -> Options | None:
    return Options(regional=workload.operators > _MANY_OPERATORS) if workload.has_model else None


def _refine(workload: Workload) -> list[Options]:
    """Autotuning takes many times as long, and only finds other kernels for the heavy operators."""
    may_gain = workload.on_gpu and workload.fixed_shapes and workload.heavy_share > _SMALLEST_HEAVY_SHARE
    regional = workload.operators > _MANY_OPERATORS
    return [Options("max-autotune-no-cudagraphs", regional)] * may_gain + [Options()] * regional


def _edit(options: Options, workload: Workload) -> list[Edit]:
    """The compiler's own CUDA graphs overwrite outputs that the script still holds."""
    if workload.trains_in_transformers:
        return in_the_trainer(options.mode, workload)
    if not workload.models or options.has_graphs:
        return []
    mode = [f"mode={options.mode!r}"] * (options.mode != "default")

    def compiled(model: str, is_torchs: bool) -> Edit:
        if not is_torchs:  # the method skips torch's own code
            return BeforeLoop(f"{model}.compile({''.join(mode)})")
        return CallInstead(
            model, [f"compiled_{model}"], f"compiled_{model} = torch.compile({', '.join([model, *mode])})"
        )

    return [*(compiled(*model) for model in workload.models.items()), *untraced_masks(workload)]


def in_the_trainer(mode: str, workload: Workload) -> list[Edit]:
    """Evaluation keeps the outputs of every batch, which CUDA graphs would overwrite."""
    code = _IN_THE_TRAINER.format("model" + f', mode="{mode}"' * (mode != "default"))
    return [Define("compiled_training_step", code), *untraced_masks(workload)]


def untraced_masks(workload: Workload) -> list[Edit]:
    lines: dict[str, list[str]] = {}
    for module, _, function in (name.rpartition(".") for name in workload.mask_makers):
        package, _, name = module.rpartition(".")
        head = [f"from {package} import {name}", _WHY_UNTRACED]
        lines.setdefault(name, head).append(f"{name}.{function} = torch.compiler.disable({name}.{function})")
    return [Define(name, "\n".join(code)) for name, code in lines.items()]


SPEC = Spec(
    title="torch.compile",
    does="Compiles the graphs that Dynamo finds in the model. The model object, and so its checkpoints, stay as they "
    "are. A mode with CUDA graphs gets those of `cuda-graphs`. With `regional`, repeated blocks share their "
    "compiled code, so that a deep model compiles sooner. `tune` tries that first on a deep model, and then the whole "
    "model if its budget allows. A patch always compiles the whole model. On a GPU, a strided convolution over a "
    "picture's few channels has its stride folded into them, which suits Tensor Cores. Max pooling, a ReLU after a "
    "batch norm and some depthwise convolutions get forms whose backward pass is faster. Around batch norms, "
    "the choice between storing a value and computing it again goes by the bytes that it reads. Small elementwise "
    "kernels that do not depend on each other share a launch. A patch has none of these.",
    applies="Much of the step is small or memory-bound kernels that can be fused.",
    numbers="Fused kernels keep intermediate values in fp32. Random numbers are drawn as without it.",
    steps_aside="Where the script compiles by itself, uses FSDP or activation checkpointing, or keeps changing a value "
    "that the model reads, and before torch 2.7. A gradient of a gradient is computed without it.",
    options=Options,
    scope=Scope.MODEL,
    fidelity=Fidelity.ROUNDS,
    suggest=_suggest,
    refine=_refine,
    promise=lambda workload: 0.6 * (1 - workload.heavy_share - workload.optimizer_share),
    edit=_edit,
    implies=lambda options: ["cuda-graphs"] if options.has_graphs else [],
    start=Start.COMPILES,
    start_cost=lambda options: (15 if options.autotunes else 1) * (0.4 if options.regional else 1),
    times_kernels=lambda options: options.autotunes,
    warm_up_steps=6,
)
