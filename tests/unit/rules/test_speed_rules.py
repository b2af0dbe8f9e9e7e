import pytest

from ampdoctor.record.environment import Environment, GpuState
from ampdoctor.record.profile import Cause, Device, Operator, Place, Profile, Role, Wait
from ampdoctor.record.results import Comparison, Finding, Proof, Variant
from ampdoctor.record.script import Loader, Optimizer, Script
from ampdoctor.record.setting import use
from ampdoctor.rules import apply_rules, ranked
from ampdoctor.rules.evidence import Evidence, total_ms
from ampdoctor.rules.speed import fallback_kernel, host_sync, input_bound, launch_bound, unfused_attention
from ampdoctor.traces.ledger import HOST, INPUT, SYNC, scaled_to


def launch_finding(optimizer_ms=0.1, parallel=(), other_processes=0):
    operators = [
        Operator("mm", "matmul", ms=7 - optimizer_ms, launches=100, idle_ms=3),
        Operator("add", "optimizer", ms=optimizer_ms, launches=10),
    ]
    script = Script(optimizers=[Optimizer("AdamW", False)], parallel=list(parallel))
    environment = Environment(gpu=GpuState("", "", other_processes=other_processes))
    evidence = Evidence(Profile("", True, 10, 7, {}, operators), environment=environment, script=script)
    return launch_bound.check(evidence).finding


@pytest.mark.parametrize(("wrapper", "offered"), [("DataParallel", True), ("DistributedDataParallel", False)])
def test_graphs_are_not_offered_to_a_distributed_job(wrapper, offered):
    finding = launch_finding(parallel=[wrapper])
    tried = {remedy.name for trial in finding.trials for remedy in trial.change.remedies}
    assert ("CUDA graphs" in finding.advice, "cuda-graphs" in tried) == (offered, offered)


def test_idle_time_on_a_shared_gpu_is_put_in_doubt():
    texts = [" ".join(launch_finding(other_processes=others).evidence) for others in (0, 1)]
    assert ["Another process" in text for text in texts] == [False, True]


@pytest.mark.parametrize(("cores", "workers"), [(2, 8), (16, 12), (96, 16)])
def test_added_workers_leave_cores_for_the_loop(cores, workers):
    profile = Profile("", True, 400, 5, {INPUT: 390}, [])
    claim = input_bound.check(Evidence(profile, environment=Environment(cpu=Device("cpu", "", processors=cores))))
    assert claim.finding.trials[0].change == use("loader-workers", workers=workers)


@pytest.mark.parametrize(
    ("workers", "wait_ms", "proof", "first"),
    [(1, 5, None, True), (0, 5, None, False), (1, 1, None, False), (1, 5, Proof(2), True)],
)
def test_workers_that_cannot_keep_up_come_before_a_larger_cost_that_they_hide(workers, wait_ms, proof, first):
    evidence = Evidence(Profile("", True, 13, 1, {INPUT: wait_ms}, []), script=Script(loader=Loader(workers, None)))
    waiting, launching = input_bound.check(evidence).finding, Finding("launch-bound", 7, [], proof, "", "")
    assert (ranked([launching, waiting])[0] is waiting) == first


@pytest.mark.parametrize(("verdict", "advised"), [("slower", True), ("faster", False), ("undecided", False)])
def test_fp32_is_advised_for_small_cpu_operators_only_where_half_was_slower(verdict, advised):
    profile = Profile("", False, 2, 1, {HOST: 1}, [Operator("aten::mm", "matmul", calls=20, ms=1)])
    subject = Variant("bf16", versus_fp32=Comparison(verdict, 1.0, None))
    finding = launch_bound.check(Evidence(profile, script=Script(), subject=subject)).finding
    assert ("fp32" in finding.advice) == advised


@pytest.mark.parametrize("dimensions", [2, 3])
def test_only_a_3d_convolution_outside_cudnn_is_tried_in_channels_last(dimensions):
    shapes = [[8, 16, *[32] * dimensions], [16, 16, *[3] * dimensions]]
    slow = Operator("conv", "convolution", dtype="bf16", shapes=shapes, calls=1, ms=9, kernels={"vol2col_kernel": 9})
    finding = fallback_kernel.check(Evidence(Profile("", True, 10, 9, {}, [slow]))).finding
    is_tried = any(trial.change == use("channels-last") for trial in finding.trials)
    assert (is_tried, "channels_last_3d" in finding.advice) == (dimensions == 3,) * 2


