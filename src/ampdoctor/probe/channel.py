"""Exchanges replies for orders with ampdoctor, as lines of JSON over a Unix socket."""

from __future__ import annotations

import base64
import contextlib
import datetime
import json
import os
import signal
import socket
import zlib
from typing import Any, NoReturn

import torch

from . import private
from .clocks import now

Message = dict[str, Any]

_STORE_CHUNK = 4 << 20
# Only a dead rank makes the others wait this long, and its launcher ends the job well before.
_STORE_TIMEOUT = datetime.timedelta(hours=1)
# Steps can be a third slower after a sleep of even 1 ms, so the short wait between two blocks is spent awake.
_AWAKE_S = 0.05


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

    def send(self, message: Message) -> None:
        try:
            self._socket.sendall(json.dumps(message).encode() + b"\n")
        except OSError:
            end_job()

    def exchange(self, reply: Message) -> Message:
        self.send({"ranks": [reply]})
        return self._receive()

    def _receive(self) -> Message:
        with contextlib.suppress(OSError, ValueError):
            self._wait_awake()
            order: Message = json.loads(self._lines.readline())
            return order
        end_job()

    def _wait_awake(self) -> None:
        deadline = now() + _AWAKE_S
        while now() < deadline:
            with contextlib.suppress(BlockingIOError):
                self._socket.recv(1, socket.MSG_PEEK | socket.MSG_DONTWAIT)
                return
            os.sched_yield()  # ampdoctor may need this core to write the order


class RankChannel(Channel):
    """Rank 0 speaks for all ranks, which hear it through torch.distributed's own store."""

    def __init__(self, path: str, folder: str) -> None:
        self._rank, self._ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._store, self._folder, self._turn = private.default_store(), folder, 0
        local = int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("SLURM_NTASKS_PER_NODE") or self._ranks)
        self._several_nodes = local < self._ranks
        # Another node's ampdoctor is told that it only follows, and when the job is over.
        self._speaks = self._rank == 0 or (self._several_nodes and self._rank % local == 0)
        if self._speaks:
            super().__init__(path)
            if self._store is None:
                self.send({"error": "This torch does not expose torch.distributed's store."})
            elif self._rank:
                self.send({"follows": True})

    def send(self, message: Message) -> None:
        if self._speaks:
            super().send(message)

    def exchange(self, reply: Message) -> Message:
        self._turn += 1
        if self._rank:
            if "trace" in reply:
                with open(reply["trace"], "rb") as file:
                    reply["packed_trace"] = base64.b64encode(zlib.compress(file.read(), 1)).decode()
            self._put(f"reply/{self._rank}", reply)
            order = self._get("order")
            if order["do"] == "stop":
                self.send({"finished": True})
            return order
        replies = [reply, *(self._get(f"reply/{rank}") for rank in range(1, self._ranks))]
        for rank, other in enumerate(replies):
            if "packed_trace" in other:
                other["trace"] = os.path.join(self._folder, f"rank{rank}.{self._turn}.json")
                with open(other["trace"], "wb") as trace:
                    trace.write(zlib.decompress(base64.b64decode(other.pop("packed_trace"))))
        self.send({"ranks": replies, "several_nodes": self._several_nodes})
        order = self._receive()
        self._put("order", order)
        return order

    def _put(self, name: str, message: Message) -> None:
        text, key = json.dumps(message), f"ampdoctor/{self._turn}/{name}"
        parts = range(0, len(text), _STORE_CHUNK)
        for start in parts:
            self._store.set(f"{key}/{start}", text[start : start + _STORE_CHUNK])
        self._store.set(key, str(len(text)))

    def _get(self, name: str) -> Message:
        key = f"ampdoctor/{self._turn}/{name}"
        self._store.wait([key], _STORE_TIMEOUT)
        parts = range(0, int(self._store.get(key)), _STORE_CHUNK)
        message: Message = json.loads(b"".join(self._store.get(f"{key}/{start}") for start in parts))
        return message


def is_distributed() -> bool:
    return torch.distributed.is_available() and torch.distributed.is_initialized()


def connect(path: str, folder: str) -> Channel:
    if is_distributed() and torch.distributed.get_world_size() > 1:
        return RankChannel(path, folder)
    return Channel(path)
