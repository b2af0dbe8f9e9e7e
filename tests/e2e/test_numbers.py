"""Half precision that trains wrongly, or saves no memory, and `watch`."""

import json
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from conftest import ROOT, TRAINING, obey_permissions, recent

pytestmark = recent
CASES = ROOT / "benchmarks" / "wrong_numbers"
ANSWERS = tomllib.loads((CASES / "answers.toml").read_text())
# An allocation beyond this much more than the script has at its start really fails.
LIMITED = """
    import resource, torch
    from torch import nn
    blocks = [nn.Sequential(nn.Linear(8, 2048), nn.Tanh(), nn.Linear(2048, 8)) for _ in range(16)]
    model = nn.Sequential(nn.Linear(8, 8), *blocks)
    optimizer, x = torch.optim.SGD(model.parameters(), lr=1e-3, fused=True), torch.randn(ROWS, 8)
    used = int(open("/proc/self/statm").read().split()[0]) * 4096
    resource.setrlimit(resource.RLIMIT_AS, (used + (100 << 20),) * 2)
    for _ in range(STEPS):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
"""
DRIFTING = """
    import torch
    from torch import nn
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 1))
    calls = []
    model[0].register_forward_hook(lambda *_: calls.append(1))
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu", 64, enabled=SCALES)
    for step in range(60):
        x = torch.randn(16, 8).clamp(-1, 1) * (6e4 if step == 40 else 1)
        model[0].weight.data.clamp_(min=0.5)
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = model(x).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    print(len(calls), torch.rand(1).item(), model.state_dict())
"""


# One for each rule, since each starts its script many times. benchmarks/numbers_and_memory.py runs any of them.
@pytest.mark.parametrize("name", {answer["rule"]: name for name, answer in ANSWERS.items()}.values())
def test_the_cause_is_found_at_its_line_and_its_cure_proven(project, name):
    shutil.copy(CASES / f"{name}.py", project.folder)
    result, answer = project.call("run", "--budget", 1, f"{name}.py"), ANSWERS[name]
    finding = result.finding(answer["rule"])
    assert finding == next(each for each in result.record["findings"] if each["kind"] == finding["kind"])
    assert answer["line"] in (CASES / f"{name}.py").read_text().splitlines()[finding["where"][0]["line"] - 1]
    assert finding["status"] == "proven", finding["untested_because"]
    assert "healthy" not in result.record["verdict"]


@pytest.mark.parametrize(("guard", "first"), [("break", 30), ("continue", 12), ("raise SystemExit(1)", 0)])
def test_an_overflow_is_found_where_the_script_keeps_it_from_the_backward_pass(project, guard, first):
    script = f"""
        import itertools, math, torch
        model = torch.nn.Linear(8, 1)
        model.weight.data.fill_(1)
        def update(): model.bias.data -= 1e-6 * model.bias.grad; model.zero_grad()  # an optimizer is slow to import
        for step in itertools.count():
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.full((4, 8), -3e4 if step >= {first} else 0.1)).float().mean()
            if not math.isfinite(loss.item()):
                {guard}
            loss.backward()
            update()
    """
    finding = project.run(script, options=("--budget", 1)).finding("overflow")
    assert (finding["where"][0]["line"], finding["status"]) == (8, "proven")


@pytest.mark.parametrize(
    "guard",
    ["pass", "if not model.weight.grad.isfinite().all(): continue", "torch.autograd.set_detect_anomaly(True)"],
    ids=["unguarded", "skipped", "stopped by anomaly detection"],
)
def test_an_infinite_derivative_is_found_behind_one_that_torch_masks(project, guard):
    script = f"""
        import itertools, torch
        model, zero = torch.nn.Linear(8, 1, bias=False), torch.zeros(2, requires_grad=True)
        model.weight.data.fill_(1 / 8)
        optimizer = torch.optim.SGD(model.parameters(), 1e-7)
        for step in itertools.count():
            with torch.autocast("cpu", torch.bfloat16):
                guess = model(torch.ones(4, 8))
            cosine = guess * (0.999 if step % 7 == 6 else 0.5)
            angle = cosine.acos().mean()
            optimizer.zero_grad()
            (angle + zero.norm()).backward()
            {guard}
            optimizer.step()
    """
    finding = project.run(script, options=("--budget", 1)).finding("overflow")
    assert "step 7" in finding["summary"] and "the derivative of acos" in finding["summary"]
    assert (finding["where"][0]["line"], finding["status"]) == (10, "proven")
    assert "train.py:9 and train.py:10" in finding["advice"]


