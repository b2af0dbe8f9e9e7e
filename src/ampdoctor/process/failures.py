"""Decides what the end of a launch in mid-measurement says about the setting that was running."""

from dataclasses import dataclass
from enum import Enum, auto

from ampdoctor.probe.wire import FEWEST_STEPS
from ampdoctor.process.ended import Ended
from ampdoctor.process.precision_errors import mixes_dtypes
from ampdoctor.record.results import OUT_OF_MEMORY

# Memory that ran out at some step may do so a little earlier next time.
_SAFE_SHARE_OF_STEPS = 0.8


class Blame(Enum):
    NOTHING = auto()  # the script came to its end, or the sandbox has been mended
    THE_STEP = auto()  # the script may fail at this step in any precision
    ANOTHER_SETTING = auto()  # state that one left behind; alone in a process, this one may work
    THIS_SETTING = auto()


@dataclass(frozen=True)
class Circumstances:
    reached: int  # the step
    was_warm: bool = False  # the setting had run well in this launch
    was_first: bool = True  # no other setting had run in it
    began_as_written: bool = False  # so what the script computed before its loop has the script's own dtype
    follows_another: bool = False  # in the very step that failed, which may have got a cache in that one's dtype
    was_timing: bool = False
    has_remedies: bool = False
    earlier_crashes: int = 0
    is_doubted_step: bool = False  # an earlier launch failed at it too, and another setting was suspected
    refusal: str | None = None  # what the sandbox has to say about the error
    patience_s: float | None = None  # the step got no longer


@dataclass(frozen=True)
class Failure:
    blame: Blame
    detail: str = ""
    last_step: int | None = None  # that later launches should run
    is_left_over: bool = False  # most likely from another setting, and so no news about the script


@dataclass(frozen=True)
class Mishap:
    """A sign of values that are not finite. Settings share the weights, so only a run from the start can tell."""

    setting_key: str
    step: int
    what: str
    is_quiet: bool = False  # the script only left its loop in mid-step, as it may also do on converging


def classify(ended: Ended, given: Circumstances) -> Failure:
    if ended.is_clean:
        return Failure(Blame.NOTHING, last_step=given.reached)
    if ended.hung and given.patience_s:
        # An emulated dtype keeps the processor busy. A script that stands still may do so there in any precision.
        is_certain = ended.was_busy or given.was_first or given.earlier_crashes
        blame = Blame.THIS_SETTING if is_certain else Blame.ANOTHER_SETTING
        return Failure(blame, f"stopped, since a step took over {given.patience_s:.0f} s")
    detail = f"{ended.headline}. {given.refusal}" if given.refusal else ended.headline
    is_plain_timing = given.was_timing and not given.has_remedies
    is_late = given.was_warm and not given.earlier_crashes and (is_plain_timing or not ended.hung)
    is_mixed = mixes_dtypes(ended.headline)
    is_left_over = given.follows_another or (is_mixed and not given.was_first)
    if is_left_over and not (given.has_remedies or ended.hung or ended.is_out_of_memory):
        is_late = False
    if is_late or (given.is_doubted_step and given.reached > FEWEST_STEPS and not given.has_remedies):
        last = int(_SAFE_SHARE_OF_STEPS * given.reached) if ended.is_out_of_memory else given.reached
        return Failure(Blame.THE_STEP, detail, max(FEWEST_STEPS, last))
    was_alone = given.was_first and not (given.began_as_written and is_mixed)
    if not (given.earlier_crashes or was_alone or given.has_remedies or (ended.hung and given.was_warm)):
        return Failure(Blame.ANOTHER_SETTING, detail, is_left_over=given.follows_another or is_mixed)
    return Failure(Blame.THIS_SETTING, OUT_OF_MEMORY if ended.is_out_of_memory else detail)


def mishap_of(ended: Ended, setting_key: str, step: int) -> Mishap | None:
    if ended.is_clean:
        quit_ = Mishap(setting_key, step, "the script ended between a forward and a backward pass", is_quiet=True)
        return quit_ if ended.status.is_in_mid_step else None
    is_explained = ended.is_out_of_memory or mixes_dtypes(ended.headline)
    return None if is_explained else Mishap(setting_key, step, f"the script failed: {ended.headline}")
