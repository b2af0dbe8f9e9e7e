"""Diagnoses a running script: observe, time, profile, judge, prove."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median

import msgspec

from ampdoctor.diagnosis.files import straggler
from ampdoctor.diagnosis.judge import add_notes, judge, warn_of_edits
from ampdoctor.diagnosis.verdict import live_verdict
from ampdoctor.errors import ScriptFailed
from ampdoctor.hardware import preferred_half
from ampdoctor.measure import refusals, stopwatches, variants
from ampdoctor.measure.arms import Arm
from ampdoctor.measure.bench import Bench
from ampdoctor.measure.gpu import GpuWatch
from ampdoctor.measure.launch import Follower, Outgrown
from ampdoctor.measure.profiles import fitted, profile_ranks
from ampdoctor.measure.proof import prove
from ampdoctor.measure.session import Options, Session
from ampdoctor.measure.source import line_that_grows
from ampdoctor.measure.target import Target
from ampdoctor.record.environment import Environment
from ampdoctor.record.profile import HALF, Place, Profile
from ampdoctor.record.results import Note, Rank
from ampdoctor.record.run import Record
from ampdoctor.record.script import Holder, Overflow, Phase, Script
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.remedies import catalog
from ampdoctor.rules import ranked

DEFAULT_BUDGET_S = 30.0
_TIMING_SHARE = 0.5
_SMALLEST_GROWTH_MB = 0.01
_LONGEST_REPLAY_S, _SHORT_REPLAY_STEPS = 15.0, 60
_NO_TURN = "Another run of ampdoctor kept this device for minutes, and may have disturbed these timings."


class Examination:
    """One script under examination. Whatever interrupts it, `finish` gives a record of what is known."""

    def __init__(self, target: Target, folder: Path, options: Options) -> None:
        self.session = Session(target, folder, options)
        self._budget = options.budget or DEFAULT_BUDGET_S
        self._gpu = GpuWatch()
        self._forget()

    def _forget(self) -> None:
        target, log = self.session.target, self.session.folder / "script.log"
        self.record = Record(command="run", target=target.shown, folder=str(Path.cwd()), log=str(log))
        self.arms: dict[str, Arm] = {}
        self.profiles: dict[Arm, Profile] = {}
        self.script, self.environment = Script(), Environment()
        self._overflow: Overflow | None = None
        self._judged = False

    @property
    def subject(self) -> Arm:
        return self.arms[self._subject_name()]

    def start_over(self, outgrown: Outgrown) -> None:
        self.session.start_over(outgrown)
        self._forget()

    def run(self) -> None:
        self.observe()
        self._time()
        self._look_closer()
        self._find_obstacles()
        self.profile(list(dict.fromkeys([self.subject, self.arms["fp32"], *self.arms.values()])))
        self._read_stopwatches()
        self._judge()
        if self.session.options.prove:
            seconds = max(0.0, self._budget - self.session.clock())
            prove(self.record.findings, self.bench, self.subject, list(self.arms.values()), seconds)

    def observe(self) -> None:
        observed = self.session.observe()
        self.environment = msgspec.convert(observed["environment"], Environment)
        self.script = msgspec.convert(observed["script"] | {"phases": observed["phases"]}, Script)
        assert self.environment.device is not None
        self.bench = Bench(
            self.session, self.environment.device, self.script.loader.workers if self.script.loader else 0
        )
        self.arms = variants.arms_for(self.script, self.environment.device)
        if not observed["has_fp16"] and not self.arms["fp16"].is_as_written:
            self.arms["fp16"].error = "this torch has no fp16 autocast on this device"

    def profile(self, arms: list[Arm]) -> None:
        on_gpu = self.environment.device is not None and self.environment.device.kind in ("cuda", "rocm")
        for index, arm in enumerate(arms):
            if not arm.blocks or (arm.error and not arm.is_as_written):
                continue
            ranks = profile_ranks(self.bench, arm, on_gpu, briefly=index > 1)
            if ranks:
                ranks = [fitted(profile, arm, rank) for rank, profile in enumerate(ranks)]
                self.profiles[arm] = ranks[straggler(ranks)]
            if len(ranks) > 1 and index == 0:
                self.record.ranks = [Rank(rank, profile.step_ms, profile.ledger) for rank, profile in enumerate(ranks)]
        self._notice_fixed_half()

    def finish(self, interrupted: bool = False) -> Record:
        record = self.record
        record.measuring_s, record.start_up_s = self.session.clock(), self.session.start_up_s
        self.close()
        if not self._judged:
            self._judge()
        if self.arms:
            self.script.edit_obstacles |= self.bench.edit_obstacles
            warn_of_edits(record.findings, self.bench.edit_obstacles)
        record.refuted = [finding for finding in record.findings if finding.status == "refuted"]
        unpriced = [f for f in record.findings if f.rule == "debug-mode" and f.status == "untested" and not f.cost_ms]
        record.notes += [Note("debug-mode", f"{finding.summary} Its cost was not measured.") for finding in unpriced]
        record.findings = ranked([f for f in record.findings if f.status != "refuted" and f not in unpriced])
        if self.session.turns.gave_up:
            record.notes.append(Note("turns", _NO_TURN))
        record.notes += [Note(topic, text) for topic, text in self.session.notes.items()]
        add_notes(record)
        if self.session.options.launcher is None:
            record.protection = self.session.sandbox.protection
            record.notes.append(Note("protection", refusals.describe(self.session.sandbox)))
        record.verdict = live_verdict(record)
        if interrupted:
            record.interrupted, record.stopped_because = True, "it was interrupted"
        return record

    def close(self) -> None:
        self.session.stop()
        self._gpu.close()

    def _subject_name(self) -> str:
        if self.script.half or self.environment.device is None:
            return AS_WRITTEN
        candidates = sorted(HALF, key=lambda name: name != preferred_half(self.environment.device))  # type: ignore[arg-type]
        return next((name for name in candidates if self.arms[name].error is None), AS_WRITTEN)

    def _time(self) -> None:
        session, arms = self.session, self.arms
        distinct = list(dict.fromkeys([arms[AS_WRITTEN], arms["fp32"], self.subject, *arms.values()]))
        minor = distinct[len({arms[AS_WRITTEN], arms["fp32"], self.subject}) :]
        if session.several_nodes:
            # A crash ends such a job for good, and must not take the verdict with it.
            self.bench.measure([arm for arm in distinct if arm not in minor], arms["fp32"], self._budget / 6)
        self.record.stopped_because = self.bench.measure(distinct, arms["fp32"], _TIMING_SHARE * self._budget, minor)
        self.update_script()
        if len(self.script.phases) > 1:
            # The script's own blocks mixed its phases. Its half-precision phase stands for it.
            arms[AS_WRITTEN].is_as_written = False
            arms[AS_WRITTEN] = arms[variants.written_as(self.script) or "fp32"]
            arms[AS_WRITTEN].is_as_written = True
        if not any(arm.blocks for arm in distinct):
            raise ScriptFailed(
                f"The script failed as written: {arms[AS_WRITTEN].error}\n"
                "Make it run for a few more steps on its own first. Its whole output is in "
                f"{session.folder / 'script.log'}."
            )

    def update_script(self) -> None:
        session = self.session
        if session.launch is not None:
            session.note_progress(session.launch)
        self.script.phases = msgspec.convert(session.phases, list[Phase])
        self.script.steps_seen = session.steps_seen

    def _look_closer(self) -> None:
        subject = self.subject
        if not subject.blocks:
            return
        if not subject.finite or any(block.skipped for block in subject.blocks):
            for reply in self.bench.ask(subject, {"do": "inspect", "deep": True}, 1) or []:
                if first := reply["first"]:
                    subject.finite = False
                    file, line = first["site"] or (None, None)
                    place = Place(file, line, first["module"])
                    self._overflow = Overflow(place, first.get("kind"), first["largest_input"])
        if median(block.growth_mb for block in subject.blocks) > _SMALLEST_GROWTH_MB:
            replies = self.bench.ask(subject, {"do": "holders"}, 2)
            self.script.holders = [
                Holder(
                    held["name"], Place(held["file"], line_that_grows(held["file"], held["name"])), held["keeps_graph"]
                )
                for held in (replies[0]["holders"] if replies else [])
            ]
            self.script.holders.sort(key=lambda holder: (not holder.keeps_graph, holder.place.line is None))

    def _find_obstacles(self) -> None:
        """Advice, proofs and patches obey the very preconditions that the remedies check."""
        written = self.arms[AS_WRITTEN]
        # A failure here says nothing against the timings.
        asked = written if written.alone else written.untimed()
        for reply in self.bench.ask(asked, {"do": "obstacles", "remedies": list(catalog())}, 0) or []:
            for name, (to_remedy, to_edit) in reply["obstacles"].items():
                self.script.obstacles |= {name: to_remedy} if to_remedy else {}
                self.script.edit_obstacles |= {name: to_edit} if to_edit else {}

    def _notice_fixed_half(self) -> None:
        """FSDP's policies, apex and casts inside a layer show only in the operators that ran."""
        profile = self.profiles.get(self.arms[AS_WRITTEN])
        dtype = profile.main_dtype() if profile else None
        if dtype is not None and dtype in HALF and not self.script.half:
            self.script.fixed_half = dtype
            variants.separate_as_written(self.arms, dtype)

    def _read_stopwatches(self) -> None:
        session = self.session
        self.update_script()
        calls = session.cycle["calls"] if session.cycle else 1
        longest = max(self._readings(), key=lambda readings: max((reading.calls for reading in readings), default=0))
        on_gpu = self.environment.device is not None and self.environment.device.kind != "cpu"
        steps = stopwatches.steps_to_replay(longest, self.script.phases, calls, on_gpu)
        step_s = max(arm.step_s or 0.0 for arm in (self.subject, self.arms["fp32"]))
        affordable = steps * step_s < _LONGEST_REPLAY_S or (
            steps <= _SHORT_REPLAY_STEPS and session.options.budget is None
        )
        if steps and affordable and not session.several_nodes:
            session.options.progress("Watching the script's own timers")
            session.replay(steps)
        watched = max(self._readings(), key=lambda readings: sum(reading.watched for reading in readings))
        self.script.stopwatches = stopwatches.stopwatches_of(watched, longest, self.script.phases, calls)

    def _readings(self) -> list[list[stopwatches.Reading]]:
        session = self.session
        launches = [*session.readings, session.launch.readings if session.launch else []]
        return msgspec.convert(launches, list[list[stopwatches.Reading]])

    def _judge(self) -> None:
        self._judged = True
        record = self.record
        if not self.arms:
            return
        self.environment.gpu = self._gpu.state()
        record.environment, record.script, record.subject = self.environment, self.script, self._subject_name()
        record.variants = variants.variants_of(self.arms, self.profiles)
        subject = record.variant(record.subject)
        if subject is not None:
            subject.overflow = self._overflow
        if self.arms[AS_WRITTEN].error and self.arms[AS_WRITTEN].blocks:
            self.session.notes["crash"] = f"As written, the script failed later on: {self.arms[AS_WRITTEN].error}"
        judge(record)


@contextlib.contextmanager
def examination(target: Target, folder: Path, options: Options) -> Iterator[Examination]:
    examined = Examination(target, folder, options)
    try:
        yield examined
    finally:
        examined.close()
        examined.session.close()


def repeat_if_outgrown(work: Callable[[], None], *examinations: Examination) -> None:
    """If what was measured turns out to be a prelude to training, all of the work is done again on the training."""
    while True:
        try:
            return work()
        except Outgrown as outgrown:
            for examined in examinations:
                examined.start_over(outgrown)


def diagnose_script(target: Target, folder: Path, options: Options) -> Record | None:
    """None on a node that only follows another's lead."""
    with examination(target, folder, options) as examined:
        try:
            repeat_if_outgrown(examined.run, examined)
        except KeyboardInterrupt:
            return examined.finish(interrupted=True)
        except Follower:
            examined.session.follow()
            return None
        return examined.finish()
