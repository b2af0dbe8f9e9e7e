"""tune, recipes, apply and patches."""

import subprocess
import sys

import pytest
from conftest import MODEL, TRAINING, recent

from ampdoctor.tuning.recipe import read_recipe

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


def test_nothing_beats_a_script_that_only_sleeps(project):
    project.write(MODEL, "import time\nwhile True:\n    model(x)\n    time.sleep(0.05)")
    result = project.call("tune", "--budget", "6", "train.py")
    assert result.record["recipe"] is None
    assert result.out.startswith("Nothing beats the script as written so far; a larger --budget")
    assert result.record["candidates"][-1]["outcome"].startswith("not tried")
    assert list(project.files()) == ["train.py"]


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


@pytest.mark.parametrize("how", ["command", "line", pytest.param("other hardware")])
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


def test_apply_says_what_it_leaves_out(project):
    project.write(HEAD, "[remedies.replay-batch]", name="r.toml")
    project.write("print('done')")
    result = project.call("apply", "r.toml", "train.py")
    assert (result.out, "replay-batch is left out" in result.err) == ("done\n", True)


def test_an_unknown_allowance_is_refused(project):
    project.write(MODEL)
    assert "Choose from: compression, fp8" in project.call("tune", "--allow", "int4", "train.py", code=2).err
