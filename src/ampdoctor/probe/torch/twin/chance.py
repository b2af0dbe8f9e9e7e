"""Takes chance out of a run, so that two runs can be compared."""

from __future__ import annotations

import random
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from typing import Any

import torch
from torch.nn import functional

from ...core import chance
from ...core.patching import Function, Patches
from ..operators import Replacement
from ..tensors import HALF


def seed_everything(seed: int) -> None:
    chance.seed(seed)
    torch.manual_seed(seed)


def fix_entropy(patches: Patches, overrides_seeds: bool) -> None:
    numbers = count(1)
    chance.fix_entropy(patches, overrides_seeds)
    patches.set(torch, "seed", lambda: torch.manual_seed(next(numbers)).initial_seed())
    for owner in (torch, torch.cuda) if overrides_seeds else ():
        patches.wrap(owner, "manual_seed", lambda seed, *_, **__: seed(1))


def seed_batches(patches: Patches) -> None:
    """A batch's augmentations then follow from its indices, in whichever process it is loaded."""

    def fetch(original: Function, fetcher: Any, index: Any) -> Any:
        with _seeded(zlib.crc32(repr(index).encode())):
            return original(fetcher, index)

    patches.wrap(torch.utils.data._utils.fetch._MapDatasetFetcher, "fetch", fetch)


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    numpy = sys.modules.get("numpy.random")
    python: Any = random.random.__self__  # type: ignore[attr-defined]
    with Patches() as restore:
        restore.callback(python.setstate, python.getstate())
        restore.callback(torch.set_rng_state, torch.get_rng_state())
        python.seed(seed)
        torch.default_generator.manual_seed(seed)
        if numpy:
            restore.callback(numpy.set_state, numpy.get_state())
            numpy.rand.__self__.seed(seed)
        yield


def steady_operators() -> list[Replacement]:
    """Other kernels and dtypes turn one seed into other numbers. So dropout is off, and noise is drawn in fp32."""
    dropouts = ("dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout")
    return [
        *(Replacement(functional, name, _no_dropout) for name in dropouts),
        Replacement(functional, "scaled_dot_product_attention", _attention),
        Replacement(functional, "multi_head_attention_forward", _multi_head_attention),
        *(Replacement(torch, name, _drawn_in_fp32) for name in ("rand", "randn", "rand_like", "randn_like")),
    ]


def steady_layers(model: torch.nn.Module) -> None:
    for part in model.modules():
        if isinstance(part, torch.nn.RNNBase):
            part.dropout = 0.0


def _no_dropout(_: Function, input: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    return input


def _attention(attend: Function, *args: Any, **kwargs: Any) -> Any:
    return _without_dropout(attend, 4, args, kwargs)


def _multi_head_attention(attend: Function, *args: Any, **kwargs: Any) -> Any:
    return _without_dropout(attend, 10, args, kwargs)


def _without_dropout(attend: Function, position: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if len(args) > position:
        return attend(*args[:position], 0.0, *args[position + 1 :], **kwargs)
    return attend(*args, **{**kwargs, "dropout_p": 0.0})


def _drawn_in_fp32(draw: Function, *args: Any, **kwargs: Any) -> Any:
    dtype = kwargs.get("dtype") or (args[0].dtype if args and isinstance(args[0], torch.Tensor) else None)
    if dtype not in HALF:
        return draw(*args, **kwargs)
    return draw(*args, **{**kwargs, "dtype": torch.float32}).to(dtype)
