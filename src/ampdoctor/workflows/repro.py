"""Writes a standalone script that holds the guilty operator, and none of the user's code or data."""

import re
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ampdoctor.errors import BadInput
from ampdoctor.frameworks.torch import DTYPES
from ampdoctor.record.environment import Environment
from ampdoctor.record.profile import HALF, Operator
from ampdoctor.record.results import Finding
from ampdoctor.record.run import Record
from ampdoctor.rules import RULES
from ampdoctor.rules.rule import Repro as Form
from ampdoctor.rules.wording import times
from ampdoctor.traces.operators import matmul_sizes
from ampdoctor.traces.roles import plain_name

_TIMEOUT_S = 300
_SLOWDOWN = 1.2
_SETTINGS = {
    "tf32_matmul": "torch.backends.cuda.matmul.allow_tf32",
    "tf32_convolution": "torch.backends.cudnn.allow_tf32",
    "cudnn_enabled": "torch.backends.cudnn.enabled",
    "cudnn_benchmark": "torch.backends.cudnn.benchmark",
    "cudnn_deterministic": "torch.backends.cudnn.deterministic",
}
_DEFAULTS = {"tf32_convolution": True, "cudnn_enabled": True}
_TEMPLATE = '''"""One operator, timed in each precision. ampdoctor's finding: {rule}."""
import os
import time
{variables}
import torch
import torch.nn.functional as F

device = {device!r}
{settings}

def tensor(dtype, shape, strides=None):
    values = torch.randn(shape, device=device).to(dtype)
    return torch.empty_strided(shape, strides, device=device, dtype=dtype).copy_(values) if strides else values


def make(dtype{control_argument}):
{body}


def milliseconds(call, calls=1):
    while True:  # the shorter rounds are the warm-up
        synchronize()
        begin = time.perf_counter()
        for _ in range(calls):
            call()
        synchronize()
        seconds = time.perf_counter() - begin
        if seconds > 0.2 and calls > 2:
            return 1000 * seconds / calls
        calls *= 2


synchronize = torch.cuda.synchronize if device == "cuda" else lambda: None
print("torch", torch.__version__, "CUDA", torch.version.cuda, "cuDNN", torch.backends.cudnn.version())
print(torch.cuda.get_device_name() if device == "cuda" else f"CPU, {{torch.get_num_threads()}} threads")
for name, dtype in [("fp32", torch.float32), ("fp16", torch.float16), ("bf16", torch.bfloat16)]:
    print(f"{{name}}: {{milliseconds(make(dtype)):.4f}} ms")
{control}'''


@dataclass
class Repro:
    source: str
    dtype: str
    device: str


def repro_of(record: Record) -> Repro:
    profile = record.main_profile()
    for finding in record.findings:
        form = RULES[finding.rule].repro if finding.rule in RULES else None
        operator = _operator(form, finding, record)
        body = _body(form, operator) if form and operator and operator.shapes else None
        if operator and body and profile:
            dtype = operator.dtype if operator.dtype in HALF else "bf16"
            device = "cuda" if profile.on_gpu else "cpu"
            return Repro(_source(finding.rule, body, record.environment or Environment(), device, dtype), dtype, device)
    if profile and "shapes" in profile.missing:
        raise BadInput(
            "This profile has no shapes, so no script can be made from it. Record it with record_shapes=True."
        )
    rules = ", ".join(finding.rule for finding in record.findings) or "none"
    raise BadInput(
        f"No finding here is about a single operator (findings: {rules}), so no small script would show it. "
        "`ampdoctor report --format markdown` gives a post to share."
    )


def try_out(repro: Repro, path: Path, python: str) -> str:
    """Runs the script, and says whether it shows the slowdown."""
    available = f"import sys, torch; sys.exit({repro.device == 'cuda'} and not torch.cuda.is_available())"
    if subprocess.run([python, "-c", available], capture_output=True, check=False).returncode:
        return f"Not run: it needs torch{' and a GPU' if repro.device == 'cuda' else ''}."
    try:
        command = [python, str(path.absolute())]
        result = subprocess.run(command, capture_output=True, text=True, timeout=_TIMEOUT_S, check=False)
    except subprocess.TimeoutExpired:
        return f"It did not end within {_TIMEOUT_S} s."
    timings = {name: float(value) for name, value in re.findall(r"^(.+): ([\d.]+) ms$", result.stdout, re.M)}
    half_ms = timings.pop(repro.dtype, None)
    if half_ms is None or not timings:
        return f"It fails here: {result.stderr.strip().rpartition(chr(10))[2]}"
    # The other half dtype is the last resort for a reference.
    references = sorted(timings, key=lambda name: (name in HALF, timings[name]))
    slower_than = next((name for name in references if half_ms > _SLOWDOWN * timings[name]), None)
    if slower_than is None:
        return f"{result.stdout}\nIt does not reproduce here: {repro.dtype} is not clearly slower."
    return (
        f"{result.stdout}\nIt reproduces: {repro.dtype} is {times(half_ms / timings[slower_than])} slower than "
        f"{slower_than}."
    )


def _operator(form: Form | None, finding: Finding, record: Record) -> Operator | None:
    profile = record.main_profile()
    if form is Form.STORED_IN_HALF and profile:
        return next((op for op in profile.operators if matmul_sizes(op) and not op.backward), None)
    return finding.operator


@dataclass
class _Body:
    lines: list[str]
    control: str | None = None  # the name of a fixed form, which `make(dtype, fixed=True)` gives


