"""Tells what a Keras script asks for, and where its batches come from."""

from __future__ import annotations

import math
import sys
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import keras
from keras.src.backend.common import global_state

from .. import wire
from ..core.adapter import Surroundings
from ..core.frames import user_site
from ..core.library import Library
from ..core.loop import CallPrecision
from ..core.patching import Function, Patches
from ..queued.adapter import QueuedAdapter
from .policies import NAMES, Policies


class Keras(Library):
    sets_variants = True

    def __init__(self, measuring: wire.Measuring, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._weights: Counter[tuple[str, str]] = Counter()  # by the dtypes in which they are stored and used
        self._asked: dict[str, wire.Site | None] = {}  # half dtypes, with the line that asked
        self._model: str | None = None
        self._stage: tuple[type, int] | None = None  # the optimizer, and how many weights it trains
        self._has_scaler = False
        patches = Patches()
        patches.wrap(keras.layers.Layer, "add_weight", self._add_weight)
        patches.wrap(keras.Model, "compile", self._compile)
        patches.wrap(keras.optimizers.LossScaleOptimizer, "__init__", self._make_scaler)
        patches.wrap(global_state, "set_global_attribute", self._set_global)
        if trainer := sys.modules.get("keras.src.backend.jax.trainer"):
            patches.wrap(trainer.JAXEpochIterator, "_get_iterator", self._batches)
        if measuring.twin and measuring.twin.steady:
            patches.set(keras.src.backend.random, "dropout", lambda inputs, *_, **__: inputs)
        if measuring.by_library and measuring.setting:
            Policies(measuring.setting)

    @property
    def in_use(self) -> bool:
        """Other frameworks' scripts take their data sets and preprocessing from Keras."""
        return bool(self._weights)

    def precision(self, seen: CallPrecision) -> CallPrecision:
        half = [pair for pair, _ in self._weights.most_common() if pair[1] != "fp32"]
        stored, used = half[0] if half else ("fp32", None)
        return CallPrecision(stored, used if stored == "fp32" else None, None, seen.tf32)

    def describe(self, script: wire.Script, device: str) -> wire.Script:
        return replace(
            script,
            framework="keras",
            models=[self._model] if self._model else script.models,
            scaler=self._has_scaler,
            autocast=[(device.replace("rocm", "cuda"), dtype, site) for dtype, site in self._asked.items()],
            casts_at=[site for site in self._asked.values() if site],
            promoted_at=script.promoted_at if any(used != "fp32" for _, used in self._weights) else [],
        )

    def versions(self) -> dict[str, str]:
        return {"keras": keras.__version__}

    def _add_weight(self, add: Function, layer: Any, /, *args: Any, **kwargs: Any) -> Any:
        weight = add(layer, *args, **kwargs)
        if kwargs.get("trainable", True) and weight.dtype in NAMES and layer.compute_dtype in NAMES:
            used = NAMES[layer.compute_dtype]
            self._weights[NAMES[layer.variable_dtype], used] += math.prod(weight.shape)
            if used != "fp32":
                self._asked.setdefault(used, user_site())
        return weight

    def _compile(self, compile_: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._model = type(model).__name__
        result = compile_(model, *args, **kwargs)
        # A second stage of training has the same step function to all appearances.
        before, self._stage = self._stage, (type(model.optimizer), len(model.trainable_weights))
        for adapter in self._surroundings.adapters if before not in (None, self._stage) else ():
            adapter.loop.finder.has_moved_on |= adapter.loop.step_count >= wire.FEWEST_STEPS
        return result

    def _make_scaler(self, construct: Function, /, *args: Any, **kwargs: Any) -> None:
        self._has_scaler = True
        construct(*args, **kwargs)

    def _set_global(self, set_: Function, name: str, value: Any) -> None:
        if name == "dtype_policy" and NAMES.get(value.compute_dtype, "fp32") != "fp32":
            self._asked.setdefault(NAMES[value.compute_dtype], user_site())
        set_(name, value)

    def _batches(self, get_iterator: Function, epoch: Any) -> Iterator[Any]:
        batches = iter(get_iterator(epoch))
        adapter = next((each for each in self._surroundings.adapters if each.framework == "jax"), None)
        return adapter.batches_of(batches) if isinstance(adapter, QueuedAdapter) else batches