def test_attention_by_hand_is_not_hidden_by_its_own_emulated_products():
    def attention(dtype, product_ms):
        scores, values = [4, 1024, 1024], [4, 1024, 8]
        operators = [
            Operator("aten::bmm", "matmul", dtype=dtype, shapes=[values, [4, 8, 1024]], calls=1, ms=product_ms),
            Operator("aten::bmm", "matmul", dtype=dtype, shapes=[scores, values], calls=1, ms=product_ms),
            Operator("aten::_softmax", "softmax", role=Role.SOFTMAX, dtype=dtype, shapes=[scores], calls=1, ms=9),
        ]
        return Profile("", False, 2 * product_ms + 9, 2 * product_ms + 9, {}, operators)

    half = attention("bf16", 30)
    evidence = Evidence(half, baseline=attention("fp32", 6), claimed=frozenset(map(id, half.operators[:2])))
    assert unfused_attention.check(evidence).finding.cost_ms == pytest.approx((9 + 12) / 3)


@pytest.mark.parametrize(("visits", "fires"), [(1, False), (2, True)])
def test_a_wait_is_not_taken_for_small_operators_though_a_traced_loop_may_be(visits, fires):
    lines = [Wait(Place("train.py", 9), 4, 1), Wait(Place("train.py", 11), 3, visits, Cause.PYTHON)]
    operators = [Operator("aten::mm", "matmul", calls=40, ms=0.1)]
    profile = Profile("", False, 7.1, 0.1, {"matmul": 0.1, HOST: 7, SYNC: 0, INPUT: 0}, operators, host_lines=lines)
    assert bool(launch_bound.check(Evidence(scaled_to(profile, 4.0, 0.0), script=Script()))) == fires


@pytest.mark.parametrize("framework", ["transformers", None])
def test_a_wait_under_the_trainer_is_tried_without_its_own_waits(framework):
    profile = Profile("", True, 10, 6, {SYNC: 4}, [], syncs=[Wait(Place("train.py", 9), 4, 1, Cause.SCALAR_READ)])
    trials = host_sync.check(Evidence(profile, script=Script(trains=True, framework=framework))).finding.trials
    assert (use("no-trainer-waits") in [trial.change for trial in trials]) == bool(framework)


def test_a_gpu_that_waits_for_one_line_is_not_told_to_launch_less():
    lines = [Wait(Place("train.py", 11), 2.5, 1, Cause.PYTHON)]
    profile = Profile("", True, 10, 7, {}, [Operator("mm", "matmul", ms=7, launches=100, idle_ms=3)], host_lines=lines)
    assert "train.py:11 faster" in launch_bound.check(Evidence(profile, script=Script())).finding.advice


@pytest.mark.parametrize(("half_ms", "rules"), [(1.2, ["not-applied"]), (5.5, ["no-hardware-support", "not-applied"])])
def test_a_dtype_that_little_of_the_work_reaches_is_blamed_only_if_far_slower(half_ms, rules):
    def step(dtype, first_ms, *casts):
        operators = [
            Operator("aten::mm", "matmul", dtype=dtype, shapes=[[8, 64], [64, 64]], calls=1, ms=first_ms),
            Operator("aten::mm", "matmul", dtype="fp32", shapes=[[8, 64], [64, 512]], calls=1, ms=6),
            *casts,
        ]
        return Profile("", False, total_ms(operators), total_ms(operators), {}, operators)

    half = step("bf16", half_ms, Operator("aten::_to_copy", "cast", calls=1, ms=0.4))
    machine, subject = Environment(device=Device("cpu", "", features=[])), Variant("as-written")
    script, variants = Script(fixed_half="bf16"), {"bf16": Variant("bf16", half.step_ms)}
    findings = apply_rules(Evidence(half, step("fp32", 0.7), None, machine, script, subject, variants))
    assert [finding.rule for finding in findings] == rules
    assert "no fast bf16" in findings[-1].advice
    assert not findings[-1].trials, "a trial that is known to gain nothing would put a plain fact in doubt"


