"""The device on which JAX runs."""

from __future__ import annotations

from typing import Any

import jax

from .. import wire
from ..core.device import describe_cpu, usable_cores


def describe(device: Any) -> wire.Device:
    if device.platform == "cpu":
        return describe_cpu(usable_cores())
    kind = device.platform.lower().replace("metal", "mps")
    if kind == "gpu":
        kind = "rocm" if "rocm" in device.client.platform_version.lower() else "cuda"
    major, _, minor = str(getattr(device, "compute_capability", "")).partition(".")
    limit = (device.memory_stats() or {}).get("bytes_limit")
    capability = (int(major), int(minor)) if kind == "cuda" and minor else None
    return wire.Device(
        kind, device.device_kind, capability, getattr(device, "core_count", None), limit and limit / 2**20
    )


def device_of(arrays: list[Any]) -> Any:
    placed = (array for array in arrays if is_alive(array))
    return next((min(array.devices(), key=lambda each: each.id) for array in placed), None) or jax.devices()[0]


def is_alive(leaf: Any) -> bool:
    """An array on a device. A tracer and a random key are none."""
    return hasattr(type(leaf), "is_ready") and not isinstance(leaf, jax.core.Tracer) and not leaf.is_deleted()


def has_tf32(device: Any) -> bool:
    return (describe(device).capability or (0, 0)) >= (8, 0) if device.platform == "gpu" else False


def uses_tf32(device: Any) -> bool:
    return device.platform == "gpu" and jax.config.jax_default_matmul_precision not in ("highest", "float32")


def describe_default() -> wire.Device:
    return describe(jax.devices()[0])


def allow_tf32(is_allowed: bool) -> None:
    jax.config.update("jax_default_matmul_precision", "tensorfloat32" if is_allowed else "float32")