def test_a_cure_for_the_logarithm_of_zero_holds_the_layer_that_rounded_and_each_line_that_fails(project):
    script = """
        import itertools, torch
        model = torch.nn.Sequential(torch.nn.Linear(1, 2, bias=False), torch.nn.Sigmoid())
        model[0].weight.data.fill_(1)
        for step in itertools.count():
            with torch.autocast("cpu", torch.bfloat16):
                chances = model(torch.full((4, 1), 8.0 if step % 50 == 9 else 1.0))
                first = (1 - chances).log().mean()
                scores = torch.tanh(chances.bfloat16() * (6 if step % 50 == 40 else 1))
                second = (1 - scores).log().mean()
            (first + second).backward()
            model[0].weight.data -= 1e-9 * model[0].weight.grad
    """
    finding = project.run(script, options=("--budget", 1)).finding("overflow")
    assert (finding["where"][0]["line"], finding["status"]) == (8, "proven"), finding
    assert "train.py:8, train.py:9, train.py:10 and module 1 in fp32" in finding["advice"]


@pytest.mark.parametrize("rare", ["12.0", "math.inf"], ids=["in fp16 alone", "in fp32 too"])
def test_a_loss_for_which_the_script_skips_some_batches_is_blamed_if_fp32_skips_none(project, rare):
    script = f"""
        import itertools, math, torch
        model = torch.nn.Linear(8, 1)
        def update(): model.bias.data -= 1e-9 * model.bias.grad; model.zero_grad()
        for step in itertools.count():
            with torch.autocast("cpu", torch.float16):
                rate = model(torch.zeros(4, 8)) + ({rare} + 1 if step % 23 == 20 else 0)
            loss = rate.exp().mean()
            if math.isfinite(loss.item()):
                loss.backward()
                update()
    """
    result = project.run(script, options=("--budget", 1))
    found = [each for each in result.record["findings"] if each["kind"] == "numbers"]
    blamed = [(each["where"][0]["line"], each["status"], "without learning" in each["summary"]) for each in found]
    assert blamed == [(8, "proven", True)] * (rare == "12.0")


def test_a_loss_that_is_nan_for_a_few_batches_is_found_though_the_scaler_skips_them(project):
    script = """
        import itertools, torch
        class Masked(torch.nn.Linear):
            def forward(self, x, mask):
                scores = super().forward(x)
                return (scores + mask.to(scores.dtype)).softmax(-1)
        model, scaler = Masked(8, 4), torch.amp.GradScaler("cpu", 64, growth_interval=20)
        optimizer = torch.optim.SGD(model.parameters(), 1e-6)
        for step in itertools.count():
            mask = torch.tensor([-1e9, -1e9, -1e9, -1e9 * (step % 29 == 28)])
            with torch.autocast("cpu", torch.float16):
                loss = model(torch.ones(2, 8), mask).square().sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer), scaler.update(), optimizer.zero_grad()
    """
    finding = project.run(script, options=("--budget", 1)).finding("overflow")
    assert (finding["where"][0]["line"], finding["status"]) == (6, "proven")


def test_a_running_variance_that_overflows_is_found_though_training_stays_finite(project):
    script = """
        import torch
        model = torch.nn.Sequential(torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)).half()
        while True:
            model((900 * torch.randn(32, 8)).half()).float().square().mean().backward()
    """
    finding = project.run(script, options=("--budget", 1)).finding("overflow")
    assert (finding["where"][0]["module"], finding["status"]) == ("0", "proven")
    assert "running variance" in finding["summary"]


@pytest.mark.parametrize(("mixed", "status"), [("", "proven"), ("@ table", "untested")])
def test_an_overflow_between_models_with_half_weights_is_not_said_to_happen_in_fp32(project, mixed, status):
    script = f"""
        import torch
        queries, keys = torch.nn.Linear(8, 8).half(), torch.nn.Linear(8, 8).half()
        optimizer = torch.optim.SGD([*queries.parameters(), *keys.parameters()], 1e-6)
        x, table = 900 * torch.randn(16, 8).half(), torch.eye(8).half()
        while True:
            scores = queries(x) {mixed} @ keys(x).T
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(scores, torch.arange(16)).backward()
            optimizer.step()
    """
    result = project.run(script, options=("--budget", 1))
    finding = result.finding("overflow")
    assert (finding["where"][0]["line"], finding["status"]) == (7, status)
    assert "precision is not the cause" not in " ".join(result.out.split())
    errors = [result.variant(name).get("error") for name in ("fp32", "bf16")]
    assert errors == ["could not be switched: its operators ran in fp16"] * 2


