import pytest

from ampdoctor.record.results import Finding, Trial, Tuning
from ampdoctor.record.setting import Setting, use
from ampdoctor.tuning.verdict import larger_edit, recipe_verdict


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
