"""The search, on a timer whose step times come from a formula."""

import math
from dataclasses import replace
from itertools import count
from types import SimpleNamespace

import pytest

from ampdoctor.changes import describe
from ampdoctor.measure.proof import Prover
from ampdoctor.measure.timer import Timed, Timer
from ampdoctor.measure.timings import Timing
from ampdoctor.measure.variants import Variants
from ampdoctor.record.environment import Environment, GpuState
from ampdoctor.record.numbers import Check
from ampdoctor.record.profile import Device, Operator, Profile
from ampdoctor.record.results import Block, Finding, Trial, Variant
from ampdoctor.record.run import Record
from ampdoctor.record.script import Optimizer, Script
from ampdoctor.record.setting import Change, Setting, SourceEdit, use
from ampdoctor.rules import RULES
from ampdoctor.rules.evidence import Evidence
from ampdoctor.rules.speed import launch_bound
from ampdoctor.tuning.moves import moves_for
from ampdoctor.tuning.search import Search

GPU = Device("cuda", "NVIDIA H100", (9, 0))


class FormulaTimer(Timer):
    def __init__(self, price):
        options = SimpleNamespace(progress=lambda _: None, budget=None)
        pool = SimpleNamespace(clock=lambda: 0.0, forget_all_but=lambda _: None, options=options)
        pool.can_share = lambda first, second: first.lasting_key == second.lasting_key
        super().__init__(pool, GPU, Script())
        self.price, self.timed, self._launches = price, [], count()

    def compare(self, timings, reference, seconds, minor=(), widest=None):
        launch = next(self._launches)  # only blocks that are timed together form pairs

        def timed(timing):
            step_ms = self.price(timing.setting.precision, {use.name: use.options for use in timing.setting.remedies})
            blocks = (Block(launch, number, 1, step_ms * (1 + number % 2 / 1000)) for number in range(6))
            return replace(timing, blocks=(*timing.blocks, *blocks))

        self.timed.append(timings[-1].setting.key)
        return Timed(list(map(timed, timings)), "")


def proven(finding, timer, subject, measured, seconds, check=None):
    *_, (last,) = Prover(timer, subject, measured, lambda *_: check).prove([finding], seconds)
    return last


class FormulaJudge:
    """By default, any remedy in fp16 fails its twin run."""

    def __init__(self, strays=lambda precision, remedies: precision == "fp16" and remedies):
        self.strays, self.own = strays, None

    def precision(self, setting):
        return self.recipe(Setting(setting.precision))

    def recipe(self, setting):
        precision = self.own if setting.precision == "as-written" else setting.precision
        return Check(not self.strays(precision, {remedy.name for remedy in setting.remedies}), reason="it strays")


def searched(written, price, *trials, rule="cast-overhead", first_noise=0.0, proving=False, races=math.inf, judge=None):
    timer = FormulaTimer(price)
    untimed = [Timing(n, Setting(n), finite=n != written or rule != "overflow") for n in ("fp32", "fp16", "bf16")]
    timings = {timing.name: timing for timing in timer.compare(untimed, None, 0).timings}
    for block in timings[written].blocks:
        block.step_ms *= 1 + first_noise * (-1) ** block.round
    half = None if written == "fp32" else written
    finding = Finding(rule, 1, [], None, "", "", kind=RULES[rule].kind)
    finding.trials = [each if isinstance(each, Trial) else Trial(each) for each in trials]
    finding.severity = "wrong" if rule == "overflow" else "slow"
    record = Record(command="run", subject=half or "bf16", findings=[finding], environment=Environment(device=GPU))
    record.script = Script(autocast=[("cuda", half, None)] if half else [])
    record.variants = [
        Variant(name, timing.blocks[0].step_ms, finite=timing.finite) for name, timing in timings.items()
    ]
    timer.timed = []
    timer.pool.clock = lambda: 100.0 * (len(timer.timed) >= races)
    judge = judge or FormulaJudge()
    judge.own = written
    search = Search(record, Variants(timings | {"as-written": timings[written]}), timer, judge, 100)
    search.run()
    best = search.best.timing.setting
    if proving:
        return proven(finding, timer, timings[record.subject], search.measured(), 5)
    return best.precision, sorted(remedy.name for remedy in best.remedies), timer.timed


