"""Gates for CI."""

from ampdoctor.diagnosis.verdict import half_name
from ampdoctor.errors import BadInput, GateFailed
from ampdoctor.measure import stats
from ampdoctor.record.run import Record
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.rules.wording import ms

# Separate runs of one script differ by several per cent, which no interval inside a run shows.
REGRESSION = 1.10


def enforce(record: Record, fail_under: float | None, stored: Record | None) -> None:
    if fail_under is not None:
        _enforce_gain(record, fail_under)
    if stored is not None:
        enforce_no_regression(stored, record)


def _enforce_gain(record: Record, wanted: float) -> None:
    subject = record.variant(record.subject)
    comparison = subject.versus_fp32 if subject else None
    if subject is None or comparison is None:
        raise GateFailed("--fail-under: the gain could not be measured. See the variants' errors above.")
    if not subject.finite or any(finding.kind == "numbers" for finding in record.findings):
        raise GateFailed(f"--fail-under: {half_name(record)} gives wrong numbers, so its gain does not count.")
    if comparison.speedup < wanted:
        raise GateFailed(
            f"--fail-under: {half_name(record)} gains {comparison.speedup:.2f}x, under the {wanted:g}x required."
        )


def enforce_no_regression(stored: Record, record: Record) -> None:
    before, after = stored.variant(AS_WRITTEN), record.variant(AS_WRITTEN)
    if before is None or before.step_ms is None or not before.blocks:
        raise BadInput("The stored record has no timing of the script as written. Store one with `run --json`.")
    if after is None or after.step_ms is None or not after.blocks:
        raise GateFailed("The script as written could not be timed.")
    comparison = stats.compare(before.blocks, after.blocks, paired=False)
    if comparison.verdict == "slower" and 1 / comparison.speedup >= REGRESSION:
        raise GateFailed(
            f"Regression: a step takes {ms(after.step_ms)}, against {ms(before.step_ms)} in the stored record."
        )
