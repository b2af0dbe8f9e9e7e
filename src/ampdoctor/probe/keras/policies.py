"""Gives each layer the dtype policy of a setting as it is made, and the optimizer the loss scale that goes with it."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import keras
from keras.src import dtype_policies
from keras.src.backend.common import masking

from ..core.patching import Function, Patches
from ..core.policy import policy_for
from ..wire import Setting

NAMES = {"float16": "fp16", "bfloat16": "bf16", "float32": "fp32"}
_DTYPES = {short: name for name, short in NAMES.items()}
_AS_WRITTEN = "_ampdoctor_as_written"


def backend_devices() -> Any:
    return importlib.import_module(f"..{keras.backend.backend()}.devices", __package__)


class Policies:
    def __init__(self, setting: Setting, is_allowed: Callable[[], bool] = lambda: True) -> None:
        self._policy, self._in_recipe = policy_for(setting.precision, setting.in_recipe), setting.in_recipe
        self._keeps_fp32_weights = any(use.name == "fp32-weights" for use in setting.remedies)
        self._is_allowed = is_allowed
        if self._policy.compute is None:
            return
        patches, scaling = Patches(), keras.optimizers.LossScaleOptimizer
        patches.wrap(dtype_policies, "get", self._get)
        patches.wrap(dtype_policies, "serialize", lambda serialize, policy: serialize(as_written(policy)))
        patches.wrap(keras.Model, "compile", self._compile)
        patches.wrap(keras.Model, "__call__", _call)
        patches.wrap(keras.Model, "stateless_call", _stateless_call)
        if self._policy.loss_scale == "off":
            # Python calls no constructor on an object of another class.
            patches.set(scaling, "__new__", staticmethod(lambda _, inner_optimizer, *__, **___: inner_optimizer))

    def _get(self, get: Function, identifier: Any) -> Any:
        own, compute = get(identifier), _DTYPES[str(self._policy.compute)]
        if type(own) is not keras.DTypePolicy or hasattr(own, _AS_WRITTEN) or own.compute_dtype not in NAMES:
            return own
        if not self._is_allowed():
            return own
        if self._policy.tf32 is not None:
            backend_devices().allow_tf32(self._policy.tf32)
        stores_half = own.variable_dtype != "float32"
        # A layer that the script keeps in fp32 by name stays so, and a real job's checkpoints keep their dtypes.
        if (own.compute_dtype == "float32" and identifier is not None) or (stores_half and self._in_recipe):
            return own
        is_pure = compute == "float32" or (stores_half and not self._keeps_fp32_weights)
        forced = keras.DTypePolicy(compute if is_pure else f"mixed_{compute}")
        setattr(forced, _AS_WRITTEN, own)
        return own if forced.name == own.name else forced

    def _compile(self, compile_: Function, model: Any, optimizer: Any = "rmsprop", *args: Any, **kwargs: Any) -> Any:
        had_scale = as_written(model.dtype_policy).name == "mixed_float16" and kwargs.get("auto_scale_loss", True)
        optimizer, scaling = keras.optimizers.get(optimizer), keras.optimizers.LossScaleOptimizer
        if self._policy.loss_scale == "on":
            kwargs["auto_scale_loss"] = True
        elif self._in_recipe and had_scale and optimizer and not isinstance(optimizer, scaling):
            optimizer = scaling(optimizer, name="loss_scale_optimizer")  # its state is in the job's checkpoints
        return compile_(model, optimizer, *args, **kwargs)


def as_written(policy: Any) -> Any:
    return getattr(policy, _AS_WRITTEN, policy)


def _call(call: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _outputs_as_written(model, call(model, *args, **kwargs))


def _stateless_call(call: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    outputs, *state = call(model, *args, **kwargs)
    return _outputs_as_written(model, outputs), *state


def _outputs_as_written(model: Any, outputs: Any) -> Any:
    """The script's loss, and whatever it does with predictions, expect no half precision that it never asked for."""

    def widened(output: Any) -> Any:
        if not keras.ops.is_tensor(output) or keras.backend.standardize_dtype(output.dtype) != model.compute_dtype:
            return output
        wide = keras.ops.cast(output, "float32")
        masking.set_keras_mask(wide, masking.get_keras_mask(output))
        if (logits := getattr(output, "_keras_logits", None)) is not None:
            wide._keras_logits = keras.ops.cast(logits, "float32")
        return wide

    was_fp32 = as_written(model.dtype_policy).compute_dtype == "float32" != model.compute_dtype
    return keras.tree.map_structure(widened, outputs) if was_fp32 else outputs
