"""Verdicts, warm-up and the stopping rule, on a fake clock."""

import math
import random
from dataclasses import replace

import pytest

from ampdoctor.measure import stats
from ampdoctor.measure.leaks import Leaks
from ampdoctor.measure.schedule import Rounds, warm_up
from ampdoctor.measure.timer import Timed, Timer
from ampdoctor.measure.timings import Tally, Timing
from ampdoctor.record.profile import Device
from ampdoctor.record.results import Block, Comparison, Finding, Proof, shapes_vary
from ampdoctor.record.script import Script
from ampdoctor.record.setting import RemedyUse, Setting
from ampdoctor.rules import ranked


def race(slowdown, noise, seed, drift=0.0, seconds=15):
    chance, now = random.Random(seed), [0.0]
    reference, other = (Tally(Timing(name, Setting(), step_s=0.01)) for name in "ab")

    def time_block(entry, number, brief):
        step_ms = 10 * (slowdown if entry is other else 1) * math.exp(chance.gauss(0, noise) + drift * now[0])
        steps = 2 if brief else 20
        now[0] += (1 + steps) * step_ms / 1000
        entry.add(Block(1, number, steps, step_ms))

    reason = Rounds(reference, time_block, lambda: now[0], seconds).run([reference, other])
    return stats.compare(reference.blocks, other.blocks), reason, now[0]


@pytest.mark.parametrize(("noise", "drift"), [(0.01, 0), (0.05, 0), (0.2, 0), (0.02, 0.05)])
def test_a_variant_is_rarely_called_different_from_itself(noise, drift):
    verdicts = [race(1.0, noise, seed, drift, seconds=5)[0].verdict for seed in range(100)]
    assert verdicts.count("faster") + verdicts.count("slower") <= 5


def test_a_tenth_slower_is_found_quickly_on_a_machine_that_wanders():
    assert sum(race(1.1, 0.07, seed, seconds=3)[0].verdict == "slower" for seed in range(100)) >= 90


def test_a_clear_result_stops_early_and_noise_stops_at_the_budget():
    comparison, reason, seconds = race(2.0, 0.01, 0)
    assert (comparison.verdict, reason) == ("slower", "every comparison was settled")
    assert comparison.interval[0] < 0.5 < comparison.interval[1]
    assert seconds < 3.3
    comparison, reason, seconds = race(1.0, 0.3, 0, seconds=5)
    assert (comparison.verdict, reason) == ("undecided", "the budget ran out")
    assert 5 < seconds < 6


def test_a_hopeless_variant_leaves_the_budget_to_the_others():
    chance, now = random.Random(0), [0.0]
    entries = fp32, bf16, fp16 = [Tally(Timing(str(step_s), Setting(), step_s=step_s)) for step_s in (0.15, 0.2, 3.5)]

    def time_block(entry, number, brief):
        entry.add(Block(1, number, 1, 1000 * float(entry.timing.name) * math.exp(chance.gauss(0, 0.15))))
        now[0] += entry.blocks[-1].step_ms / 1000

    Rounds(fp32, time_block, lambda: now[0], 10, minor=[fp16]).run(entries)
    assert len(fp16.blocks) == 1
    assert [stats.compare(fp32.blocks, entry.blocks).verdict for entry in (bf16, fp16)] == ["slower", "slower"]


def test_one_short_block_is_never_enough():
    assert stats.compare([Block(1, number, 5, 10) for number in range(9)], [Block(1, 0, 5, 99)]).verdict == "undecided"


def test_a_proof_outranks_a_like_estimate_and_a_finding_whose_remedy_failed_comes_last():
    doubted = Finding("input-bound", 9, [], None, "", "", doubted=True)
    untried, proven = Finding("memory-bound", 8, [], None, "", ""), Finding("cast-overhead", 7, [], Proof(1.3), "", "")
    assert ranked([doubted, untried, proven]) == [proven, untried, doubted]
    assert ranked([doubted, untried]) == [untried, doubted]


@pytest.mark.parametrize(("bound", "first"), [(1.15, "launch-bound"), (1.8, "input-bound")])
def test_a_cause_with_no_remedy_leads_only_if_it_could_gain_more_than_a_proven_one(bound, first):
    bounded = Finding("input-bound", 1.6, [], None, "", "", bound=bound)
    assert ranked([bounded, Finding("launch-bound", 1.8, [], Proof(1.5), "", "")])[0].rule == first


