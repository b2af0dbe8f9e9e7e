"""Diagnoses a script that runs out of memory as written: what held it, and which setting fits."""

import math
from dataclasses import dataclass

from msgspec.structs import replace

from ampdoctor.changes import describe
from ampdoctor.errors import OutOfMemory
from ampdoctor.measure.memory import fastest_that_fits
from ampdoctor.measure.timer import Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.process.pool import ProcessPool
from ampdoctor.record.environment import Environment
from ampdoctor.record.memory import MemoryUse
from ampdoctor.record.profile import Profile
from ampdoctor.record.replies import saved_as
from ampdoctor.record.results import OUT_OF_MEMORY, Candidate, Proof, Variant
from ampdoctor.record.run import Record
from ampdoctor.record.script import Phase, Script
from ampdoctor.record.setting import AS_WRITTEN, Change, Setting
from ampdoctor.rules import apply_rules
from ampdoctor.rules.evidence import Evidence
from ampdoctor.rules.memory.common import saving_moves
from ampdoctor.rules.wording import size
from ampdoctor.workflows.examination import record_of


@dataclass(frozen=True)
class Fitted:
    record: Record
    timing: Timing | None = None
    peak_mb: float | None = None


def diagnose_out_of_memory(pool: ProcessPool, error: OutOfMemory, limit_mb: float | None = None) -> Fitted:
    """Raises `error` again where nothing more can be learned."""
    ended = None if pool.several_nodes else pool.until_it_ends(follows_memory=True)
    # The last bytes may go to Python this time.
    statuses = ended.statuses if ended and (ended.is_out_of_memory or ended.headline.startswith("MemoryError")) else []
    status = next((each for each in statuses if each.memory and each.observed), None)
    if status is None or status.observed is None:
        raise error
    environment, ledger = saved_as(status.observed.environment, Environment), saved_as(status.memory, MemoryUse)
    script = replace(saved_as(status.observed.script, Script), phases=saved_as(status.progress.phases, list[Phase]))
    device, written = environment.device, Variant(AS_WRITTEN, error=OUT_OF_MEMORY, memory=ledger)
    assert device is not None
    nothing = Profile("", device.kind != "cpu", 0.0, 0.0, {}, [])
    findings = apply_rules(Evidence(nothing, environment=environment, script=script, subject=written), "memory")
    candidates: list[Candidate] = []

    def note(timing: Timing, peak_mb: float | None) -> None:
        outcome = f"needs {size(peak_mb)}" if peak_mb else timing.error or "its outputs are not finite"
        candidates.append(Candidate(timing.name, outcome, timing.step_ms if timing.ran else None))

    found, interrupted = None, False
    try:
        if pool.options.prove or limit_mb is not None:
            moves = saving_moves(ledger, script, device) if script.models else []
            found = fastest_that_fits(
                Timer(pool, device, script), Setting(in_recipe=True), moves, limit_mb or math.inf, note, True
            )
    except KeyboardInterrupt:
        interrupted = True
    record = record_of(None, pool, interrupted)
    record.environment, record.script, record.variants, record.subject = environment, script, [written], AS_WRITTEN
    record.findings, record.candidates, record.examined = findings, candidates, ["memory"]
    first = f"As written, the script runs out of memory. The largest part is {max(ledger.rows, key=ledger.mb)}."
    if found is None:
        record.verdict = f"{first} None of the settings that were tried fits." if candidates else first
        return Fitted(record)
    timing, _, peak_mb = found
    setting = timing.setting
    change = Change(None if setting.precision == AS_WRITTEN else setting.precision, setting.remedies)
    advice = f"Use {describe(change)}. `ampdoctor tune` writes that as a recipe for `ampdoctor apply`."
    proof = Proof(None, None, timing.step_ms, change, describe(change), peak_mb=peak_mb)
    findings[0] = replace(findings[0], status="proven", proof=proof, advice=advice)
    record.verdict = f"{first} With {describe(change)} it fits, in {size(peak_mb)}."
    return Fitted(record, timing, peak_mb)
