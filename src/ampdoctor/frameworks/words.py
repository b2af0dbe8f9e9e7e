"""Advice in terms that fit any framework. A subclass replaces a phrase with its framework's own code."""

import os

from ampdoctor.record.profile import Cause
from ampdoctor.record.script import Origin, Script
from ampdoctor.remedies.spec import SetKeywords


class Words:
    has_kernels = True  # its profiles show them
    has_compiler = False  # one that fuses kernels, and that the user may yet turn on
    has_autocast = False  # which casts weights again on each call
    has_bounded_queue = True  # the script cannot run far ahead of the device
    profile_lacks: str | None = None
    can_fuse_update = False

    loader = "data loader"
    prepare_ahead = "Prepare batches ahead in other processes, or make them on the device."
    synchronize = "Wait for the device before each reading of the clock."
    wait_each_step = "Wait for the device once in each step."
    to_gpu = "Move the model and its inputs to the GPU."
    cannot_reach_gpu = "This build cannot reach the GPU. Check that the driver is new enough for it."
    built_without_gpu = "This build has no GPU support. Install one that has."
    upgrade = "upgrade the framework"
    no_gradients = "Run the loop without recording gradients."
    keep_detached = "Keep the values without their gradient history."
    keep_less = "Keep less of each step, or move what you keep off the device."
    keep_in_fp32 = "Keep that part in fp32, or normalise its inputs."
    cast_from_fp64 = "Cast the data and the model to fp32."
    adapters_in_half = "Keep the adapters in bf16, as the model is."
    add_scaler = "Scale the loss before the backward pass, and the gradients back after it."
    unscale_first = "Unscale the gradients before that line."
    step_through_scaler = "Unscale the gradients before the update."
    scale_each_loss = "Scale this loss too."
    fp32_average = "Keep the average in fp32, and add the weights to it in fp32."
    no_cast_cache = "Do not keep the half copies of the weights."
    use_tf32 = "allow TF32 for matmuls"
    enable_cudnn = "Switch cuDNN on."
    channels_last_name = "channels-last images"
    channels_last_3d_name = "channels-last volumes"
    enable_autotuning = "cuDNN's autotuning"
    disable_cudnn_attention = "Switch cuDNN attention off"
    disable_autotuning = "Switch cuDNN's autotuning off"
    compile_dynamically = "Compile for dynamic shapes"
    compiler = "The compiler"
    autotuner = "cuDNN's autotuning"
    attention_function = "The attention function"
    fused_attention = "Replace the two products and the softmax with a fused attention function."
    fused_attention_in_transformers = ""
    attention_without_weights = "Do not ask the attention layer for its weights, so that it can use a fused kernel."
    make_contiguous = "Make q, k and v contiguous."
    ask_why_unfused = "Check the fused kernels' conditions on dtype, shape and mask."
    lost_fast_path = "fp32 takes a fused inference path, which mixed precision turns off."
    reduce_sharded_in_half = "Reduce the gradients in half precision."

    def __init__(self, script: Script | None) -> None:
        self.script = script

    def precision_keywords(self, precision: str) -> SetKeywords | None:
        """Where a trainer's own arguments choose the precision."""
        return None

    def workers_keyword(self) -> tuple[str, str] | None:
        """The call and the argument, where a trainer makes the loader."""
        return None

    def origin(self, setting: str) -> Origin | None:
        return next(iter(self.script.origins.get(setting, ())), None) if self.script else None

    def is_adapter(self, module: str) -> bool:
        return False

    def switch_to(self, precision: str) -> str:
        return f"the framework's {precision} setting"

    def under_mixed_precision(self, precision: str) -> str:
        return f"Check that the model runs under the framework's {precision} setting."

    def partly_in_fp32(self, precision: str) -> str:
        """For a model that has its mixed precision."""
        return self.under_mixed_precision(precision)

    def fp32_weights(self, dtype: str) -> str:
        return f"Keep the weights in fp32, and only compute in {dtype}."

    def keep_parts_in_fp32(self, parts: list[str]) -> str:
        return f"Keep {' and '.join(parts)} in fp32."

    def store_in_half(self, dtype: str) -> str:
        return f"a cast to {dtype}"

    def cast_model(self, dtype: str) -> str:
        return f"Cast the model and its input to {dtype}."

    def fuse_casts(self) -> str:
        return "Keep longer stretches of the model in one dtype."

    def compiled(self, with_graphs: bool = False) -> str:
        return "the framework's compiler"

    def launch_less(self) -> str:
        return "Launch fewer and larger kernels, as with a larger batch."

    def larger_batch(self, times: int) -> str:
        return f"Make the batch {times} times as large."

    def by_recipe(self, what: str, option: str = "") -> str:
        """For a remedy that was measured in a form which no short edit gives."""
        return (
            f"{what}. `ampdoctor tune{option}` checks that with a twin run, and writes it as a recipe for "
            "`ampdoctor apply`."
        )

    def fused_optimizer(self) -> str:
        return "a fused optimizer"

    def add_workers(self, workers: int, on_gpu: bool) -> str:
        return f"Load batches ahead in {workers} workers."

    def channels_last(self, is_3d: bool) -> str:
        return "Keep images in NHWC, with the channels last."

    def compress_gradients(self, dtype: str) -> str:
        return f"Send the gradients in {dtype}"

    def in_fp32(self, calls: list[str]) -> str:
        return f"Run {' and '.join(calls)} in fp32: cast the input, and cast the result back."

    def switch_off(self, setting: str) -> str:
        return f"switch {setting} off"

    def sync(self, cause: Cause | None) -> tuple[str | None, str]:
        """What stops the host, if it has a better name than the operator's, and what to do."""
        return None, "Keep values on the device, and read them only every 100 steps or so."

    def unset(self, variable: str) -> str:
        site = self.script.sets_variables.get(variable) if self.script else None
        return f"stop setting {variable} at {os.path.basename(site[0])}:{site[1]}" if site else f"unset {variable}"


def sentence(clause: str) -> str:
    return f"{clause[0].upper()}{clause[1:]}."
