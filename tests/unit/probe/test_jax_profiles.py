"""XLA's profile as a GPU gives it, where the host is ahead and libraries run the products."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from ampdoctor.probe.core.clocks import now
from ampdoctor.probe.queued.recording import COMPILING, Operator, Recording
from ampdoctor.traces.readers import read_timeline
from ampdoctor.traces.summary import summarise

profiling = pytest.importorskip("ampdoctor.probe.jax.profiling")
PROGRAM = """HloModule jit_step, is_scheduled=true
ENTRY %main (a: bf16[8,8]) -> bf16[8,8] {
  %custom-call.1 = bf16[8] custom-call(%a), custom_call_target="__cublas$gemm", metadata={op_name="ampdoctor1"}
}"""


def test_each_step_gets_its_own_kernels_and_the_autotuners_are_left_out(tmp_path):
    def kernel(name, start_ms, **about):
        return SimpleNamespace(name=name, start_ns=1e6 * start_ms, duration_ns=4e6, stats=about.items())

    recording, profiler, began = Recording("jax"), profiling.Profiler(), now()
    profiler._operators = [Operator("dot_general", "matmul", dtype="bf16"), Operator("transpose", "other")]
    compiled = SimpleNamespace(as_text=lambda: PROGRAM)
    for number in range(3):
        recording.host(f"ProfilerStep#{number}", began + 0.001 * number, began + 0.001 * (number + 1))
        profiler._calls.append((began + 0.001 * number + 0.0005, compiled))
    recording.host(COMPILING, began + 0.0001, began + 0.0004)
    work = [kernel("nvjet", 5 + 4 * number, hlo_module="jit_step", hlo_op="custom-call.1") for number in range(3)]
    lines = {"/host:CPU": [kernel("ampdoctor::clock", 0)], "/device:GPU:0": [kernel("RedzoneChecker", 0.2), *work]}
    planes = [
        SimpleNamespace(name=name, lines=[SimpleNamespace(name="Stream #1", events=events)])
        for name, events in lines.items()
    ]
    profiler._add_work(SimpleNamespace(planes=planes), began, recording)
    profile = summarise(read_timeline(Path(recording.save(str(tmp_path), "cuda"))))
    (product,) = profile.operators
    assert (profile.steps, product.kind, product.calls, product.ms) == (3, "matmul", 1, pytest.approx(4, rel=0.01))
