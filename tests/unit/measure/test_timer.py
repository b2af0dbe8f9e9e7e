"""Which timed blocks count, and how long they are."""

import random
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from in_process import mlp, running
from msgspec import structs

from ampdoctor.measure import stats
from ampdoctor.measure.side_variants import with_side_variants
from ampdoctor.measure.timer import Timer, TimingInterrupted
from ampdoctor.measure.timings import Timing
from ampdoctor.measure.variants import Variants
from ampdoctor.probe import wire
from ampdoctor.probe.core.accumulation import Accumulation
from ampdoctor.process.ended import Ended
from ampdoctor.process.pool import LaunchLost, Options, ProcessPool
from ampdoctor.process.target import Target
from ampdoctor.record.memory import MemoryUse
from ampdoctor.record.profile import Device
from ampdoctor.record.script import Loader, Script
from ampdoctor.record.setting import Setting, use


def repeated(*blocks):
    """Each block is one step, given by its precision and batch size."""
    model, batch = mlp(), SimpleNamespace(size=blocks[0][1])
    with running(lambda: model(torch.ones(batch.size, 32)), "ieee") as order:
        for precision, batch.size in blocks:
            yield order(wire.TimeBlock(1), precision).disturbed


def test_each_variant_warms_up_once_on_a_short_last_batch():
    blocks = [(precision, size) for size in (8, 3, 3, 8) for precision in ("ieee", "bf16")]
    assert list(repeated(*blocks)) == [False, False, True, True, False, False, False, False]


def test_new_shapes_count_where_they_keep_coming():
    assert list(repeated(*[("bf16", size) for size in range(1, 9)]))[4:] == [False] * 4


class SimulatedLaunch:
    """On a device that takes 2 ms to get going in each block."""

    several_nodes = False

    def __init__(self, step_s, waiting=0.0, on_order=lambda *_: None, grows=1):
        self._grows = grows
        self.progress, self._step_s, self._waiting, self._on_order = wire.Progress(1), step_s, waiting, on_order

    def greeting(self, timeout):
        pass

    def close(self):
        pass

    def request(self, order, setting, timeout, stop_on_error=False):
        self._on_order(order, setting)
        self.progress = wire.Progress(self.progress.step + order.length)
        if not isinstance(order, wire.TimeBlock):
            return [wire.Finiteness(True)]
        seconds = 0.002 + order.steps * self._step_s
        size = self._grows if setting and setting.remedies else 1
        return [wire.BlockResult(seconds, self._waiting * seconds, input_values=size * 100 * order.steps)]


def simulated(folder, steps_s_by_launch, lifetime=500, workers=0, **launch):
    steps_s = iter(steps_s_by_launch)
    pool = ProcessPool(Target(["python"], []), folder, Options(), lambda *_: SimulatedLaunch(next(steps_s), **launch))
    pool._own_end = lifetime
    return Timer(pool, Device("cuda", ""), Script(loader=Loader(workers, None)))


def with_remedy(name, **options):
    return Timing(name, Setting("bf16").changed(use(name, **options)))


BF16 = Timing("bf16", Setting("bf16"))


def test_added_workers_are_timed_over_whole_bursts(tmp_path):
    timed = simulated(tmp_path, [0.05]).time(with_remedy("loader-workers", workers=12), 3.0)
    assert {block.steps for block in timed.blocks} == {12}


@pytest.mark.parametrize(("waiting", "steps"), [(0.0, 1), (0.6, 4)])
def test_a_variants_first_block_spans_a_burst_if_the_warm_up_waited_for_the_workers(tmp_path, waiting, steps):
    assert simulated(tmp_path, [0.5], workers=4, waiting=waiting).time(BF16, 3.0).blocks[0].steps == steps


@pytest.mark.parametrize(("reached", "launches"), [(100, 1), (440, 2), (470, 2)])
def test_a_short_scripts_last_steps_are_not_used_for_tiny_blocks(tmp_path, reached, launches):
    timer, best = simulated(tmp_path, [0.003] * 9), Timing("best", Setting("bf16"), step_s=0.003)
    timer.pool.request(best, wire.Observe(reached), 1)
    _, new = timer.compare([best, with_remedy("channels-last")], best, 3.0).timings
    assert new.step_ms == pytest.approx(3.0, rel=0.05)
    assert timer.pool.launches == launches


