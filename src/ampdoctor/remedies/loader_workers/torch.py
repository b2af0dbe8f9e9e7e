from __future__ import annotations

from typing import Any

import torch
from torch.utils.data import DataLoader, dataloader, get_worker_info

from ...probe.core.patching import Function, Patches
from ...probe.torch.job import Job
from ...probe.torch.remedy import Obstacles, Remedy
from .prefetching import CHANGES, Checked, Prefetcher, Source, sampler_obstacle
from .spec import Options
from .state import Unforkable

_PREFETCHER = "ampdoctor_prefetcher"  # on an iterator; None once it loads by itself


def _source_of(iterator: Any) -> Source:
    return Source(iterator._dataset, iterator._collate_fn, iterator._auto_collation)


def _lasting_obstacle(source: Source, sampler: Any, is_batched: bool) -> str | None:
    return sampler_obstacle(sampler) or source.obstacle([0] if is_batched else 0)


class Implementation(Remedy[Options]):
    acts_on_calls = False

    @classmethod
    def obstacles(cls, job: Job) -> Obstacles:
        iterator = job.registry.latest_iterator()
        if iterator is None:
            return Obstacles()
        source, sampler = _source_of(iterator), iterator._index_sampler
        try:
            source.fingerprint([])
            reason = sampler_obstacle(sampler)
        except Unforkable as unforkable:
            reason = str(unforkable)
        lasting = reason or _lasting_obstacle(source, sampler, iterator._auto_collation)
        return Obstacles(lasting if iterator._num_workers or lasting == CHANGES else reason, lasting)

    def activate(self, undo: Patches) -> None:
        if self.options.workers < 1:
            return self.step_aside("it needs at least one worker")
        undo.wrap(dataloader._SingleProcessDataLoaderIter, "_next_data", self._next)
        undo.wrap(DataLoader, "_get_iterator", self._with_more_workers)

    def _next(self, load: Function, iterator: Any) -> Any:
        if _PREFETCHER not in vars(iterator):
            setattr(iterator, _PREFETCHER, None)
            return self._start(load, iterator) if get_worker_info() is None else load(iterator)
        prefetcher = getattr(iterator, _PREFETCHER)
        if prefetcher is not None:
            try:
                return prefetcher.take()
            except Unforkable as reason:
                self.pass_over(str(reason))
                iterator._sampler_iter, iterator.prefetching_iterator = prefetcher.close(), None
                setattr(iterator, _PREFETCHER, None)
        return load(iterator)

    def _start(self, load: Function, iterator: Any) -> Any:
        """The first batch is loaded here, which shows most state before any worker has seen it."""
        source = _source_of(iterator)
        try:
            before, reason = source.fingerprint([]).value, sampler_obstacle(iterator._index_sampler)
        except Unforkable as unforkable:
            before, reason = 0, str(unforkable)
        batch = load(iterator)
        try:
            reason = reason or (CHANGES if source.fingerprint([]).value != before else None)
            if reason is None:
                pins = iterator._pin_memory or torch.cuda.is_initialized()
                prefetcher = Prefetcher(source, iterator._sampler_iter, iterator._base_seed, self.options.workers, pins)
                setattr(iterator, _PREFETCHER, prefetcher)
                iterator.prefetching_iterator = prefetcher.iterator
        except (Unforkable, OSError, AssertionError) as error:  # a daemon process may have no children
            reason = str(error)
        if reason:
            self.pass_over(reason)
        return batch

    def _with_more_workers(self, iterate: Function, loader: Any) -> Any:
        if not 0 < loader.num_workers < self.options.workers or isinstance(loader.dataset, Checked):
            return iterate(loader)
        source = Source(loader.dataset, loader.collate_fn, loader._auto_collation)
        reason = "the loader has a worker_init_fn" if _has_own_setup(loader) else None
        if reason := reason or _lasting_obstacle(source, loader._index_sampler, loader._auto_collation):
            self.pass_over(reason)
            return iterate(loader)
        with Patches() as patches:
            patches.set(loader, "num_workers", self.options.workers)
            return iterate(loader)


def _has_own_setup(loader: Any) -> bool:
    """One of the script's may count on the number of workers."""
    setup = getattr(loader.worker_init_fn, "func", loader.worker_init_fn)
    return setup is not None and not str(setup.__module__).startswith(
        ("transformers.", "lightning", "pytorch_lightning")
    )
