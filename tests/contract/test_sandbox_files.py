"""Measuring must leave the user's files as they were, and the script none the wiser."""

import hashlib
import os
import sqlite3
import stat
import sys

import pytest
from conftest import GRADIENTS, KERNEL, NAMESPACES, QUICK, recent

from ampdoctor.process import workspace

PRELUDE = """\
import glob, os, pathlib, shutil, sqlite3, sys, tempfile
"""


def furnish(project, folder=""):
    for name in ("notes.txt", "old/a.ckpt", "old/deep/b.ckpt", "data.bin"):
        project.write(name, name=folder + name)
    (project.folder / folder / "link").symlink_to("notes.txt")
    with sqlite3.connect(project.folder / folder / "runs.db") as database:
        database.execute("create table runs (loss)")


@pytest.fixture
def guarded(project, way):
    """Runs a script that ends by itself, without torch. Its assertions are part of the test."""
    furnish(project)

    def run(body):
        project.write(PRELUDE, body, "\nprint('all held'); sys.exit(9)")
        before = project.files()
        assert "all held" in project.call("run", *["--no-sandbox"] * (way == "no sandbox"), "train.py", code=3).err
        assert project.files() == before
        assert all(path.stat().st_mode & stat.S_IRUSR for path in project.folder.rglob("notes.txt"))

    return run


CHANGES = [
    "open('notes.txt', 'w').write('new'); assert open('notes.txt').read() == 'new'",
    "open('notes.txt', 'a').write('+'); assert pathlib.Path('notes.txt').read_text() == 'notes.txt+'",
    "open('data.bin', 'r+b').write(b'X'); assert open('data.bin', 'rb').read() == b'Xata.bin'",
    "pathlib.Path('link').write_text('new'); assert open('notes.txt').read() == 'new'",
    "os.write(os.open('old/../notes.txt', os.O_WRONLY | os.O_TRUNC), b'x'); assert os.path.getsize('notes.txt') == 1",
    "os.truncate('notes.txt', 2); assert open('notes.txt').read() == 'no'",
    "os.remove('notes.txt'); assert not os.path.exists('notes.txt') and 'notes.txt' not in os.listdir()",
    "os.rename('notes.txt', 'moved.ckpt'); assert open('moved.ckpt').read() == 'notes.txt' and not glob.glob('notes*')",
    "open('t', 'w').write('new'); os.replace('t', 'notes.txt'); assert open('notes.txt').read() == 'new'",
    "shutil.rmtree('old'); assert not os.path.exists('old'); os.makedirs('old'); assert os.listdir('old') == []",
    "shutil.move('old', 'older'); assert open('older/deep/b.ckpt').read() == 'old/deep/b.ckpt'",
    "shutil.copy2('data.bin', 'notes.txt'); assert open('notes.txt').read() == 'data.bin'",
    "h, t = tempfile.mkstemp(); os.write(h, b'new'); shutil.move(t, 'notes.txt'); assert "
    "open('notes.txt').read() == 'new'",
    "os.link('notes.txt', 'hard'); open('hard', 'w').write('new')",
    "os.remove('link'); os.symlink('data.bin', 'link'); assert open('link').read() == 'data.bin'",
    "os.chmod('notes.txt', 0)",
    "d = sqlite3.connect('runs.db'); d.execute('insert into runs values (1)'); d.commit()",
    "os.makedirs('logs/run'); open('logs/run/args.json', 'w').write('{}')",
    "os.makedirs('new/in'); os.chdir('new'); open('in/a', 'w'); assert os.listdir('in') == ['a']",
    "os.rename('old', 'older'); assert os.listdir('older/deep') == ['b.ckpt'] and not os.path.exists('old')",
    "open('/dev/shm/ampdoctor-test', 'x').write('x'); assert open('/dev/shm/ampdoctor-test').read() == 'x'",
    "pid = os.fork(); pid or (open('notes.txt', 'w').write('x'), os._exit(0)); os.wait()",
]


@pytest.mark.parametrize("way", KERNEL, indirect=True)
def test_changes_are_seen_by_the_script_alone(project, guarded):
    for number in range(len(CHANGES)):
        furnish(project, f"{number}/")
    each_in_its_folder = (f"os.chdir(f'{{root}}/{number}'); {change}" for number, change in enumerate(CHANGES))
    guarded("\n".join(["root = os.getcwd()", *each_in_its_folder]))


