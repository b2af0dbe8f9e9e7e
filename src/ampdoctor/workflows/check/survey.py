"""Measures what each dtype gains on this machine."""

import subprocess

import msgspec

from ampdoctor.diagnosis.rates import remember_rates
from ampdoctor.errors import BadInput
from ampdoctor.hardware.devices import Rates, supports
from ampdoctor.process.gpu import GpuWatch
from ampdoctor.process.target import Target, has_module
from ampdoctor.record.environment import Environment
from ampdoctor.record.machine import Rate
from ampdoctor.record.profile import HALF, Place
from ampdoctor.record.results import Finding, Note
from ampdoctor.record.run import Record
from ampdoctor.rules.speed import fallback_kernel, half_atomics
from ampdoctor.rules.wording import times
from ampdoctor.workflows.check.support import defect_notes, unsupported_dtypes

_TIMEOUT_S = 300
_SLOWER_THAN_FP32, _SLOWER_THAN_OTHER_HALF = 1.25, 2.0


class _Survey(msgspec.Struct):
    environment: Environment
    rates: list[Rate]
    gpu_uuid: str | None


def survey_machine(python: str) -> Record:
    command = [python, "-c", "from _ampdoctor.probe.torch.microbench import main; main()"]
    env = Target(command, []).environment("[]", {})
    try:
        with GpuWatch() as watch:
            result = subprocess.run(command, env=env, capture_output=True, timeout=_TIMEOUT_S, check=False)
        survey = msgspec.json.decode(result.stdout.rstrip().rpartition(b"\n")[2], type=_Survey)
    except subprocess.TimeoutExpired:
        raise BadInput(f"The measurements did not end within {_TIMEOUT_S} s. Check that the GPU is free.") from None
    except ValueError:
        if not has_module(python, "torch"):
            raise BadInput(
                f"{python} has no torch, which check needs. Choose another with --python, or pass a collect_env file. "
                "For JAX, Keras and MXNet, `ampdoctor run` measures the script itself."
            ) from None
        output = result.stderr.decode(errors="replace").strip()[-1500:]
        raise BadInput(f"torch failed in {python}:\n{output}\nRepair that installation first.") from None
    survey.environment.gpu = watch.state(survey.gpu_uuid)
    _remember(survey)
    return judge_rates(survey.environment, survey.rates)


def judge_rates(environment: Environment, rates: list[Rate]) -> Record:
    device = environment.device
    assert device is not None
    by_key = {(rate.operation, rate.dtype): rate.rate for rate in rates if rate.rate}
    gains = {key: rate / by_key[key[0], "fp32"] for key, rate in by_key.items() if (key[0], "fp32") in by_key}
    record = Record(command="check", environment=environment, rates=rates, notes=defect_notes(environment))
    # A measured gain overrules the table.
    record.findings = unsupported_dtypes(device, [dtype for dtype in HALF if gains.get(("matmul", dtype), 0) < 1.2])
    for (operation, dtype), gain in gains.items():
        if dtype not in HALF or supports(device, dtype) is False:
            continue
        other = "fp16" if dtype == "bf16" else "bf16"
        other_gain = gains.get((operation, other), 0.0)
        if gain < 1 / _SLOWER_THAN_FP32:
            record.findings.append(_anomaly(operation, dtype, 1 / gain, "fp32"))
        elif other_gain > _SLOWER_THAN_OTHER_HALF * gain:
            record.findings.append(_anomaly(operation, dtype, other_gain / gain, other))
    record.notes += [
        Note("failed", f"{rate.operation} fails in {rate.dtype}: {rate.error}") for rate in rates if rate.error
    ]
    if device.kind in ("rocm", "mps"):
        record.notes.append(Note("untried", f"ampdoctor has not been tried on {device.kind} hardware."))
    if device.kind == "cpu" and environment.gpu:
        record.notes.append(
            Note("unused-gpu", f"This torch cannot use the {environment.gpu.name}, so the CPU was measured.")
        )
    if environment.gpu and environment.gpu.other_processes:
        record.notes.append(Note("shared-gpu", "Another process used the GPU meanwhile, which lowers all rates."))
    parts = [_relation(dtype, gains.get(("matmul", dtype))) for dtype in ("bf16", "fp16")]
    record.verdict = f"On this {device.name or device.kind}, against strict fp32, {parts[0]} and {parts[1]}."
    return record


def _relation(dtype: str, gain: float | None) -> str:
    if gain is None:
        return f"{dtype} matmuls fail"
    return f"{dtype} matmuls are {times(gain)} faster" if gain >= 1 else f"{dtype} matmuls are {times(1 / gain)} slower"


def _anomaly(operation: str, dtype: str, ratio: float, than: str) -> Finding:
    return (half_atomics.RULE if operation == "scatter" else fallback_kernel.RULE).finding(
        f"{operation} is {times(ratio)} slower in {dtype} than in {than} here.",
        f"If your model leans on it, run that part in {than}. `ampdoctor run` shows whether it matters.",
        [Place(op=operation)],
    )


def _remember(survey: _Survey) -> None:
    found = {
        (rate.operation, rate.dtype): rate.rate / (1 if rate.unit == "TFLOP/s" else 1000)
        for rate in survey.rates
        if rate.rate
    }
    half = max(found.get(("matmul", dtype), 0.0) for dtype in HALF)
    if half and survey.environment.device and {("matmul", "fp32"), ("copy", "fp32")} <= found.keys():
        rates = Rates(found["matmul", "fp32"], found.get(("matmul", "tf32")), half, found["copy", "fp32"])
        remember_rates(rates, survey.environment.device, survey.environment)
