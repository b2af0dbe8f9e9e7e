"""Starts one run of a twin pair, and collects what it reports."""

from contextlib import nullcontext
from dataclasses import dataclass, field, replace

from msgspec import structs

from ampdoctor.changes import describe
from ampdoctor.probe.wire import Conditions, FollowTwin, Movement, TwinStep, TwinSteps, Vector
from ampdoctor.process.configuration import Configuration, for_probe
from ampdoctor.process.ended import Ended
from ampdoctor.process.pool import LaunchLost, ProcessPool
from ampdoctor.record.setting import Setting

_STEPS_AN_ORDER = 20


@dataclass
class Rank:
    steps: list[TwinStep] = field(default_factory=list)
    tensors: dict[str, Movement] = field(default_factory=dict)
    epochs: int = 0


@dataclass
class TwinRun:
    ranks: list[Rank] = field(default_factory=list)
    failure: str | None = None
    reached: int | None = None  # the steps that it made, if the script ended before they could be compared

    @property
    def skipped(self) -> str | None:
        """As `Conditions` has it."""
        marks = "".join("x" if step.skipped else "." for step in self.ranks[0].steps) if self.ranks else ""
        return marks if "x" in marks else None

    @property
    def losses(self) -> Vector:
        """One for each step that has any: the sum of their sizes."""
        steps = [step.losses for step in self.ranks[0].steps if step.losses] if self.ranks else []
        return [None if None in losses else sum(filter(None, losses)) for losses in steps]


class Runs:
    """Each is made once, and kept."""

    def __init__(self, pool: ProcessPool) -> None:
        self.pool = pool
        self._made: dict[tuple[str, Conditions], TwinRun] = {}

    def get(self, setting: Setting, conditions: Conditions) -> TwinRun:
        key = setting.key, conditions
        if key not in self._made:
            self._made[key] = self.make(setting, conditions)
        return self._made[key]

    def start_together(self, settings: list[Setting], conditions: Conditions) -> None:
        """Not with recorded batches, which the first run has yet to write."""
        unmade = {each.key: each for each in settings if (each.key, conditions) not in self._made}
        if unmade and conditions.batches is None:
            self.pool.expect(list(map(twin_of, unmade.values())), replace(conditions, skipped=None))

    def keep(self, run: TwinRun, setting: Setting, conditions: Conditions) -> None:
        """For conditions that would make no difference to it."""
        self._made[setting.key, conditions] = run

    def make(self, setting: Setting, conditions: Conditions) -> TwinRun:
        pool, run, name = self.pool, TwinRun(), describe(setting)
        twin = twin_of(setting)
        try:
            with pool.twin(twin, replace(conditions, skipped=None)) as launch:
                done, total = 0, max(conditions.steps, conditions.curve_steps)
                while done < total and run.failure is None:
                    pool.options.progress(f"Twin run of {name}, step {done} of {total}")
                    compiles = twin.starts_slowly and not done
                    order = _next_order(conditions, done, total, twin.warm_up_steps if compiles else _STEPS_AN_ORDER)
                    with nullcontext() if compiles and twin.starts_on_the_host else pool.lock.take():
                        replies = launch.request(order, for_probe(setting), pool.options.timeout, setting != Setting())
                    _add(run, replies, order.detailed)
                    done += order.steps
        except Ended as ended:
            if not ended.is_clean:
                run.failure = ended.headline
            elif not (run.ranks and len(run.ranks[0].steps) >= conditions.steps):
                run.failure, run.reached = "the script ended too soon", ended.status.progress.step
        except LaunchLost as lost:
            run.failure = lost.failure.detail
        return run


def twin_of(setting: Setting) -> Configuration:
    # The order of a set of strings, such as a vocabulary, must be the same in both runs.
    seeded = structs.replace(setting, env={"PYTHONHASHSEED": "0", **setting.env})
    return Configuration(f"a twin run of {describe(setting)}", seeded, alone=True)


def _next_order(conditions: Conditions, done: int, total: int, most: int) -> FollowTwin:
    is_detailed = done < conditions.steps
    steps = min(most, (conditions.steps if is_detailed else total) - done)
    draws_anew = bool(conditions.nudge) and done == conditions.steps
    return FollowTwin(steps, is_detailed, done + steps == conditions.steps, draws_anew, conditions.skipped)


def _add(run: TwinRun, replies: list[TwinSteps], is_detailed: bool) -> None:
    run.ranks = run.ranks or [Rank() for _ in replies]
    for rank, reply in zip(run.ranks, replies, strict=True):
        rank.steps += reply.steps
        rank.tensors |= reply.tensors
        rank.epochs = reply.epochs if is_detailed else rank.epochs
        run.failure = run.failure or reply.problem
