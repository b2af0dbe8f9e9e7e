"""The calls into CUDA that recording a graph needs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from ...probe.core.patching import Patches


class Recorder:
    """Its recordings share one stream. Each has memory of its own, which no other replay overwrites."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)

    @staticmethod
    def suits(device_type: str) -> bool:
        return device_type == "cuda"

    @contextmanager
    def rehearsing(self) -> Iterator[None]:
        """On the recording's stream, so that libraries have set themselves up for it before the capture."""
        torch.cuda.synchronize(self._device)
        with Patches() as patches, warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Synchronization debug mode")
            patches.callback(torch.cuda.synchronize, self._device)
            patches.enter_context(torch.cuda.stream(self._stream))
            yield

    @contextmanager
    def refusing_to_wait(self) -> Iterator[None]:
        before = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)

    def record(self, work: Callable[[], Any]) -> tuple[Callable[[], None], Any]:
        """Runs no kernel. Gives the replay, and the result whose tensors each replay fills."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a loader's pinning thread, may use CUDA meanwhile.
        capture = torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local")
        with torch.cuda.device(self._device), torch.cuda.stream(torch.cuda.current_stream()), capture:
            result = work()
        return graph.replay, result
