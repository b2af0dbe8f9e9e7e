"""Times the operations that matter for half precision, in each dtype. `ampdoctor check` runs `main`."""

from __future__ import annotations

import json
import time
import warnings
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

import torch
from torch.nn import functional

from ..core.status import summary_of
from . import devices, environment, tf32
from .tensors import DTYPES

# A call, and the floating-point operations or bytes that it stands for.
Work = tuple[Callable[[], object], float]
_BLOCK_S, _BLOCKS = 0.04, 3


class _Operations:
    def __init__(self, device: str, dtype: torch.dtype) -> None:
        self._options: dict[str, Any] = {"device": device, "dtype": dtype}
        self._large = device != "cpu"

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(*shape, device=self._options["device"]).to(self._options["dtype"])

    def matmul(self) -> Work:
        size = 8192 if self._large else 512
        left, right = self._random(size, size), self._random(size, size)
        return lambda: functional.linear(left, right), 2.0 * size**3

    def conv2d(self) -> Work:
        batch, channels, side = (64, 256, 56) if self._large else (4, 64, 32)
        image, weight = self._random(batch, channels, side, side), self._random(channels, channels, 3, 3)
        return lambda: functional.conv2d(image, weight, padding=1), 2.0 * batch * side**2 * weight.numel()

    def conv3d(self) -> Work:
        batch, channels, side = (8, 128, 32) if self._large else (1, 32, 12)
        volume, weight = self._random(batch, channels, side, side, side), self._random(channels, channels, 3, 3, 3)
        return lambda: functional.conv3d(volume, weight, padding=1), 2.0 * batch * side**3 * weight.numel()

    def depthwise(self) -> Work:
        batch, channels, side = (64, 256, 56) if self._large else (4, 64, 32)
        image, weight = self._random(batch, channels, side, side), self._random(channels, 1, 3, 3)
        return lambda: functional.conv2d(
            image, weight, padding=1, groups=channels
        ), 2.0 * batch * side**2 * weight.numel()

    def attention(self) -> Work:
        shape = (8, 16, 2048, 64) if self._large else (2, 4, 256, 64)
        query, key, value = (self._random(*shape) for _ in range(3))
        return lambda: functional.scaled_dot_product_attention(query, key, value), 4.0 * query.numel() * shape[2]

    def rnn(self) -> Work:
        length, batch, width = (64, 256, 1024) if self._large else (16, 16, 256)
        lstm, frames = torch.nn.LSTM(width, width).to(**self._options), self._random(length, batch, width)
        return lambda: lstm(frames), 16.0 * length * batch * width**2

    def scatter(self) -> Work:
        rows = 1_000_000 if self._large else 50_000
        source, total = self._random(rows, 16), self._random(1024, 16)
        index = torch.randint(1024, (rows, 1), device=self._options["device"]).expand(-1, 16)
        return lambda: total.scatter_add(0, index, source), float(source.numel())

    def copy(self) -> Work:
        source = self._random(1 << (27 if self._large else 24))
        target = torch.empty_like(source)
        return lambda: target.copy_(source), 2.0 * source.numel() * source.element_size()


_UNITS = {"scatter": ("G adds/s", 1e9), "copy": ("GB/s", 1e9)}


def _seconds(call: Callable[[], object], device: str) -> float:
    def block(calls: int) -> float:
        devices.device_of(device).synchronize()
        begin = time.perf_counter()
        for _ in range(calls):
            call()
        devices.device_of(device).synchronize()
        return (time.perf_counter() - begin) / calls

    block(1)
    calls = max(1, int(_BLOCK_S / block(1)))
    return min(block(calls) for _ in range(_BLOCKS))


def _measure(device: str, operation: str, dtype: str) -> dict[str, Any]:
    unit, scale = _UNITS.get(operation, ("GFLOP/s", 1e9) if device == "cpu" else ("TFLOP/s", 1e12))
    result = {"operation": operation, "dtype": dtype, "unit": unit}
    if device == "cuda":
        tf32.write((dtype == "tf32", dtype == "tf32"))
    try:
        call, amount = getattr(_Operations(device, DTYPES.get(dtype, torch.float32)), operation)()
        seconds = _seconds(call, device)
    except (RuntimeError, TypeError) as error:
        return {**result, "error": summary_of(error).splitlines()[0]}
    return {**result, "ms": 1000 * seconds, "rate": amount / seconds / scale}


def main() -> None:
    warnings.simplefilter("ignore")
    device = devices.best_device()
    fingerprint = environment.fingerprint(device)
    has_tf32 = device == "cuda" and torch.cuda.get_device_capability() >= (8, 0)
    dtypes = ["fp32", *["tf32"] * has_tf32, "fp16", "bf16"]
    operations = ("matmul", "conv2d", "conv3d", "depthwise", "attention", "rnn", "scatter")
    with torch.no_grad():
        rates = [_measure(device, operation, dtype) for operation in operations for dtype in dtypes]
        rates.append(_measure(device, "copy", "fp32"))
    print("\n" + json.dumps({"environment": asdict(fingerprint), "rates": rates, "gpu_uuid": fingerprint.device.uuid}))