@pytest.mark.parametrize("way", KERNEL, indirect=True)
def test_other_programs_and_native_code_harm_nothing(guarded, way):
    guarded(
        f"""
        import ctypes
        lines = "rm -r old", "echo x | tee notes.txt", "mv data.bin b", "truncate -s0 runs.db"
        codes = list(map(os.system, lines))
        codes.append(ctypes.CDLL(None).unlink(b"link"))
        assert all(codes) if {way == "landlock"} else not any(codes) and open("notes.txt").read() == "x\\n"
        """
    )


@pytest.mark.parametrize("way", ["no sandbox"], indirect=True)
def test_without_a_sandbox_nothing_starts_unless_the_user_says_so(project, guarded, way):
    project.write("import os; os.system('touch started')")
    assert "--no-sandbox" in project.call("run", "train.py", code=2).err
    assert "started" not in project.files()
    guarded("shutil.rmtree('old'); open('notes.txt', 'w')")


def with_mounts(project, lines):
    """ampdoctor then runs where these shell lines have mounted something."""
    project.prefix = ["unshare", "--map-root-user", "--mount", "sh", "-ec", lines, "sh", *project.prefix]


@pytest.mark.parametrize("way", NAMESPACES, indirect=True)
def test_every_mounted_file_system_is_covered(project, way):
    project.write("precious", name="notes.txt")
    project.write(
        """
        import errno, os
        assert open("/dev/shm/data").read() == open("disk, two/best.pt").read() == "precious\\n"
        for path in ("/dev/shm/data", "disk, two/best.pt", "disk, two/new", "notes.txt", "new"):
            open(path, "w").write("changed")
        open("locked/new", "w")
        """
    )
    with_mounts(
        project,
        """mkdir "disk, two" locked; for place in "disk, two" /dev/shm; do mount -t tmpfs none "$place"; done
        mount -t tmpfs -o ro none locked; echo precious | tee /dev/shm/data > "disk, two/best.pt"
        "$@" || echo code $?; ls /dev/shm "disk, two"
        cat /dev/shm/data "disk, two/best.pt" notes.txt; test ! -e new""",
    )
    result = project.call("run", "train.py")
    assert "read-only" in result.err and "locked/new" in result.err
    assert result.out.split() == ["code", "3", "/dev/shm:", "data", "disk,", "two:", "best.pt", *3 * ["precious"]]


@pytest.mark.parametrize("body", ["open('big', 'wb').write(bytes(200 << 20))", "open('data.bin', 'r+b')"])
def test_a_full_scratch_disk_gets_a_message(project, body):
    project.write(body)
    (project.folder / "data.bin").write_bytes(b"x" * (100 << 20))
    project.home.mkdir()
    with_mounts(project, 'mount -t tmpfs -o size=64m none "$AMPDOCTOR_HOME"; "$@"')
    assert "filled the disk" in project.call("run", "train.py", code=3).err
    assert (project.folder / "data.bin").stat().st_size == 100 << 20


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to give a folder to another user")
@pytest.mark.parametrize("way", ["unprivileged"], indirect=True)
@pytest.mark.parametrize(
    "write", ["open(PLACE, 'w')", "import sys; os.system(f'sh -c \"echo > {PLACE}\" 2>&1') and sys.exit(1)"]
)
def test_a_folder_inside_another_owners_can_be_written_to(project, way, write):
    project.write("precious", name="team/me/best.pt")
    os.chown(project.folder / "team", 4321, 4321)
    project.write(f"import os\nPLACE = 'team/me/best.pt'\n{write}\nprint('all held'); raise SystemExit(9)")
    assert "all held" in project.call("run", "train.py", code=3).err
    assert project.files()["team/me/best.pt"] == b"precious"


PREPROCESSING = """
import os, sys, torch
def once(name):
    if not os.path.exists(name):
        print("making", name, flush=True)
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        return True
if once("tokens.pt"): torch.save(torch.ones(3), "tokens.pt")
if once("cache/shards/0.bin"): open("cache/shards/0.bin", "w").write("x")
if once("half.bin"): unfinished = open("half.bin", "w")
if once("run/config.json"): open("run/config.json", "w").write("{}")
if once("job.lock"): open("job.lock", "w").close()
model = torch.nn.Linear(4, 4)
if once("initial.pt"): torch.save({"model": model.state_dict()}, "initial.pt")
for step in range(70):
    model(torch.ones(4)).sum().backward()
    if step == 0 and once("run/last.bin"): open("run/last.bin", "w").write("x")
"""


