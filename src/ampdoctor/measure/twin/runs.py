"""Starts one run of a twin pair, and collects what it reports."""

from contextlib import nullcontext
from dataclasses import asdict, dataclass, field

import msgspec
from msgspec import Struct

from ampdoctor.changes import describe
from ampdoctor.measure.arms import Arm
from ampdoctor.measure.launch import Ended, Outgrown
from ampdoctor.measure.session import NoRestart, Session
from ampdoctor.record.setting import Setting

Vector = list[float | None]  # None stands for a value that is not finite
_STEPS_AN_ORDER = 20


@dataclass(frozen=True)
class Conditions:
    """What both runs of a pair share. A control run differs from its reference in `nudge` alone."""

    steps: int  # after these the weights and other state are compared
    curve_steps: int = 0  # the losses are followed this far
    steady: bool = False  # dropout is off, since other kernels draw other masks
    hold: bool = False  # every step starts from the first weights
    epoch_batches: int | None = None  # loaders end after so many batches, so that the run meets an epoch's end
    batches: str | None = None  # a folder through which all runs get the first one's batches
    nudge: float = 0.0  # relative noise on the first weights; the run also draws other numbers after `steps`


class Step(Struct):
    batches: list[Vector]
    inputs: list[Vector]
    outputs: list[Vector]
    losses: Vector


class Movement(Struct):
    moved: Vector
    learns: bool
    dtype: str


@dataclass
class Rank:
    steps: list[Step] = field(default_factory=list)
    tensors: dict[str, Movement] = field(default_factory=dict)
    epochs: int = 0


@dataclass
class TwinRun:
    ranks: list[Rank] = field(default_factory=list)
    failure: str | None = None
    reached: int | None = None  # the steps that it made, if the script ended before they could be compared

    @property
    def losses(self) -> Vector:
        """One for each step that has any: the sum of their sizes."""
        steps = [step.losses for step in self.ranks[0].steps if step.losses] if self.ranks else []
        return [None if None in losses else sum(filter(None, losses)) for losses in steps]


class Runs:
    """Each is made once, and kept."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self._made: dict[tuple[str, Conditions], TwinRun] = {}

    def get(self, setting: Setting, conditions: Conditions) -> TwinRun:
        key = setting.key, conditions
        if key not in self._made:
            self._made[key] = self.make(setting, conditions)
        return self._made[key]

    def make(self, setting: Setting, conditions: Conditions) -> TwinRun:
        session, run = self.session, TwinRun()
        name = describe(setting)
        arm = Arm(f"a twin run of {name}", _with_fixed_hashes(setting), alone=True, is_as_written=setting == Setting())
        arm.step_s, clock = session.options.timeout, session.clock()
        try:
            session.launch_for(arm, fresh=True, twin=asdict(conditions))
            done, total = 0, max(conditions.steps, conditions.curve_steps)
            while done < total and run.failure is None:
                session.options.progress(f"Twin run of {name}, step {done} of {total}")
                # Compiling leaves the device idle, so other runs need not wait for it.
                with nullcontext() if arm.starts_slowly and not done else session.turns.take():
                    done += self._advance(arm, run, conditions, done, total)
        except Ended as ended:
            if not ended.is_clean:
                run.failure = ended.headline
            elif not (run.ranks and len(run.ranks[0].steps) >= conditions.steps):
                run.failure, run.reached = "the script ended too soon", ended.status.get("steps", 0)
        except Outgrown:
            run.failure = "the script went on to another kind of step"
        except NoRestart:
            run.failure = "a job on several nodes cannot be started again"
        finally:
            if not session.several_nodes:
                session.stop()
            session.checking_s += session.clock() - clock
        return run

    def _advance(self, arm: Arm, run: TwinRun, conditions: Conditions, done: int, total: int) -> int:
        is_detailed = done < conditions.steps
        steps = min(_STEPS_AN_ORDER, (conditions.steps if is_detailed else total) - done)
        order = {
            "do": "twin",
            "steps": steps,
            "detailed": is_detailed,
            "tensors": done + steps == conditions.steps,
            "other_draws": bool(conditions.nudge) and done == conditions.steps,
        }
        replies = self.session.request(arm, order, steps)
        run.ranks = run.ranks or [Rank() for _ in replies]
        for rank, reply in zip(run.ranks, replies, strict=True):
            rank.steps += msgspec.convert(reply["steps"], list[Step])
            rank.tensors |= msgspec.convert(reply["tensors"], dict[str, Movement])
            rank.epochs = reply["epochs"] if is_detailed else rank.epochs
            run.failure = run.failure or reply["problem"]
        return steps


def _with_fixed_hashes(setting: Setting) -> Setting:
    """The order of a set of strings, such as a vocabulary, must be the same in both runs."""
    return msgspec.structs.replace(setting, env={"PYTHONHASHSEED": "0", **setting.env})
