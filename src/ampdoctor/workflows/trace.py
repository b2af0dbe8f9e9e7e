"""Diagnoses profiles that the user already has."""

from pathlib import Path

from ampdoctor.diagnosis.judge import add_notes, judge
from ampdoctor.diagnosis.verdict import trace_verdict
from ampdoctor.errors import BadInput
from ampdoctor.record.profile import HALF
from ampdoctor.record.results import Note, Rank, TraceFile
from ampdoctor.record.run import Record
from ampdoctor.traces.ledger import straggler
from ampdoctor.traces.pairing import is_same_work
from ampdoctor.traces.readers import read_timeline, read_timelines, several_runs
from ampdoctor.traces.summary import summarise
from ampdoctor.traces.timeline import Timeline

MAX_RANK_FILES = 1024
_FAMILIES = {"mxnet": "MXNet", "xla": "TensorFlow or JAX"}


def diagnose_files(paths: list[Path]) -> Record:
    if len(paths) == 1 and not paths[0].is_dir():
        traces = _read_post(paths[0])
    else:
        traces = [_read_folder(path) if path.is_dir() else _read_file(path)[0] for path in paths]
    record = Record(command="trace", target=[str(path) for path in paths], traces=traces, ranks=traces[-1].ranks)
    record.notes = [Note("damaged", f"{trace.path}: {text}") for trace in traces for text in trace.warnings]
    if len(traces) == 2:
        record.notes += _comparability(*traces)
    judge(record)
    add_notes(record)
    record.verdict = trace_verdict(record)
    return record


def _read_post(path: Path) -> list[TraceFile]:
    """One profile, or a table in fp32 and one in half precision, in either order."""
    traces = [_summed_up(timeline, path) for timeline in read_timelines(path)]
    traces.sort(key=lambda trace: trace.profile.main_dtype() in HALF)
    is_pair = [trace.profile.main_dtype() in HALF for trace in traces] == [False, True]
    if len(traces) > 1 and not (is_pair and traces[0].profile.main_dtype()):
        raise several_runs(path, len(traces))
    return traces


def _read_file(path: Path) -> tuple[TraceFile, int | None]:
    timeline = read_timeline(path)
    return _summed_up(timeline, path), timeline.rank


def _summed_up(timeline: Timeline, path: Path) -> TraceFile:
    profile = summarise(timeline)
    step_ms, warnings = profile.step_ms if profile.steps else None, timeline.warnings
    if profile.unlisted_ms:
        remedy = "Print it with row_limit=-1" if timeline.format == "torch-table" else "Paste the whole summary"
        warnings.append(f"Its rows cover {profile.busy_ms / profile.step_ms:.0%} of the time. {remedy} to include all.")
    return TraceFile(timeline.kernel_count, timeline.kernel_time_us, step_ms, str(path), profile, warnings)


def _read_folder(folder: Path) -> TraceFile:
    paths = sorted(path for path in folder.rglob("*") if path.is_file() and not path.name.startswith("."))
    if len(paths) > MAX_RANK_FILES:
        raise BadInput(
            f"{folder} holds over {MAX_RANK_FILES} files, the limit. Pass a folder with one trace for each rank."
        )
    by_rank: dict[int, TraceFile] = {}
    warnings = []
    for path in paths:
        try:
            trace, rank = _read_file(path)
        except BadInput as error:
            warnings.append(f"Left out: {str(error).partition('. ')[0]}.")
            continue
        if rank in by_rank or (rank is None and by_rank and not trace.profile.ledger["communication"]):
            other = by_rank[rank] if rank is not None else next(iter(by_rank.values()))
            raise BadInput(
                f"{path} and {other.path} are not two ranks of one recording. Pass one of them, or both as "
                "BASELINE HALF."
            )
        by_rank[max(by_rank, default=-1) + 1 if rank is None else rank] = trace
    if not by_rank:
        raise BadInput(
            f"{folder} holds no profile that ampdoctor can read. {' '.join(warnings[:3])} Pass the trace's own file."
        )
    ranks, traces = list(by_rank), list(by_rank.values())
    chosen = traces[straggler([trace.profile for trace in traces])]
    return TraceFile(
        sum(trace.kernels for trace in traces),
        round(sum(trace.kernel_time_us for trace in traces), 3),
        chosen.step_ms,
        str(folder),
        chosen.profile,
        warnings[:5] + [text for trace in traces for text in trace.warnings],
        [
            Rank(rank, by_rank[rank].profile.step_ms, by_rank[rank].profile.ledger)
            for rank in sorted(ranks)
            if len(ranks) > 1
        ],
    )


def _comparability(baseline: TraceFile, half: TraceFile) -> list[Note]:
    first, second = baseline.profile, half.profile
    families = {
        _FAMILIES.get(profile.format, "PyTorch")
        for profile in (first, second)
        if profile.format in (*_FAMILIES, "kineto")
    }
    alone = "Pass two profiles of the same script, or diagnose each alone."
    if len(families) > 1:
        raise BadInput(f"These profiles hold different work: they are from {' and '.join(sorted(families))}. {alone}")
    if first.on_gpu != second.on_gpu:
        raise BadInput(f"These profiles hold different work: one ran on a GPU and the other on the CPU. {alone}")
    if "kernels" in first.missing:
        raise BadInput(f"{baseline.path} has kernel launches but no kernels, so it is no baseline. Record it again.")
    if not is_same_work(first, second):
        raise BadInput(f"{baseline.path} and {half.path} hold different work: their layers do not match. {alone}")
    notes = []
    if first.device and second.device and first.device.name != second.device.name:
        notes.append(
            Note("hardware", f"The profiles are from different devices: {first.device.name} and {second.device.name}.")
        )
    if first.main_dtype() in HALF and second.main_dtype() in ("fp32", "tf32"):
        notes.append(
            Note("order", "The first profile is in half precision and the second is not. The order is BASELINE HALF.")
        )
    return notes
