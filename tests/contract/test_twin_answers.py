"""The twin run judges `generate` by its tokens' scores, for as long as both runs continue the same text."""

import copy

import pytest
import torch
from conftest import recent
from test_static_cache import decoder

from ampdoctor.diagnosis.claims import about_numbers
from ampdoctor.measure.twin import agreement
from ampdoctor.measure.twin.agreement import LOOSE, TIGHT
from ampdoctor.measure.twin.runs import Rank, TwinRun
from ampdoctor.probe.torch.twin.answers import with_answer
from ampdoctor.probe.wire import TwinStep
from ampdoctor.record.numbers import Check

pytestmark = recent
STEPS = 4


def run_of(model, seed=0, **options):
    torch.manual_seed(seed)
    prompts = (torch.arange(1, 6)[None] + 7 * step for step in range(STEPS))
    answers = [with_answer(model.generate, each, max_new_tokens=12, pad_token_id=0, **options)[1] for each in prompts]
    return TwinRun([Rank([TwinStep(answers=[answer]) for answer in answers])])


def judged(reference, candidate, bounds):
    return agreement.short_run(Check(True, steps=STEPS), reference, candidate, bounds, lambda: None)


def with_scores(model, change):
    changed = copy.deepcopy(model)
    changed.get_output_embeddings().register_forward_hook(lambda _, __, scores: change(scores))
    return changed


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    return decoder("llama")


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"do_sample": True}])
def test_an_offset_is_no_difference_and_other_scores_are_one_even_with_the_same_tokens(model, options):
    reference = run_of(model, **options)
    check = judged(reference, run_of(with_scores(model, lambda scores: scores + 3), **options), TIGHT)
    assert (check.other_answers, about_numbers(check)) == ((0, STEPS), ", and keeps the numbers.")
    sharper = run_of(with_scores(model, lambda scores: scores * 1.2), **options)
    assert "outputs differ by 0.2" in judged(reference, sharper, LOOSE).reason


def test_a_fault_in_a_late_token_is_not_thinned_out_by_the_earlier_ones(model):
    calls = iter(range(1000))
    faulty = with_scores(model, lambda scores: scores * (1.1 if next(calls) % 12 == 11 else 1))
    assert not judged(run_of(model), run_of(faulty), LOOSE).passed


def test_texts_that_part_at_a_tie_pass_as_a_precision_and_are_reported(model):
    """Each even token scores as the odd one after it does. Token 1 ends a text, so the lengths differ too."""
    odd = torch.arange(97) % 2

    def tied(preference):
        scored = with_scores(model, lambda scores: scores[..., torch.arange(97) - odd] + preference * odd)
        return run_of(scored, eos_token_id=list(range(1, 97, 2)))

    reference, candidate = tied(-1e-5), tied(1e-5)
    check = judged(reference, candidate, LOOSE)
    assert check.passed and f"changes {STEPS} of {STEPS} generated texts" in about_numbers(check)
    assert "generated texts differ" in judged(reference, candidate, TIGHT).reason


def test_an_exact_remedy_must_not_disturb_the_sampling(model):
    first, second = (run_of(model, seed, do_sample=True) for seed in (0, 1))
    assert "generated texts differ" in judged(first, second, TIGHT).reason
