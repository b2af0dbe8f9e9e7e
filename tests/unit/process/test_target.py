import sys

import pytest

from ampdoctor.process.target import interpreter


@pytest.mark.parametrize(
    ("variables", "is_chosen"),
    [
        ({"VIRTUAL_ENV": "FOLDER"}, True),
        ({"CONDA_PREFIX": "FOLDER", "CONDA_DEFAULT_ENV": "training"}, True),
        ({"CONDA_PREFIX": "FOLDER", "CONDA_DEFAULT_ENV": "base"}, False),
        ({}, False),
    ],
)
def test_the_active_environment_runs_the_script(tmp_path, monkeypatch, variables, is_chosen):
    python = tmp_path / "bin" / "python"
    python.parent.mkdir()
    python.touch(0o755)
    monkeypatch.setenv("PATH", str(python.parent))
    for name in ("VIRTUAL_ENV", "CONDA_PREFIX", "CONDA_DEFAULT_ENV"):
        monkeypatch.setenv(name, variables.get(name, "").replace("FOLDER", str(tmp_path)))
    assert interpreter(None) == (str(python) if is_chosen else sys.executable)