@pytest.mark.parametrize("written", ["bf16", "fp32"])
@pytest.mark.parametrize(("mended_ms", "best"), [(1, ("bf16", ["half-weights"])), (3, ("fp32", []))])
def test_a_remedy_is_tried_in_its_own_precision_though_fp32_leads(written, mended_ms, best):
    def price(precision, remedies):
        return 2 if precision == "fp32" else mended_ms if remedies else 5

    assert searched(written, price, use("half-weights"))[:2] == best


@pytest.mark.parametrize("races", [1, math.inf], ids=["the budget runs out", "it lasts"])
def test_half_precision_is_dropped_where_the_remedy_alone_gains(races):
    found = searched("fp32", lambda _, remedies: 1 if remedies else 9, use("fused-optimizer"), races=races)
    assert found[:2] == ("fp32", ["fused-optimizer"])


def test_no_budget_goes_to_a_half_precision_that_the_device_lacks():
    def price(precision, remedies):
        return (2 if precision == "fp32" else 20) / (1 + len(remedies))

    *best, timed = searched("fp32", price, use("fused-optimizer"), Trial(Change(precision="fp32"), decisive=True))
    assert best == ["fp32", ["fused-optimizer"]]
    assert timed[0] == Setting("fp32").changed(use("fused-optimizer")).key


def test_a_noisy_first_timing_does_not_hide_a_gain_in_another_process():
    def price(precision, remedies):
        return (3 if precision == "bf16" else 30) - len(remedies)

    assert searched("bf16", price, use("loader-workers", workers=2), first_noise=0.4)[1] == ["loader-workers"]


def test_a_cure_for_overflow_is_not_forced_on_a_setting_that_is_finite():
    def price(precision, remedies):
        return (2 if precision == "fp32" else 4) / (1 + len(remedies))

    assert searched("fp16", price, Change(precision="bf16"), use("no-grad"), rule="overflow")[0] == "fp32"


def test_a_hidden_gain_is_found_on_the_second_pass_and_nothing_is_timed_twice():
    def price(precision, remedies):
        return (10 if "cuda-graphs" not in remedies else 2 if "channels-last" in remedies else 4) * (
            1 + (precision != "bf16")
        )

    *best, timed = searched("bf16", price, use("channels-last"), use("cuda-graphs"), use("fused-optimizer"))
    assert best == ["bf16", ["channels-last", "cuda-graphs"]]
    assert len(timed) - len(set(timed)) <= 1  # pruning times a smaller setting again


@pytest.mark.parametrize(("each", "kept"), [(0.98, ["cuda-graphs", "fused-optimizer"]), (0.988, [])])
def test_gains_too_small_alone_are_kept_if_they_count_together(each, kept):
    def price(precision, remedies):
        return (10 if precision == "bf16" else 30) * each ** len(remedies)

    assert searched("bf16", price, use("cuda-graphs"), use("fused-optimizer"))[1] == kept


@pytest.mark.parametrize(("host_ms", "kept"), [(2.2, ["channels-last", "compile", "whole-step"]), (0.5, None)])
def test_remedies_for_the_host_and_the_gpu_are_tried_together_where_each_hides_the_other(host_ms, kept):
    def price(precision, remedies):
        host = 12 if "cuda-graphs" not in remedies else 0.4 if "whole-step" in remedies else host_ms
        device = 2.15 * math.prod({"compile": 0.7, "channels-last": 0.8}.get(name, 1) for name in remedies)
        return max(host, device) * (1 if precision == "bf16" else 9)

    trials = map(use, ("cuda-graphs", "half-activations", "channels-last", "whole-step", "compile"))
    assert searched("bf16", price, *trials)[1] == sorted(["cuda-graphs", *(kept or ["channels-last", "compile"])])


