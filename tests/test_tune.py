"""tune, recipes, apply and patches."""

import subprocess
import sys

import pytest
from conftest import DATA, MODEL, TRAINING, recent

from ampdoctor.errors import BadInput
from ampdoctor.record.results import Finding, Trial, Tuning
from ampdoctor.record.script import Optimizer, Phase, Script
from ampdoctor.record.setting import Change, Setting, use
from ampdoctor.remedies.spec import Workload
from ampdoctor.tune.edits import Editor
from ampdoctor.tune.recipe import read_recipe
from ampdoctor.tune.tuning import larger_edit, recipe_verdict

HEAD = 'format = 1\nprecision = "bf16"\n'


def test_tune_writes_a_recipe_and_a_patch_that_applies(project):
    script = project.write(
        MODEL,
        """
        import time
        model[0].register_forward_hook(lambda *args: time.sleep(0.01 * (args[2].dtype != torch.float32)))
        for _ in range(10**7):
            model.zero_grad()
            with torch.autocast("cpu", torch.bfloat16):
                loss = nn.functional.cross_entropy(model(x), y)
            loss.backward()
            for weight in model.parameters(): weight.data -= 0.1 * weight.grad
        """,
    )
    before = script.read_text()
    recipe = project.call("tune", "--budget", "12", "--patch", "fix.diff", "--curve", "20", "train.py").record["recipe"]
    assert recipe["speedup"] > 1
    assert recipe["check"]["passed"]
    assert recipe["curve"]["follows"]
    assert read_recipe(project.folder / recipe["path"]).precision == "fp32"
    assert script.read_text() == before
    subprocess.run(["git", "apply", "fix.diff"], cwd=project.folder, check=True)
    assert script.read_text() == before.replace("torch.bfloat16)", "torch.bfloat16, enabled=False)")


@pytest.mark.slow
def test_tune_proves_the_finding_whose_remedy_it_keeps(project):
    project.write(
        MODEL,
        """
        import time
        def read(samples):
            time.sleep(0.03)
            return x
        for batch in torch.utils.data.DataLoader(range(10**6), collate_fn=read):
            model(batch).sum().backward()
        """,
    )
    result = project.call("tune", "--budget", "24", "train.py")
    assert result.finding("input-bound")["proof"]["speedup"] > 2
    assert result.record["recipe"]["speedup"] > 2


@pytest.mark.slow
def test_nothing_beats_a_script_that_only_sleeps(project):
    project.write(MODEL, "import time\nwhile True:\n    model(x)\n    time.sleep(0.05)")
    result = project.call("tune", "--budget", "6", "train.py")
    assert result.record["recipe"] is None
    assert result.out.startswith("Nothing beats the script as written so far; a larger --budget")
    assert result.record["candidates"][-1]["outcome"].startswith("not tried")
    assert list(project.files()) == ["train.py"]


@pytest.mark.slow
def test_a_script_that_fails_in_its_own_precision_alone_cannot_be_tuned(project):
    project.write(
        MODEL,
        """
        half_steps = 0
        while True:
            with torch.autocast("cpu", torch.bfloat16):
                output = model(x)
            half_steps += output.dtype == torch.bfloat16
            assert half_steps < 8, "the loss is off"
            output.float().sum().backward()
        """,
    )
    error = project.call("tune", "--budget", "8", "train.py", code=3).err
    assert "before it could be timed: AssertionError: the loss is off" in error


@pytest.mark.parametrize("how", ["command", "line", pytest.param("other hardware", marks=pytest.mark.slow)])
@recent
def test_apply_runs_the_real_job(project, how):
    tuned_on = '[tuned_on]\nkind = "cuda"\nname = "H100"\n' if how == "other hardware" else ""
    project.write(
        'format = 1\nprecision = "fp16"\n[env]\nSEEN = "yes"\n[remedies.fused-optimizer]\n', tuned_on, name="r.toml"
    )
    project.write(
        TRAINING,
        "import ampdoctor; ampdoctor.apply('r.toml')\n" if how == "line" else "",
        """
        import os, sys
        first = train()
        for _ in range(50): last = train()
        with torch.autocast("cpu", torch.bfloat16):
            print(bool(last < first), model(x[:3]).dtype, optimizer.param_groups[0]["fused"], os.environ["SEEN"])
        torch.save([model, optimizer.state_dict()], "last.pt")
        sys.exit(5)
        """,
    )
    if how == "line":
        out = subprocess.run([sys.executable, "train.py"], cwd=project.folder, capture_output=True, text=True).stdout
    else:
        out = project.call("apply", "r.toml", "train.py", code=5).out
    assert out == ("True torch.bfloat16 None yes\n" if tuned_on else "True torch.float16 None yes\n")
    assert b"ampdoctor" not in project.files()["last.pt"]


