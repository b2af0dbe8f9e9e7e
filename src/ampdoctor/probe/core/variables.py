"""Notes where the script sets environment variables, and keeps it from setting those that a remedy unsets."""

from __future__ import annotations

import os
from collections.abc import Collection
from typing import Any

from .frames import Site, user_site
from .patching import Builtin, Function

# Only these are ever recorded: the rest of the environment holds secrets.
RECORDED = (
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

set_at: dict[str, Site] = {}


def recorded() -> dict[str, str]:
    return {name: os.environ[name] for name in RECORDED if name in os.environ}


def watch(unset: Collection[str]) -> None:
    """Native libraries read what `putenv` sets. `os.environ` still takes the value, for a script that reads it back."""
    for name in unset:
        os.environ.pop(name, None)  # a launcher or a shell script may have set it again

    def putenv(original: Function, key: Any, value: Any) -> None:
        name = os.fsdecode(key)
        if site := user_site():
            set_at[name] = site
        if name not in unset:
            original(key, value)

    os.putenv = Builtin(os, "putenv", putenv)
