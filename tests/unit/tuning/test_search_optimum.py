"""How near the search ends to the best setting, for jobs whose step is the longer of the host's and the GPU's work."""

import math
import random
from itertools import combinations

from test_search import GPU, FormulaJudge, FormulaTimer

from ampdoctor.measure.timings import Timing
from ampdoctor.measure.variants import Variants
from ampdoctor.record.environment import Environment
from ampdoctor.record.profile import Operator, Profile
from ampdoctor.record.results import Finding, Trial, Variant
from ampdoctor.record.run import Record
from ampdoctor.record.script import Optimizer, Script
from ampdoctor.record.setting import Setting, use
from ampdoctor.tuning.search import Search

REMEDIES = ("channels-last", "half-activations", "fused-optimizer", "cuda-graphs", "compile", "whole-step")
PRECISIONS = ("bf16", "tf32", "fp32")


class Job:
    def __init__(self, host_ms, gpu_ms, tf32, layout, compiled, fused):
        """The others are factors on the GPU's time."""
        self.host_ms, self.gpu_ms = host_ms, {"bf16": gpu_ms, "tf32": tf32 * gpu_ms, "fp32": 1.02 * tf32 * gpu_ms}
        self.layout, self.compiled, self.fused = layout, compiled, fused

    def price(self, precision, remedies):
        is_half = precision == "bf16"
        eager = {"channels-last": 1.08, "fused-optimizer": self.fused, "compile": 0.6}
        on_host = {"cuda-graphs": 0.17, "whole-step": 0.2} if "cuda-graphs" in remedies else eager
        on_gpu = {"channels-last": self.layout**0.6, "fused-optimizer": self.fused, "compile": self.compiled}
        on_gpu |= {"channels-last": self.layout} if is_half else {}
        casts = 1.15 if is_half and "cuda-graphs" not in remedies else 1
        host_ms = self.host_ms * casts * math.prod(on_host.get(name, 1) for name in remedies)
        return max(host_ms, self.gpu_ms[precision] * math.prod(on_gpu.get(name, 1) for name in remedies))

    def least_ms(self):
        choices = [chosen for count in range(len(REMEDIES) + 1) for chosen in combinations(REMEDIES, count)]
        possible = [each for each in choices if "whole-step" not in each or "cuda-graphs" in each]
        return min(self.price(precision, chosen) for precision in PRECISIONS for chosen in possible)

    def profile(self, precision):
        busy_ms, launches = self.gpu_ms[precision], self.host_ms / 0.03
        convolutions = Operator("aten::conv2d", "convolution", ms=busy_ms / 5, shapes=[[8, 3, 9, 9], [8, 3, 3, 3]])
        others = Operator("aten::layer_norm", "other", ms=0.8 * busy_ms, launches=launches)
        return Profile("", True, self.price(precision, ()), busy_ms, {}, [convolutions, others])

    def tuned(self):
        timer = FormulaTimer(self.price)
        timings = {name: timer.time(Timing(name, Setting(name)), 1) for name in PRECISIONS}
        advised = ["channels-last"] * (self.layout < 0.9) + ["cuda-graphs"] * (self.host_ms > 1.5 * self.gpu_ms["bf16"])
        findings = [Finding("memory-layout", 1, [], None, "", "", trials=[Trial(use(name))]) for name in advised]
        record = Record(command="run", subject="bf16", findings=findings, environment=Environment(device=GPU))
        record.script = Script(models=["Net"], trains=True, autocast=[("cuda", "bf16", None)])
        record.script.optimizers = [Optimizer("AdamW", False)]
        record.variants = [Variant(name, each.step_ms, profile=self.profile(name)) for name, each in timings.items()]
        search = Search(record, Variants(timings | {"as-written": timings["bf16"]}), timer, FormulaJudge(), 100)
        search.run()
        return search.best.timing


def test_half_precision_wins_where_its_layout_and_the_host_each_hide_the_others_remedy():
    """MobileNet on an H200 with a slow host, where TF32 leads at first."""
    best = Job(host_ms=45, gpu_ms=49.5, tf32=0.9, layout=0.35, compiled=0.7, fused=0.99).tuned().setting
    assert best.precision == "bf16" and {"channels-last", "cuda-graphs"} <= {each.name for each in best.remedies}


def drawn(seed):
    draw = random.Random(seed).uniform
    return Job(30, 30 * 2 ** draw(-4, 1), 2 ** draw(-0.3, 1.5), min(1, draw(0.3, 1.4)), draw(0.5, 1), draw(0.8, 1))


def test_the_search_ends_within_a_tenth_of_the_best_setting():
    jobs = {seed: drawn(seed) for seed in range(200)}
    assert [seed for seed, job in jobs.items() if job.tuned().step_ms > 1.1 * job.least_ms()] == []
