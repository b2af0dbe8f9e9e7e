"""How the script waits for its next order, on a fake clock."""

import socket
import threading

import pytest

from ampdoctor.probe import codec, wire
from ampdoctor.probe.core import channel


@pytest.fixture
def ends(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("orders")
        server.listen()
        script = channel.Channel("orders")
        with server.accept()[0] as ampdoctor:
            yield script, ampdoctor


@pytest.mark.parametrize(("due_s", "awake"), [(0.001, True), (0.02, True), (0.5, False)])
def test_the_script_stays_awake_between_blocks_and_sleeps_through_a_long_wait(ends, monkeypatch, due_s, awake):
    script, ampdoctor = ends
    ticks = iter(range(10**6))

    # Only a script that is awake reads the clock, so only it can get this order.
    def now():
        seconds = next(ticks) / 1000
        if seconds == due_s:
            ampdoctor.sendall(codec.encode(wire.Request(wire.CheckFinite(deep=True))))
        return seconds

    monkeypatch.setattr(channel, "now", now)
    alarm = threading.Timer(
        30 if awake else 0.5, ampdoctor.sendall, [codec.encode(wire.Request(wire.CheckFinite(deep=False)))]
    )
    alarm.start()
    try:
        assert script.exchange(None, wire.Progress()).order.deep == awake
    finally:
        alarm.cancel()
