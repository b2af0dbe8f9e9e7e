"""The one place that handles the events which cut a whole workflow short."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from ampdoctor.process.launch import Follower, Outgrown
from ampdoctor.process.pool import ProcessPool

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Outcome(Generic[_Value]):
    latest: _Value | None  # None where the first stage was interrupted
    interrupted: bool = False


def carry_out(stages: Callable[[], Iterable[_Value]], *pools: ProcessPool) -> Outcome[_Value] | None:
    """Runs stages that each yield all that is known so far. None on a node that only follows another's lead."""
    while True:
        latest = None
        try:
            for latest in stages():  # noqa: B007
                pass
            return Outcome(latest)
        except KeyboardInterrupt:
            return Outcome(latest, interrupted=True)
        except Outgrown as outgrown:
            for pool in pools:
                pool.start_over(outgrown.level, outgrown.thread)
        except Follower:
            pools[0].follow()
            return None
