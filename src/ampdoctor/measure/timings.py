"""What has been measured of a setting."""

from dataclasses import dataclass, replace

from ampdoctor.measure import stats
from ampdoctor.process.configuration import Configuration
from ampdoctor.record.results import Block
from ampdoctor.record.script import NewShapes


@dataclass(frozen=True, eq=False)
class Timing(Configuration):
    """With no blocks and no error, it has yet to be timed."""

    blocks: tuple[Block, ...] = ()
    error: str | None = None
    finite: bool = True
    step_s: float | None = None  # the latest estimate
    warm_up_ms: float | None = None
    crashes: int = 0
    new_shapes: NewShapes | None = None

    @property
    def step_ms(self) -> float:
        return stats.mean_ms(self.blocks)

    @property
    def new_shapes_ms(self) -> float | None:
        """The part of `step_ms` that stands for them, where it could be told apart in every block."""
        return self.new_shapes.step_ms if self.new_shapes and all(each.steady_ms for each in self.blocks) else None

    @property
    def ran(self) -> bool:
        return bool(self.blocks) and self.error is None

    def anew(self) -> "Timing":
        """The same setting without its blocks and failures."""
        return replace(self, blocks=(), error=None, warm_up_ms=None, crashes=0)


class Tally:
    """A timing while it grows."""

    def __init__(self, timing: Timing) -> None:
        self.timing = timing

    def add(self, block: Block) -> None:
        blocks = (*self.timing.blocks, block)
        self.timing = replace(self.timing, blocks=blocks, step_s=stats.mean_ms(blocks) / 1000)

    @property
    def blocks(self) -> tuple[Block, ...]:
        return self.timing.blocks

    @property
    def step_s(self) -> float | None:
        return self.timing.step_s

    @property
    def error(self) -> str | None:
        return self.timing.error