@pytest.mark.parametrize(("compiled", "is_kept"), [(0.4, True), (0.9, False)])
def test_cudnns_autotuning_is_tried_once_convolutions_fill_the_shortened_step(compiled, is_kept):
    operators = [Operator("aten::conv2d", "convolution", ms=2, shapes=[[8, 3, 9, 9]]), Operator("bn", "other", ms=8)]
    record = Record(command="run", subject="bf16", environment=Environment(device=GPU))
    record.environment.settings = {"cudnn_benchmark": False}
    record.script = Script(models=["Net"], autocast=[("cuda", "bf16", None)])
    record.variants = [Variant("bf16", profile=Profile("", True, 10, 10, {}, operators))]
    gains = {"compile": compiled, "cudnn": 0.9}
    timer = FormulaTimer(lambda _, remedies: 10 * math.prod(gains.get(name, 1) for name in remedies))
    timing = timer.time(Timing("bf16", Setting("bf16")), 1)
    search = Search(record, Variants({"bf16": timing, "as-written": timing}), timer, FormulaJudge(), 100)
    search.run()
    assert [each.name for each in search.best.timing.setting.remedies] == ["compile", *["cudnn"] * is_kept]


@pytest.mark.parametrize(("was_interrupted", "fate"), [(True, "open"), (False, "dropped")])
def test_a_gain_that_an_interruption_left_unconfirmed_stays_open(was_interrupted, fate):
    log = search_on_wide_layers(lambda remedies: 0.5 if "compile" in remedies else 1).log
    assert [each.fate for each in log.final([], [], was_interrupted) if "gained" in each.outcome] == [fate]


def timed(setting, launch, *steps_ms):
    return Timing("", setting, blocks=tuple(Block(launch, number, 1, ms) for number, ms in enumerate(steps_ms)))


def test_a_proof_reuses_a_timing_with_the_reference_from_its_own_process():
    change, timer = use("debug-off"), FormulaTimer(None)
    finding = Finding("debug-mode", 2, [], None, "", "", trials=[Trial(change, decisive=True)])
    subject = timed(Setting("bf16"), 1, 10, 10.01, 10, 10.01)
    # The second process has a slower host, which would hide the gain.
    later = [timed(subject.setting, 2, 12, 12.01, 12, 12), timed(subject.setting.changed(change), 2, 10, 10, 10, 10)]
    finding = proven(finding, timer, subject, [subject, *later], 5)
    assert (finding.status, timer.timed) == ("proven", [])
    assert finding.proof.speedup == pytest.approx(1.2, rel=0.01)


@pytest.mark.parametrize("first_was_timed", [False, True])
def test_a_second_choice_casts_no_doubt_while_the_first_is_untried(first_was_timed):
    changes, timer = [use("keep-on-gpu"), use("move-to-gpu")], FormulaTimer(None)
    timer.pool.options.budget = 10
    finding = Finding("wrong-device", 9, [], None, "", "", trials=list(map(Trial, changes)))
    subject = timed(Setting("bf16"), 1, 10, 10.01, 10, 10.01)
    gainless = [timed(subject.setting.changed(change), 2, 10, 10.01, 10, 10) for change in changes]
    finding = proven(finding, timer, subject, [subject, *(gainless if first_was_timed else gainless[1:])], 0)
    assert finding.doubted == first_was_timed
    assert ("no budget" in finding.untested_because) != first_was_timed


def launch_finding(optimizer_ms=0.1, parallel=(), other_processes=0):
    operators = [
        Operator("mm", "matmul", ms=7 - optimizer_ms, launches=100, idle_ms=3),
        Operator("add", "optimizer", ms=optimizer_ms, launches=10),
    ]
    script = Script(optimizers=[Optimizer("AdamW", False)], parallel=list(parallel))
    environment = Environment(gpu=GpuState("", "", other_processes=other_processes))
    evidence = Evidence(Profile("", True, 10, 7, {}, operators), environment=environment, script=script)
    return launch_bound.check(evidence).finding


