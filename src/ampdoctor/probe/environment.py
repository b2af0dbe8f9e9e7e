"""The fingerprint of the machine, the build and the settings that bear on precision."""

from __future__ import annotations

import contextlib
import ctypes
import importlib.metadata
import importlib.util
import os
import platform
import sys
from typing import Any

import torch

from . import devices, tf32

# Only these are ever recorded: the rest of the environment holds secrets.
VARIABLES = (
    "ATEN_CPU_CAPABILITY",
    "CUBLASLT_WORKSPACE_SIZE",
    "CUBLAS_WORKSPACE_CONFIG",
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_MODULE_LOADING",
    "CUDA_VISIBLE_DEVICES",
    "CUDNN_CONV_WSCAP_DBG",
    "DISABLE_ADDMM_CUDA_LT",
    "DNNL_MAX_CPU_ISA",
    "MIOPEN_FIND_MODE",
    "MKL_NUM_THREADS",
    "NVIDIA_TF32_OVERRIDE",
    "OMP_NUM_THREADS",
    "ONEDNN_MAX_CPU_ISA",
    "PYTORCH_ALLOC_CONF",
    "PYTORCH_CUDA_ALLOC_CONF",
    "PYTORCH_NO_CUDA_MEMORY_CACHING",
    "TORCHDYNAMO_DISABLE",
    "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE",
    "TORCH_BLAS_PREFER_CUBLASLT",
    "TORCH_CUDNN_SDPA_DEPRIORITIZED",
    "TORCH_CUDNN_SDPA_ENABLED",
    "TORCH_CUDNN_V8_API_DISABLED",
    "TORCH_CUDNN_V8_API_ENABLED",
    "TORCH_CUDNN_V8_API_LRU_CACHE_LIMIT",
)
_PACKAGES = (
    "accelerate",
    "diffusers",
    "lightning",
    "pytorch_lightning",
    "timm",
    "torchvision",
    "transformers",
    "triton",
)


def fingerprint(device: str, index: int | None = None) -> dict[str, Any]:
    versions = {"python": platform.python_version(), "torch": str(torch.__version__)}
    versions.update(cuda=torch.version.cuda or "", rocm=torch.version.hip or "")
    if device == "cuda":
        versions.update(cudnn=_cudnn_version(), cublas=_cublas_version())
    versions.update({name: str(getattr(sys.modules.get(name), "__version__", "")) for name in _PACKAGES})
    if importlib.util.find_spec("torchao"):
        versions["torchao"] = importlib.metadata.version("torchao")
    return {
        "device": devices.describe(device, index),
        "cpu": devices.describe("cpu"),
        "gpu_available": torch.cuda.is_available(),
        "system": f"{platform.system()} {platform.machine()}",
        "versions": {name: version for name, version in versions.items() if version},
        "settings": settings(device),
        "variables": {name: os.environ[name] for name in VARIABLES if name in os.environ},
    }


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
