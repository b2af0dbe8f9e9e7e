"""The rules on traces recorded on an H100. benchmarks/ holds each case's script and its answer."""

import dataclasses
import random
import tomllib
from functools import cache
from itertools import pairwise

import pytest
from conftest import DATA, ROOT
from msgspec.structs import replace

from ampdoctor.diagnosis.judge import evidence_of, judge
from ampdoctor.errors import BadInput
from ampdoctor.record.results import Block, Comparison, Variant
from ampdoctor.record.run import load
from ampdoctor.rules import RULES
from ampdoctor.traces.ledger import scaled_to
from ampdoctor.workflows.trace import diagnose_files

ANSWERS = {
    name: answer
    for path in (ROOT / "benchmarks").glob("*/answers.toml")
    for name, answer in tomllib.loads(path.read_text()).items()
}


def recorded(form):
    return sorted(path.name.partition(".")[0] for path in (DATA / "h100").glob(f"*.{form}.json.gz"))


@cache
def diagnosis(name, *forms):
    return diagnose_files([DATA / "h100" / f"{name}.{form}.json.gz" for form in forms])


def rules(record):
    return [finding.rule for finding in record.findings]


@pytest.mark.parametrize("forms", [("fp32", "half"), ("half",)])
@pytest.mark.parametrize("name", recorded("half"))
def test_the_first_finding_is_the_fault(name, forms):
    record, wanted = diagnosis(name, *forms), ANSWERS[name]["first"]
    assert rules(record)[0] in wanted if wanted else rules(record) == []
    profile = record.traces[-1].profile
    assert sum(finding.cost_ms for finding in record.findings) <= profile.step_ms
    assert sum(profile.ledger.values()) == pytest.approx(profile.step_ms)


@pytest.mark.parametrize("name", [name for name in recorded("mended") if not ANSWERS[name].get("partly")])
def test_a_mended_fault_is_gone(name):
    forms = ["mended"] if ANSWERS[name].get("resized") else ["fp32", "mended"]
    assert not set(rules(diagnosis(name, *forms))) & set(ANSWERS[name]["first"])


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("small_gpt", "Make that size 50304"),
        ("conv_bf16", "im2col"),
        ("speech_convs", "Use fp16"),
        ("graph_messages", "backward pass of gather"),
        ("upsampling_in_half", "Run interpolate in fp32"),
        ("three_dimensional_sdpa", "3 dimensions"),
        ("scaler_waits", "GradScaler"),
        ("gradient_norms", ".item()"),
        ("double_weights", "fp64"),
        ("autotuned_crops", "cudnn.benchmark"),
        ("utterances", "enable_cudnn_sdp(False)"),
        ("frozen_backbone", "weights that never change"),
        ("blocking_launches", "CUDA_LAUNCH_BLOCKING"),
        ("shared_keys", "Expand k and v"),
        ("odd_head_size", "head size of 40"),
        ("encoder_fast_path", "Take autocast out"),
        ("compiled_for_each_length", "dynamic=True"),
    ],
)
def test_the_advice_is_specific(name, words):
    first = diagnosis(name, "fp32", "half").findings[0]
    assert words in first.summary + first.advice


@pytest.mark.parametrize(
    ("name", "symptom"),
    [
        ("attention_by_hand", "misaligned-shape"),
        ("attention_by_hand", "cast-overhead"),
        ("conv_bf16", "misaligned-shape"),
        ("compiled_for_each_length", "input-bound"),
    ],
)
def test_symptoms_are_not_listed(name, symptom):
    assert symptom not in rules(diagnosis(name, "fp32", "half"))


def test_a_pair_names_both_kernels():
    changes = diagnosis("conv_bf16", "fp32", "half").operators
    convolution = next(change for change in changes if change.kind == "convolution")
    assert convolution.kernel == "im2col_kernel"
    assert "tf32" in convolution.baseline_kernel


def test_the_tf32_note_follows_the_baselines_kernels():
    assert "tf32-baseline" in [note.topic for note in diagnosis("small_gpt", "fp32", "half").notes]
    assert "tf32-baseline" not in [note.topic for note in diagnosis("wide_mlp", "fp32", "half").notes]


