"""Explains why two records differ."""

from ampdoctor.diagnosis.judge import operator_changes
from ampdoctor.errors import BadInput
from ampdoctor.hardware.defects import matching_defects
from ampdoctor.measure import stats
from ampdoctor.record.environment import Environment
from ampdoctor.record.machine import Difference, SettingChange, VariantChange
from ampdoctor.record.profile import Profile
from ampdoctor.record.results import Comparison, Note
from ampdoctor.record.run import Record
from ampdoctor.record.setting import AS_WRITTEN
from ampdoctor.rules.wording import ms, times
from ampdoctor.traces.ledger import HOST, INPUT, ROWS, SYNC
from ampdoctor.traces.pairing import is_same_work

_KERNEL_ROWS = ("matmul", "convolution", "attention", "casts", "layout changes", "other kernels", "optimizer")
# The ledger rows that each difference can bear on, most specific first. A name matches by its beginning.
_BEARS_ON = [
    (("TORCH_CUDNN_SDPA", "flash_attention", "mem_efficient_attention", "cudnn_attention"), ("attention", HOST)),
    (("TORCH_CUDNN", "CUDNN", "MIOPEN", "cudnn_", "tf32_convolution"), ("convolution", "layout changes")),
    (("NVIDIA_TF32",), ("matmul", "convolution")),
    (("tf32_matmul", "TORCH_ALLOW_TF32", "CUBLAS", "TORCH_BLAS", "DISABLE_ADDMM"), ("matmul",)),
    (("CUDA_LAUNCH_BLOCKING", "anomaly_detection", "PYTORCH_NO_CUDA", "TORCHDYNAMO"), (HOST, SYNC, "other kernels")),
    (("OMP_", "MKL_", "ATEN_CPU", "ONEDNN", "DNNL", "deterministic_algorithms", "threads"), (*_KERNEL_ROWS, INPUT)),
    (("precision", "device"), _KERNEL_ROWS),
    (("loader workers",), (INPUT,)),
    (("cudnn",), ("convolution", "layout changes", "attention")),
    (("cublas", "cuda", "rocm"), ("matmul",)),
    (("framework", "cpu", "python", "lightning", "transformers", "accelerate"), (HOST, INPUT)),
    (("torch",), (*_KERNEL_ROWS, HOST)),
]
# Two traces, or two rates, are single samples with no interval.
_CLEAR_RATIO = 1.1


def compare_records(first: Record, second: Record, labels: tuple[str, str]) -> Record:
    if "compare" in (first.command, second.command):
        raise BadInput("A comparison cannot be compared again. Pass two records of run, tune, trace or check.")
    facts = [_facts(record) for record in (first, second)]
    changes = [
        SettingChange(name, facts[0].get(name), facts[1].get(name))
        for name in dict.fromkeys([*facts[0], *facts[1]])
        if facts[0].get(name) != facts[1].get(name)
    ]
    timings = _timings(first, second)
    record = Record(command="compare", target=list(labels), folder=second.folder, environment=second.environment)
    record.variants = second.variants
    before, after = _profile(first), _profile(second)
    ledger = {}
    if before and after:
        pairs = {row: (before.ledger.get(row, 0.0), after.ledger.get(row, 0.0)) for row in ROWS}
        ledger = {row: pair for row, pair in pairs.items() if max(pair) >= 0.005 * max(before.step_ms, after.step_ms)}
        record.operators = operator_changes(before, after)
    record.difference = Difference(labels, changes, timings, ledger)
    record.notes = _warnings(first, second, changes)
    record.verdict = _verdict(record, first, second)
    return record


def _profile(record: Record) -> Profile | None:
    written = record.variant(AS_WRITTEN)
    return written.profile if written else record.main_profile()


def _facts(record: Record) -> dict[str, str]:
    environment, script, profile = record.environment or Environment(), record.script, _profile(record)
    device = environment.device or (profile.device if profile else None)
    facts = {"device": device.name} if device and device.name else {}
    if environment.cpu:
        facts |= {"cpu": environment.cpu.name, "threads": str(environment.cpu.processors)}
    if environment.gpu:
        facts["driver"] = environment.gpu.driver
    if script:
        facts |= {"precision": script.half or "fp32", "framework": script.framework or "none"}
        facts |= {"loader workers": str(script.loader.workers)} if script.loader else {}
    settings = {name: "on" if value else "off" for name, value in environment.settings.items()}
    # A CUDA version says nothing about a run on the CPU.
    unused = ("cuda", "rocm") if device and device.kind == "cpu" else ()
    versions = {name: version for name, version in environment.versions.items() if name not in unused}
    return facts | versions | settings | environment.variables


