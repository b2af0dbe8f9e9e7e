"""What `run` and `tune` prove on ordinary scripts, and in which words they say it."""

import json
import subprocess

import pytest
from conftest import GRADIENTS, QUICK, recent

ATTENTION = """
    import torch
    from torch import nn

    class Attention(nn.Module):
        def __init__(self):
            super().__init__()
            self.qkv = nn.Linear(16, 48)
            self.register_buffer("future", torch.ones(1024, 1024).triu(1).bool())

        def forward(self, x):
            q, k, v = self.qkv(x).unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
            scores = q @ k.transpose(-2, -1) / 8 ** 0.5
            weights = scores.masked_fill(self.future, float("-inf")).softmax(-1)
            return weights @ v

    torch.manual_seed(0)
    model, x = Attention(), torch.randn(2, 1024, 16)
    for _ in range(10**6):
        with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
            model(x)
"""
SLOW_LOADER = """
    import argparse, time, torch

    class Samples(torch.utils.data.Dataset):
        def __len__(self): return 10**5
        def __getitem__(self, index):
            time.sleep(0.005)
            return torch.ones(8)

    parser = argparse.ArgumentParser()
    parser.add_argument("-j", "--loader-workers", type=int, default=0)
    parser.add_argument("--token", default="a secret")
    args, model = parser.parse_args(), torch.nn.Linear(8, 8)
    loader = torch.utils.data.DataLoader(Samples(), batch_size=4, num_workers=args.loader_workers)
    for batch in loader:
        model(batch).sum().backward()
"""


@recent
def test_hand_written_attention_is_proven_on_a_copy_and_goes_into_the_diff(project):
    path = project.write(ATTENTION)
    source = path.read_text()
    result = project.call("tune", "--budget", 9, "--patch", "p.diff", "train.py")
    finding = result.finding("unfused-attention")
    assert finding["status"] == "proven" and finding["proof"]["check"]["passed"]
    assert "+        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True" in result.out
    assert path.read_text() == source
    subprocess.run(["git", "apply", "p.diff"], cwd=project.folder, check=True)
    assert "softmax" not in path.read_text()


def test_more_workers_are_tried_and_advised_through_the_scripts_own_flag(project):
    result = project.run(SLOW_LOADER, options=("--budget", "8"))
    finding = result.finding("input-bound")
    assert finding["advice"] == "Pass --loader-workers 8."
    assert finding["proof"]["change"] == {"args": ["--loader-workers", "8"]} and finding["proof"]["speedup"] > 2
    assert result.record["script"]["job_steps"] == 25_000
    assert "a secret" not in json.dumps(result.record)


@recent
def test_variants_get_the_same_batches_and_a_new_shapes_cost_is_kept_apart(project):
    script = """
        import random, time, torch

        class Planned(torch.nn.Linear):
            seen = set()
            def forward(self, x):
                key = len(x), torch.is_autocast_cpu_enabled() and torch.get_autocast_cpu_dtype()
                time.sleep(len(x) / 50_000 + (0.02 if key[1] and key not in self.seen else 0))
                self.seen.add(key)
                return super().forward(x)

        model = Planned(4, 4)
        for step in range(20_000):
            with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
                model(torch.ones(random.randint(1, 200), 4))
    """
    result = project.run(script, options=("--budget", "8", "--no-prove"))
    half, shapes = result.variant("bf16"), result.variant("bf16")["new_shapes"]
    assert 10 < shapes["each_ms"] < 40 and 80 < shapes["expected"] < 600 and shapes["steps"] == 20_000
    assert 0.6 < half["versus_fp32"]["speedup"] < 1.1
    variants = [result.variant(name) for name in ("fp32", "fp16", "bf16")]
    batches = [
        {str(op["shapes"]) for op in each["profile"]["operators"] if op["kind"] == "matmul"} for each in variants
    ]
    assert batches[0] == batches[2] >= batches[1] != set()
    assert len({each["memory"]["rows"]["data and other"] for each in variants}) == 1


def test_batches_that_cannot_be_repeated_have_each_new_shape_counted_once(project):
    script = """
        import time, torch
        model = torch.nn.Linear(4, 4)
        for rows in range(1, 20_000):
            with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
                model(torch.ones(rows, 4)), time.sleep(0.02)
    """
    blocks = project.run(script, options=("--budget", "2", "--no-prove")).variant("bf16")["blocks"]
    assert blocks and [block["new_shapes"] for block in blocks] == [block["steps"] for block in blocks]