@pytest.mark.parametrize(
    ("steps_s", "gain"), [((0.013, 0.01, 0.01), 1.0), ((0.013, 0.01, 0.013), 1.3), ((0.03, 0.01), 3)]
)
def test_a_host_that_has_sped_up_does_not_pass_for_a_gain_across_processes(tmp_path, steps_s, gain):
    timer = simulated(tmp_path, steps_s)
    best = timer.time(BF16, 3.0)
    new = timer.time(with_remedy("cudnn", benchmark=True), 3.0, best)
    reference = timer.surer_reference(best, new, 3.0)
    assert stats.compare(reference.blocks, new.blocks).speedup == pytest.approx(gain, rel=0.02)


def test_compiling_does_not_use_up_the_time_for_timing(tmp_path):
    now = SimpleNamespace(seconds=0.0)

    def slow_at_first(order, setting):
        now.seconds += 60 if setting.remedies and isinstance(order, wire.CheckFinite) else 0.003 * order.length

    timer = simulated(tmp_path, [0.003], lifetime=None, on_order=slow_at_first)
    timer.pool.request(BF16, wire.Observe(0), 1)
    timer.pool.clock = lambda: now.seconds
    assert timer.compare([BF16, with_remedy("compile")], BF16, 3.0).stopped_because == "every comparison was settled"


def test_an_interruption_hands_over_the_blocks_so_far_and_changes_no_earlier_timing(tmp_path):
    orders = iter(range(7))

    def interrupt(*_):
        if next(orders, None) is None:
            raise KeyboardInterrupt

    with pytest.raises(TimingInterrupted) as interrupted:
        simulated(tmp_path, [0.01], on_order=interrupt).time(BF16, 3.0)
    assert interrupted.value.timed.timings[0].blocks
    assert not BF16.blocks


@pytest.mark.parametrize(("grows", "gain"), [(1, 1), (2, 2), (3, 2)])
def test_a_larger_batch_counts_only_as_far_as_the_models_input_grew(tmp_path, grows, gain):
    timer = simulated(tmp_path, [0.01, 0.01], lifetime=None, grows=grows)
    plain, larger = (timer.time(each, 1) for each in (BF16, with_remedy("larger-batch", times=2)))
    assert plain.step_ms / larger.step_ms == pytest.approx(gain, rel=0.05)


def test_batches_that_piled_up_in_the_scripts_own_queue_are_used_up_untimed(tmp_path):
    class Fed(SimulatedLaunch):
        """A step takes 1 ms with a stored batch, and waits 49 ms more without."""

        stored = 0

        def request(self, order, *args, **options):
            replies = super().request(order, *args, **options)
            if not isinstance(order, wire.TimeBlock):
                return replies
            before = max(0, self.stored - order.settle)
            self.stored, waited = max(0, before - order.steps), 0.049 * max(0, order.steps - before)
            return [wire.BlockResult(0.001 * order.steps + waited, waited, queued=(before, self.stored))]

    launch = Fed(0.05)
    pool = ProcessPool(Target(["python"], []), tmp_path, Options(), lambda *_: launch)
    timer = Timer(pool, Device("cuda", ""), Script(queue=("train.py", 1)))
    warm = timer.time(BF16, 1.0)
    launch.stored = 300
    assert {round(block.step_ms) for block in timer.time(warm.anew(), 1.0).blocks} == {50}


@pytest.mark.parametrize(("queue", "is_brief"), [(None, True), (("train.py", 1), False)])
def test_a_step_that_waits_for_its_own_queue_gets_no_brief_blocks(tmp_path, queue, is_brief):
    """Their edges, where a batch is already half made, would be most of them."""
    pool = ProcessPool(Target(["python"], []), tmp_path, Options(), lambda *_: SimulatedLaunch(0.01, waiting=0.5))
    timer = Timer(pool, Device("cpu", ""), Script(queue=queue))
    warm = timer.time(BF16, 3.0)
    assert (timer._steps_for(warm, brief=True) < timer._steps_for(warm)) == is_brief


class Prefetched(SimulatedLaunch):
    """Four workers keep up to 8 batches ready, and deliver one every `pace_s`. Only fp32 is slower than that."""

    pace_s, ready = 0.11, 0.0

    def request(self, order, setting, *args, **options):
        replies = super().request(order, setting, *args, **options)
        if not isinstance(order, wire.TimeBlock):
            return replies
        step_s = 0.2 if setting.precision == "fp32" else 0.06
        self.wait_over(order.settle, step_s)
        before, waited = int(self.ready), self.wait_over(order.steps, step_s)
        return [wire.BlockResult(order.steps * step_s + waited, waited, queued=(before, int(self.ready)))]

    def wait_over(self, steps, step_s):
        ready = self.ready + steps * (step_s / self.pace_s - 1)
        self.ready = min(8, max(0, ready))
        return max(0, -ready) * self.pace_s