def _timings(first: Record, second: Record) -> list[VariantChange]:
    found = []
    for name in (variant.name for variant in first.variants):
        before, after = first.variant(name), second.variant(name)
        if before and after and before.step_ms and after.step_ms and name in (AS_WRITTEN, before.name, after.name):
            comparison = stats.compare(before.blocks, after.blocks, paired=False)
            found.append(VariantChange(name, before.step_ms, after.step_ms, comparison))
    samples = []
    if first.traces and second.traces and bool(first.traces[-1].step_ms) == bool(second.traces[-1].step_ms):
        samples.append(("profile", first.traces[-1].profile.step_ms, second.traces[-1].profile.step_ms))
    rates = {(rate.operation, rate.dtype): rate.rate for rate in first.rates if rate.rate}
    for rate in second.rates:
        if rate.rate and rate.ms and (key := (rate.operation, rate.dtype)) in rates:
            samples.append((" ".join(key), rate.ms * rate.rate / rates[key], rate.ms))
    for name, before_ms, after_ms in sorted(samples, key=lambda each: min(each[1:]) / max(*each[1:], 1e-9)):
        ratio = before_ms / max(after_ms, 1e-9)
        comparison = Comparison("undecided", ratio, None)
        if not 1 / _CLEAR_RATIO < ratio < _CLEAR_RATIO and ratio:
            comparison.verdict = "faster" if ratio > 1 else "slower"
        found.append(VariantChange(name, before_ms, after_ms, comparison))
    return found


def _warnings(first: Record, second: Record, changes: list[SettingChange]) -> list[Note]:
    notes = []
    if any(change.name == "device" and change.first and change.second for change in changes):
        notes.append(Note("hardware", "The hardware differs, so no setting can be blamed with confidence."))
    before, after = _profile(first), _profile(second)
    sizes = {record.script.parameters for record in (first, second) if record.script}
    if len(sizes) > 1 or (before and after and not is_same_work(before, after, exactly=True)):
        notes.append(Note("work", "The work differs: the models or their input sizes are not the same."))
    defects = [
        {defect.name: defect for defect in matching_defects(record.environment, record.environment.device)}
        if record.environment
        else {}
        for record in (first, second)
    ]
    for side, ours, theirs in (("first", defects[0], defects[1]), ("second", defects[1], defects[0])):
        notes += [
            Note("known-defect", f"Only in the {side}: {ours[name].text}") for name in ours.keys() - theirs.keys()
        ]
    return notes


def _verdict(record: Record, first: Record, second: Record) -> str:
    difference = record.difference
    assert difference is not None
    if not difference.variants:
        return (
            "The records have no timing in common. Their environments differ in "
            f"{len(difference.environment)} place(s)."
        )
    main = difference.variants[0]
    speedup, verdict = main.comparison.speedup, main.comparison.verdict
    if verdict not in ("faster", "slower"):
        finding = "No difference" if verdict == "same" else "The difference is within the noise, so undecided"
        return f"{finding}: {ms(main.first_ms)} against {ms(main.second_ms)}."
    subject = "The second" if main.name in (AS_WRITTEN, "profile") else f"In the second, {main.name}"
    sentence = (
        f"{subject} is {times(max(speedup, 1 / speedup))} {verdict}: {ms(main.second_ms)} against {ms(main.first_ms)}."
    )
    if not difference.ledger:
        return sentence
    sign = 1 if verdict == "slower" else -1
    gaps = {row: sign * (after - before) for row, (before, after) in difference.ledger.items()}
    rows = [
        row
        for row in sorted(gaps, key=lambda row: -gaps[row])
        if gaps[row] > 0.25 * abs(main.second_ms - main.first_ms)
    ]
    if not rows:
        return f"{sentence} The difference is spread over the whole step."
    sentence += f" Most of the difference is in {' and '.join(rows[:2])}."
    if any(note.topic == "work" for note in record.notes):
        return f"{sentence} The two do different work."
    suspects = []
    for beginnings, bears_on in _BEARS_ON:
        for change in difference.environment:
            affected = [row for row in rows if row in bears_on]
            if change.explains is None and change.name.startswith(beginnings) and affected:
                change.explains = f"can affect {affected[0]}"
                suspects.append(change)
    # With other hardware, that is the first suspect whatever else differs.
    suspects.sort(key=lambda change: change.name not in ("device", "precision"))
    if not suspects:
        return f"{sentence} No recorded setting explains it."
    cause = suspects[0]
    return f"{sentence} Likeliest cause: {cause.name}, {cause.first or 'unset'} against {cause.second or 'unset'}."
