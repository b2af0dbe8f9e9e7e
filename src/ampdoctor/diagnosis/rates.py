"""A device's rates: those that `ampdoctor check` measured on this machine, or else the table's."""

import contextlib
import re
from pathlib import Path

import msgspec

from ampdoctor.hardware.devices import Rates, peak_rates
from ampdoctor.process.workspace import home
from ampdoctor.record.environment import Environment
from ampdoctor.record.profile import Device


def _path(device: Device, environment: Environment) -> Path:
    key = f"{device.name} {device.processors} {environment.versions.get('torch')}"
    return home() / "rates" / f"{re.sub(r'[^A-Za-z0-9.]+', '-', key)}.json"


def rates_for(device: Device | None, environment: Environment) -> Rates | None:
    if device is not None and "torch" in environment.versions:
        with contextlib.suppress(OSError, ValueError):
            return msgspec.json.decode(_path(device, environment).read_bytes(), type=Rates)
    return peak_rates(device)


def remember_rates(rates: Rates, device: Device, environment: Environment) -> None:
    with contextlib.suppress(OSError):
        path = _path(device, environment)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(msgspec.json.encode(rates))
