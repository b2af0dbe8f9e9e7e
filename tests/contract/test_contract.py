"""Every remedy and precision really acts, and leaves a whole job as the plain one ends."""

import zlib

import pytest
from conftest import IS_RECENT
from generated import Job, Plan, differences
from subjects import ON_RANKS, REMEDIES, SUBJECTS, TESTED_APART, is_acting, trial, trials_on_two_ranks, under

from ampdoctor.remedies import catalog
from ampdoctor.remedies.spec import Fidelity, Scope

pytestmark = pytest.mark.skipif(not IS_RECENT, reason="needs torch 2.7")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def seeds_for(name, count):
    return range(zlib.crc32(name.encode()) % 10_000, 20_000)[:count]


def test_every_remedy_that_a_recipe_can_hold_is_under_contract():
    usable = {name for name, spec in catalog().items() if spec.scope is not Scope.SOURCE}
    assert usable == {*REMEDIES, *ON_RANKS, *TESTED_APART}
    changing = {name: catalog()[name].allowance for name in usable if catalog()[name].fidelity is Fidelity.CHANGES}
    assert changing == {"compress-gradients": "compression", "fp8-linear": "fp8"}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SUBJECTS)
def test_it_acts(name, device):
    assert (is_acting(name, device, is_applied=False), is_acting(name, device, is_applied=True)) == (False, True)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", SUBJECTS)
def test_generated_jobs_end_as_their_plain_twins(name, device):
    outcomes = [trial(name, seed, device) for seed in seeds_for(name, 1 if name == "compile" else 4)]
    assert [outcome for outcome in outcomes if not outcome.agrees] == []


def test_generated_jobs_on_two_ranks_end_as_their_plain_twins(tmp_path):
    cases = [(name, seeds_for(name, 1)[0]) for name in SUBJECTS | ON_RANKS if name not in ("compile", "no-grad")]
    outcomes = trials_on_two_ranks(cases, tmp_path)
    assert [outcome for outcome in outcomes if not outcome.agrees] == []
    assert min(outcome.worst[1] for outcome in outcomes if outcome.names[0] == "compress-gradients") > 1e-4


def test_graphs_move_a_gradient_penalty_less_than_half_precision_itself_does():
    def ended(recipe, autocast):
        with under(recipe):
            return Job(Plan(117, {"gradient penalty": 5}, autocast=autocast)).run()

    plain = ended([], autocast=True)
    moved, rounding = (differences(plain, ended(*other))["updates"] for other in [(["cuda-graphs"], True), ([], False)])
    assert moved < rounding / 2