@pytest.mark.parametrize("way", KERNEL[1:], indirect=True)
def test_only_finished_preprocessing_reaches_the_next_start(project, way):
    project.run(PREPROCESSING)
    log = next(project.home.glob("runs/*/script.log")).read_text()
    starts = log.count("making half.bin")
    assert starts > 1
    assert [log.count(f"making {name}") for name in ("tokens.pt", "cache/shards/0.bin")] == [1, 1]
    assert {log.count(f"making {name}") for name in ("run/config.json", "job.lock", "initial.pt")} == {starts}
    assert list(project.files()) == ["train.py"]
    assert [path.name for path in project.home.glob("runs/*/*") if path.is_dir()] == []


def test_a_script_that_trips_over_its_own_preprocessing_starts_without_it(project):
    script = "import os\nos.mkdir('out'); open('out/args.txt', 'w').write('x')\n"
    assert project.run(script, GRADIENTS, "for _ in range(70): train()").variant("bf16")["step_ms"] > 0


TRAINER = """
import torch
from transformers import Trainer, TrainingArguments
class Net(torch.nn.Linear):
    def forward(self, x): return {"loss": super().forward(x).square().mean()}
import os, sys
steps, resumes = int(sys.argv[1]), os.path.isdir("out")
arguments = TrainingArguments("out", max_steps=steps, save_steps=5, save_total_limit=2, use_cpu=True, disable_tqdm=True)
assert not resumes or sorted(os.listdir("out")) == ["checkpoint-10", "checkpoint-5"], "resumed from a measured run"
data = [{"x": x} for x in torch.randn(64, 4)]
Trainer(Net(4, 4), arguments, train_dataset=data).train(resume_from_checkpoint=resumes)
"""
WRAPPER = """
export PYTHONPATH=.
rm -rf logs; mkdir logs; date >> ~/history; mv ~/.cache/old ~/.cache/older
python train.py 1000000 2>&1 | tee logs/train.log
"""


def checksum(*folders):
    digest = hashlib.sha256()
    for path in sorted(path for folder in folders for path in folder.rglob("*")):
        status = path.lstat()
        digest.update(repr((path, status.st_mode, status.st_mtime_ns, path.is_file() and path.read_bytes())).encode())
    return digest.hexdigest()


@recent
@pytest.mark.parametrize("way", ["unprivileged"], indirect=True)
def test_a_trainer_job_with_resume_rotation_and_a_wrapper_leaves_project_and_home_alone(project, way, tmp_path):
    home = tmp_path / "user"
    (home / ".cache" / "old").mkdir(parents=True)
    (home / "history").write_text("precious")
    project.env |= {"HOME": str(home), "PATH": f"{sys.prefix}/bin:{project.env['PATH']}"}
    project.write(TRAINER)
    project.write(WRAPPER, name="train.sh")
    project.write("precious", name="logs/train.log")
    project.finish(project.start("10", entry=["train.py"]))
    before = checksum(project.folder, home)
    result = project.call("run", *QUICK, "--", "bash", "train.sh")
    assert (result.record["script"]["framework"], result.record["protection"]) == ("transformers", "namespaces")
    assert result.record["script"]["steps_seen"] > 10
    assert checksum(project.folder, home) == before


@pytest.mark.parametrize("way", KERNEL, indirect=True)
def test_checkpoints_and_their_rotation(project, way):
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
    assert project.call("run", *QUICK, "train.py").variant("bf16")["step_ms"] > 0
    assert project.files() == before


@pytest.mark.parametrize("way", ["landlock"], indirect=True)
def test_the_report_names_the_protection_and_is_for_its_owner_alone(project, way):
    loop = "for _ in torch.utils.data.DataLoader(range(10**6), num_workers=1): train()"
    result = project.run(GRADIENTS, loop)
    assert (result.record["protection"], "under Landlock" in result.out) == ("landlock", True)
    records = [project.home.with_name("record.json"), *project.home.glob("runs/*/record.json")]
    assert [stat.S_IMODE(record.stat().st_mode) for record in records] == [0o600, 0o600]


def test_old_runs_are_bounded(monkeypatch):
    monkeypatch.setattr(workspace, "_MOST_BYTES", 4000)
    monkeypatch.setattr(workspace, "_MOST_RUNS", 6)
    runs = workspace.home() / "runs"
    for day in range(10, 20):
        (runs / f"202001{day}-000000-a").mkdir(parents=True)
        (runs / f"202001{day}-000000-a" / "record.json").write_text("{}")
        (runs / f"202001{day}-000000-a" / "script.log").write_text(900 * "x")
    running = workspace.new_run_folder(["train.py"]).rename(runs / "20190101-000000-running")
    (runs / "mine").mkdir()
    workspace.new_run_folder(["train.py"])
    assert [len(list(runs.glob(f"*/{name}"))) for name in ("record.json", "script.log")] == [5, 2]
    assert running.exists() and (runs / "mine").exists()
