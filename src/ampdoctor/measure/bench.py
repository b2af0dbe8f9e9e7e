"""Measures arms in a session: warms them up, times their blocks, and survives their crashes."""

import contextlib
import time
from collections import deque
from collections.abc import Collection, Iterable

from ampdoctor.changes import options_of
from ampdoctor.measure import refusals, schedule, stats
from ampdoctor.measure.arms import Arm
from ampdoctor.measure.launch import Ended, Message
from ampdoctor.measure.leaks import Leaks
from ampdoctor.measure.schedule import FEWEST_ROUNDS, SLOW_STEP_S, Rounds
from ampdoctor.measure.session import NoRestart, Session
from ampdoctor.measure.stats import WIDEST_REACH
from ampdoctor.record.profile import Device
from ampdoctor.record.results import Block, Comparison
from ampdoctor.remedies import catalog

_MB = 2**20
_UNKNOWN_MEMORY_MB = 16_384
_MOST_LAUNCHES_PER_ARM = 4
_BLOCKS_REMEMBERED = 8
_SHORTEST_WARM_UP_STEPS = 2
# A GPU's queue is empty when a block begins, which must stay a small part of even a brief one.
_FEWEST_BRIEF_GPU_STEPS = 8
_OWN_PROFILER = (
    "The script's own profiler was on during the timing. It slows the host, and half precision most, since that "
    "launches more operators. Take it out and run again."
)


class Interrupted(Exception):
    """The launch is gone. What was learned from that is on the arm or the session."""