@pytest.mark.parametrize(("optimizer_ms", "status"), [(0.1, "proven"), (2.5, "untested")])
def test_shorter_optimizer_kernels_do_not_prove_idle_time(optimizer_ms, status):
    finding, subject = launch_finding(optimizer_ms), timed(Setting("bf16"), -1, 10, 10.01, 10, 10.01)
    finding = proven(finding, FormulaTimer(lambda _, remedies: 10 - 2.3 * bool(remedies)), subject, [subject], 5)
    assert finding.status == status
    assert ("1.30x faster" in (finding.untested_because or "")) == (status == "untested")


def test_a_noisy_first_timing_does_not_leave_a_finding_untested():
    finding = Finding("input-bound", 1, [], None, "", "", trials=[Trial(use("loader-workers", workers=2))])
    subject = timed(Setting("bf16"), -1, 1.8, 4.2, 1.8, 4.2)
    finding = proven(finding, FormulaTimer(lambda _, remedies: 3 - len(remedies)), subject, [subject], 5)
    assert finding.proof.speedup == pytest.approx(1.5, rel=0.01)


def test_a_remedy_that_half_precision_rejects_is_still_tried_in_the_leading_one():
    def price(precision, remedies):
        return (2 if precision == "fp32" else 20) / (1 + len(remedies))

    assert searched("fp16", price, use("fused-optimizer"))[:2] == ("fp32", ["fused-optimizer"])


def test_an_ingredient_that_fails_the_twin_run_goes_and_later_ones_stay():
    def price(precision, remedies):
        return (10 if precision == "bf16" else 90) * 0.5 ** len(remedies)

    judge = FormulaJudge(lambda _, remedies: "pad-linear" in remedies)
    found = searched("bf16", price, use("channels-last"), use("pad-linear"), use("fused-optimizer"), judge=judge)
    assert found[:2] == ("bf16", ["channels-last", "fused-optimizer"])


def test_nothing_is_built_on_a_precision_that_fails_its_twin_run():
    def price(precision, remedies):
        return {"bf16": 1, "fp16": 20, "fp32": 10}[precision] * 0.5 ** len(remedies)

    judge = FormulaJudge(lambda precision, _: precision == "bf16")
    assert searched("fp32", price, use("fused-optimizer"), judge=judge)[:2] == ("fp32", ["fused-optimizer"])


def test_a_precision_that_is_overtaken_costs_no_twin_run():
    def price(precision, remedies):
        return 2 if precision == "fp32" else 1 if remedies else 5

    asked = []
    judge = FormulaJudge(lambda precision, _: asked.append(precision))
    assert searched("bf16", price, use("half-weights"), judge=judge)[0] == "bf16"
    assert "fp32" not in asked


@pytest.mark.parametrize("races", [1, 2, math.inf])
def test_a_precision_that_loses_time_is_not_kept(races):
    def price(precision, remedies):
        return {"bf16": 10.6, "fp16": 50, "fp32": 10}[precision] * 0.5 ** len(remedies)

    assert searched("fp32", price, use("fused-optimizer"), races=races)[:2] == ("fp32", ["fused-optimizer"])


@pytest.mark.parametrize("allowed", [(), ("fp8",)])
def test_a_remedy_that_changes_results_is_tried_only_if_allowed(allowed):
    operator = Operator("aten::mm", "matmul", ms=9, shapes=[[4096, 4096], [4096, 4096]])
    variants = [Variant("bf16", profile=Profile("", True, 10, 10, {}, [operator]))]
    environment = Environment(versions={"torchao": "1"})
    record = Record(command="run", subject="bf16", script=Script(), variants=variants, environment=environment)
    assert (use("fp8-linear", smallest=4096) in moves_for(record, "bf16", allowed)) == bool(allowed)


def tuned_on_wide_layers(price, launches=0, judge=None):
    return search_on_wide_layers(price, launches, judge).best


