"""The device on which TensorFlow runs."""

from __future__ import annotations

import tensorflow as tf

from .. import wire
from ..core.device import describe_cpu, usable_cores


def has_gpu() -> bool:
    return bool(tf.config.get_visible_devices("GPU"))


def describe_default() -> wire.Device:
    if not has_gpu():
        return describe_cpu(usable_cores())
    details = tf.config.experimental.get_device_details(tf.config.get_visible_devices("GPU")[0])
    kind = "cuda" if tf.test.is_built_with_cuda() else "rocm" if tf.test.is_built_with_rocm() else "mps"
    return wire.Device(kind, details.get("device_name", ""), details.get("compute_capability"))


def allow_tf32(is_allowed: bool) -> None:
    tf.config.experimental.enable_tensor_float_32_execution(is_allowed)


def uses_tf32() -> bool:
    return has_gpu() and bool(tf.config.experimental.tensor_float_32_execution_enabled())