@pytest.mark.parametrize(("later_pace_s", "step_ms"), [(0.11, 110), (0.03, 60)])
def test_a_variant_does_not_live_on_batches_that_piled_up_under_a_slower_one(tmp_path, later_pace_s, step_ms):
    launch, fp32 = Prefetched(0), Timing("fp32", Setting("fp32"))
    pool = ProcessPool(Target(["python"], []), tmp_path, Options(), lambda *_: launch)
    timer = Timer(pool, Device("cuda", ""), Script(loader=Loader(4, None)))
    assert timer.time(Timing("fp16", Setting("fp16")), 3.0).step_ms == pytest.approx(110)
    timer.time(fp32, 3.0)
    timer.time(fp32, 3.0)
    launch.pace_s = later_pace_s
    assert timer.compare([fp32, BF16], fp32, 3.0, [BF16]).timings[1].step_ms == pytest.approx(step_ms, rel=0.05)


class Bursts(SimulatedLaunch):
    """Four workers deliver a batch each, every 0.76 s. Either step is faster than that."""

    now, fetched = 0.0, 0

    def request(self, order, setting, *args, **options):
        replies = super().request(order, setting, *args, **options)
        step_s = 0.12 if setting.precision == "fp32" else 0.06
        if not isinstance(order, wire.TimeBlock):
            self.run(order.length, step_s)
            return replies
        self.run(order.settle, step_s)
        seconds = self.run(order.steps, step_s)
        return [wire.BlockResult(seconds, max(0.0, seconds - order.steps * step_s))]

    def run(self, steps, step_s):
        began = self.now
        for _ in range(steps):
            self.now, self.fetched = max(self.now, 0.76 * (self.fetched // 4)) + step_s, self.fetched + 1
        return self.now - began


@pytest.mark.parametrize("fetched", range(4))
def test_workers_that_set_the_pace_give_both_precisions_the_same_time(tmp_path, fetched):
    launch, fp32 = Bursts(0), Timing("fp32", Setting("fp32"))
    launch.run(fetched, 0.06)
    pool = ProcessPool(Target(["python"], []), tmp_path, Options(), lambda *_: launch)
    timer = Timer(pool, Device("cuda", ""), Script(loader=Loader(4, None)))
    half, full = timer.compare([BF16, fp32], fp32, 12.0).timings
    assert {round(block.step_ms) for block in (*half.blocks, *full.blocks)} == {190}
    assert stats.compare(full.blocks, half.blocks).verdict == "same"


@pytest.mark.parametrize(("warm_up_ms", "strict_ran"), [(0, True), (5000, False)])
def test_side_variants_do_not_hold_up_the_report(tmp_path, warm_up_ms, strict_ran):
    class Emulating(SimulatedLaunch):
        def request(self, order, setting, timeout, **options):
            if setting.precision == "fp16" and timeout < 100:
                raise Ended(None, hung=True, was_busy=True)
            return super().request(order, setting, timeout, **options)

    pool = ProcessPool(Target(["python"], []), tmp_path, Options(), lambda *_: Emulating(0.01))
    timer = Timer(pool, Device("cuda", ""), Script())
    fp32 = replace(timer.time(Timing("fp32", Setting("fp32")), 1.0), warm_up_ms=warm_up_ms)
    others = {name: Timing(name, Setting(name)) for name in ("ieee", "fp16", "bf16")}
    variants = with_side_variants(timer, Variants({"fp32": fp32, **others}), 3.0)
    assert variants["fp16"].error.startswith("stopped, since a step took over")
    assert (variants["bf16"].ran, variants["ieee"].ran, pool.notes) == (True, strict_ran, {})


@pytest.mark.parametrize("step", [1, 2, 3])
def test_a_side_variant_is_not_blamed_for_a_wait_that_the_script_has_at_that_step(tmp_path, step):
    class Saving(SimulatedLaunch):
        def request(self, order, setting, timeout, **options):
            if self.progress.step < saves_at <= self.progress.step + order.length and timeout < 100:
                raise Ended(None, hung=True)
            return super().request(order, setting, timeout, **options)

    pool, saves_at = ProcessPool(Target(["python"], []), tmp_path, Options(), lambda *_: Saving(0.01)), 0
    timer = Timer(pool, Device("cuda", ""), Script())
    fp32 = timer.time(Timing("fp32", Setting("fp32")), 1.0)
    saves_at = pool.step + step
    others = {name: Timing(name, Setting(name)) for name in ("ieee", "fp16", "bf16")}
    assert all(each.ran for each in with_side_variants(timer, Variants({"fp32": fp32, **others}), 3.0).distinct())


def test_batches_that_are_given_again_do_not_pass_for_shapes_that_recur():
    model = mlp()
    with running(lambda: model(torch.ones(random.randint(1, 5000), 32)), "ieee") as order:
        *_, last = (order(wire.TimeBlock(1, 1, number)) for number in range(5) for _ in range(2))
    assert last.shapes.once == last.shapes.distinct == 10


@pytest.mark.parametrize(("on_cpu", "peaks"), [(True, [3.0, None]), (False, [270.0, 270.0])])
def test_the_peaks_of_a_report_are_all_of_one_kind(tmp_path, on_cpu, peaks):
    timed = simulated(tmp_path, [0.01]).time(BF16, 1.0)
    blocks = [structs.replace(block, peak_memory_mb=270.0) for block in timed.blocks]
    timings = {name: replace(timed, name=name, blocks=blocks) for name in ("fp32", "bf16")}
    variants = Variants(timings, memory={"fp32": MemoryUse(3.0, {}, [], [])})
    assert [each.peak_memory_mb for each in variants.for_record(on_cpu)] == peaks


def test_the_usual_length_is_one_that_nine_batches_in_ten_fit():
    model, lengths = torch.nn.Embedding(4, 4), iter([500, *range(1, 20), *[1] * 9])
    with running(lambda: model(torch.ones(2, next(lengths), dtype=torch.long)), "ieee") as order:
        assert order(wire.TimeBlock(19)).shapes.usual_length == 18


def test_a_block_that_first_shows_the_wait_for_workers_is_taken_again_over_a_whole_burst(tmp_path):
    launch, warm = Prefetched(0), replace(BF16, step_s=0.06)
    launch.pace_s = 0.3
    pool = ProcessPool(Target(["python"], []), tmp_path, Options(), lambda *_: launch)
    pool.request(warm, wire.CheckFinite(), 1)
    pool.note_warm(warm)
    timer = Timer(pool, Device("cuda", ""), Script(loader=Loader(8, None)))
    assert {block.steps for block in timer.time(warm, 3.0).blocks} == {8}


@pytest.mark.parametrize(
    ("passes", "changed_at"),
    [
        ([1] * 40 + [2] * 5, 41),
        ([4] * 50 + [1] + [4] * 50 + [1], None),  # an epoch's last step
        ([1, 3, 2, 2, *[1] * 40, 2, 2], None),
    ],
)
def test_only_a_lasting_change_in_a_steady_loop_is_one_of_accumulation(passes, changed_at):
    accumulation = Accumulation()
    for step, count in enumerate([7, *passes]):
        for _ in range(count):
            accumulation.note_backward()
        accumulation.step_ended(step)
    assert accumulation.changed_at == changed_at


def test_a_crash_just_after_a_switch_is_kept_for_a_run_from_the_start_to_explain(tmp_path):
    class Drifting(SimulatedLaunch):
        def request(self, order, setting, timeout, **options):
            if setting.precision == "bf16" and self.progress.step > 100:
                raise Ended(1, "AssertionError: no finite loss")
            return super().request(order, setting, timeout, **options)

    pool = ProcessPool(Target(["python"], []), tmp_path, Options(), lambda *_: Drifting(0.01))
    pool.request(Timing("fp32", Setting("fp32")), wire.TimeBlock(200), 1)
    with pytest.raises(LaunchLost):
        pool.request(BF16, wire.TimeBlock(1), 1)
    assert ([(each.setting_key, each.step) for each in pool.mishaps], pool.notes) == ([(BF16.setting.key, 201)], {})


def test_a_variant_is_not_blamed_for_weights_that_others_have_spoilt(tmp_path):
    class Spoilable(SimulatedLaunch):
        is_sound = True

        def request(self, order, setting, *rest, **options):
            self.is_sound = self.is_sound and setting.precision == "fp32"
            replies = super().request(order, setting, *rest, **options)
            return [replace(replies[0], weights_finite=self.is_sound)] if isinstance(order, wire.TimeBlock) else replies

    pool = ProcessPool(Target(["python"], []), tmp_path, Options(), lambda *_: Spoilable(0.01))
    timings = [Timing(name, Setting(name)) for name in ("fp16", "bf16", "tf32", "fp32")]
    timed = Timer(pool, Device("cuda", ""), Script()).compare(timings, timings[-1], 1).timings
    assert [(each.ran, each.finite) for each in timed] == [(True, False)] * 3 + [(True, True)]
