"""A setting under measurement, and what has been learned about it."""

from dataclasses import dataclass, field, replace

from ampdoctor.record.results import Block
from ampdoctor.record.setting import Setting
from ampdoctor.remedies import catalog
from ampdoctor.remedies.spec import Start


@dataclass(eq=False)
class Arm:
    name: str
    setting: Setting
    blocks: list[Block] = field(default_factory=list)
    error: str | None = None
    finite: bool = True
    step_s: float | None = None  # the latest estimate
    warm_up_ms: float | None = None
    alone: bool = False  # it needs a process to itself, from the first step
    is_as_written: bool = False
    crashes: int = 0

    def untimed(self) -> "Arm":
        """The same arm without its blocks and failures, to be measured anew."""
        return replace(self, blocks=[], error=None, warm_up_ms=None, crashes=0)

    @property
    def process_key(self) -> str:
        """Arms with the same key can take turns in one process."""
        if self.alone:
            return f"alone {id(self)}"
        lasting = [use for use in self.setting.remedies if catalog()[use.name].own_process]
        return Setting(remedies=lasting, env=self.setting.env).key

    @property
    def from_the_start(self) -> bool:
        return self.alone or any(catalog()[use.name].own_process for use in self.setting.remedies)

    @property
    def starts_slowly(self) -> bool:
        return any(catalog()[use.name].start is not Start.QUICK for use in self.setting.remedies)
