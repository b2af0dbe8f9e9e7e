"""PyTorch with a loop of the user's own."""

from ampdoctor.frameworks.options import choosing, setting
from ampdoctor.frameworks.words import Words, sentence
from ampdoctor.record.profile import Cause
from ampdoctor.record.script import Script
from ampdoctor.remedies.fused_optimizer.spec import FUSABLE

DTYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}
_SWITCHES = {
    "anomaly_detection": "torch.autograd.set_detect_anomaly(False)",
    "deterministic_algorithms": "torch.use_deterministic_algorithms(False)",
    "cudnn_deterministic": "torch.backends.cudnn.deterministic = False",
}
_READ_LATER = "Keep the value on the device (total += loss.detach()), and read it only every 100 steps or so."
_SYNCS: dict[Cause | None, tuple[str | None, str]] = {
    Cause.SCALAR_READ: (".item(), or a tensor used as a Python number or condition,", _READ_LATER),
    Cause.SHAPE_FROM_DATA: (
        "Indexing with a mask, or nonzero(),",
        "Use torch.where or multiply by the mask, so that no shape depends on the data.",
    ),
    Cause.COPY: (
        "A blocking copy between host and device",
        "Upload from pinned memory with non_blocking=True, and fetch results only every 100 steps or so.",
    ),
    Cause.OVERFLOW_CHECK: ("GradScaler's check for overflow", "Use bf16, which needs no scaler."),
    Cause.EXPLICIT_SYNC: ("An explicit synchronize()", "Remove the synchronize() call once you have finished timing."),
}