def search_on_wide_layers(price, launches=0, judge=None, clock=lambda: 0.0, packages=("torchao",)):
    """Most of the step is in layers of three widths. `price` is given the options of each remedy."""
    layers = [Operator("aten::mm", "matmul", ms=3, shapes=[[8192, size], [size, 8192]]) for size in (1024, 2048, 4096)]
    profile = Profile(
        "", True, 10, 10, {}, [*layers, Operator("aten::_log_softmax", "softmax", ms=1, launches=launches)]
    )
    record = Record(command="run", subject="bf16", environment=Environment(device=GPU))
    record.environment.versions = dict.fromkeys(packages, "1")
    record.script = Script(models=["GPT"], trains=True, autocast=[("cuda", "bf16", None)])
    record.variants = [Variant("bf16", profile=profile)]
    timer, judge = FormulaTimer(lambda _, remedies: price(remedies)), judge or FormulaJudge()
    timing = timer.time(Timing("bf16", Setting("bf16")), 1)
    timer.pool.clock = clock
    search = Search(record, Variants({"bf16": timing, "as-written": timing}), timer, judge, 100, ["fp8"])
    search.run()
    return search


def test_fp8_that_gains_nothing_is_not_carried_into_a_recipe_by_others_gains():
    def price(remedies):
        together = {"compile", "cuda-graphs", "fp8-linear"} <= set(remedies)
        return 0.5 if together else 0.8 if "compile" in remedies else 1

    kept = {use.name for use in tuned_on_wide_layers(price, launches=1000).timing.setting.remedies}
    assert "compile" in kept and "fp8-linear" not in kept


def test_options_are_refined_for_as_long_as_that_gains():
    def price(remedies):
        gains = {
            "compile": lambda mode=None: 0.72 if mode else 0.8,
            "fp8-linear": lambda smallest=2048: {4096: 0.8, 2048: 0.7, 1024: 0.75}[smallest],
        }
        return math.prod(gains[name](**options) for name, options in remedies.items() if name in gains)

    best = tuned_on_wide_layers(price)
    kept = {use.name: use.options for use in best.timing.setting.remedies}
    assert kept == {"compile": {"mode": "max-autotune-no-cudagraphs"}, "fused-loss": {}, "fp8-linear": {}}
    assert [[use.name for use in each.change.remedies] for each in best.ingredients] == [
        ["fp8-linear"],
        ["compile", "fused-loss"],
    ]
    assert [each.speedup for each in best.ingredients] == pytest.approx([1 / 0.7, 1 / 0.72])


@pytest.mark.parametrize(("compiling_s", "is_tried"), [(5, True), (30, False)])
def test_autotuning_is_begun_only_if_the_budget_is_likely_to_see_it_end(monkeypatch, compiling_s, is_tried):
    def compare(*args, real=FormulaTimer.compare):
        return Timed(
            [
                replace(each, warm_up_ms=1000 * compiling_s * ("compile" in each.setting.key))
                for each in real(*args).timings
            ],
            "",
        )

    monkeypatch.setattr(FormulaTimer, "compare", compare)
    search = search_on_wide_layers(lambda remedies: 0.5 if "compile" in remedies else 1)
    (autotuning,) = [each for each in search.log.candidates if "autotune" in each.summary]
    assert (autotuning.step_ms is not None) == is_tried


@pytest.mark.parametrize(
    ("launches", "whole", "options"), [(900, 0.8, {}), (4000, 0.8, {"regional": True}), (4000, 0.7, {})]
)
def test_a_deep_model_is_compiled_by_regions_unless_the_whole_is_faster(launches, whole, options):
    def price(remedies):
        return 1 if "compile" not in remedies else 0.8 if remedies["compile"].get("regional") else whole

    kept, _ = tuned_on_wide_layers(price, launches).timing.setting.remedies
    assert (kept.name, kept.options) == ("compile", options)


def test_the_loss_is_compiled_with_the_model_at_once_and_can_fail_its_twin_run_alone():
    timed = []

    def price(remedies):
        timed.append(set(remedies))
        return 0.8 if "compile" in remedies else 1

    assert tuned_on_wide_layers(price) and {"compile"} not in timed
    best = tuned_on_wide_layers(price, judge=FormulaJudge(lambda _, remedies: "fused-loss" in remedies))
    assert [use.name for use in best.timing.setting.remedies] == ["compile"]


