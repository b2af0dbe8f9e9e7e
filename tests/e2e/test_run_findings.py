"""Faults that show on a CPU, from script to finding and proof."""

import msgspec
import pytest
from conftest import GRADIENTS, MODEL, recent

from ampdoctor.frameworks import words_for
from ampdoctor.hardware.devices import supports
from ampdoctor.record.profile import Device
from ampdoctor.record.script import Script


def test_demo_blames_the_cpu_only_if_it_lacks_bf16(project):
    result = project.call("demo")
    if supports(Device("cpu", features=result.record["environment"]["device"]["features"]), "bf16"):
        assert "no-hardware-support" not in result.rules
    else:
        assert result.rules[0] == "no-hardware-support"
        assert result.finding("no-hardware-support")["proof"]["speedup"] > 1


@pytest.mark.parametrize("start_method", [pytest.param("fork"), "spawn"])
def test_slow_dataset(project, start_method):
    result = project.run(
        GRADIENTS,
        f"""
        import time
        class Samples(torch.utils.data.Dataset):
            def __len__(self): return 10**6
            def __getitem__(self, index):
                time.sleep(0.002)
                return x[0]
        if __name__ == "__main__":
            torch.multiprocessing.set_start_method("{start_method}")
            for x in torch.utils.data.DataLoader(Samples(), 16, num_workers={int(start_method == "spawn")}):
                train()
        """,
        options=["--budget", "4"] if start_method == "fork" else ["--budget", "3", "--no-prove"],
    )
    assert result.rules[0] == "input-bound"
    assert result.finding("input-bound")["where"][0]["line"] == 20


@pytest.mark.parametrize("loop", ["for x in batches(): train()", "while True: x = pool.apply(load, [0]); train()"])
def test_slow_generator_or_library_call(project, loop):
    result = project.run(
        GRADIENTS,
        f"""
        import time
        from multiprocessing.pool import ThreadPool
        pool = ThreadPool(1)
        def load(_):
            time.sleep(0.03)
            return torch.randn(16, 32)
        def batches():
            while True: yield load(0)
        {loop}
        """,
    )
    assert result.rules[0] == "input-bound"


@pytest.mark.parametrize(
    "store",
    [
        "q = Queue(); Thread(target=lambda: [q.put(load(i)) for i in count()], daemon=True).start(); take = q.get",
        "take = futures.ThreadPoolExecutor(1).map(load, range(9000)).__next__",
        "threads = pool.ThreadPool(1); take = threads.imap(load, range(9000)).__next__",
    ],
    ids=["queue", "executor", "pool"],
)
def test_a_store_that_filled_during_a_pause_does_not_hide_the_wait_for_it(project, store):
    result = project.run(
        MODEL,
        f"""
        import functools, time; from itertools import count; from queue import Queue; from threading import Thread
        from concurrent import futures; from multiprocessing import pool
        def load(_):
            return time.sleep(0.02) or x
        {store}
        pause = functools.cache(lambda _: time.sleep(1))  # as a dtype's first kernels may
        while True: torch.autograd.grad((y := model(take())).sum(), model[0].weight), pause(y.dtype)
        """,
    )
    assert min(result.variant(name)["step_ms"] for name in ("fp32", "bf16")) > 15
    assert (result.rules[0], result.finding("input-bound")["where"][0]["line"]) == ("input-bound", 13)
    assert "inference" not in result.out


def test_slow_logging_is_called_neither_input_nor_small_operators(project):
    # The line that waits runs operators too. The profiler's first mark is slow, as it is with a cold disk.
    loop = """
        import time
        while True:
            train()
            [x.sum() for _ in range(50)], time.sleep(0.01)
        """
    slow_first_mark = """
        from torch.autograd.profiler import record_function
        def enter_slowly(mark, enter=record_function.__enter__):
            record_function.__enter__ = enter
            return enter(mark), __import__("time").sleep(0.3)
        record_function.__enter__ = enter_slowly"""
    result = project.run(GRADIENTS, slow_first_mark, loop)
    assert not {"input-bound", "launch-bound"} & set(result.rules)
    assert "train.py:20" in next(note["text"] for note in result.record["notes"] if note["topic"] == "unexplained")


