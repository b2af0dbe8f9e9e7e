"""Sets a variant from the script's start: by `cast` where the script casts its model, and otherwise by AMP."""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Callable
from typing import Any

import mxnet

from ..core.frames import user_site
from ..core.imports import when_imported
from ..core.patching import Function, Patches
from ..core.policy import policy_for
from ..queued.arrays import dtype_name, numpy
from ..wire import Setting, Site

_AMP = "mxnet.contrib.amp"
_NAMES = {"fp16": "float16", "bf16": "bfloat16"}


class Precision:
    def __init__(self, setting: Setting | None) -> None:
        self.amp: tuple[str, Site | None] | None = None  # the dtype that the script gave to `amp.init`, and where
        self.has_scaler = False
        self.casts_at: list[Site] = []
        self._compute = policy_for(setting.precision, False).compute if setting else None
        self._patches = Patches()
        self._patches.wrap(mxnet.gluon.Block, "cast", self._cast)
        when_imported(_AMP, self._watch_amp)

    def prepare(self, block: Any, call: Callable[[], object]) -> None:
        """Before a model's first call."""
        stores_half = weights_dtype(block) == "fp16"
        if self._compute == "fp32" and stores_half:
            # Layers draw their weights in their first call, and must draw the same as the script's do.
            with mxnet.autograd.pause():
                call()
            block.cast("float32")
            self._patches.wrap(mxnet.nd.NDArray, "astype", self._astype)
        elif self._compute in _NAMES and not stores_half and self.amp is None:
            importlib.import_module(_AMP).init()

    def inputs(self, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if self._compute != "fp32":
            return args
        return tuple(each.astype("float32") if _is_fp16(getattr(each, "dtype", None)) else each for each in args)

    def _cast(self, cast: Function, block: Any, dtype: Any) -> Any:
        if _is_fp16(dtype) and (site := user_site()) and site not in self.casts_at:
            self.casts_at.append(site)
        return cast(block, dtype)

    def _astype(self, astype: Function, array: Any, dtype: Any, *args: Any, **kwargs: Any) -> Any:
        return astype(array, "float32" if _is_fp16(dtype) else dtype, *args, **kwargs)

    def _watch_amp(self, amp: Any) -> None:
        self._patches.wrap(amp, "init", self._init)
        self._patches.wrap(amp, "init_trainer", self._init_trainer)
        if self._compute == "fp32":
            self._patches.set(amp, "scale_loss", lambda loss, *_, **__: contextlib.nullcontext(loss))
            self._patches.set(amp, "unscale", lambda *_, **__: None)

    def _init(self, init: Function, target_dtype: Any = "float16", *args: Any, **kwargs: Any) -> None:
        self.amp = "fp16" if _is_fp16(target_dtype) else "bf16", user_site()
        if self._compute != "fp32":
            init(_NAMES.get(self._compute or "", target_dtype), *args, **kwargs)

    def _init_trainer(self, init: Function, *args: Any, **kwargs: Any) -> None:
        self.has_scaler = True
        if self._compute != "fp32":
            init(*args, **kwargs)


def weights_dtype(block: Any) -> str | None:
    """Normalisation stays in fp32 when a model is cast."""
    dtypes = {dtype_name(numpy.dtype(each.dtype)) for each in block.collect_params().values()}
    return "fp16" if "fp16" in dtypes else "fp32" if "fp32" in dtypes else None


def _is_fp16(dtype: Any) -> bool:
    return dtype_name(dtype) == "fp16"
