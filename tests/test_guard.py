"""Measuring must leave the user's files as they were, and the script none the wiser."""

import sqlite3

import pytest
from conftest import GRADIENTS

PRELUDE = """\
import glob, os, pathlib, shutil, sqlite3, sys, tempfile
"""


@pytest.fixture
def guarded(project):
    """Runs a script that ends by itself, without torch. Its assertions are part of the test."""
    for name in ("notes.txt", "old/a.ckpt", "old/deep/b.ckpt", "data.bin"):
        project.write(name, name=name)
    (project.folder / "link").symlink_to("notes.txt")
    with sqlite3.connect(project.folder / "runs.db") as database:
        database.execute("create table runs (loss)")

    def run(body):
        project.write(PRELUDE, body, "\nprint('all held'); sys.exit(9)")
        before = project.files()
        assert "all held" in project.call("run", "train.py", code=3).err
        after = project.files()
        assert {name: after.get(name) for name in before} == before
        return sorted(after.keys() - before.keys())

    return run


@pytest.mark.parametrize(
    "body",
    [
        "open('notes.txt', 'w').write('new'); assert open('notes.txt').read() == 'new'",
        "open('notes.txt', 'a').write('+'); assert pathlib.Path('notes.txt').read_text() == 'notes.txt+'",
        "open('data.bin', 'r+b').write(b'X'); assert open('data.bin', 'rb').read() == b'Xata.bin'",
        "pathlib.Path('link').write_text('new'); assert open('notes.txt').read() == 'new'",
        "os.write(os.open('old/../notes.txt', os.O_WRONLY | os.O_TRUNC), b'x'); assert "
        "os.path.getsize('notes.txt') == 1",
        "os.truncate('notes.txt', 2); assert open('notes.txt').read() == 'no'",
        "os.remove('notes.txt'); assert not os.path.exists('notes.txt') and 'notes.txt' not in os.listdir()",
        "os.rename('notes.txt', 'moved.ckpt'); assert open('moved.ckpt').read() == 'notes.txt' and not "
        "glob.glob('notes*')",
        "open('t', 'w').write('new'); os.replace('t', 'notes.txt'); assert open('notes.txt').read() == 'new'",
        "shutil.rmtree('old'); assert not os.path.exists('old'); os.makedirs('old'); assert os.listdir('old') == []",
        "shutil.move('old', 'older'); assert open('older/deep/b.ckpt').read() == 'old/deep/b.ckpt'",
        "shutil.copy2('data.bin', 'notes.txt'); assert open('notes.txt').read() == 'data.bin'",
        "h, t = tempfile.mkstemp(); os.write(h, b'new'); shutil.move(t, 'notes.txt'); assert "
        "open('notes.txt').read() == 'new'",
        "os.link('notes.txt', 'hard'); open('hard', 'w').write('new')",
        "os.remove('link'); os.symlink('data.bin', 'link'); assert open('link').read() == 'data.bin'",
        "os.chmod('notes.txt', 0); assert os.stat('notes.txt').st_mode & 0o400",
        "d = sqlite3.connect('runs.db'); d.execute('insert into runs values (1)'); d.commit()",
        "os.makedirs('logs/run'); open('logs/run/args.json', 'w').write('{}')",
        "pid = os.fork(); pid or (open('notes.txt', 'w').write('x'), os._exit(0)); os.wait()",
    ],
)
def test_changes_are_seen_by_the_script_alone(guarded, body):
    assert guarded(body) == []


def test_a_download_stays(guarded):
    body = (
        "os.mkdir('data'); open('data/a.tmp', 'w').write('x'); os.rename('data/a.tmp', 'data/a.csv'); "
        "open('data/a.csv')"
    )
    assert guarded(body) == ["data", "data/a.csv"]


def test_trackers_are_off(project, guarded):
    project.write("def init(**options): return options", name="wandb.py")
    assert (
        guarded("import wandb; assert wandb.init(mode='online')['mode'] == os.environ['WANDB_MODE'] == 'disabled'")
        == []
    )


def test_checkpoints_and_their_rotation(project):
    project.write("precious", name="best.pt")
    project.write("precious", name="model.safetensors")
    project.write("precious", name="checkpoints/step-0/state.pt")
    project.write(
        GRADIENTS,
        PRELUDE,
        """
        from safetensors.torch import load_file, save_file
        assert os.listdir("checkpoints") == ["step-0"], "resumed from a measured run"
        for step in range(1, 10**7):
            train()
            if step < 5:
                torch.save(model.state_dict(), "best.pt")
                save_file(model.state_dict(), "model.safetensors")
                model.load_state_dict(torch.load("best.pt")); model.load_state_dict(load_file("model.safetensors"))
                os.makedirs(f"checkpoints/tmp"); torch.save(step, "checkpoints/tmp/state.pt")
                pathlib.Path("checkpoints/tmp/meta.json").write_text("{}")
                os.rename("checkpoints/tmp", f"checkpoints/step-{step}"); shutil.rmtree(f"checkpoints/step-{step - 1}")
                assert sorted(os.listdir(f"checkpoints/step-{step}")) == ["meta.json", "state.pt"]
        """,
    )
    before = project.files()
    assert project.call("run", "--budget", "3", "train.py").variant("bf16")["step_ms"] > 0
    assert project.files() == before