@pytest.mark.parametrize("call", ["decode(model(x))", "Head(512, 512).forward(wide); model(x)"])
def test_slow_work_on_the_models_side_is_not_called_input(project, call):
    result = project.run(
        MODEL,
        f"""
        import time
        wide = torch.ones(2, 512)
        def decode(scores):
            time.sleep(0.03)
            return scores.argmax(1)
        class Head(nn.Linear):
            def forward(self, x):
                time.sleep(0.03)
                return super().forward(x)
        with torch.no_grad():
            while True: {call}
        """,
    )
    assert "input-bound" not in result.rules
    assert result.variant("fp32")["profile"]["ledger"]["waiting for input"] < 3


def test_tiny_operators_are_not_memory_bound(project):
    result = project.run(
        MODEL, "while True:\n    out = model(x[:1])\n    for _ in range(100): out = out.softmax(1).log().clamp(-9, 9)"
    )
    assert result.rules[0] == "launch-bound"
    assert "memory-bound" not in result.rules


@recent
def test_overflow_names_the_first_module(project):
    result = project.run(
        MODEL,
        """
        model[2].weight.data *= 1e6
        optimizer, scaler = torch.optim.SGD(model.parameters(), lr=0), torch.amp.GradScaler("cpu")
        while True:
            with torch.autocast("cpu", torch.float16):
                loss = model(x).float().mean()
            scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
        """,
    )
    assert result.rules[0] == "overflow"
    assert result.finding("overflow")["where"][0]["module"] == "2"


def test_kept_graphs(project):
    result = project.run(
        """
        import time, torch
        model = torch.nn.Sequential(torch.nn.Linear(1, 64), torch.nn.Tanh(), torch.nn.AdaptiveAvgPool1d(1))
        scores = []
        while True:
            out = model(torch.ones(20_000, 1))
            scores.append(out.mean())
            time.sleep(0.02)
        """
    )
    assert result.rules[0] == "memory-growth"
    assert result.finding("memory-growth")["where"][0]["line"] == 7
    assert "no_grad" in result.finding("memory-growth")["advice"]


@pytest.mark.parametrize(
    ("setup", "loop", "advice"),
    [
        ("", "out = model(x)\n    with torch.autocast('cpu'): out.sum()", "outside your autocast"),
        ("", "with torch.autocast('cuda'): model(x)", 'is for "cuda", and the model is on "cpu"'),
        pytest.param(
            "model, x = model.double(), x.double()",
            "with torch.autocast('cpu'): model(x)",
            "fp64",
        ),
    ],
)
def test_not_applied(project, setup, loop, advice):
    result = project.run(MODEL, f"{setup}\nwhile True:\n    {loop}\n")
    assert advice in result.finding("not-applied")["advice"]
    assert result.variant("bf16")["ran_in"] == "bf16"


def test_anomaly_detection_is_proven(project):
    result = project.run(
        GRADIENTS, "torch.autograd.set_detect_anomaly(True)\nwhile True: train()", options=["--budget", "12"]
    )
    assert result.rules[0] == "debug-mode"
    assert result.finding("debug-mode")["status"] == "proven"


LIGHTNING_CLIPS = """
import lightning, torch
class Net(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Linear(4, 1)
    def training_step(self, batch): return self.net(batch).float().square().mean()
    def configure_optimizers(self): return torch.optim.AdamW(self.parameters())
trainer = lightning.Trainer(max_steps=10**6, precision="bf16-mixed", gradient_clip_val=1.0, logger=False)
trainer.fit(Net(), torch.utils.data.DataLoader(torch.randn(10**5, 4), 2))
"""
OWN_GENERATOR = """
import random, time, torch
class Slow(torch.utils.data.Dataset):
    chance = random.Random(0)
    def __len__(self): return 10**6
    def __getitem__(self, index): return time.sleep(0.01) or torch.full((4,), self.chance.random())
model = torch.nn.Linear(4, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
for x in torch.utils.data.DataLoader(Slow(), 2):
    model(x).square().mean().backward()
    optimizer.step()
"""


@recent
def test_advice_obeys_the_remedies_preconditions(project):
    result = project.run(OWN_GENERATOR)
    assert "More workers are not safe" in result.finding("input-bound")["advice"]
    assert "gives NaN" in result.record["script"]["edit_obstacles"]["fused-optimizer"]


@recent
def test_a_fused_optimizer_is_not_advised_where_lightning_would_refuse_it(project):
    script = msgspec.convert(project.run(LIGHTNING_CLIPS).record["script"], Script)
    assert "gradient_clip_val" in script.edit_obstacles["fused-optimizer"]
    assert words_for("torch", script).can_fuse_update
    assert "fused=True" not in words_for("torch", script).fused_optimizer()
