"""The fingerprint of the machine, the build and the settings that bear on precision."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import platform
import sys

import torch

from .. import wire
from ..core import variables
from ..core.device import describe_cpu, usable_cores
from . import devices, tf32

_PACKAGES = (
    "accelerate",
    "diffusers",
    "gym",
    "gymnasium",
    "lightning",
    "pytorch_lightning",
    "timm",
    "torchvision",
    "transformers",
    "triton",
)


def fingerprint(device: str, index: int | None = None) -> wire.Environment:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions.update(cuda=torch.version.cuda or "", rocm=torch.version.hip or "")
    if device == "cuda":
        versions.update(cudnn=_cudnn_version(), cublas=_cublas_version())
    versions.update({name: str(getattr(sys.modules.get(name), "__version__", "")) for name in _PACKAGES})
    for name in filter(importlib.util.find_spec, ("torchao", "liger_kernel")):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):  # a checkout on the path, or a nightly
            versions[name] = importlib.metadata.version(name)
    return wire.Environment(
        devices.describe(device, index),
        devices.describe("cpu") if device == "cpu" else describe_cpu(usable_cores()),
        torch.cuda.is_available(),
        f"{platform.system()} {platform.machine()}",
        {name: version for name, version in versions.items() if version},
        settings(device),
        variables.recorded(),
    )


def settings(device: str) -> dict[str, bool]:
    found = {
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "anomaly_detection": torch.is_anomaly_enabled(),
    }
    if device == "cuda":
        cudnn, cuda = torch.backends.cudnn, torch.backends.cuda
        found.update(zip(("tf32_matmul", "tf32_convolution"), tf32.read()))
        found.update(
            cudnn_enabled=cudnn.enabled, cudnn_benchmark=cudnn.benchmark, cudnn_deterministic=cudnn.deterministic
        )
        for backend in ("flash", "mem_efficient", "cudnn"):
            if hasattr(cuda, f"{backend}_sdp_enabled"):
                found[f"{backend}_attention"] = getattr(cuda, f"{backend}_sdp_enabled")()
    return {name: bool(value) for name, value in found.items()}


def _cudnn_version() -> str:
    number = torch.backends.cudnn.version()
    if not number or torch.version.hip:
        return ""
    major, rest = divmod(number, 10000 if number >= 90000 else 1000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _cublas_version() -> str:
    """Asks the library that is really loaded, which LD_LIBRARY_PATH may have swapped for another."""
    with contextlib.suppress(OSError, AttributeError, StopIteration), open("/proc/self/maps") as maps:
        library = ctypes.CDLL(next(line[line.index("/") :].strip() for line in maps if "/libcublas.so" in line))
        parts = [ctypes.c_int() for _ in range(3)]
        for which, part in enumerate(parts):
            library.cublasGetProperty(which, ctypes.byref(part))
        return ".".join(str(part.value) for part in parts)
    return ""
