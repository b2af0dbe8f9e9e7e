import json
import re
import subprocess
import sys

from conftest import ROOT, recent


@recent
def test_the_tutorials_commands_end_in_a_merged_patch(project):
    page = (ROOT / "docs" / "tutorial.md").read_text()
    project.write(*re.findall(r"```python\n(.*?)```", page, re.S))
    setup = "git init -q; git config user.name test; git config user.email test@example.com"
    commands = [setup, *re.findall(r"```sh\n(.*?)```", page, re.S), "git show HEAD:train.py"]
    env = project.env | {"PATH": f"{sys.prefix}/bin:{project.env['PATH']}"}
    _, diagnosis, tuning, _, merged = (
        subprocess.check_output(["sh", "-ec", command], cwd=project.folder, env=env, text=True) for command in commands
    )
    assert all(re.search(r"1\. input-bound .* proven", report) for report in (diagnosis, tuning))
    tuned = json.loads(max(project.home.glob("runs/*/record.json")).read_text())
    assert tuned["findings"][0]["proof"]["speedup"] > 2
    assert tuned["recipe"]["speedup"] > 2
    assert "num_workers=" in merged
    assert "loader-workers" in (project.folder / "ampdoctor.toml").read_text()
