"""Loops of many shapes, in real subprocesses."""

import pytest
from conftest import GRADIENTS, IS_RECENT, MODEL, TRAINING, recent


def calls_per_step(result, name, variant="fp32"):
    operators = result.variant(variant)["profile"]["operators"]
    return sum(operator["calls"] for operator in operators if operator["name"] == name)


def assert_switched(result, *names):
    for name in names or ("fp32", "bf16", *["fp16"] * IS_RECENT):
        assert result.variant(name).get("ran_in") == name, result.out


def test_training_under_autocast(project):
    result = project.run(TRAINING, "for _ in range(10**7): train()")
    assert [variant["name"] for variant in result.record["variants"]] == [
        "as-written",
        "fp32",
        "ieee",
        "tf32",
        "fp16",
        "bf16",
    ]
    assert result.variant("as-written")["same_as"] == "bf16"
    assert result.variant("tf32") == {"name": "tf32", "error": "this device has no TF32", "unsupported": True}
    assert_switched(result)
    bf16 = result.variant("bf16")
    assert bf16["interval_ms"][0] <= bf16["step_ms"] <= bf16["interval_ms"][1]
    assert bf16["peak_memory_mb"] > 0
    assert sum(bf16["profile"]["ledger"].values()) == pytest.approx(bf16["step_ms"])
    backward = [op for op in bf16["profile"]["operators"] if op["name"] == "aten::mm" and op.get("backward")]
    assert {(op["module"], op["file"], op["line"]) for op in backward} == {
        (path, str(project.folder / "train.py"), 10) for path in "02"
    }
    assert not IS_RECENT or calls_per_step(result, "aten::_foreach_norm", "fp16") > 0  # the added loss scale
    assert calls_per_step(result, "aten::_foreach_norm", "bf16") == 0
    assert result.out.splitlines()[0] == result.record["verdict"]
    assert result.out.startswith(project.call("report").out)


@recent
def test_accumulation_with_validation_and_a_scaler(project):
    result = project.run(
        MODEL,
        """
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu")
        def validate():
            with torch.no_grad():
                for _ in range(30): model(x)
        validate()
        for step in range(10**7):
            with torch.autocast("cpu", torch.float16):
                loss = nn.functional.cross_entropy(model(x), y)
            scaler.scale(loss).backward()
            if step % 4 == 3:
                scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
        """,
    )
    assert result.variant("as-written")["same_as"] == "fp16"
    assert calls_per_step(result, "aten::addmm") == 8
    assert calls_per_step(result, "aten::_amp_update_scale_") == 0
    assert_switched(result)


def test_a_profile_that_meets_a_validation_pass_is_taken_again(project):
    result = project.run(
        GRADIENTS,
        """
        profiles, was_on = 0, False
        while True:
            train()
            is_on = torch.autograd._profiler_enabled()
            profiles += is_on and not was_on
            if is_on and profiles % 2:
                with torch.no_grad():
                    for _ in range(30): model(x)
            was_on = is_on
        """,
    )
    assert calls_per_step(result, "aten::addmm") == 2
    assert not list(project.home.rglob("trace.*"))


def test_two_optimizers_in_plain_fp32(project):
    result = project.run(
        """
        import torch
        from torch import nn
        maker, critic, judge = nn.Linear(8, 16), nn.Sequential(nn.Linear(16, 1), nn.Sigmoid()), nn.BCELoss()
        first, second = (torch.optim.Adam(each.parameters()) for each in (critic, maker))
        while True:
            for _ in range(3):
                first.zero_grad()
                judge(critic(maker(torch.randn(4, 8)).detach()), torch.zeros(4, 1)).backward()
                first.step()
            second.zero_grad()
            judge(critic(maker(torch.randn(4, 8))), torch.ones(4, 1)).backward()
            second.step()
        """
    )
    assert result.record["subject"] == "bf16"
    assert calls_per_step(result, "aten::addmm") == 8
    assert_switched(result)


@pytest.mark.parametrize("cast", [pytest.param("half()"), "to(torch.bfloat16)"])
@recent
def test_cast_weights(project, cast):
    result = project.run(
        MODEL,
        f"""
        model = model.{cast}
        optimizer, target = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9), torch.zeros(16, 4).{cast}
        while True:
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x.{cast}), target).backward()
            optimizer.step()
        """,
    )
    assert_switched(result)


@recent
def test_a_step_that_mostly_stays_in_the_scripts_dtype_does_not_pass_for_fp32(project):
    result = project.run(
        """
        import torch
        model, x = torch.nn.Linear(4, 4).bfloat16(), torch.ones(2, 4, 8, 4).bfloat16()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        while True:
            torch.nn.functional.interpolate(model(x), scale_factor=48, mode="bilinear").mean().backward()
            optimizer.step()
        """
    )
    assert result.variant("fp32")["error"] == "could not be switched: its operators ran in bf16"
    assert "fp32 could not be measured" in result.record["verdict"]
    assert "unexplained" not in result.record["verdict"]


