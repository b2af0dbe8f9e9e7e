"""Libraries that run a PyTorch loop, and whose own arguments choose its precision."""

from ampdoctor.frameworks.torch import DTYPES, Torch
from ampdoctor.remedies.spec import SetKeywords


class _Library(Torch):
    def precision_keywords(self, precision: str) -> SetKeywords | None:
        """Asked for fp16 on a CPU, Lightning runs in bf16 and the others in fp32."""
        return None if precision == "fp16" and self.script and self.script.on_cpu else self._keywords(precision)

    def _keywords(self, precision: str) -> SetKeywords:
        raise NotImplementedError


class Lightning(_Library):
    callee = "Trainer"

    def _keywords(self, precision: str) -> SetKeywords:
        value = {"fp16": "16-mixed", "bf16": "bf16-mixed"}.get(precision, "32-true")
        return SetKeywords(self.callee, {"precision": f'"{value}"'})


class Fabric(Lightning):
    callee = "Fabric"


class Accelerate(_Library):
    def _keywords(self, precision: str) -> SetKeywords:
        return SetKeywords("Accelerator", {"mixed_precision": f'"{precision if precision in DTYPES else "no"}"'})


class Transformers(_Library):
    def _keywords(self, precision: str) -> SetKeywords:
        keywords = {name: str(precision == name) for name in ("bf16", "fp16")}
        needs_cpu = precision == "bf16" and self.script is not None and self.script.on_cpu
        return SetKeywords("TrainingArguments", keywords | ({"use_cpu": "True"} if needs_cpu else {}))

    def workers_keyword(self) -> tuple[str, str]:
        return "TrainingArguments", "dataloader_num_workers"

    def fused_optimizer_code(self) -> str:
        return 'TrainingArguments(optim="adamw_torch_fused")'

    def compiled(self, with_graphs: bool = False) -> str:
        option = 'torch_compile_mode="reduce-overhead"' if with_graphs else "torch_compile=True"
        return f"TrainingArguments({option})"