@pytest.mark.parametrize("name", ["wide_mlp", "small_gpt", "resnet50_fp32", "speech_convs", "wide_decoder"])
def test_the_ceiling_bounds_what_was_reached(name):
    best = diagnosis(name, "fp32", "mended" if name != "wide_mlp" else "half")
    reached = best.traces[0].profile.busy_ms / best.traces[1].profile.busy_ms
    assert reached <= best.ceiling.speedup < 5 * reached


@pytest.mark.parametrize(
    ("verdict", "speedup", "stands"), [("faster", 1.1, True), ("undecided", 7, True), ("faster", 7, False)]
)
def test_a_ceiling_that_was_beaten_is_not_stated(verdict, speedup, stands):
    record = load(DATA / "records" / "conv_bf16.json")
    record.variant("fp16").versus_fp32 = Comparison(verdict, speedup, None)
    judge(record)
    assert (record.ceiling is not None) == stands


def test_synchronisation_is_priced_at_the_unprofiled_pace():
    # Without the profiler this step takes 11.54 ms, and 10.07 ms once it no longer synchronises.
    profile = diagnosis("gradient_norms", "half").traces[0].profile
    assert scaled_to(profile, 11.54, 0).ledger["synchronisation"] == pytest.approx(1.47, abs=0.6)


@pytest.mark.parametrize(("leak_mb", "expected"), [(0, 0), (600, 300)])
def test_batches_of_varying_size_are_no_leak_and_hide_none(leak_mb, expected):
    evidence, draw, alarms = evidence_of(load(DATA / "records/conv_bf16.json")), random.Random(0), 0
    variants = list({id(variant): variant for variant in evidence.variants.values()}.values())
    for _ in range(300):
        changes = pairwise(iter(lambda: draw.uniform(150, 600), None))
        for variant in variants:
            variant.blocks = []
        for number, variant in ((number, variant) for number in range(3) for variant in variants):
            before, after = next(changes)
            variant.blocks.append(Block(1, number, 1, 900.0, growth_mb=after - before + leak_mb))
        alarms += RULES["memory-growth"].check(evidence) is not None
    assert alarms == expected


def beside_other_half(name, speedup=1.0):
    """The evidence of a live run whose other half precision ran the same kernels, at this speed."""
    evidence = evidence_of(diagnosis(name, "fp32", "half"))
    evidence = dataclasses.replace(evidence, profile=scaled_to(evidence.profile, evidence.profile.busy_ms, 0))
    operators = [replace(op, dtype=evidence.other_half, ms=op.ms / speedup) for op in evidence.profile.operators]
    other = Variant(evidence.other_half, profile=replace(evidence.profile, operators=operators))
    evidence.variants[other.name] = other
    return evidence


def test_cudnn_switched_off_is_found_though_no_precision_does_better():
    evidence = beside_other_half("volumes_without_cudnn")
    assert RULES["fallback-kernel"].check(evidence) is None
    evidence.environment.settings["cudnn_enabled"] = False
    assert "cudnn.enabled = True" in RULES["fallback-kernel"].check(evidence).finding.advice


@pytest.mark.parametrize(("speedup", "advised"), [(1.0, False), (2.0, True)])
def test_the_other_half_precision_is_advised_only_where_it_may_gain(speedup, advised):
    evidence = beside_other_half("conv_bf16", speedup=speedup)
    finding = RULES["fallback-kernel"].check(evidence).finding
    assert ("fp16" in finding.advice) == advised


def test_an_operator_that_stayed_in_half_is_no_reference():
    evidence = evidence_of(diagnosis("upsampling_in_half", "half"))
    assert RULES["half-atomics"].check(dataclasses.replace(evidence, baseline=evidence.profile)) is not None


def test_different_work_is_refused():
    with pytest.raises(BadInput, match="different work"):
        diagnose_files([DATA / "h100/small_gpt.fp32.json.gz", DATA / "h100/wide_mlp.half.json.gz"])


@pytest.mark.parametrize("name", ["small_gpt", "odd_head_size", "wide_decoder"])
def test_a_trace_after_the_remedy_compares_with_the_one_before(name):
    before, after = (DATA / "h100" / f"{name}.{form}.json.gz" for form in ("half", "mended"))
    assert "faster than the baseline" in diagnose_files([before, after]).verdict