def test_a_harmless_infinity_is_not_blamed_for_a_slip_in_the_first_step(project):
    script = """
        import torch
        with torch.autocast("cpu", torch.float16):
            gate = 1 / (1 + (torch.nn.Linear(8, 8)(torch.ones(4, 8)) + 50).exp())
        print(gat)
    """
    assert "NameError" in project.run(script, options=("--budget", 1), code=3).err


@pytest.mark.parametrize("gain", ["400", "(400 if _step > 50 else 1)"], ids=["at once", "after the twin run"])
def test_an_overflow_that_makes_no_nan_is_found_and_its_cure_proven(project, gain):
    script = (CASES / "squares_in_a_norm.py").read_text()
    result = project.run(script.replace("400", gain), options=("--budget", 1))
    [finding] = [each for each in result.record["findings"] if each["kind"] == "numbers"]
    assert (finding["rule"], finding["status"]) == ("overflow", "proven")
    assert "hidden * hidden" in script.splitlines()[finding["where"][0]["line"] - 1]


def test_half_precision_that_cannot_be_switched_off_is_not_said_to_follow_fp32(project):
    script = """
        import torch
        class Stubborn(torch.nn.Linear):
            def forward(self, x):
                torch.set_autocast_enabled("cpu", True)
                return super().forward(x)
        model, x = Stubborn(64, 64), torch.randn(64, 64)
        while True:
            with torch.autocast("cpu", torch.bfloat16): model(x)
    """
    result = project.run(script, options=("--budget", 1))
    assert "numbers" not in result.record["examined"]
    assert "cannot be switched off" in result.record["numbers"]["not_examined_because"]


def test_a_sound_job_whose_scaler_skips_its_first_updates_is_not_blamed(project):
    script = TRAINING.replace("bfloat16", "float16").replace("loss.backward()", "scaler.scale(loss).backward()")
    script = script.replace("optimizer.step()", "scaler.step(optimizer), scaler.update()")
    loop = """
        torch.backends.cudnn.benchmark, scaler = True, torch.amp.GradScaler("cpu", init_scale=2.0**26)
        train(), print("autotunes:", torch.backends.cudnn.benchmark, flush=True)
        while True: train()
    """
    record = project.run(script, loop, options=("--budget", 1)).record
    assert sorted(record["examined"]) == ["memory", "numbers", "speed"]
    assert record["numbers"]["moved"] == pytest.approx(1, abs=0.02)
    assert Path(record["log"]).read_text().count("autotunes: False") == 2
    assert "Twin run of fp32" in Path(record["log"]).with_name("progress.log").read_text()
    assert not [finding for finding in record["findings"] if finding["kind"] == "numbers"]


def test_a_script_that_runs_out_of_memory_gets_a_recipe_under_which_it_runs(project):
    project.env["MALLOC_MMAP_THRESHOLD_"] = "65536"  # or freed tensors would go on counting against the limit
    project.write(LIMITED.replace("ROWS", "896").replace("STEPS", "int(__import__('sys').argv[1])"))
    result = project.call("tune", "--recipe", "r.toml", "--patch", "p.diff", "train.py", 1000)
    assert "No patch was written" in result.out
    rows = result.variant("as-written")["memory"]["rows"]
    assert max(rows, key=rows.get) == "fp32 activations" and result.finding("out-of-memory")["proof"]
    project.call("apply", "r.toml", "train.py", 3)
    assert subprocess.run([sys.executable, "train.py", "3"], cwd=project.folder, capture_output=True).returncode


def test_memory_that_small_tensors_use_up_to_the_last_is_accounted_for(project):
    project.env["MALLOC_MMAP_THRESHOLD_"] = "65536"
    script = LIMITED.replace("nn.Tanh()", "*[nn.Tanh()] * 100").replace("ROWS", "16").replace("STEPS", "1000")
    rows = project.run(script, options=("--no-prove",)).variant("as-written")["memory"]["rows"]
    assert rows["fp32 activations"] > 50


