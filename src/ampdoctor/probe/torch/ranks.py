"""A distributed job's ranks, which reach one another through torch.distributed's own store."""

from __future__ import annotations

import datetime

import torch

from ..core.channel import Ranks, Store
from . import compat

_CHUNK = 4 << 20
# Only a dead rank makes the others wait this long, and its launcher ends the job well before.
_TIMEOUT = datetime.timedelta(hours=1)


class _Store(Store):
    def __init__(self) -> None:
        self.store = compat.default_store()

    def put(self, key: str, data: bytes) -> None:
        for start in range(0, len(data), _CHUNK):
            self.store.set(f"{key}/{start}", data[start : start + _CHUNK].decode())
        self.store.set(key, str(len(data)))

    def get(self, key: str) -> bytes:
        self.store.wait([key], _TIMEOUT)
        return b"".join(self.store.get(f"{key}/{start}") for start in range(0, int(self.store.get(key)), _CHUNK))


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def own_rank() -> int:
    return torch.distributed.get_rank() if is_distributed() else 0


def rank_count() -> int:
    return torch.distributed.get_world_size() if is_distributed() else 1


def job_ranks() -> Ranks | None:
    if rank_count() == 1:
        return None
    store = _Store()
    return Ranks(own_rank(), rank_count(), None if store.store is None else store)