@pytest.mark.parametrize(("step_ms", "looks", "verdict"), [(5, 1, "faster"), (8.5, 2, "faster"), (10, 1, "undecided")])
def test_only_a_promising_change_gets_a_second_look(step_ms, looks, verdict):
    taken = []

    class Wavering(Timer):
        def compare(self, timings, reference, seconds, minor, widest):
            taken.append(seconds)
            rounds = range(4 * seconds)
            steady = tuple(Block(1, number, 1, 10) for number in rounds)
            wavering = tuple(Block(1, number, 1, step_ms * (1.1 if number % 2 else 0.9)) for number in rounds)
            return Timed([replace(reference, blocks=steady), replace(timings[-1], blocks=wavering)], "")

    timer = Wavering(None, Device("cpu", ""), Script())
    comparison = timer.race(Timing("b", Setting()), Timing("a", Setting()), [1, 9, 20]).comparison
    assert (len(taken), comparison.verdict) == (looks, verdict)


def test_same_needs_evidence_and_small_effects_are_same():
    assert race(1.01, 0.001, 0)[0].verdict == "same"
    assert stats.compare([Block(1, 0, 5, 10)], [Block(1, 0, 5, 99)]).verdict == "undecided"


def test_processes_must_differ_by_more_than_their_blocks():
    def blocks(launch, step_ms):
        return [Block(launch, number, 5, step_ms + number / 1000) for number in range(5)]

    assert stats.compare(blocks(1, 10), blocks(1, 10.4)).verdict == "slower"
    assert stats.compare(blocks(1, 10), blocks(2, 10.4)).verdict == "undecided"


def test_the_mean_keeps_rare_slow_steps():
    steady = [Block(1, number, 2, 10) for number in range(200)]
    mostly_faster = [Block(1, number, 2, 8 if number % 10 else 128) for number in range(200)]
    assert stats.mean_ms(mostly_faster) == 20
    comparison = stats.compare(steady, mostly_faster)
    assert (comparison.verdict, comparison.speedup) == ("slower", pytest.approx(0.5))