def test_apply_says_once_that_a_remedy_does_not_suit_the_job(project):
    project.write(HEAD, "[remedies.cuda-graphs]\n", name="r.toml")
    project.write(MODEL, "model(x), model(x), print('done')")
    result = project.call("apply", "r.toml", "train.py")
    assert result.out == "done\n"
    assert result.err.count("cuda-graphs steps aside, since CUDA graphs") == 1


@recent
def test_a_late_apply_scales_the_loss_without_changing_the_update(project):
    project.write('format = 1\nprecision = "fp16"\n', name="r.toml")
    project.write(
        MODEL,
        """
        import ampdoctor, copy
        from torch.nn.utils import clip_grad_norm_
        def job():
            net = copy.deepcopy(model)
            optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
            torch.optim.lr_scheduler.StepLR(optimizer, 9)
            yield
            for clips in (False, True):
                optimizer.zero_grad()
                nn.functional.cross_entropy(net(x), y).backward()
                clips and clip_grad_norm_(net.parameters(), 0.1)
                optimizer.step()
            yield net[0].weight - model[0].weight
        plain, applied = list(job())[1], job()
        next(applied)
        ampdoctor.apply("r.toml")
        print(float((next(applied) - plain).norm() / plain.norm()))
        """,
    )
    error = float(subprocess.check_output([sys.executable, "train.py"], cwd=project.folder, env=project.env))
    assert 0 < error < 0.02


@pytest.mark.parametrize(
    ("text", "left_out"),
    [
        ("[remedies.move-to-gpu]", ["move-to-gpu"]),
        ("[remedies.replay-batch]", ["replay-batch"]),
        ("[remedies.fp8-linear]\n[tuned_on]", ["fp8-linear"]),
        ('allow = ["fp8"]\n[remedies.fp8-linear]\n[tuned_on]', []),
        ("[remedies.fp8-linear]", []),
    ],
)
def test_a_stored_remedy_that_is_unsafe_is_left_out(tmp_path, text, left_out):
    (tmp_path / "r.toml").write_text(HEAD + text)
    recipe = read_recipe(tmp_path / "r.toml")
    assert list(recipe.left_out()) == left_out
    assert len(recipe.for_probe()["setting"]["remedies"]) == 1 - len(left_out)


def test_apply_says_what_it_leaves_out(project):
    project.write(HEAD, "[remedies.replay-batch]", name="r.toml")
    project.write("print('done')")
    result = project.call("apply", "r.toml", "train.py")
    assert (result.out, "replay-batch is left out" in result.err) == ("done\n", True)


def test_an_unknown_allowance_is_refused(project):
    project.write(MODEL)
    assert "Choose from: fp8" in project.call("tune", "--allow", "int4", "train.py", code=2).err


@pytest.mark.parametrize(
    ("remedies", "saved_ms", "named"),
    [([], 3, True), (["keep-on-gpu", "move-to-gpu"], 3, True), ([], 30, False), (["channels-last"], 3, False)],
)
def test_the_verdict_names_a_source_edit_that_beats_the_recipe(remedies, saved_ms, named):
    finding = Finding("a-rule", 28, [], None, "", "", trials=[Trial(use(name)) for name in remedies])
    assert ("finding 1, a-rule" in larger_edit([finding], saved_ms)) == named


@pytest.mark.parametrize(
    ("speedup", "interval", "said"),
    [
        (1.01, (0.99, 1.03), "no clear change"),
        (0.95, (0.85, 1.06), "no clear change"),
        (0.8, (0.75, 0.85), "at 1.2x the step time"),
        (1.5, (1.4, 1.6), "1.5x faster"),
    ],
)
def test_a_cure_is_called_faster_or_slower_only_if_its_interval_says_so(speedup, interval, said):
    assert said in recipe_verdict(Tuning(speedup, None, Setting("bf16"), 1, speedup, interval))