def test_inference_inside_one_long_autocast_block(project):
    result = project.run(
        MODEL,
        """
        with torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
            while True: model(x)
        """,
    )
    assert not result.record["script"].get("trains")
    assert_switched(result)


def test_a_script_of_five_steps(project):
    result = project.run(GRADIENTS, "for _ in range(5): train()")
    assert_switched(result)


@pytest.mark.parametrize("phases", ["False, False, True", "False, True, False"])
def test_a_cold_phase_inside_the_scripts_timer(project, phases):
    result = project.run(
        """
        import time, torch
        from torch import nn
        class Lazy(nn.Linear):
            seen = set()
            def forward(self, x):
                out = super().forward(x)
                time.sleep(0.002 if out.dtype in self.seen else 0.5)
                self.seen.add(out.dtype)
                return out
        def bench(amp):
            model = Lazy(8, 8)
            begin = time.time()
            for _ in range(20):
                with torch.autocast("cpu", enabled=amp):
                    loss = model(torch.ones(2, 8)).sum()
                loss.backward()
            print(time.time() - begin)
        """,
        f"for amp in {phases}: bench(amp)",
        options=["--budget", "3", "--no-prove"],
    )
    assert result.rules[0] == "missing-warmup"
    assert "cold bf16 steps" in result.finding("missing-warmup")["summary"]
    assert [place["line"] for place in result.finding("missing-warmup")["where"]] == [13, 18]
    assert result.variant("as-written")["same_as"] == "bf16"


def test_a_loop_without_modules_needs_a_mark(project):
    loop = "import torch, ampdoctor\nx = torch.randn(32, 32)\nfor _ in range({}):\n    {}\n    x @ x\n"
    assert "ampdoctor.step()" in project.run(loop.format(100, "pass"), code=2).err
    assert_switched(project.run(loop.format(10**8, "ampdoctor.step()")))


def test_a_profiler_of_the_scripts_own_is_noted(project):
    result = project.run(MODEL, "with torch.autograd.profiler.profile():\n    while True: model(x)")
    assert "own-profiler" in [note["topic"] for note in result.record["notes"]]


def test_a_framework_that_runs_from_a_checkout_is_not_the_users_code(project):
    project.write("def fit(model, x):\n    while True: model(x)", name="accelerate/__init__.py")
    result = project.run(MODEL, "import accelerate\naccelerate.fit(model, x)")
    assert result.record["script"]["site"] == [str(project.folder / "train.py"), 7]


@recent
def test_a_variant_that_crashes_costs_only_itself(project):
    result = project.run(
        """
        import torch
        class Picky(torch.nn.Linear):
            def forward(self, x):
                out = super().forward(x)
                if out.dtype == torch.float16:
                    raise torch.cuda.OutOfMemoryError("CUDA out of memory")
                return out
        model = Picky(8, 8)
        while True: model(torch.ones(2, 8))
        """
    )
    assert result.variant("fp16") == {"name": "fp16", "error": "out of memory"}
    assert_switched(result, "fp32", "bf16")


def test_a_variant_that_did_not_take_effect_is_not_reported(project):
    result = project.run(
        """
        import torch
        class Stubborn(torch.nn.Linear):
            def forward(self, x):
                with torch.autocast("cpu", enabled=False):
                    return super().forward(x)
        model = Stubborn(8, 8)
        while True: model(torch.ones(2, 8))
        """
    )
    assert result.variant("bf16")["error"] == "could not be switched: its operators ran in fp32"
    assert result.record["verdict"].startswith("No verdict")
    assert "not-applied" not in result.rules


@pytest.mark.parametrize(
    "loop",
    [
        """
        while True:
            for _ in range(4):
                with torch.autocast("cpu"): model(x).sum().backward()
            with torch.no_grad(): model(x)
        """,
        """
        class Inside(nn.Sequential):
            def forward(self, x):
                with torch.autocast("cpu"): return super().forward(x)
        model = Inside(model)
        while True: model(x)
        """,
    ],
    ids=["validation without it", "inside the model"],
)
def test_an_autocast_that_names_no_dtype_keeps_its_own(project, loop):
    result = project.run(MODEL, loop)
    assert len(result.record["script"]["phases"]) == 1
    assert [asked[:2] for asked in result.record["script"]["autocast"]] == [["cpu", "bf16"]]
    assert result.variant("as-written")["ran_in"] == "bf16"
    assert_switched(result)