def test_tune_keeps_to_a_limit_on_memory_and_saves_the_recipe_outside_a_read_only_folder(project, tmp_path):
    project.write(LIMITED.replace("ROWS", "128").replace("STEPS", "10**6").replace("resource.setrlimit", "print"))
    project.folder.chmod(0o555)
    options = ("--budget", 4, "--max-memory", "9MB", "--json", tmp_path / "r.json")
    result = project.finish(
        project.start("tune", *options, "train.py", preexec_fn=obey_permissions), 0, tmp_path / "r.json"
    )
    recipe = result.record["recipe"]
    assert recipe["path"].startswith(str(project.home)) and "Permission denied" in result.out
    assert list(project.files()) == ["train.py"]
    assert recipe["peak_mb"] <= 9 and recipe["check"]["passed"]
    assert "checkpoint-blocks" in [use["name"] for use in recipe["setting"]["remedies"]]
    assert "such as 24GB" in project.call("tune", "--max-memory", "24", "train.py", code=2).err


@pytest.mark.parametrize("scales", [True, False], ids=["with a scaler", "after which the weights are spoilt"])
def test_watch_names_the_operator_saves_the_step_and_leaves_the_job_as_it_is(project, scales):
    project.write(DRIFTING.replace("SCALES", str(scales)))
    plain = subprocess.run(
        [sys.executable, "train.py"], cwd=project.folder, env=project.env, capture_output=True, text=True
    )
    watched = project.call("watch", "train.py")
    assert watched.out == plain.stdout
    assert "in step 41," in watched.err and "addmm in fp16" in watched.err and "train.py:15, in module 0" in watched.err
    assert "It reproduces" in project.call("repro", "ampdoctor-watch/step-41.json").out


def test_watch_follows_a_collapsing_scale_into_the_backward_pass_on_each_rank(project):
    project.write("""
        import time, torch
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu", 16)
        for step in range(30):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.float16):
                y = model(torch.ones(2, 4))
            loss = (y * (step < 5)).abs().sqrt().float().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        time.sleep(0.5)  # gloo's threads abort a process that exits while they free their last tensors
    """)
    err = project.call("watch", "--", "torchrun", "--standalone", "--nproc-per-node", 2, "train.py").err
    assert err.count("the loss scale has collapsed") == err.count("in the backward pass, at ") == 2, err
    saved = [json.loads(path.read_text()) for path in project.folder.glob("ampdoctor-watch/*-rank-[01].json")]
    assert [each["first"]["place"]["line"] for each in saved] == [10, 10]


@pytest.mark.parametrize("stops", [False, True], ids=["the weights are spoilt", "the script stops"])
def test_watch_finds_a_derivative_that_is_not_finite_behind_a_finite_loss(project, stops):
    project.write(f"""
        import torch
        class Length(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x).square().sum(1).sqrt()
        model, hooked = Length(4, 4, bias=False), []
        model.weight.register_hook(hooked.append)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for step in range(1, 13):
            for part in range(2):
                model(torch.randn(2, 4) * ((step, part) != (7, 0))).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1, error_if_nonfinite={stops})
            optimizer.step(), optimizer.zero_grad()
        print(len(hooked))
    """)
    result = project.finish(project.start("watch", "train.py"), int(stops))
    assert "in step 7, the loss is finite, and its gradients are not" in result.err
    assert "train.py:5, in module Length" in result.err and "in the backward pass" in result.err
    assert result.out == ("" if stops else "24\n")
    assert stops or "It reproduces" in project.call("repro", "ampdoctor-watch/step-7.json").out


def test_watch_reports_a_job_that_ends_with_gradients_of_minus_infinity(project):
    script = """
        import torch
        model = torch.nn.Linear(1, 1)
        for gap in (1, 1, 1, 0):
            y = model(torch.ones(1))
            (-(y - y.detach() + gap).sqrt()).sum().backward()
    """
    assert (
        "in step 4, the loss is finite, and its gradients are not" in project.call("watch", project.write(script)).err
    )


def test_watch_follows_the_thread_that_trains(project):
    loop = """
        import threading
        model(x)
        def fit():
            for step in range(20):
                x.mul_(1e30 if step > 10 else 1), train()
        threading.Thread(target=fit).start()
    """
    assert "the loss is not finite" in project.call("watch", project.write(TRAINING, loop)).err


def test_a_sound_job_leaves_watch_nothing_to_say_or_save(project):
    result = project.finish(project.start("watch", project.write(TRAINING, "for _ in range(50): train()\nexit(7)")), 7)
    assert not result.err and not (project.folder / "ampdoctor-watch").exists()