def test_the_stored_recipe_opens():
    setting = read_recipe(DATA / "recipe.v1.toml").setting()
    assert (setting.precision, setting.env) == ("bf16", {"TORCH_CUDNN_V8_API_DISABLED": None, "OMP_NUM_THREADS": "8"})
    assert [(each.name, each.options) for each in setting.remedies] == [
        ("cuda-graphs", {}),
        ("loader-workers", {"workers": 8}),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (HEAD + "precison = 1", "precison"),
        (HEAD + "[remedies.cuda-graph]", "Did you mean 'cuda-graphs'"),
        (HEAD + "[remedies.compile]\nmode = 'fast'", "compile.mode has the wrong type or value"),
        (HEAD + "[remedies.loader-workers]\nworker = 2", "no option 'worker'"),
        (HEAD + "[remedies.loader-workers]\nworkers = 'two'", "loader-workers.workers has the wrong type"),
        ('format = 1\nprecision = "int8"', "precision"),
        ("format = 2\nnew = 1", "Upgrade ampdoctor"),
        ("{", "not a valid recipe"),
    ],
)
def test_bad_recipes(tmp_path, text, message):
    (tmp_path / "r.toml").write_text(text)
    with pytest.raises(BadInput, match=message):
        read_recipe(tmp_path / "r.toml")


SOURCE = '''\
"""Docstring."""
import torch
optimizer = torch.optim.AdamW(net.parameters())  # keep me
for epoch in range(3):
    for x in DataLoader(data, 8, num_workers=0):
        loss = net(x)
'''


@pytest.mark.parametrize(
    ("change", "old", "new"),
    [
        (use("fused-optimizer"), "parameters())", "parameters(), fused=True)"),
        (use("loader-workers", workers=4), "num_workers=0", "num_workers=4, pin_memory=True"),
        (use("channels-last"), "for epoch", "net.to(memory_format=torch.channels_last)\nfor epoch"),
        (use("compile"), "for epoch", "net.compile()\nfor epoch"),
        (use("compile", mode="reduce-overhead"), "", ""),
        (use("half-weights"), "", ""),
        (Change(env={"X": None}), "import torch", "import os\nos.environ.pop('X', None)\nimport torch"),
        (Change(precision="bf16"), "loss =", 'with torch.autocast("cuda", torch.bfloat16):\n            loss ='),
        (use("cuda-graphs"), "", ""),
        (Change(precision="fp16"), "", ""),
    ],
)
def test_edits(change, old, new):
    phases = [Phase(0, (False, True), [("fp32", None, None)])]
    script = Script(("train.py", 6), variable="net", trains=True, optimizers=[Optimizer("AdamW", False)], phases=phases)
    workload = Workload(unfused_optimizers=["AdamW"], model_variable="net", loader_line=5, on_gpu=True, image_ranks=[4])
    editor = Editor(SOURCE.encode(), script, workload, "cuda")
    assert editor.add(change) == bool(old)
    assert editor.edited().decode() == SOURCE.replace(old, new)


def edited(source, change, **script):
    script = Script(("train.py", source.count("\n")), autocast=[("cuda", "fp16", None)], **script)
    editor = Editor(source.encode(), script, Workload(unfused_optimizers=["SGD"], loader_line=1), "cuda")
    return editor.add(change), editor.edited().decode()


@pytest.mark.parametrize(
    ("call", "new"),
    [
        (
            'torch.autocast("cuda", cache_enabled=False)',
            'torch.autocast("cuda", cache_enabled=False, dtype=torch.bfloat16)',
        ),
        ('torch.autocast("cuda", torch.half)', 'torch.autocast("cuda", torch.bfloat16)'),
        ('torch.autocast("cuda", enabled=False)', None),
        ('torch.autocast("cuda", None, False)', None),
        ("autocast(False)", None),
    ],
)
def test_an_edit_of_autocast_leaves_only_islands_of_fp32_alone(call, new):
    source = f"import torch\nwith {call}: net(x)\n"
    assert edited(source, Change(precision="bf16")) == (bool(new), source.replace(call, new or call))


def test_an_edit_obeys_the_preconditions_that_the_probe_found():
    source = "import torch\noptimizer = torch.optim.SGD(weights, momentum=0.9)\n"
    assert edited(source, use("fused-optimizer"), edit_obstacles={"fused-optimizer": "NaN"}) == (False, source)


def test_workers_are_added_only_to_the_loader_that_was_checked():
    source = "train = DataLoader(first)\ntest = DataLoader(second)\n"
    assert edited(source, use("loader-workers", workers=2))[1] == source.replace("first", "first, num_workers=2")


def test_gradients_are_turned_off_for_the_loop_alone():
    source = "import torch\nfor x in data:\n    net(x)\n"
    assert (
        edited(source, use("no-grad"))[1] == "import torch\nwith torch.no_grad():\n    for x in data:\n        net(x)\n"
    )