def test_what_was_compiled_together_is_not_called_untried_when_the_budget_ends():
    compiled = []

    def price(remedies):
        compiled.extend(remedies.keys() & {"compile"})
        return 0.8 if "compile" in remedies else 1

    search = search_on_wide_layers(price, clock=lambda: 60.0 if compiled else 0.0)
    assert [use.name for use in search.best.timing.setting.remedies] == ["compile", "fused-loss"]
    untried = {each.summary for each in search.log.candidates if each.fate == "open"}
    assert untried and untried.isdisjoint(describe(use(name)) for name in ("compile", "fused-loss"))


ALL_COMPILED = {"compile", "fp8-linear", "fused-loss"}


@pytest.mark.parametrize(("compiled", "kept"), [(0.8, ALL_COMPILED), (1.2, ALL_COMPILED), (1.3, set())])
def test_what_needs_the_compiler_is_tried_only_on_top_of_it(compiled, kept):
    best = tuned_on_wide_layers(lambda remedies: math.prod(compiled if name == "compile" else 0.8 for name in remedies))
    assert {use.name for use in best.timing.setting.remedies} == kept


@pytest.mark.parametrize(("compiled", "kept"), [(0.8, {"compile", "fused-loss"}), (1.0, {"liger"})])
def test_liger_is_tried_where_compiling_gains_nothing(compiled, kept):
    def price(remedies):
        return math.prod({"compile": compiled, "liger": 0.9}.get(name, 1) for name in remedies)

    search = search_on_wide_layers(price, packages=["transformers", "liger_kernel"])
    assert {use.name for use in search.best.timing.setting.remedies} == kept


@pytest.mark.parametrize(("kernel", "tried"), [("Memcpy HtoD (Pinned -> Device)", True), ("Memcpy DtoD", False)])
def test_prefetching_is_tried_where_the_gpu_copies_from_the_host(kernel, tried):
    profile = Profile("", True, 10, 10, {}, [Operator("aten::copy_", "other", ms=2, kernels={kernel: 2})])
    record = Record(command="run", subject="bf16", script=Script(), variants=[Variant("bf16", profile=profile)])
    assert (use("prefetch-batches") in moves_for(record, "bf16")) == tried


@pytest.mark.parametrize(
    ("framework", "on_gpu", "tried"),
    [("transformers", True, True), ("transformers", False, False), (None, True, False)],
)
def test_the_trainers_waits_are_taken_out_on_a_gpu(framework, on_gpu, tried):
    variant = Variant("bf16", profile=Profile("", on_gpu, 10, 10, {}, []))
    record = Record(command="run", subject="bf16", script=Script(trains=True, framework=framework), variants=[variant])
    assert (use("no-trainer-waits") in moves_for(record, "bf16")) == tried


def test_a_remedy_whose_preconditions_fail_is_not_tried():
    finding = Finding(
        "input-bound", 1, [], None, "", "", trials=[Trial(use("loader-workers")), Trial(use("replay-batch"))]
    )
    scripts = [Script(), Script(obstacles={"loader-workers": "it has state"})]
    tried = [moves_for(Record(command="run", script=script, findings=[finding]), "bf16") for script in scripts]
    assert tried == [[use("loader-workers")], []]


@pytest.mark.parametrize(("busy_ms", "tried"), [(5, [use("pad-sequences", length=224)]), (50, [])])
def test_varying_sequences_are_padded_only_where_the_gpu_has_time_to_spare(busy_ms, tried):
    profile = Profile("", True, 50, busy_ms, {}, [Operator("mm", "matmul", launches=1000)])
    variant = Variant("bf16", profile=profile, blocks=[Block(0, 0, 20, 50, new_shapes=15)])
    record = Record(command="run", subject="bf16", script=Script(usual_length=200), variants=[variant])
    record.environment = Environment(versions={"transformers": "5"})
    assert [move for move in moves_for(record, "bf16") if "CUDA graphs" in describe(move)] == tried


