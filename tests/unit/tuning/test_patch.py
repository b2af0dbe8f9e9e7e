from dataclasses import replace
from types import SimpleNamespace

import pytest

from ampdoctor.record.numbers import Check
from ampdoctor.record.results import Block, Finding, Ingredient, Trial, Tuning
from ampdoctor.record.run import Record
from ampdoctor.record.script import ModelCall, Optimizer, Script
from ampdoctor.record.setting import Change, Setting, SourceEdit, use
from ampdoctor.tuning.patch import edits_for, write_patch


@pytest.mark.parametrize(
    ("rule", "remedy", "by_hand", "stands_in"),
    [
        ("misaligned-shape", "pad-linear", None, True),
        ("misaligned-shape", "pad-linear", "Pass --width 64.", False),
        ("launch-bound", "cuda-graphs", None, False),
    ],
)
def test_a_remedy_is_patched_by_an_edit_that_cures_the_same_cause(rule, remedy, by_hand, stands_in):
    edit = SourceEdit("an edit", [], by_hand=by_hand)
    findings = [Finding(rule, 1, [], None, "", "", trials=[Trial(use(remedy)), Trial(Change(edits=[edit]))])]
    assert edits_for(Ingredient("", use(remedy), 2, 0), findings) == [edit] * stands_in
    assert edits_for(Ingredient("", use("compile"), 2, 0), findings) == []


@pytest.mark.parametrize("error", [None, "an output was overwritten"])
def test_a_script_that_fails_under_torchs_graphs_gets_the_rest_of_its_patch(tmp_path, monkeypatch, error):
    def time(timing, _):
        has_graphs = "reduce-overhead" in str(timing.setting.edits)
        return replace(timing, blocks=(Block(1, 1, 1, 5.0),), error=error if has_graphs else None)

    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "train.py").write_text("import torch\ntorch.optim.Adam(weights)\nfor x in data:\n    net(x)\n")
    script = Script(
        (str(path), 4),
        calls=[ModelCall((str(path), 4), "net", "net")],
        loop_site=(str(path), 4),
        optimizers=[Optimizer("Adam", False)],
    )
    ingredients = [Ingredient(name, use(name), 2.0, 0.0) for name in ("cuda-graphs", "fused-optimizer")]
    tuning = Tuning(4.0, None, Setting(), 5.0, 20.0, None, ingredients)
    timer, judge = SimpleNamespace(time=time), SimpleNamespace(patch=lambda *_: Check(True))
    said = write_patch(Record(command="tune", script=script), tuning, [], 20.0, tmp_path / "p.diff", timer, judge)
    patch = (tmp_path / "p.diff").read_text()
    assert "fused=True" in patch and ("graphed_net(x)" in patch) == (error is None)
    assert ("overwritten" in said) == bool(error)


@pytest.mark.parametrize("failing", [("PaddedProducts",), ("graphed_net",), ("PaddedProducts", "graphed_net")])
def test_only_the_edits_that_fail_are_left_out(tmp_path, monkeypatch, failing):
    def time(timing, _):
        fails = any(name in str(timing.setting.edits) for name in failing)
        return replace(timing, blocks=(Block(1, 1, 1, 5.0),), error="it broke" if fails else None)

    monkeypatch.chdir(tmp_path)
    (path := tmp_path / "train.py").write_text("import torch\nfor x in data:\n    net(x)\n")
    ingredients = [Ingredient(name, use(name), 2.0, 0.0) for name in ("cuda-graphs", "pad-linear", "compile")]
    record = Record(
        command="tune",
        script=Script((str(path), 3), calls=[ModelCall((str(path), 3), "net", "net")], loop_site=(str(path), 3)),
    )
    timer, judge = SimpleNamespace(time=time), SimpleNamespace(patch=lambda *_: Check(True))
    write_patch(
        record, Tuning(4.0, None, Setting(), 5.0, 20.0, None, ingredients), [], 20.0, tmp_path / "p", timer, judge
    )
    patch = (tmp_path / "p").read_text()
    assert {name for name in ("PaddedProducts", "graphed_net") if name not in patch} == set(failing)