def _body(form: Form, operator: Operator) -> _Body | None:
    name, shapes = plain_name(operator.name), operator.shapes
    arguments = [_numbers(value) for value in (*operator.arguments, *[None] * 11)]
    if sizes := matmul_sizes(operator):
        return _matmul(form, operator, sizes)
    if name in ("convolution", "convolution_backward") and len(shapes) >= 2 + (name != "convolution"):
        count = 2 if name == "convolution" else 3
        rest = arguments[3 : 9 if name == "convolution" else 11]
        if None in rest[name != "convolution" :]:
            return None
        bias = [_tensor(operator, 2) if len(shapes) > 2 else "None"] if name == "convolution" else []
        lines = [f"tensors = [{', '.join(_tensor(operator, index) for index in range(count))}]"]
        if form is Form.CHANNELS_LAST and len(shapes[0]) == 4:
            lines.append("tensors = [t.to(memory_format=torch.channels_last) if fixed else t for t in tensors]")
        lines += [
            f"rest = [{', '.join([*bias, *map(repr, rest)])}]",
            f"return lambda: torch.ops.aten.{name}(*tensors, *rest)",
        ]
        return _Body(lines, "channels_last" if len(lines) == 4 else None)
    if name.rstrip("_") in ("scatter_add", "index_add") and len(shapes) == 3 and isinstance(arguments[1], int):
        dim = arguments[1]
        strides = operator.strides[1] if operator.strides else [1] * len(shapes[1])
        drawn = [size if stride else 1 for size, stride in zip(shapes[1], strides, strict=False)]
        return _Body([
            f"total, source = tensor(dtype, {shapes[0]}), tensor(dtype, {shapes[2]})",
            f"index = torch.randint({shapes[0][dim]}, {drawn}, device=device).expand({shapes[1]})",
            f"return lambda: total.{name.rstrip('_')}({dim}, index, source)",
        ])  # fmt: skip
    if re.fullmatch(r"upsample_(bi|tri)?(linear|cubic)\dd_backward", name) and None not in arguments[1:4]:
        call = f"torch.ops.aten.{name}(gradient, {', '.join(map(repr, arguments[1:4]))})"
        return _Body([f"gradient = {_tensor(operator, 0)}", f"return lambda: {call}"])
    if "batch_norm" in name and len(shapes[0]) == 4:
        lines = [
            f"x, norm = tensor(dtype, {shapes[0]}), torch.nn.BatchNorm2d({shapes[0][1]}, device=device)",
            "x = (x.to(memory_format=torch.channels_last) if fixed else x).requires_grad_()",
            "return lambda: torch.autograd.grad(norm(x), x, x)",
        ]
        return _Body(lines, "channels_last")
    return None


def _matmul(form: Form, operator: Operator, sizes: tuple[int, int, int, int]) -> _Body:
    batch, rows, inner, columns = sizes
    if form is Form.STORED_IN_HALF:
        lines = [
            f"x, weight = (tensor(dtype if fixed else torch.float32, s) for s in ([{rows}, {inner}], "
            f"[{columns}, {inner}]))",
            "return torch.autocast(device, dtype, enabled=dtype != torch.float32)(lambda: F.linear(x, weight))",
        ]
        return _Body(lines, "stored in half")
    lead = f"{batch}, " if len(operator.shapes[-1]) > 2 else ""
    operands = []
    for position, (first, second) in zip((-2, -1), (("m", "k"), ("k", "n")), strict=True):
        transposed = bool(operator.strides) and operator.strides[position][-1] != 1
        operands.append(
            f"tensor(dtype, [{lead}{second}, {first}]).mT"
            if transposed
            else f"tensor(dtype, [{lead}{first}, {second}])"
        )
    pads = form is Form.ALIGNED
    values = f"{rows}, {inner}, {columns}"
    sizing = (
        f"m, k, n = (-(-size // 64) * 64 if fixed and size % 8 else size for size in ({values}))"
        if pads
        else f"m, k, n = {values}"
    )
    return _Body([sizing, f"a, b = {', '.join(operands)}", "return lambda: a @ b"], "aligned" if pads else None)


def _tensor(operator: Operator, index: int) -> str:
    strides = operator.strides[index] if operator.strides else []
    return f"tensor(dtype, {operator.shapes[index]}{f', {strides}' if strides and 0 not in strides else ''})"


def _numbers(value: Any) -> Any:
    """A record is a file like any other, so nothing but numbers may pass from it into code."""
    items = value if isinstance(value, list) else [value]
    return value if all(isinstance(item, int) for item in items) else None


def _source(rule: str, body: _Body, environment: Environment, device: str, dtype: str) -> str:
    variables = {name: value for name, value in environment.variables.items() if name != "CUDA_VISIBLE_DEVICES"}
    settings = [
        f"{target} = {environment.settings[name]}\n"
        for name, target in _SETTINGS.items()
        if environment.settings.get(name, _DEFAULTS.get(name, False)) != _DEFAULTS.get(name, False)
    ]
    timing = f"milliseconds(make({DTYPES[dtype]}, fixed=True))"
    return _TEMPLATE.format(
        rule=rule,
        variables="".join(f"\nos.environ[{name!r}] = {value!r}" for name, value in variables.items())
        + "\n" * bool(variables),
        device=device,
        settings="".join(settings),
        control_argument=", fixed=False" if body.control else "",
        body="\n".join(f"    {line}" for line in body.lines),
        control=f'print(f"{dtype}, {body.control}: {{{timing}:.4f}} ms")\n' if body.control else "",
    )
