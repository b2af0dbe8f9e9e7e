"""Exchanges replies for orders with ampdoctor, as lines of JSON over a Unix socket."""

from __future__ import annotations

import base64
import contextlib
import os
import signal
import socket
import threading
import zlib
from dataclasses import dataclass, replace
from typing import NoReturn, Protocol

from .. import codec, wire
from .clocks import now

# Steps can be a third slower after a sleep of even 1 ms, so the short wait between two blocks is spent awake.
_AWAKE_S = 0.05
_NO_STORE = "This build does not expose the store through which its ranks talk. Run the script as a single rank."


def end_job() -> NoReturn:
    """Ends the script and its workers without running their exit code, which may save or upload."""
    os.killpg(0, signal.SIGKILL)
    os._exit(1)


class Channel:
    def __init__(self, path: str) -> None:
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.settimeout(None)
        try:
            self._socket.connect(path)
        except OSError:
            end_job()
        self._lines = self._socket.makefile("rb")
        self._sending = threading.Lock()

    def send(self, event: wire.Event) -> None:
        try:
            with self._sending:
                self._socket.sendall(codec.encode(event))
        except OSError:
            end_job()

    def exchange(self, reply: object, progress: wire.Progress) -> wire.Request:
        self.send(wire.Replied([reply], progress))
        return self._receive()

    def _receive(self) -> wire.Request:
        with contextlib.suppress(OSError, ValueError):
            self._wait_awake()
            request: wire.Request = codec.decode(self._lines.readline())
            return request
        end_job()

    def _wait_awake(self) -> None:
        deadline = now() + _AWAKE_S
        while now() < deadline:
            with contextlib.suppress(BlockingIOError):
                self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                return
            os.sched_yield()  # ampdoctor may need this core to write the order


class Store(Protocol):
    """Shared by all ranks. `get` waits until the key is there."""

    def put(self, key: str, data: bytes) -> None: ...

    def get(self, key: str) -> bytes: ...


@dataclass(frozen=True)
class Ranks:
    own: int
    count: int
    store: Store | None


class RankChannel(Channel):
    """Rank 0 speaks for all ranks."""

    def __init__(self, path: str, folder: str, ranks: Ranks) -> None:
        self._ranks, self._folder, self._turn = ranks, folder, 0
        nodes = _nodes_of(ranks, f"{socket.gethostname()} {folder}")
        self._several_nodes = len(set(nodes)) > 1
        # Another node's ampdoctor is told that it only follows, and when the job is over.
        self._speaks = nodes.index(nodes[ranks.own]) == ranks.own
        if self._speaks:
            super().__init__(path)
            if ranks.store is None:
                self.send(wire.Unmeasurable(_NO_STORE))
            elif ranks.own:
                self.send(wire.Follows())

    def send(self, event: wire.Event) -> None:
        if self._speaks:
            super().send(event)

    def exchange(self, reply: object, progress: wire.Progress) -> wire.Request:
        self._turn += 1
        store, prefix = self._ranks.store, f"ampdoctor/{self._turn}"
        assert store is not None
        if self._ranks.own:
            if isinstance(reply, wire.Trace):
                with open(reply.path, "rb") as file:
                    store.put(f"{prefix}/trace/{self._ranks.own}", base64.b64encode(zlib.compress(file.read(), 1)))
            store.put(f"{prefix}/reply/{self._ranks.own}", codec.encode(wire.Done() if reply is None else reply))
            request: wire.Request = codec.decode(store.get(f"{prefix}/request"))
            if isinstance(request.order, wire.Stop):
                self.send(wire.Finished())
            return request
        others = [self._reply_of(rank, store, prefix) for rank in range(1, self._ranks.count)]
        self.send(wire.Replied([reply, *others], progress, self._several_nodes))
        request = self._receive()
        store.put(f"{prefix}/request", codec.encode(request))
        return request

    def _reply_of(self, rank: int, store: Store, prefix: str) -> object:
        reply = codec.decode(store.get(f"{prefix}/reply/{rank}"))
        if not isinstance(reply, wire.Trace):
            return reply
        path = os.path.join(self._folder, f"rank{rank}.{self._turn}.json")
        with open(path, "wb") as file:
            file.write(zlib.decompress(base64.b64decode(store.get(f"{prefix}/trace/{rank}"))))
        return replace(reply, path=path)


def _nodes_of(ranks: Ranks, own: str) -> list[bytes]:
    """Which ampdoctor has started each rank. Launchers' variables do not tell: Slurm's count tasks, and not ranks."""
    if ranks.store is None:
        return [b""] * ranks.count
    ranks.store.put(f"ampdoctor/node/{ranks.own}", base64.b64encode(os.fsencode(own)))
    return [ranks.store.get(f"ampdoctor/node/{rank}") for rank in range(ranks.count)]


def connect(path: str, folder: str, ranks: Ranks | None) -> Channel:
    return Channel(path) if ranks is None else RankChannel(path, folder, ranks)
