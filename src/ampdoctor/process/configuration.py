"""A named setting, and what it asks of the process that runs it."""

from dataclasses import dataclass

from ampdoctor.changes import options_of, specs_of
from ampdoctor.probe import wire
from ampdoctor.record.setting import Setting
from ampdoctor.remedies.spec import Start

_SHORTEST_WARM_UP_STEPS = 2


@dataclass(frozen=True, eq=False)
class Configuration:
    name: str
    setting: Setting
    is_as_written: bool = False
    patience_s: float | None = None  # it is given up if its first step takes longer
    alone: bool = False  # it needs a process to itself, from the first step

    @property
    def lasting_key(self) -> str:
        """The part of it that a process cannot take back."""
        if self.alone:
            return f"alone {self.setting.key}"
        uses = zip(self.setting.remedies, specs_of(self.setting), strict=True)
        lasting = [use for use, spec in uses if spec.own_process]
        return Setting(remedies=lasting, env=self.setting.env, edits=self.setting.edits, args=self.setting.args).key

    @property
    def from_the_start(self) -> bool:
        return self.alone or any(spec.own_process for spec in specs_of(self.setting))

    @property
    def starts_slowly(self) -> bool:
        return any(spec.start is not Start.QUICK for spec in specs_of(self.setting))

    @property
    def starts_on_the_host(self) -> bool:
        """Compiling leaves the device idle for long, unless the compiler times its kernels."""
        uses = zip(self.setting.remedies, specs_of(self.setting), strict=True)
        return self.starts_slowly and not any(spec.times_kernels(options_of(use)) for use, spec in uses)

    @property
    def warm_up_steps(self) -> int:
        return max([_SHORTEST_WARM_UP_STEPS, *(spec.warm_up_steps for spec in specs_of(self.setting))])


def for_probe(setting: Setting) -> wire.Setting:
    remedies = [wire.RemedyUse(use.name, use.options) for use in setting.remedies]
    return wire.Setting(setting.precision, remedies, setting.in_recipe)