class Torch(Words):
    has_compiler = has_autocast = True

    loader = "DataLoader"
    prepare_ahead = "Prepare batches ahead in DataLoader workers, or make them on the device."
    synchronize = "Call torch.cuda.synchronize() before each reading of the clock."
    to_gpu = 'Move the model and its inputs with .to("cuda").'
    cannot_reach_gpu = "This torch cannot reach the GPU. Check that the driver is new enough for its CUDA build."
    built_without_gpu = 'This torch was built without CUDA. Install a CUDA build, and use .to("cuda").'
    upgrade = "upgrade torch"
    no_gradients = "Run the loop under torch.no_grad()."
    keep_detached = "Keep value.detach(), or value.item() for a number."
    keep_less = "Keep less of each step, or move what you keep off the device with .detach().cpu()."
    keep_in_fp32 = "Keep that part in fp32 with autocast(enabled=False), or normalise its inputs."
    cast_from_fp64 = "Autocast never casts fp64. Call .float() on the data and on the model."
    adapters_in_half = (
        "With a bf16 model, keep the adapters in bf16 too: get_peft_model(..., autocast_adapter_dtype=False)."
    )
    add_scaler = "Add a torch.amp.GradScaler: scaler.scale(loss).backward(), scaler.step(optimizer), scaler.update()."
    unscale_first = "Call scaler.unscale_(optimizer) before that line."
    step_through_scaler = "Call scaler.step(optimizer) and then scaler.update(), in place of optimizer.step()."
    scale_each_loss = "Scale this loss too: scaler.scale(loss).backward()."
    no_cast_cache = "Use torch.autocast(..., cache_enabled=False)."
    use_tf32 = 'torch.set_float32_matmul_precision("high")'
    enable_cudnn = "Set torch.backends.cudnn.enabled = True."
    channels_last_name = "channels_last"
    channels_last_3d_name = "channels_last_3d"
    enable_autotuning = "torch.backends.cudnn.benchmark = True"
    disable_cudnn_attention = "Call torch.backends.cuda.enable_cudnn_sdp(False)"
    disable_autotuning = "Set torch.backends.cudnn.benchmark = False"
    compile_dynamically = "Use torch.compile(dynamic=True)"
    compiler = "torch.compile"
    autotuner = "cudnn.benchmark"
    attention_function = "scaled_dot_product_attention"
    fused_attention = "Replace the two products and the softmax with F.scaled_dot_product_attention(q, k, v)."
    fused_attention_in_transformers = ' For a transformers model, pass attn_implementation="sdpa".'
    attention_without_weights = "Call nn.MultiheadAttention with need_weights=False, which lets it use a fused kernel."
    make_contiguous = "Call .contiguous() on q, k and v."
    ask_why_unfused = "Ask why with torch.backends.cuda.can_use_efficient_attention(params, debug=True)."
    lost_fast_path = "fp32 takes nn.TransformerEncoder's fused inference path, which autocast turns off."
    reduce_sharded_in_half = (
        "Reduce in half precision, with reduce_dtype=torch.bfloat16 in FSDP's mixed precision policy."
    )

    def __init__(self, script: Script | None) -> None:
        super().__init__(script)
        if script is not None and "fused-optimizer" not in script.obstacles:
            self.can_fuse_update = any(each.name in FUSABLE and not each.fused for each in script.optimizers)

    def is_adapter(self, module: str) -> bool:
        return ".lora_" in module

    def switch_to(self, precision: str) -> str:
        script, call = self.script, self.precision_keywords(precision)
        if script and script.opt_level:
            return f"{self._autocast_in(precision)} in place of amp.initialize"
        origins = script.origins.get("precision", []) if script else []
        preferred = next(iter(call.keywords.values())).strip('"') if call and len(call.keywords) == 1 else None
        chosen = {origin.kind: text for origin in reversed(origins) if (text := choosing(origin, precision, preferred))}
        weights = chosen.pop("loading", None)
        if chosen:
            return next(reversed(chosen.values()))
        if script and script.casts_weights:
            weights = weights or f"weights and inputs in {DTYPES.get(precision, 'torch.float32')}"
            return f"{weights}, and {self._autocast_in(precision)}" if script.autocast else weights
        return self._autocast_in(precision)

    def _autocast_in(self, precision: str) -> str:
        script = self.script
        if call := self.precision_keywords(precision):
            # A trainer refuses both half types at once, so the one in use must be turned off.
            in_use = script.half if script else None
            needed = {name: on for name, on in call.keywords.items() if on != "False" or name == in_use}
            return f"{call.callee}({', '.join(f'{name}={on}' for name, on in (needed or call.keywords).items())})"
        if precision not in DTYPES:
            return "autocast(..., enabled=False)"
        if precision == "bf16" and script and "DataParallel" in script.parallel:
            # Its threads turn autocast on again without the dtype, which gives fp16.
            return "autocast(..., dtype=torch.bfloat16) inside forward(), where DataParallel cannot change it to fp16"
        scaler = " with a GradScaler" if precision == "fp16" and (script is None or script.trains) else ""
        return f"autocast(..., dtype={DTYPES[precision]}){scaler}"

    def under_mixed_precision(self, precision: str) -> str:
        if self.precision_keywords(precision):
            return f"Pass every model through the framework, with {self._autocast_in(precision)}."
        if self.script:
            return "The model is called outside your autocast block. Move that call into it."
        return f"Put the model's call inside {self.switch_to(precision)}."

    def fp32_weights(self, dtype: str) -> str:
        origin = self.origin("precision")
        keep = choosing(origin, "fp32") if origin and origin.kind == "loading" else "leave the model in fp32"
        return sentence(f"{keep}, and run it under {self._autocast_in(dtype)}")

    def keep_parts_in_fp32(self, parts: list[str]) -> str:
        it, its = ("it", "its") if len(parts) == 1 else ("them", "their")
        listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
        return f"Keep {listed} in fp32: autocast(..., enabled=False) around {it}, and .float() on {its} inputs."

    def store_in_half(self, dtype: str) -> str:
        return f"layer.to({DTYPES.get(dtype, 'torch.bfloat16')})"

    def cast_model(self, dtype: str) -> str:
        return f"Take autocast out, and cast the model and its input with .to({DTYPES.get(dtype, 'torch.bfloat16')})."

    def fuse_casts(self) -> str:
        return f"Fuse them into their neighbours with {self.compiled()}, or use a larger batch."

    def compiled(self, with_graphs: bool = False) -> str:
        return 'torch.compile(model, mode="reduce-overhead")' if with_graphs else "torch.compile(model)"

    def launch_less(self) -> str:
        is_distributed = self.script is not None and self.script.is_distributed
        first = self.compiled() if is_distributed else f"{self.compiled(with_graphs=True)} or CUDA graphs"
        return (
            f"Launch less: {first}, {f'{self.fused_optimizer()}, ' if self.can_fuse_update else ''}or a larger batch."
        )

    def larger_batch(self, times: int) -> str:
        script = self.script
        if script and script.prompts and not script.loader:
            return f"Give generate() {script.prompts * times} prompts in each call, padded on the left."
        size = times * ((script and script.loader and script.loader.batch_size) or 1)
        origin = self.origin("batch_size")
        advice = sentence(setting(origin, size)) if origin else f"Use a batch size of {size}."
        return f"{advice} The learning rate has to suit it." if script and script.trains else advice

    def fused_optimizer(self) -> str:
        if self.script and "fused-optimizer" in self.script.edit_obstacles:
            return "the fused update that `ampdoctor tune` offers"
        return self.fused_optimizer_code()

    def fused_optimizer_code(self) -> str:
        names = [each.name for each in self.script.optimizers if each.name in FUSABLE] if self.script else []
        return f"{names[0] if names else 'AdamW'}(..., fused=True)"

    def add_workers(self, workers: int, on_gpu: bool) -> str:
        if origin := self.origin("workers"):
            return sentence(setting(origin, workers))
        if option := self.workers_keyword():
            return f"Set {option[0]}({option[1]}={workers})."
        return f"Use DataLoader(..., num_workers={workers}{', pin_memory=True' if on_gpu else ''})."

    def channels_last(self, is_3d: bool) -> str:
        return f"Use model.to(memory_format=torch.channels_last{'_3d' if is_3d else ''}), and the same for the input."

    def compress_gradients(self, dtype: str) -> str:
        return f"Halve the gradients' size with model.register_comm_hook(None, default_hooks.{dtype}_compress_hook)"

    def in_fp32(self, calls: list[str]) -> str:
        return f"Run {' and '.join(calls)} in fp32: call .float() on the input, and cast the result back."

    def switch_off(self, setting: str) -> str:
        return _SWITCHES[setting]

    def sync(self, cause: Cause | None) -> tuple[str | None, str]:
        return _SYNCS.get(cause, (None, _READ_LATER))
