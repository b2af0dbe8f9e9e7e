"""Which timed blocks count, and how long they are."""

from types import SimpleNamespace

import pytest
import torch
from in_process import mlp, running

from ampdoctor.measure import stats
from ampdoctor.measure.arms import Arm
from ampdoctor.measure.bench import Bench
from ampdoctor.measure.session import Options, Session
from ampdoctor.measure.target import Target
from ampdoctor.record.profile import Device
from ampdoctor.record.setting import Setting, use

QUIET_REPLY = dict.fromkeys(("peak_bytes", "skipped", "new_shapes", "disturbed", "profiling", "problem"), 0)
QUIET_REPLY["edit_obstacles"] = {}
QUIET_REPLY |= {"loader_seconds": 0, "bytes_in_use": [0, 0], "queued": [0, 0], "weights_finite": True, "finite": True}


def repeated(*blocks):
    """Each block is one step, given by its precision and batch size."""
    model, batch = mlp(), SimpleNamespace(size=blocks[0][1])
    with running(lambda: model(torch.ones(batch.size, 32)), "ieee") as order:
        for precision, batch.size in blocks:
            yield order("block", settle=0, steps=1, setting={"precision": precision, "remedies": []})["disturbed"]


def test_each_variant_warms_up_once_on_a_short_last_batch():
    blocks = [(precision, size) for size in (8, 3, 3, 8) for precision in ("ieee", "bf16")]
    assert list(repeated(*blocks)) == [False, False, True, True, False, False, False, False]


def test_new_shapes_count_where_they_keep_coming():
    assert list(repeated(*[("bf16", size) for size in range(1, 9)]))[4:] == [False] * 4


@pytest.mark.parametrize("brief", [False, True])
def test_added_workers_are_timed_over_whole_bursts(brief):
    arm = Arm("workers", Setting().changed(use("loader-workers", workers=12)), step_s=0.05)
    assert Bench(None, Device("cuda", ""), 0)._steps_for(arm, brief)[0] == 12


@pytest.mark.parametrize(("waited_s", "steps"), [(0.0, 1), (0.3, 4)])
def test_a_variants_first_block_spans_a_burst_if_another_waited_for_the_workers(waited_s, steps):
    reply = QUIET_REPLY | {"seconds": 0.5, "loader_seconds": waited_s}
    bench = Bench(SimpleNamespace(request=lambda *_: [reply], launches=1, launch=None), Device("cuda", ""), 4)
    bench._block(Arm("fp32", Setting("fp32")), 1, 0)
    assert bench._steps_for(Arm("bf16", Setting("bf16"), step_s=0.5))[0] == steps


class SimulatedLaunch:
    """A script of 500 steps, on a device that takes 2 ms to get going in each block."""

    several_nodes, phases, readings = False, (), ()

    def __init__(self, step_s):
        self.step, self._step_s = 1, step_s

    def greeting(self, timeout):
        pass

    def close(self):
        pass

    def request(self, order, timeout, stop_on_error=False):
        steps = order.get("steps", 1)
        self.step += steps + order.get("settle", 0)
        return [QUIET_REPLY | {"seconds": 0.002 + steps * self._step_s}]


def simulated_bench(folder, step_s_by_launch):
    steps_s = iter(step_s_by_launch)
    session = Session(Target(["python"], []), folder, Options(launcher=lambda *_: SimulatedLaunch(next(steps_s))))
    session.own_end = 500
    return Bench(session, Device("cuda", ""), 0)


@pytest.mark.parametrize(("reached", "launches"), [(100, 1), (440, 2), (470, 2)])
def test_a_short_scripts_last_steps_are_not_used_for_tiny_blocks(tmp_path, reached, launches):
    bench = simulated_bench(tmp_path, [0.003] * 9)
    best, arm = Arm("best", Setting("bf16"), step_s=0.003), Arm("new", Setting("bf16").changed(use("channels-last")))
    bench.session.launch_for(best).step = reached
    bench.measure([best, arm], best, 3.0)
    assert stats.mean_ms(arm.blocks) == pytest.approx(3.0, rel=0.05)
    assert bench.session.launches == launches


@pytest.mark.parametrize(
    ("steps_s", "gain"), [((0.013, 0.01, 0.01), 1.0), ((0.013, 0.01, 0.013), 1.3), ((0.03, 0.01), 3)]
)
def test_a_host_that_has_sped_up_does_not_pass_for_a_gain_across_processes(tmp_path, steps_s, gain):
    bench = simulated_bench(tmp_path, steps_s)
    best, arm = Arm("best", Setting()), Arm("new", Setting().changed(use("cudnn", benchmark=True)))
    bench.measure([best], best, 3.0)
    bench.measure([arm], best, 3.0)
    reference = bench.surer_reference(best, arm, 3.0)
    assert stats.compare(reference.blocks, arm.blocks).speedup == pytest.approx(gain, rel=0.02)


def test_compiling_does_not_use_up_the_time_for_timing(tmp_path):
    bench, now = simulated_bench(tmp_path, [0.003]), SimpleNamespace(seconds=0.0)
    best, arm = Arm("best", Setting("bf16")), Arm("compiled", Setting("bf16").changed(use("compile")))
    bench.session.own_end, bench.session.clock, send = None, lambda: now.seconds, bench.send

    def slow_at_first(sender, order, steps):
        now.seconds += 60 if sender is arm and order["do"] == "inspect" else 0.003 * steps
        return send(sender, order, steps)

    bench.send = slow_at_first
    assert bench.measure([best, arm], best, 3.0) == "every comparison was settled"
