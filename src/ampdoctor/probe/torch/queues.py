"""Watches a queue or a pool from which the loop takes its batches. It fills while the loop is paused or slow."""

from __future__ import annotations

import contextlib
import queue
import weakref
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from torch.autograd.profiler import record_function

from .. import wire
from ..core.clocks import now
from ..core.frames import user_site
from ..core.imports import when_imported
from ..core.patching import Function
from .lines import arrays_in
from .taps import StepContext


class _Futures:
    """Those that hold a batch which nobody has asked for yet, as one queue."""

    def __init__(self) -> None:
        self._done: weakref.WeakSet[Future[Any]] = weakref.WeakSet()

    def qsize(self) -> int:
        return len(self._done)

    def set_result(self, set_result: Function, future: Future[Any], result: Any) -> Any:
        if arrays_in(result):
            self._done.add(future)
        return set_result(future, result)

    def result(self, result: Function, future: Future[Any], *args: Any, **kwargs: Any) -> Any:
        try:
            return result(future, *args, **kwargs)
        finally:
            self._done.discard(future)


class InputQueue:
    def __init__(self, context: StepContext) -> None:
        self.site: wire.Site | None = None
        self._context = context
        self._queue: Any = None
        self._taken, self._waited_s = 0, 0.0
        self._ready_before: int | None = None
        self._futures = _Futures()
        self._events: set[str] = set()
        patches = context.job.patches
        patches.wrap(queue.Queue, "get", self._get)
        when_imported("multiprocessing.queues", lambda module: patches.wrap(module.Queue, "get", self._get))
        when_imported("multiprocessing.pool", lambda module: patches.wrap(module.IMapIterator, "__next__", self._get))
        patches.wrap(Future, "set_result", self._futures.set_result)
        patches.wrap(Future, "result", self._futures.result)
        patches.wrap(Future, "result", self._get)

    def forget_before(self, event: str) -> None:
        """A pool that is not used after the first such event only served the script's set-up."""
        if event not in self._events:
            self._events.add(event)
            self._queue = self.site = None

    def begin_block(self) -> None:
        self._taken, self._waited_s, self._ready_before = 0, 0.0, self._ready()

    def with_its_wait(self, block: wire.BlockResult) -> wire.BlockResult:
        """A block that ran the queue down is lengthened to the pace at which the queue was filled."""
        before, after = self._ready_before, self._ready()
        if not self._taken or before is None or after is None:
            return block
        filled = self._taken - (before - after)
        # A full queue has one or two places free just after the loop has taken from it.
        hidden_s = block.seconds * (self._taken / filled - 1) if before - after > 2 and filled > 0 else 0.0
        waited_s = block.loader_seconds + self._waited_s + hidden_s
        return replace(block, seconds=block.seconds + hidden_s, loader_seconds=waited_s, queued=(before, after))

    def _ready(self) -> int | None:
        if hasattr(self._queue, "_unsorted"):  # a pool's `imap`
            return len(self._queue._items) + len(self._queue._unsorted)
        with contextlib.suppress(NotImplementedError):  # macOS
            return None if self._queue is None else int(self._queue.qsize())
        return None

    def _get(self, get: Function, holder: Any, /, *args: Any, **kwargs: Any) -> Any:
        context, source = self._context, self._futures if isinstance(holder, Future) else holder
        if context.job.busy or not context.runner.thread.is_here() or context.timer.in_foreign_call:
            return get(holder, *args, **kwargs)
        is_profiled, began = context.tap is not None and source is self._queue, now()
        with record_function("ampdoctor::loader") if is_profiled else contextlib.nullcontext():
            item = get(holder, *args, **kwargs)
        if source is not self._queue and arrays_in(item):
            self._queue, self.site = source, self.site or user_site()
        if source is self._queue:
            self._taken, self._waited_s = self._taken + 1, self._waited_s + now() - began
        return item