class Bench:
    def __init__(self, session: Session, device: Device, workers: int) -> None:
        self.session = session
        self.edit_obstacles: dict[str, str] = {}  # what remedies have had to handle, and their edits would not
        self._workers = workers
        self._leaks = Leaks((device.memory_mb or _UNKNOWN_MEMORY_MB) * (0.25 if device.kind == "cpu" else 0.7))
        self._fewest_brief_steps = 1 if device.kind == "cpu" else _FEWEST_BRIEF_GPU_STEPS
        self._round = 0
        self._block_s = schedule.BLOCK_S
        self._poisonings = 0
        self._latest: deque[Block] = deque(maxlen=_BLOCKS_REMEMBERED)  # of any arm, warm-ups too
        self._most_steps = 1 << 30

    def measure(
        self, arms: list[Arm], reference: Arm, seconds: float, minor: Collection[Arm] = (), widest: float = WIDEST_REACH
    ) -> str:
        """Times `arms` against `reference`, which may have been timed earlier. Gives the reason for stopping."""
        session = self.session
        deadline = session.clock() + seconds
        # A small budget is better spent on enough short blocks than on too few long ones.
        self._block_s = max(0.01, min(schedule.BLOCK_S, seconds / (8 * len(arms))))
        strict = session.options.budget is not None
        rounds = Rounds(
            reference, self._time_round, session.clock, deadline, strict, minor, self._has_room, seconds / 2, widest
        )
        reason, pending = "", list(arms)
        tries = dict.fromkeys(arms, 0)
        while pending := [arm for arm in pending if arm.error is None and tries[arm] < _MOST_LAUNCHES_PER_ARM]:
            batch = self._next_batch(pending)
            try:
                for arm in batch:
                    tries[arm] += 1
                    began = session.clock()
                    self._prepare(arm, batch)
                    if arm.starts_slowly:
                        rounds.deadline += session.clock() - began  # or compiling would leave only the fewest rounds
                with session.turns.take():
                    reason = rounds.run(batch, self._round)
                pending = [arm for arm in pending if arm not in batch or len(arm.blocks) < rounds.fewest_blocks(arm)]
                if any(arm in batch for arm in pending):
                    session.stop()
            except Interrupted:
                reason = reason or "the script ended"
                for arm in batch:
                    tries[arm] -= any(other.error for other in batch)  # it was not this arm's fault
        for arm in arms:
            if not arm.blocks and arm.error is None:
                arm.error = "the script ends before a warm step can be timed"
        return reason

    def race(
        self, arm: Arm, reference: Arm, looks: Iterable[float], beside: bool = True, widest: float = WIDEST_REACH
    ) -> Comparison | None:
        """Times `arm` for each of `looks`, in seconds, until it is more than promising. None if it cannot run."""
        comparison = None
        for seconds in looks:
            self.measure([reference, arm] if beside else [arm], reference, seconds, widest=widest)
            if arm.error or not arm.blocks or not reference.blocks:
                return None
            comparison = stats.compare(reference.blocks, arm.blocks)
            if not stats.is_promising(comparison):
                break
        return comparison

    def surer_reference(self, reference: Arm, arm: Arm, seconds: float) -> Arm:
        """Where a gain across processes is in doubt, the reference's old timing may be why. It is then timed anew."""
        if seconds <= 0 or not (reference.blocks and arm.blocks) or arm.error:
            return reference
        if not stats.may_be_drift(stats.compare(reference.blocks, arm.blocks)):
            return reference
        again = reference.untimed()
        self.measure([again], again, seconds)
        return again if again.blocks else reference

    def ask(self, arm: Arm, order: Message, steps: int) -> list[Message] | None:
        """An order for a warm arm that takes this many steps. None if the arm cannot run."""
        session = self.session
        session.memory_end = self._leaks.reach(arm)
        for _ in range(3):
            if arm.error is not None:
                break
            try:
                cold = arm.setting.key not in session.warm or not session.serves(arm)
                if session.steps_left() < steps + cold * self._warm_up_steps(arm):
                    session.stop()
                    cold = True
                if cold:
                    self._warm_up(arm, min(self._warm_up_steps(arm), max(1, self._steps_left(arm) - steps)))
                with self.turn_for(arm):
                    return self.send(arm, order, steps)
            except Interrupted:
                continue
        return None

    def forget_all_but(self, kept: list[Arm]) -> None:
        """Frees the graphs and compiled code of every other setting."""
        session = self.session
        if session.launch is not None:
            session.warm &= {arm.setting.key for arm in kept}
            try:
                order = {"do": "forget", "kept": [session.for_probe(arm.setting) for arm in kept]}
                session.launch.request(order, session.options.timeout)
            except Ended:
                session.stop()

    def send(self, arm: Arm, order: Message, steps: int) -> list[Message]:
        try:
            return self.session.request(arm, order, steps)
        except Ended as ended:
            self._blame(arm, ended, order["do"])
        except NoRestart:
            arm.error = "it needs a restart, which a job on several nodes does not allow"
        raise Interrupted

    def turn_for(self, arm: Arm) -> contextlib.AbstractContextManager[None]:
        """Compiling takes long and leaves the device idle, so other runs need not wait for it."""
        return contextlib.nullcontext() if arm.starts_slowly else self.session.turns.take()

    def _blame(self, arm: Arm, ended: Ended, doing: str) -> None:
        session = self.session
        reached = ended.status.get("steps") or (session.launch.step if session.launch else 0)
        was_warm = arm.setting.key in session.warm
        was_first = not session.warm - {arm.setting.key}
        session.stop()
        if refusals.prepare_for(ended, session.sandbox):
            return
        if ended.is_clean:
            # Estimates only ever fall, so that a script whose length varies is not retried for ever.
            known = session.own_end
            session.note_end(reached)
            session.own_end = min(session.own_end or reached, known or 1 << 60)
            return
        arm.crashes += 1
        out_of_memory = "out of memory" in ended.reason.lower()
        detail = ended.headline
        is_plain_timing = doing == "block" and not arm.setting.remedies
        if sentence := refusals.explain(ended, session.sandbox):
            detail = f"{detail}. {sentence}"
        if was_warm and arm.crashes == 1 and (is_plain_timing or not ended.hung):
            # It ran well for a while, so the script may fail at this step in any precision.
            session.own_end = max(3, int(0.8 * reached) if out_of_memory else reached)
            if not arm.setting.remedies:
                text = f"After about {reached:,} steps, in {arm.name}, the script failed and was restarted: {detail}"
                session.notes.setdefault("crash", text)
        elif arm.crashes == 1 and not was_first and not arm.setting.remedies and not ended.hung:
            arm.alone = True  # state that another variant left behind may be to blame
        else:
            arm.error = "out of memory" if out_of_memory else detail

    def _steps_left(self, arm: Arm) -> int:
        session = self.session
        return session.steps_left() if session.serves(arm) or session.lifetime is None else session.lifetime - 1

    def _warm_up_steps(self, arm: Arm) -> int:
        return max([_SHORTEST_WARM_UP_STEPS, *(catalog()[use.name].warm_up_steps for use in arm.setting.remedies)])

    def _next_batch(self, pending: list[Arm]) -> list[Arm]:
        """The arms that can share a launch. A short script is shared out so that each gets its fewest rounds."""
        session = self.session
        first = next((arm for arm in pending if session.serves(arm) and not session.profiled), pending[0])
        session.memory_end = self._leaks.reach(first)
        # Beside an arm that leaks, the others' blocks would be too short to show their steady pace.
        batch = [
            arm
            for arm in pending
            if (arm.process_key, self._leaks.reach(arm)) == (first.process_key, session.memory_end)
        ]
        if session.profiled and not session.several_nodes:
            session.stop()
        self._most_steps = 1 << 30
        if session.lifetime is None:
            return batch

        def needs(arm: Arm) -> int:
            return self._warm_up_steps(arm) + FEWEST_ROUNDS * min(2, schedule.block_steps(arm.step_s or 1))

        if session.steps_left() < sum(map(needs, batch[:2])) or self._is_nearly_spent(batch, session.lifetime):
            session.stop()
        left = self._steps_left(first)
        while len(batch) > 1 and sum(map(needs, batch)) > left:
            batch.pop()
        self._most_steps = self._longest_block(batch, left)
        return batch

    def _longest_block(self, batch: list[Arm], steps_left: int) -> int:
        spare = steps_left - sum(self._warm_up_steps(arm) + 1 for arm in batch)
        return max(1, spare // (len(batch) * (FEWEST_ROUNDS + 2)) - 1)

    def _is_nearly_spent(self, batch: list[Arm], lifetime: int) -> bool:
        """Whether the launch's last steps would make blocks so short that their edges lengthen them."""
        left = self.session.steps_left()
        wanted = min(self._fewest_brief_steps, max(schedule.block_steps(arm.step_s or 1) for arm in batch))
        return 2 * left < lifetime and not self.session.several_nodes and self._longest_block(batch, left) < wanted

    def _prepare(self, arm: Arm, batch: list[Arm]) -> None:
        session = self.session
        if arm.setting.key in session.warm and session.serves(arm) and arm.step_s is not None:
            return
        fewest = self._warm_up_steps(arm)
        if session.lifetime is None:
            self._warm_up(arm, 1 << 30)
        else:
            self._warm_up(arm, max(1, min(self._steps_left(arm) - 1, max(fewest, self._most_steps))))

    def _warm_up(self, arm: Arm, most_steps: int) -> None:
        session = self.session
        if not session.serves(arm):
            self.send(arm, {"do": "observe", "steps": 0}, 0)
        with self.turn_for(arm):
            session.options.progress(f"Warming up {arm.name}")
            self._run_until_steady(arm, most_steps)
        session.warm.add(arm.setting.key)

    def _run_until_steady(self, arm: Arm, most_steps: int) -> None:
        began = time.monotonic()
        replies = self.send(arm, {"do": "inspect", "deep": False}, 1)
        first_s = time.monotonic() - began
        arm.finite = arm.finite and all(reply["finite"] for reply in replies)
        excess_s = 0.0
        if most_steps > 1:
            fewest = self._warm_up_steps(arm) - 1
            arm.step_s, excess_s = schedule.warm_up(lambda steps: self._block(arm, steps, 0)[0], fewest, most_steps - 1)
        arm.step_s = arm.step_s or first_s
        if arm.warm_up_ms is None:
            arm.warm_up_ms = 1000 * (excess_s + max(0.0, first_s - arm.step_s))

    def _steps_for(self, arm: Arm, brief: bool = False) -> tuple[int, int]:
        """The steps to time, and the untimed ones before them in which the last variant's effects fade."""
        step_s = arm.step_s or 1.0
        steps = min(schedule.block_steps(step_s, self._block_s), self._most_steps)
        workers = self._workers_for(arm)
        # Workers are added only where the step waits for them.
        waits = workers > self._workers or _waits_for_loader(arm.blocks[-1:]) or _waits_for_loader(self._latest)
        if workers > 1 and waits and self._most_steps > workers:
            # Workers deliver their batches in bursts.
            steps = -(-steps // workers) * workers
        elif brief and not (workers and waits):
            steps = min(steps, max(self._fewest_brief_steps, schedule.block_steps(step_s, schedule.BRIEF_BLOCK_S)))
        return steps, int(step_s < SLOW_STEP_S and self._most_steps > 1)

    def _has_room(self, arms: list[Arm]) -> bool:
        return self.session.steps_left() >= sum(sum(self._steps_for(arm)) for arm in arms)

    def _time_round(self, arm: Arm, number: int, brief: bool) -> None:
        self._round = number + 1
        self.session.options.progress(f"Timing {arm.name}, round {len(arm.blocks) + 1}")
        steps, settle = self._steps_for(arm, brief)
        for attempt in range(5):
            block, is_sound = self._block(arm, steps, settle)
            if is_sound or attempt == 4 or self.session.steps_left() < steps + settle:
                break
            settle = int(self._workers_for(arm) == 0)
        block.round = number
        arm.blocks.append(block)
        arm.step_s = stats.mean_ms(arm.blocks) / 1000

    def _block(self, arm: Arm, steps: int, settle: int) -> tuple[Block, bool]:
        replies = self.send(arm, {"do": "block", "steps": steps, "settle": settle}, steps + settle)
        self._check_health(arm, replies)
        if replies[0]["profiling"]:
            self.session.notes["own-profiler"] = _OWN_PROFILER
        waits = [1000 * reply["loader_seconds"] / steps for reply in replies]
        block = Block(
            self.session.launches,
            -1,
            steps,
            max(1e-6, 1000 * max(reply["seconds"] for reply in replies) / steps),
            max(waits),
            max(reply["peak_bytes"] for reply in replies) / _MB,
            max(reply["bytes_in_use"][1] - reply["bytes_in_use"][0] for reply in replies) / _MB / steps,
            replies[0]["skipped"],
            replies[0]["new_shapes"],
            waits if len(replies) > 1 else [],
        )
        self._latest.append(block)
        self._watch_growth(arm, block, replies[0]["bytes_in_use"][1] / _MB)
        return block, not any(reply["disturbed"] or _drained_queue(reply, steps) for reply in replies)

    def _check_health(self, arm: Arm, replies: list[Message]) -> None:
        self.edit_obstacles.update(replies[0]["edit_obstacles"])
        problem = next((reply["problem"] for reply in replies if reply["problem"]), None)
        if problem:
            arm.error = problem
            raise Interrupted
        if all(reply["weights_finite"] for reply in replies):
            return
        # NaN weights would spoil every other variant, and run faster too. Alone, an arm shows if it was the cause.
        if arm.alone or self._poisonings >= 2 or self.session.several_nodes:
            arm.finite = False
            return
        self._poisonings += 1
        arm.alone = True
        self.session.stop()
        raise Interrupted

    def _watch_growth(self, arm: Arm, block: Block, in_use_mb: float) -> None:
        session = self.session
        if session.launch is not None and self._leaks.note(arm, block.growth_mb, in_use_mb, session.launch.step):
            session.memory_end = self._leaks.reach(arm)
            self._most_steps = min(self._most_steps, max(1, (session.lifetime or 0) // 40))

    def _workers_for(self, arm: Arm) -> int:
        return max([self._workers, *(catalog()[use.name].workers(options_of(use)) for use in arm.setting.remedies)])


def _waits_for_loader(blocks: Collection[Block]) -> bool:
    return sum(block.loader_ms for block in blocks) > 0.2 * sum(block.step_ms for block in blocks)


def _drained_queue(reply: Message, steps: int) -> bool:
    """Whether the block lived off batches that loader workers had prepared before it."""
    before, after = reply["queued"]
    return before is not None and after is not None and before - after > max(1, 0.05 * steps)