@recent
@pytest.mark.parametrize(
    "step",
    [
        "model(given).float().sum().backward()",
        "second(given), in_fp32(given.float()); state = (state + model(state).mean(1, True)).detach().tanh()",
    ],
    ids=["in training", "for several models, and fed back"],
)
def test_a_script_that_casts_its_inputs_to_the_weights_dtype_survives_each_switch(project, step):
    loop = f"""
        model.bfloat16()
        second, in_fp32 = nn.Linear(x.shape[1], 2).bfloat16(), nn.Linear(x.shape[1], 3)
        state = x.bfloat16()
        while True:
            given = x.to(model[0].weight.dtype)
            {step}
    """
    result = project.run(MODEL, loop)
    assert all(result.variant(name).get("step_ms") for name in ("as-written", "fp32", "fp16"))
    assert "crash" not in [note["topic"] for note in result.record["notes"]]


def test_a_model_that_is_served_from_several_threads_gets_no_figures(project):
    loop = """
        from concurrent.futures import ThreadPoolExecutor
        from itertools import cycle
        for thread in cycle([ThreadPoolExecutor(1), ThreadPoolExecutor(1)]):
            thread.submit(model, x).result()
    """
    assert "max_workers=1" in project.run(MODEL, loop, code=2).err


def test_a_model_that_is_warmed_up_in_one_thread_and_served_in_another_is_told_so(project):
    loop = "import threading\nmodel(x)\nthreading.Thread(target=lambda: [model(x) for _ in range(20)]).start()"
    assert "warm-up included" in project.run(MODEL, loop, code=2).err


@pytest.mark.parametrize(
    ("loop", "thread"),
    [
        (
            """
            def encode():
                while True: batches.put(encoder(x).detach())
            threading.Thread(target=encode, daemon=True).start()
            while True: batches.get(), train()
            """,
            "MainThread",
        ),
        (
            """
            def fit():
                while True: train()
            encoder(x)
            threading.Thread(target=fit, name="trainer").start()
            """,
            "trainer",
        ),
    ],
)
def test_the_step_is_that_of_the_thread_that_trains(project, loop, thread):
    encoder = "import queue, threading\nencoder, batches = nn.Linear(32, 32), queue.Queue(2)\n"
    script = project.run(GRADIENTS, encoder, loop).record["script"]
    assert (script["models"], script["trains"], script["thread"]) == (["Sequential"], True, thread)


@recent
def test_a_model_under_a_function_transform_is_switched_and_its_memory_followed(project):
    loop = """
        while True:
            with torch.autocast("cpu", torch.bfloat16):
                slopes = torch.vmap(torch.func.jacrev(model))(x)
            slopes.square().mean().backward()
    """
    result = project.run(MODEL, loop)
    assert_switched(result, "fp32", "bf16")
    assert result.variant("fp32")["memory"]["peak_mb"] < 10


def test_a_set_up_with_other_models_and_a_pool_and_then_accumulation_that_grows(project):
    result = project.run(
        MODEL,
        """
        import time
        from multiprocessing.pool import ThreadPool
        probe = nn.Conv1d(16, 512, 32)
        probe(x)
        rows = list(ThreadPool(2).imap(torch.relu, x))
        loader = torch.utils.data.DataLoader(torch.stack(rows), batch_size=16)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        for step in range(10**5):
            for _ in range(1 if step < 60 else 3):
                with torch.autocast("cpu", torch.bfloat16):
                    model(next(iter(loader))).sum().mul(1e-3).backward()
                time.sleep(0.005)
            optimizer.step()
        """,
    )
    script = result.record["script"]
    assert (script["models"], script.get("queue"), script["loader"]["on_host"]) == (["Sequential"], None, True)
    assert calls_per_step(result, "aten::addmm") == calls_per_step(result, "aten::addmm", "bf16") == 2
    assert any(note["topic"] == "changing-step" for note in result.record["notes"])
    assert "job_steps" not in script


def test_a_validation_that_outlasts_the_timeout_ends_the_steps_and_is_no_hang(project):
    loop = """
        for _ in range(150):
            optimizer.zero_grad()
            model(x).sum().backward()
            optimizer.step()
        with torch.no_grad():
            while True:
                model(x)
    """
    start = "optimizer = torch.optim.SGD(model.parameters(), lr=0.0)"
    result = project.run(MODEL, start, loop, options=("--budget", "1", "--no-prove", "--timeout", "15"))
    topics = [note["topic"] for note in result.record["notes"]]
    assert "long-pause" in topics and "crash" not in topics and "hung" not in result.out
    assert result.variant("fp32")["step_ms"] and result.variant("bf16")["step_ms"]
