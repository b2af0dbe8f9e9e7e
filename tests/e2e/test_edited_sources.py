"""A setting with source edits runs on copies, however the file is reached."""

import pytest
from conftest import MODEL

from ampdoctor.edits.hunks import hunks_between
from ampdoctor.measure.timings import Timing
from ampdoctor.process.pool import Options, ProcessPool
from ampdoctor.process.target import target_of
from ampdoctor.record.setting import Setting, SourceEdit
from ampdoctor.workflows.run import observe

SCRIPT = (
    MODEL
    + """
import multiprocessing, os, sys, time
import helper
def pause():
    return 0.3
if __name__ == "__main__":
    assert os.path.basename(__file__) == os.path.basename(sys.argv[0]) == "train.py"
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        seconds = pool.apply(pause) + helper.pause()
    while True:
        model(x)
        time.sleep(seconds)
"""
)


def edit_of(path):
    source = path.read_bytes()
    return SourceEdit(path.name, hunks_between(str(path), source, source.replace(b"0.3", b"0.0")))


@pytest.mark.parametrize("words", [["train.py"], ["-m", "train"]])
def test_a_script_its_spawned_workers_and_its_imports_are_edited(project, monkeypatch, words):
    monkeypatch.chdir(project.folder)
    paths = [project.write(SCRIPT), project.write("def pause():\r\n    return 0.3", name="helper.py")]
    before = project.files()
    with ProcessPool(target_of(words), project.folder.parent, Options(budget=1)) as pool:
        edited = observe(pool).timer.time(Timing("edited", Setting(edits=list(map(edit_of, paths)))), 0.2)
    assert edited.step_ms < 300
    assert project.files() == before