def test_rollouts_count_as_time_outside_the_step(project):
    loop = """
        import time
        for _ in range(10**5):
            with torch.no_grad():
                for _ in range(3):
                    model(x), time.sleep(0.02)
            for _ in range(6):
                train()
    """
    result = project.run(GRADIENTS, loop, options=("--budget", "4", "--no-prove"))
    assert 10 <= result.record["script"]["outside_ms"] < 20
    assert "of the job's time lies outside the step" in result.out


@pytest.mark.parametrize("every", [350, 10**5])
def test_sampling_that_was_seen_only_at_the_start_is_waited_for_or_noted(project, every):
    loop = f"""
        import time
        for step in range(10**5):
            train(), time.sleep(0.02)
            for _ in range(100 if step % {every} == 0 else 0):
                with torch.no_grad():
                    model(x), time.sleep(0.01)
    """
    result = project.run(GRADIENTS, loop, options=("--budget", "30" if every == 350 else "1", "--no-prove"))
    if every == 350:
        assert 2.5 < result.record["script"]["outside_ms"] < 6
    assert ("outside" in [note["topic"] for note in result.record["notes"]]) == (every != 350)


@recent
def test_a_single_call_of_generate_is_repeated_and_given_in_tokens(project):
    script = """
        import torch
        from transformers import AutoModelForCausalLM, GPT2Config
        config = GPT2Config(vocab_size=64, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
        model.generate(torch.ones(2, 4, dtype=torch.long), max_new_tokens=6, min_new_tokens=6, pad_token_id=0)
    """
    result = project.run(script)
    assert result.record["script"]["tokens"] == 12 and result.variant("fp32")["step_ms"]
    assert result.record["script"]["origins"]["precision"][0]["name"] == "from_config(dtype="
    assert "tokens/s" in result.out


def test_an_optimizers_own_half_precision_is_not_the_models(project):
    script = """
        import torch

        class Orthogonal(torch.optim.Optimizer):
            def step(self):
                square = torch.ones(256, 256, dtype=torch.bfloat16)
                square @ square

        model = torch.nn.Linear(8, 8)
        optimizer = Orthogonal(model.parameters(), {})
        while True:
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
    """
    assert project.run(script).variant("as-written")["same_as"] == "fp32"


def test_a_notebook_runs_as_it_is_and_is_reported_by_cell(project):
    cells = ["%matplotlib inline\n!touch made", GRADIENTS, "%%time\nfor _ in range(10**7):\n    train()"]
    project.write(json.dumps({"cells": [{"cell_type": "code", "source": cell} for cell in cells]}), name="a b.ipynb")
    result = project.call("run", *QUICK, "a b.ipynb")
    assert result.variant("as-written")["same_as"] == "bf16"
    assert "a b.ipynb, code cell 2, line 8" in " ".join(result.out.split())


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("inside", "after", "summary"),
    [
        ("if torch.isinf(x).any():\n            x = x.clamp(-6e4, 6e4)", "", "clamping"),
        ("pass", "total += y.mean().item()", "values read"),
    ],
)
def test_a_wait_for_the_gpu_is_cured_by_an_edit(project, inside, after, summary):
    size = 4096 if after else 64
    script = f"""import time, torch
class Layer(torch.nn.Linear):
    def forward(self, x):
        {inside}
        return super().forward(x)
model = torch.nn.Sequential(*[Layer({size}, {size}) for _ in range(12)]).cuda().half().requires_grad_(False)
x, total = torch.randn({size}, {size}, device="cuda").half(), 0.0
for _ in range(10**6):
    y = model(x)
    {after}
    time.sleep({0.001 if after else 0})
"""
    assert project.run(script, options=()).finding("host-sync")["proof"]["summary"].startswith(summary)


def test_a_replayed_batch_lets_validation_end(project):
    loop = """
        import time
        class Samples(torch.utils.data.Dataset):
            reads = 0  # which workers would not share
            def __len__(self): return 5
            def __getitem__(self, index):
                self.reads += 1
                time.sleep(0.01)
                return x[index]
        loader, held_out = torch.utils.data.DataLoader(Samples()), torch.utils.data.DataLoader(x, batch_size=8)
        steps = 0
        while True:
            for batch in loader:
                with torch.autocast("cpu", torch.bfloat16):
                    model(batch).sum().backward()
                if (steps := steps + 1) % 7 == 0:
                    with torch.no_grad():
                        assert len([model(batch) for batch, _ in zip(held_out, range(9))]) == 2
    """
    assert project.run(GRADIENTS, loop, options=("--budget", "3")).finding("input-bound")["bound"] > 3