@pytest.mark.parametrize(("wait_ms", "first"), [(0.5, "not-applied"), (20, "input-bound")])
def test_half_precision_that_never_took_effect_comes_before_a_small_cost_though_it_would_not_pay(wait_ms, first):
    products = [Operator("aten::mm", "matmul", dtype="fp32", calls=1, ms=4, file="train.py", line=10)]
    profile = Profile("", False, 4 + wait_ms, 4, {INPUT: wait_ms}, products)
    script = Script(site=("train.py", 10), framework="keras", autocast=[("cpu", "bf16", ("train.py", 7))])
    evidence = Evidence(profile, script=script, subject=Variant("as-written"), variants={"bf16": Variant("bf16", 99)})
    findings = {finding.rule: finding for finding in apply_rules(evidence)}
    assert (next(iter(findings)), [place.line for place in findings["not-applied"].where]) == (first, [7, 10])


@pytest.mark.parametrize("ran", [True, False])
def test_a_half_type_that_could_not_be_timed_is_not_advised(ran):
    slow, quick = (
        Profile("", False, ms, ms, {}, [Operator("conv", "convolution", dtype=dtype, shapes=[[8] * 4], calls=1, ms=ms)])
        for dtype, ms in (("bf16", 10), ("fp32", 2))
    )
    variants = {name: Variant(name) for name in ("fp32", "bf16", *["fp16"] * ran)}
    evidence = Evidence(slow, quick, script=Script(), subject=variants["bf16"], variants=variants)
    assert ("fp16" in fallback_kernel.check(evidence).finding.advice) == ran


def test_an_emulated_dtype_whose_products_are_no_slower_is_blamed_for_its_casts():
    def step(dtype, *casts):
        operators = [Operator("dot_general", "matmul", dtype=dtype, shapes=[[8, 64], [64, 64]], calls=1, ms=5), *casts]
        return Profile("", False, total_ms(operators), total_ms(operators), {}, operators)

    half = step("bf16", Operator("convert_element_type", "cast", calls=1, ms=2))
    [finding] = apply_rules(Evidence(half, step("fp32"), None, Environment(device=Device("cpu", "", features=[]))))
    assert finding.evidence[-1] == "Casts to and from bf16 add 2.00 ms."


@pytest.mark.parametrize(("models", "blamed"), [(["Net"], True), ([], False)])
def test_the_work_of_a_marked_loop_without_a_model_is_not_called_its_input(models, blamed):
    profile = Profile("", False, 10, 5, {INPUT: 5}, [], inputs=[Wait(Place("train.py", 3), 5, 1, Cause.PREPARING)])
    claim = input_bound.check(Evidence(profile, script=Script(models=models, manual_steps=True)))
    assert (claim is not None) == blamed


def traced_environment(matmul_ms, step_ms):
    """As recorded for a DQN on a CPU, whose Python the profile slows more than tenfold."""
    ledger = {INPUT: 25.0, HOST: 11.0, SYNC: 0.0, "matmul": matmul_ms, "other kernels": 1.0}
    waits = [Wait(Place("dqn.py", 173), 25.0, 10, Cause.PREPARING)]
    return scaled_to(Profile("", False, 37 + matmul_ms, 1 + matmul_ms, ledger, [], inputs=waits), step_ms, 0.0)


def test_slow_matmuls_do_not_pass_for_a_longer_wait_for_input():
    fp32, bf16 = traced_environment(0.5, 2.5), traced_environment(3.2, 5.8)
    assert bf16.ledger[INPUT] < fp32.step_ms and bf16.ledger["matmul"] > 2


@pytest.mark.parametrize(("versions", "advice"), [({}, "Prepare batches"), ({"gymnasium": "1"}, "Step several")])
def test_an_environments_steps_cannot_be_prepared_ahead(versions, advice):
    evidence = Evidence(traced_environment(0.5, 2.5), environment=Environment(versions=versions), script=Script())
    assert input_bound.check(evidence).finding.advice.startswith(advice)


@pytest.mark.parametrize(("fp32_busy_ms", "precision"), [(2, "fp32"), (5, None)])
def test_an_fp32_script_with_an_idle_gpu_gets_its_graphs_in_fp32(fp32_busy_ms, precision):
    half = Profile("", True, 10, 1, {}, [Operator("mm", "matmul", ms=1, launches=200, idle_ms=9)])
    subject = Variant("bf16", versus_fp32=Comparison("slower", 0.8, None))
    evidence = Evidence(half, Profile("", True, 8, fp32_busy_ms, {}, []), script=Script(), subject=subject)
    trial = launch_bound.check(evidence).finding.trials[0]
    assert trial.change.precision == precision
