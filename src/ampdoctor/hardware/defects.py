"""Known defects of particular builds and devices, from defects.toml. A match supports a finding; it never is one."""

from functools import cache
from pathlib import Path

import msgspec

from ampdoctor.record.environment import Environment
from ampdoctor.record.profile import Device


class Defect(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    what: str
    cure: str
    source: str
    dtypes: list[str]
    kinds: list[str]
    rules: list[str]
    versions: dict[str, str] = {}
    variables: dict[str, str] = {}
    capability: tuple[float, float] | None = None
    framework: str = "torch"
    operators: list[str] = []

    @property
    def text(self) -> str:
        return f"{self.what} {self.cure} ({self.source})"


class _Table(msgspec.Struct):
    defects: list[Defect]


@cache
def all_defects() -> list[Defect]:
    return msgspec.toml.decode(Path(__file__).with_name("defects.toml").read_bytes(), type=_Table).defects


def matching_defects(environment: Environment, device: Device | None) -> list[Defect]:
    if device is None or device.kind != "cuda":
        return []
    return [defect for defect in all_defects() if defect.framework == "torch" and _matches(defect, environment, device)]


def known_slow_operator(framework: str | None, operator: str) -> str | None:
    return next((d.text for d in all_defects() if d.framework == framework and operator in d.operators), None)


def _matches(defect: Defect, environment: Environment, device: Device) -> bool:
    if defect.capability is not None:
        capability = device.capability[0] + device.capability[1] / 10 if device.capability else -1
        if not defect.capability[0] <= capability <= defect.capability[1]:
            return False
    if any(environment.variables.get(name) != value for name, value in defect.variables.items()):
        return False
    return all(_is_within(environment.versions.get(name), wanted) for name, wanted in defect.versions.items())


def _is_within(version: str | None, wanted: str) -> bool:
    from packaging.specifiers import SpecifierSet
    from packaging.version import InvalidVersion, Version

    try:
        return version is not None and Version(Version(version).base_version) in SpecifierSet(wanted)
    except InvalidVersion:
        return False