def test_many_blocks_do_not_hide_a_wandering_machine():
    def wandering(launch, level):
        return [Block(launch, number, 2, level * (1.2 if number // 50 % 2 else 0.8)) for number in range(400)]

    assert stats.compare(wandering(1, 10), wandering(2, 11.2)).verdict == "undecided"
    assert stats.interval_ms(wandering(1, 10))[1] > 11


@pytest.mark.parametrize(
    ("times", "skips", "blocks"),
    [([900, 400, 100, 50, 49, 49], 0, 5), ([50] * 9, 4, 5), ([50] * 9, 0, 2), ([800] * 9, 0, 1)],
)
def test_warm_up_lasts_until_steps_and_loss_scale_are_steady(times, skips, blocks):
    done = []

    def time_block(steps):
        done.append(Block(1, -1, steps, times[len(done)], skipped=len(done) < skips))
        return done[-1]

    steady_s, _ = warm_up(time_block, 2 if times[0] == 900 else 1, 1000)
    assert (len(done), steady_s) == (blocks, times[blocks - 1] / 1000)


def test_a_large_difference_needs_few_rounds():
    fast, slow = (
        [Block(1, number, 1, ms) for number, ms in enumerate(each)] for each in ([100, 130, 110], [1000, 900, 1200])
    )
    assert stats.compare(fast, slow).verdict == "slower"


@pytest.mark.parametrize(("hiccup_ms", "verdict"), [(280, "slower"), (600, "undecided")])
def test_a_hiccup_of_the_reference_leaves_a_far_slower_variant_open_only_if_it_comes_near(hiccup_ms, verdict):
    fast = [Block(1, number, 1, ms) for number, ms in enumerate([*[130] * 20, hiccup_ms, 165])]
    assert stats.compare(fast, [Block(1, 20, 1, 906), Block(1, 21, 1, 919)]).verdict == verdict


def test_a_leak_limits_every_setting_but_those_with_its_cure():
    def entry(*names):
        return Setting(remedies=[RemedyUse(name) for name in names])

    leaks, written, cured = Leaks(limit_mb=1000), entry(), entry("no-grad")
    assert [leaks.note(written, 10, 100 * block, 10 * block) for block in (1, 2)] == [False, True]
    assert leaks.reach(written) == leaks.reach(cured) == 100
    assert not any(leaks.note(cured, 0, 200, step) for step in (30, 40))
    assert (leaks.reach(entry("no-grad", "compile")), leaks.reach(entry("compile"))) == (None, 100)
    [leaks.note(cured, 10, 500, 50) for _ in range(2)]
    assert leaks.reach(cured) == 100


def test_a_large_gain_can_be_asked_for_more_exactly():
    rough, exact = Comparison("faster", 10, (9, 11)), Comparison("faster", 10, (9.7, 10.3))
    assert stats.is_settled(rough)
    assert [stats.is_settled(each, widest=0.05) for each in (rough, exact)] == [False, True]


@pytest.mark.parametrize(
    ("steps", "new_shapes", "varies"), [(8, 1, False), (8, 2, True), (900, 9, False), (900, 10, True)]
)
def test_a_rare_new_shape_is_no_churn(steps, new_shapes, varies):
    assert shapes_vary([Block(1, 0, steps, 10, new_shapes=new_shapes)]) == varies


def test_a_difference_near_the_smallest_that_counts_is_decided():
    verdicts = [race(1.028, 0.04, seed, seconds=5)[0].verdict for seed in range(40)]
    assert verdicts.count("same") + verdicts.count("slower") >= 38


def with_hiccups(seed, slowdown, shown, loads_itself=True):
    """Pairs of 12 ms of work, and a loader that now and then takes several times its 2 ms."""
    chance = random.Random(seed)

    def block(number, work_ms):
        loader_ms = 2 + chance.expovariate(1 / 4) * (chance.random() < 0.4)
        step_ms = work_ms * chance.gauss(1, 0.02) + shown * loader_ms
        return Block(1, number, 8, step_ms, loader_ms, loads_itself=loads_itself)

    return stats.compare(*([block(number, 12 * factor) for number in range(30)] for factor in (1, slowdown)))


@pytest.mark.parametrize("shown", [0.0, 0.5, 1.0])
@pytest.mark.parametrize(("slowdown", "verdict"), [(1.0, "same"), (1.08, "slower")])
def test_a_loaders_hiccups_neither_hide_nor_fake_a_difference(shown, slowdown, verdict):
    found = [with_hiccups(seed, slowdown, shown) for seed in range(60)]
    true = (12 + 3.6 * shown) / (12 * slowdown + 3.6 * shown)
    assert {each.verdict for each in found} == {verdict}
    assert sum(each.interval[0] < true < each.interval[1] for each in found) >= 51


def test_a_wait_that_may_depend_on_the_setting_is_left_as_measured():
    assert sum(with_hiccups(seed, 1.0, 1.0, False).verdict == "undecided" for seed in range(20)) > 15


@pytest.mark.parametrize(("working_ms", "verdict"), [(60, "same"), (119, "same"), (135, "undecided")])
def test_a_variant_that_just_keeps_up_with_the_workers_runs_at_their_pace(working_ms, verdict):
    # From timm's train.py on an H200, where fp32 works for 119 ms and fp16 for 57.
    fp32_ms, fp16_ms = [168, 123, 143, 125, 125], [133, 129, 120, 125, 123]
    fp32_ms = [max(each, working_ms) for each in fp32_ms]
    fp32 = [Block(1, at, 4, ms, ms - working_ms, paced=ms > 1.25 * working_ms) for at, ms in enumerate(fp32_ms)]
    fp16 = [Block(1, at, 4, ms, ms - 57, paced=True) for at, ms in enumerate(fp16_ms)]
    assert stats.compare(fp32, fp16).verdict == stats.compare(fp16, fp32).verdict == verdict


def test_an_uneven_pace_is_timed_on_after_its_verdict():
    def compared(rounds):
        chance = random.Random(3)
        sides = [[Block(1, at, 4, chance.gauss(140, 15), 80, paced=True) for at in range(rounds)] for _ in range(2)]
        return stats.compare(*sides)

    assert compared(4).verdict == compared(40).verdict == "same"
    assert not stats.is_settled(compared(4))
    assert stats.is_settled(compared(40))
