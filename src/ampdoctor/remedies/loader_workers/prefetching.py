"""Loads batches in forked workers, each with a proof that the data set did not change."""

from __future__ import annotations

import os
import random
import sys
import warnings
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from ...probe.torch.tensors import map_tensors
from .state import Fingerprint, Unforkable

_TRUSTED_SAMPLERS = ("torch.utils.data", "builtins", "accelerate.", "transformers.", "lightning", "pytorch_lightning")
CHANGES = "the data set changes as it is read, and each worker would repeat or lose that"


class Source:
    """The parts of a loader, or of its iterator, that make a batch from its indices."""

    def __init__(self, dataset: Any, collate: Any, is_batched: bool) -> None:
        self._roots = (dataset, collate)
        self._fetcher = torch.utils.data._utils.fetch._MapDatasetFetcher(dataset, is_batched, collate, False)

    def fingerprint(self, index: Any) -> Fingerprint:
        if isinstance(self._roots[0], IterableDataset):
            raise Unforkable("every worker would repeat the whole of an IterableDataset")
        if not hasattr(os, "fork") or sys.platform == "darwin":
            raise Unforkable("it needs a system on which forking is safe")
        return Fingerprint(self._roots, index if isinstance(index, (list, tuple)) else [index])

    def fetch(self, index: Any) -> Any:
        return self._fetcher.fetch(index)

    def obstacle(self, index: Any) -> str | None:
        """For workers that nobody checks later on. One batch is tried in a fork, so the data set stays as it is."""
        try:
            if self.fingerprint(index).holds_generator:
                return "the data set has a random generator of its own, whose draws each worker would repeat"
            loaded = next(_workers(self, [(index, 0)], 1, False))
        except (Unforkable, RuntimeError, OSError) as error:
            return str(error).splitlines()[0]
        return loaded.failure


def sampler_obstacle(sampler: Any) -> str | None:
    """Indices are drawn ahead, which a sampler with state of its own would notice."""
    if not type(sampler).__module__.startswith(_TRUSTED_SAMPLERS) or isinstance(sampler, Iterator):
        return f"the sampler {type(sampler).__name__} may depend on steps that workers would run ahead of"
    members = getattr(sampler, "__dict__", {})
    inner = [value for name, value in members.items() if name.endswith("sampler") and value is not None]
    # Lightning's wrapper for distributed jobs keeps the script's sampler in a data set.
    inner += filter(None, [getattr(members.get("dataset"), "_sampler", None)])
    return next(filter(None, map(sampler_obstacle, inner)), None)


@dataclass(eq=False)
class _Loaded:
    batch: Any
    fingerprint: int
    failure: str | None = None

    def pin_memory(self) -> _Loaded:
        self.batch = map_tensors(lambda t: t.pin_memory() if type(t) is torch.Tensor else t, self.batch)
        return self


class _Pickled:
    """Pickled ahead, since a queue's own thread would drop what it cannot pickle and leave the job waiting."""

    def __init__(self, loaded: _Loaded) -> None:
        self._content = bytes(ForkingPickler.dumps(loaded))

    def __reduce__(self) -> Any:
        return ForkingPickler.loads, (self._content,)


class Checked(Dataset[Any]):
    def __init__(self, source: Source) -> None:
        self._source = source

    def __getitem__(self, task: Any) -> Any:
        index, seed = task
        random.seed(seed)
        torch.default_generator.manual_seed(seed)
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed(divmod(seed, 1 << 32))
        try:
            before = self._source.fingerprint(index).value
            batch = self._source.fetch(index)
            is_same = self._source.fingerprint(index).value == before
            return _Pickled(_Loaded(batch, before) if is_same else _Loaded(None, before, CHANGES))
        except Exception as error:
            return _Loaded(None, 0, f"a batch could not be loaded in a worker ({type(error).__name__})")


def _workers(source: Source, tasks: Iterable[Any], count: int, pins: bool) -> Iterator[_Loaded]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # workers that wait on storage may well outnumber the cores
        loader = DataLoader(
            Checked(source),
            batch_size=None,
            sampler=tasks,
            num_workers=count,
            collate_fn=lambda loaded: loaded,
            pin_memory=pins,
            multiprocessing_context="fork",
            generator=torch.Generator(),  # the script's own random state stays as it would be
        )
        return loader._get_iterator()


class Prefetcher:
    def __init__(self, source: Source, indices: Iterator[Any], seed: int, count: int, pins: bool) -> None:
        self._source, self._indices = source, indices
        self._ahead: deque[Any] = deque()
        self.iterator: Any = _workers(source, _tasks(indices, self._ahead, random.Random(seed)), count, pins)

    def take(self) -> Any:
        """Raises `Unforkable` in place of a batch that the script's own process might not have loaded."""
        try:
            loaded = self.iterator._next_data()
        except (RuntimeError, OSError) as error:
            raise Unforkable(f"a worker failed ({str(error).splitlines()[0]})") from error
        if loaded.failure or loaded.fingerprint != self._source.fingerprint(self._ahead[0]).value:
            raise Unforkable(loaded.failure or "the script changes the data set while it is being read")
        self._ahead.popleft()
        return loaded.batch

    def close(self) -> Iterator[Any]:
        """Gives the indices whose batches were not delivered, and then the rest."""
        self.iterator._shutdown_workers()
        return chain(self._ahead, self._indices)


def _tasks(indices: Iterator[Any], ahead: deque[Any], seeds: random.Random) -> Iterator[tuple[Any, int]]:
    for index in indices:
        ahead.append(index)
        yield index, seeds.getrandbits(62)
