"""Every precision and remedy that a recipe can hold: the jobs that it suits, and how to see that it acts."""

import json
import random
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import torch
from generated import STEPS, Job, Plan, differences
from recipes import applied

EXACT, FP16, BF16 = 2e-5, 0.005, 0.05
NO_DROPOUT = {"dropout": 0.0}  # a GPU draws other masks in another dtype


def ran(name, *, shape=None, dtype=None):
    def matches(event):
        shapes, dtypes = (event.get("args", {}).get(key, [None]) for key in ("Input Dims", "Input type"))
        return name in event["name"] and (not shape or shape in shapes) and (not dtype or dtypes[0] == dtype)

    return lambda events: any(map(matches, events))


def never(happened):
    return lambda events: not happened(events)


def more_than(count, happened):
    return lambda events: sum(happened([event]) for event in events) > count


def _in_channels_last(events):
    return any(event["name"] == "aten::conv2d" and event["args"]["Input Strides"][0][1] == 1 for event in events)


@dataclass(frozen=True)
class Subject:
    acts: Callable  # is given the profiler's events of one step
    options: dict = field(default_factory=dict)
    jobs: dict = field(default_factory=dict)  # fields of the plan that it needs
    tolerance: float = EXACT
    setup: Callable = lambda: None  # the script's own first lines
    along: tuple = ()  # remedies without which it does nothing
    partners: tuple = ("channels-last", "fused-optimizer", "pad-linear", "loader-workers", "reshape-attention")


HALF_JOBS = {"autocast": True, **NO_DROPOUT}
STACKED = {"stacked": True}
REMEDIES = {
    "attention-backend": Subject(lambda _: not torch.backends.cuda.flash_sdp_enabled(), {"flash": False}),
    "channels-last": Subject(_in_channels_last),
    "checkpoint-blocks": Subject(
        more_than(
            2, lambda events: events[0]["name"] == "aten::batch_norm" and [4, 5] in events[0]["args"]["Input Dims"]
        ),
        jobs=STACKED,
        partners=("fused-optimizer", "chunked-loss"),
    ),
    "chunked-loss": Subject(more_than(1, ran("aten::addmm", shape=[11])), {"smallest_mb": 0, "chunks": 3}, STACKED),
    "compile": Subject(ran("CompiledFxGraph")),
    "cuda-graphs": Subject(ran("cudaGraphLaunch")),
    "cudnn": Subject(lambda _: torch.backends.cudnn.benchmark, {"benchmark": True}),
    "debug-off": Subject(lambda _: not torch.is_anomaly_enabled(), setup=lambda: torch.set_anomaly_enabled(True)),
    "fp32-modules": Subject(ran("aten::convolution", dtype="float"), {"modules": ["stem"]}, HALF_JOBS, BF16),
    "fp32-operators": Subject(ran("aten::gather", dtype="float"), {"operators": ["gather"]}, HALF_JOBS, BF16),
    "fused-loss": Subject(ran("_Logits"), along=("cuda-graphs",)),
    "fused-optimizer": Subject(lambda events: ran("_fused_adam")(events) or ran("_fused_sgd")(events)),
    "half-weights": Subject(
        never(ran("aten::_to_copy", shape=[8, 8])), jobs={"autocast": True}, partners=("cuda-graphs",)
    ),
    "loader-workers": Subject(never(ran("aten::stack")), {"workers": 2}),
    "no-cast-cache": Subject(
        more_than(2, ran("aten::_to_copy", shape=[9, 5])), jobs={"autocast": True, **STACKED}, tolerance=BF16
    ),
    "no-grad": Subject(ran("_Deferred"), jobs={"trains": False}, partners=("channels-last", "cuda-graphs")),
    "pad-linear": Subject(ran("aten::constant_pad_nd", shape=[15, 8])),
    "reshape-attention": Subject(ran("scaled_dot_product", shape=[1, 4, 16, 8])),
}
PRECISIONS = {
    "bf16": Subject(ran("aten::convolution", dtype="c10::BFloat16"), jobs=NO_DROPOUT, tolerance=BF16),
    "fp16": Subject(ran("aten::convolution", dtype="c10::Half"), jobs=NO_DROPOUT, tolerance=FP16),
    "fp32": Subject(
        ran("aten::convolution", dtype="float"), jobs={"weights": torch.bfloat16, **NO_DROPOUT}, tolerance=0.15
    ),
}
SUBJECTS = REMEDIES | PRECISIONS
# These act only under DDP.
ON_RANKS = {
    "compress-gradients": Subject(None, tolerance=BF16),
    "ddp-buckets": Subject(None, {"megabytes": 1e-5}),  # a bucket for each tensor; torch 2.11 refuses 0
}
# These need jobs of another kind, and have tests of their own.
TESTED_APART = (
    "fp8-linear",
    "half-activations",
    "liger",
    "no-trainer-waits",
    "pad-sequences",
    "prefetch-batches",
    "static-cache",
    "whole-step",
)


def under(names, device="cpu"):
    precision = next((name for name in names if name in PRECISIONS), "as-written")
    remedies = {name: (REMEDIES | ON_RANKS)[name].options for name in names if name not in PRECISIONS}
    return applied(precision, remedies, device) if names else applied(None, {}, device)


def is_acting(name, device, is_applied):
    subject, seen = SUBJECTS[name], []
    profiler = torch.profiler.profile(record_shapes=True)

    def each_step(step):
        if step == STEPS - 2:
            profiler.start()
        elif step == STEPS - 1:
            profiler.stop()
            with tempfile.NamedTemporaryFile(suffix=".json") as file:
                profiler.export_chrome_trace(file.name)
                seen.append(subject.acts(json.loads(Path(file.name).read_text())["traceEvents"]))

    with under([name] * is_applied + list(subject.along), device):
        subject.setup()
        Job(Plan(0, {}, device=device, **subject.jobs)).run(each_step)
    return bool(seen[0])


@dataclass
class Outcome:
    plan: Plan
    names: list
    worst: tuple  # the result that differs most, and by how much
    tolerance: float
    said: str

    @property
    def agrees(self):
        return self.worst[1] <= self.tolerance


def trial(name, seed, device="cpu", ranks=1, rank=0):
    """Runs one generated job as written, and under a recipe of the subject and some partners."""
    subject, draw = (SUBJECTS | ON_RANKS)[name], random.Random(seed)
    plan = Plan.drawn(seed, device=device, ranks=ranks, **subject.jobs)
    names = list(dict.fromkeys([name, *subject.along, *(other for other in subject.partners if draw.random() < 0.3)]))
    results = []
    for recipe in ([], names):
        with under(recipe, device) as said:
            results.append(Job(plan, rank).run())
    worst = max(differences(*results).items(), key=lambda pair: pair[1])
    return Outcome(plan, names, worst, subject.tolerance, said.getvalue())


def trials_on_two_ranks(cases, folder):
    """`cases` are pairs of a subject's name and a seed. Gives the outcomes of both ranks."""
    torch.multiprocessing.spawn(_rank_main, (cases, str(folder)), 2)
    return [outcome for rank in range(2) for outcome in torch.load(folder / f"{rank}.pt", weights_only=False)]


def _rank_main(rank, cases, folder):
    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    torch.save([trial(name, seed, ranks=2, rank=rank) for name, seed in cases], f"{folder}/{rank}.pt")
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
