"""Turns the ingredients of a recipe into edits of the user's source, where they are plain ones."""

from collections.abc import Callable
from typing import Any

import libcst as cst
from libcst import matchers
from libcst.helpers import get_full_name_for_node
from libcst.metadata import MetadataWrapper, PositionProvider

from ampdoctor.record.profile import HALF
from ampdoctor.record.script import Script
from ampdoctor.record.setting import Change, RemedyUse

_DTYPES = {"fp16": "torch.float16", "bf16": "torch.bfloat16"}
_EQUALS = cst.AssignEqual(cst.SimpleWhitespace(""), cst.SimpleWhitespace(""))
_PARAMETERS = {
    "autocast": ["device_type", "dtype", "enabled"],
    "DataLoader": ["dataset", "batch_size", "shuffle", "sampler", "batch_sampler", "num_workers"],
}


class Editor(cst.CSTTransformer):
    """Collects edits with `add`, and makes them in one pass, while the recorded line numbers still hold."""

    METADATA_DEPENDENCIES = (PositionProvider,)

    def __init__(self, source: bytes, script: Script, device: str) -> None:
        super().__init__()
        self._wrapper = MetadataWrapper(cst.parse_module(source))
        self._script, self._device = script, device
        self._line = script.site[1] if script.site else 0
        self._called = {_callee(call) for call in matchers.findall(self._wrapper.module, matchers.Call())}
        self._keywords: dict[str, dict[str, str]] = {}
        self._first: list[str] = []
        self._before_loop: list[str] = []
        self._autocast: str | None = None
        self._depth = 0

    def add(self, change: Change) -> bool:
        """False when the change is no plain edit of this source."""
        if change.env.keys() & self._script.sets_variables.keys():
            return False  # its own line comes later, and would undo ours
        for name, value in change.env.items():
            self._first.append(
                f"os.environ.pop({name!r}, None)" if value is None else f"os.environ[{name!r}] = {value!r}"
            )
        if change.precision:
            return self._set_precision(change.precision)
        return all(map(self._add_remedy, change.remedies))

    def edited(self) -> bytes:
        module = self._wrapper.visit(self)
        lines = ["import os", *self._first] if self._first else []
        imports = matchers.findall(module, matchers.Import())
        has_torch = any(
            isinstance(i, cst.Import)
            and any(a.evaluated_name.split(".")[0] == "torch" and not a.asname for a in i.names)
            for i in imports
        )
        if not has_torch and "torch." in module.code and module.code != self._wrapper.module.code:
            lines.append("import torch")
        body = list(module.body)
        start = int(module.get_docstring() is not None)
        while start < len(body) and module.code_for_node(body[start]).lstrip().startswith("from __future__"):
            start += 1
        body[start:start] = map(cst.parse_statement, lines)
        return module.with_changes(body=body).bytes

    def _set(self, callee: str, **keywords: str) -> bool:
        if callee in self._called:
            self._keywords.setdefault(callee, {}).update(keywords)
        return callee in self._called

    def _set_precision(self, precision: str) -> bool:
        script = self._script
        if precision == "tf32":
            self._before_loop.append('torch.set_float32_matmul_precision("high")')
        if script.casts_weights or precision == "ieee":
            return False
        if script.framework in ("lightning", "fabric"):
            value = {"fp16": "16-mixed", "bf16": "bf16-mixed"}.get(precision, "32-true")
            return self._set("Trainer" if script.framework == "lightning" else "Fabric", precision=f'"{value}"')
        if script.framework == "transformers":
            return self._set("TrainingArguments", bf16=str(precision == "bf16"), fp16=str(precision == "fp16"))
        if script.framework == "accelerate":
            return self._set("Accelerator", mixed_precision=f'"{precision if precision in HALF else "no"}"')
        if precision == "fp16" and script.trains and not script.scaler:
            return False  # adding a GradScaler rewrites the loop
        if precision != "fp16":
            self._set("GradScaler", enabled="False")
        if precision not in HALF:
            return not script.autocast or self._set("autocast", enabled="False")
        self._set("autocast", dtype=_DTYPES[precision])
        if not all(around or inside for phase in script.phases for _, around, inside in phase.models):
            self._autocast = f'torch.autocast("{self._device}", {_DTYPES[precision]})'
        return True

    def _add_remedy(self, remedy: RemedyUse) -> bool:
        options, script = remedy.options, self._script
        if remedy.name == "fused-optimizer":
            return sum(self._set(optimizer.name, fused="True") for optimizer in script.optimizers) > 0
        if remedy.name == "loader-workers":
            pinning = {"pin_memory": "True"} if self._device == "cuda" else {}
            return self._set("DataLoader", num_workers=str(options["workers"]), **pinning)
        lines = _statements(remedy.name, options, script)
        self._before_loop += lines
        return bool(lines)

    def leave_Call(self, original_node: cst.Call, updated_node: cst.Call) -> cst.Call:
        name = _callee(original_node)
        arguments = list(updated_node.args)
        if name == "autocast" and any(
            argument.keyword and matchers.matches(argument.value, matchers.Name("False")) for argument in arguments
        ):
            return updated_node  # an island of fp32
        order = _PARAMETERS.get(name, [])
        if (
            name == "autocast"
            and ".amp.autocast" in (full := get_full_name_for_node(original_node.func) or "")
            and full != "torch.amp.autocast"
        ):
            order = ["enabled", "dtype"]
        for keyword, value in self._keywords.get(name, {}).items():
            names = [
                argument.keyword.value if argument.keyword else (order[at:] or [""])[0]
                for at, argument in enumerate(arguments)
            ]
            if keyword in names:
                at = names.index(keyword)
                arguments[at] = arguments[at].with_changes(value=cst.parse_expression(value))
            else:
                arguments.append(cst.Arg(cst.parse_expression(value), cst.Name(keyword), _EQUALS))
        return updated_node.with_changes(args=arguments)

    def on_visit(self, node: cst.CSTNode) -> bool:
        self._depth += isinstance(node, (cst.For, cst.While))
        return super().on_visit(node)

    def on_leave(self, original_node: Any, updated_node: Any) -> Any:
        result: Any = super().on_leave(original_node, updated_node)
        is_loop = isinstance(original_node, (cst.For, cst.While))
        self._depth -= is_loop
        if not (is_loop or isinstance(original_node, cst.SimpleStatementLine)):
            return result
        position = self.get_metadata(PositionProvider, original_node)
        if not position.start.line <= self._line <= position.end.line:
            return result
        if self._autocast and not is_loop:
            block = cst.IndentedBlock([result.with_changes(leading_lines=[])])
            result = cst.With(
                [cst.WithItem(cst.parse_expression(self._autocast))], block, leading_lines=result.leading_lines
            )
        if self._depth or not self._before_loop:
            return result
        return cst.FlattenSentinel([*map(cst.parse_statement, self._before_loop), result])


def _callee(call: Any) -> str:
    return (get_full_name_for_node(call.func) or "").rpartition(".")[2]


def _statements(name: str, options: dict[str, Any], script: Script) -> list[str]:
    model = script.variable
    makers: dict[str, Callable[[], list[str]]] = {
        "cudnn": lambda: [f"torch.backends.cudnn.{option} = {value}" for option, value in options.items()],
        "attention-backend": lambda: [
            f"torch.backends.cuda.enable_{option}_sdp({value})" for option, value in options.items()
        ],
        "no-grad": lambda: ["torch.set_grad_enabled(False)"],
        "debug-off": lambda: [
            "torch.autograd.set_detect_anomaly(False)",
            "torch.use_deterministic_algorithms(False)",
            "torch.backends.cudnn.deterministic = False",
        ],
    }
    if model:
        mode = f"mode={options['mode']!r}" if "mode" in options else ""
        makers["compile"] = lambda: [f"{model}.compile({mode})"]
        makers["channels-last"] = lambda: [f"{model}.to(memory_format=torch.channels_last)"]
        if script.half and not script.trains:
            makers["half-weights"] = lambda: [f"{model}.to({_DTYPES[str(script.half)]})"]
    return makers[name]() if name in makers else []
