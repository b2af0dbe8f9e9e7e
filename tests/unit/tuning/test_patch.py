import pytest

from ampdoctor.record.results import Finding, Ingredient, Trial
from ampdoctor.record.setting import Change, SourceEdit, use
from ampdoctor.tuning.patch import edits_for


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