def test_graphs_are_tried_where_only_the_leading_precision_waits_for_launches():
    def variant(name, busy_ms):
        return Variant(name, profile=Profile("", True, busy_ms, busy_ms, {}, [Operator("mm", "matmul", launches=100)]))

    record = Record(command="run", subject="fp16", script=Script(), variants=[variant("fp16", 50), variant("fp32", 1)])
    assert [use("cuda-graphs") in moves_for(record, leading) for leading in ("fp16", "fp32")] == [False, True]


@pytest.mark.parametrize(("share", "kept"), [(0.975, ["fused-optimizer"]), (0.99, [])])
def test_a_small_gain_that_is_sure_joins_a_recipe_and_stays(share, kept):
    def price(precision, remedies):
        gains = {"cuda-graphs": 0.5, "fused-optimizer": share, "channels-last": 0.8}
        return (10 if precision == "bf16" else 90) * math.prod(gains[name] for name in remedies)

    trials = use("cuda-graphs"), use("fused-optimizer"), use("channels-last")
    assert searched("bf16", price, *trials)[1] == ["channels-last", "cuda-graphs", *kept]


@pytest.mark.parametrize(("written", "status"), [("bf16", "proven"), ("fp16", "untested")])
def test_a_remedy_that_the_check_rejects_proves_nothing(written, status):
    def price(precision, remedies):
        return (4 if precision == written else 40) / (1 + len(remedies))

    assert searched(written, price, use("fused-optimizer"), proving=True).status == status


def with_gain(trial, check=None):
    finding, subject = (
        Finding("host-sync", 5, [], None, "", "any advice", trials=[trial]),
        timed(Setting("bf16"), -1, 10, 10.01, 10),
    )
    faster = timed(subject.setting.changed(trial.change), -1, 5, 5.01, 5)
    return proven(finding, FormulaTimer(None), subject, [subject, faster], 5, check)


@pytest.mark.parametrize("passed", [True, False])
def test_a_faster_edit_is_proven_only_by_its_twin_run_and_then_becomes_the_advice(passed):
    trial = Trial(Change(edits=[SourceEdit("an edit", [])]), advice="this edit")
    finding = with_gain(trial, Check(passed, reason="its losses differ"))
    assert (finding.status, finding.advice) == (("proven", "this edit") if passed else ("untested", "any advice"))


def test_a_replayed_batch_bounds_the_gain_and_proves_no_advice():
    finding = with_gain(Trial(use("replay-batch"), is_bound=True))
    assert (finding.status, finding.proof, finding.bound) == ("untested", None, pytest.approx(2, rel=0.01))


@pytest.mark.parametrize(("tried_ms", "said"), [(10, "gained under 5%"), (9.68, "gained at most 8%")])
def test_a_cause_that_is_ruled_out_is_given_the_most_that_it_can_cost(tried_ms, said):
    trial, subject = Trial(use("channels-last"), decisive=True), timed(Setting("bf16"), -1, 10, 10.01, 10, 10.01)
    tried = timed(subject.setting.changed(trial.change), -1, tried_ms, 10, tried_ms, 2 * tried_ms - 10)
    finding = Finding("memory-layout", 5, [], None, "", "", trials=[trial])
    found = proven(finding, FormulaTimer(None), subject, [subject, tried], 5)
    assert (found.status, found.untested_because) == ("refuted", f"channels_last {said}")


def test_a_setting_is_never_ruled_out_by_a_comparison_with_itself():
    finding = Finding(
        "no-hardware-support", 5, [], None, "", "", trials=[Trial(Change(precision="fp32"), decisive=True)]
    )
    subject = timed(Setting("fp32"), 1, 10, 10.01, 10)
    assert proven(finding, FormulaTimer(None), subject, [subject], 5).status == "untested"


@pytest.mark.parametrize(("workers_gain", "status"), [(2, "untested"), (1, "refuted")])
def test_a_cause_behind_a_wait_for_workers_is_not_ruled_out(workers_gain, status):
    waiting, layout = (
        Finding(rule, 5, [], None, "", "", trials=[Trial(use(remedy), decisive=True)], sets_pace=rule == "input-bound")
        for rule, remedy in (("input-bound", "loader-workers"), ("memory-layout", "channels-last"))
    )
    timer = FormulaTimer(lambda _, remedies: 10 / (workers_gain if "loader-workers" in remedies else 1))
    subject = timed(Setting("bf16"), -1, 10, 10.01, 10, 10.01)
    *_, (_, last) = Prover(timer, subject, [subject], None).prove([waiting, layout], 20)
    assert last.status == status


@pytest.mark.parametrize(("replayed_ms", "goes_on"), [(8, True), (2, False)])
def test_the_default_budget_stretches_past_a_small_cause_whose_remedy_failed(replayed_ms, goes_on):
    prices = {"replay-batch": replayed_ms, "larger-batch": 6}
    timer = FormulaTimer(lambda _, remedies: prices.get(next(iter(remedies), ""), 10))
    subject = timer.time(Timing("bf16", Setting("bf16")), 0)
    trials = [Trial(use("loader-workers")), Trial(use("replay-batch"), True, advice="cheaper samples", is_bound=True)]
    findings = [
        Finding("input-bound", 2, [], None, "", "more workers", trials=trials),
        Finding("launch-bound", 2, [], None, "", "", trials=[Trial(use("larger-batch"))]),
    ]
    *_, (waiting, launching) = Prover(timer, subject, [subject], lambda *_: None).prove(findings, 0)
    assert (waiting.advice, bool(launching.proof)) == ("cheaper samples", goes_on)


@pytest.mark.parametrize(("graphs_gain", "speedup"), [(1.0, None), (2.0, 2.0)])
def test_a_remedy_in_another_precision_gets_no_credit_for_that_precision(graphs_gain, speedup):
    timer = FormulaTimer(
        lambda precision, remedies: {"bf16": 13, "fp32": 10}[precision] / (graphs_gain if remedies else 1)
    )
    subject, fp32 = (timer.time(Timing(name, Setting(name)), 0) for name in ("bf16", "fp32"))
    trial = Trial(Change("fp32", use("cuda-graphs").remedies))
    finding = proven(Finding("launch-bound", 8, [], None, "", "", trials=[trial]), timer, subject, [subject, fp32], 9)
    assert (finding.proof and round(finding.proof.speedup, 2)) == speedup


def test_two_precisions_profiles_suggest_one_compile():
    def variant(name, launches):
        return Variant(name, profile=Profile("", True, 10, 10, {}, [Operator("aten::mm", "matmul", launches=launches)]))

    variants = [variant("bf16", 2500), variant("fp32", 1500)]
    record = Record(command="run", subject="bf16", script=Script(models=["GPT"]), variants=variants)
    assert [move for move in moves_for(record, "fp32") if move.remedies[0].name == "compile"] == [use("compile")]


@pytest.mark.parametrize(("gain", "kept"), [(1.027, ["channels-last", "fused-optimizer"]), (1.01, ["channels-last"])])
def test_a_small_gain_that_one_noisy_look_leaves_in_doubt_is_timed_for_longer(monkeypatch, gain, kept):
    def noisy(timer, timings, *args, compare=FormulaTimer.compare):
        timed = compare(timer, timings, *args)
        if "fused-optimizer" in timer.timed[-1]:
            for block in timed.timings[-1].blocks[-6:]:
                block.step_ms *= 1 + 0.013 * (-1) ** block.round
        return timed

    def price(precision, remedies):
        base = (20 if precision == "bf16" else 90) * (1 if "channels-last" in remedies else 2)
        return base / (gain if "fused-optimizer" in remedies else 1)

    monkeypatch.setattr(FormulaTimer, "compare", noisy)
    assert searched("bf16", price, use("channels-last"), use("fused-optimizer"))[1] == kept
