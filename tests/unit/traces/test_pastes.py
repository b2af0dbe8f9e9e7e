"""Summaries as people post them: several at once, old, cut short or rearranged. The figures are invented."""

import sqlite3

import pytest

from ampdoctor.errors import BadInput
from ampdoctor.workflows.trace import diagnose_files

SGEMM, HGEMM = "ampere_sgemm_128x64_tn", "ampere_fp16_s16816gemm_fp16_128x128_ldg8"
TRANSPOSE = "void cudnn::ops::nchwToNhwcKernel<__half, __half, float>(int)"


@pytest.fixture
def traced(tmp_path):
    def trace(*texts):
        paths = [tmp_path / f"{number}.txt" for number in range(len(texts))]
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text)
        return diagnose_files(paths)

    return trace


def torch_table(kernel, ms, percent=100):
    return (
        "Name    Self CPU    CPU total    Self CUDA    Self CUDA %    # of Calls\n"
        f"{kernel}    0.000us    0.000us    {ms:.3f}ms    {percent:.2f}%    10\nSelf CPU time total: 5.000ms\n"
    )


def nsys_table(kernel, ms, percent=100):
    return f"Time(%)  Total Time (ns)  Instances  Name\n{percent:.1f}  {ms * 10**6}  10  {kernel}\n"


def nvprof_table(kernel, ms, percent=100):
    return (
        "==1== Profiling result:\nType  Time(%)  Time  Calls  Avg  Min  Max  Name\n"
        f" GPU activities:  {percent:.2f}%  {ms:.2f}ms  10  1.0ms  1.0ms  1.0ms  {kernel}\n"
    )


def nvprof_before_cuda_9(*row):
    return nvprof_table(*row).replace("Type", "").replace("GPU activities:", "")


def nvprof_rearranged(kernel, ms, percent=100):
    return f'Name,Calls,Type,Time,Time(%)\n,,,ms,%\n"{kernel}",10,GPU activities,{ms:.2f},{percent:.2f}\n'


def torch_rearranged(kernel, ms, percent=100):
    return f"# of Calls\tSelf CUDA %\tSelf CUDA\tSelf CPU\tName\n10\t{percent:.2f}%\t{ms:.3f}ms\t0.000us\t{kernel}\n"


TABLES = pytest.mark.parametrize(
    "table", [torch_table, nsys_table, nvprof_table, nvprof_before_cuda_9, nvprof_rearranged, torch_rearranged]
)


@TABLES
@pytest.mark.parametrize("order", [1, -1])
def test_a_post_with_a_table_for_each_precision_compares_them(traced, table, order):
    post = "```\n\nAnd the other:\n```\n".join([table(SGEMM, 200), table(HGEMM, 50)][::order])
    assert traced(post).verdict.startswith("fp16 is 4.0x faster than the baseline")


@TABLES
def test_two_runs_in_one_precision_are_not_taken_for_one(traced, table):
    with pytest.raises(BadInput, match="tables of 2 runs"):
        traced(f"{table(HGEMM, 200)}\nOn my other card:\n{table(HGEMM, 50)}")
    assert traced(2 * table(HGEMM, 200)).traces[0].kernel_time_us == 200_000


@TABLES
def test_a_few_rows_of_many_are_not_the_whole(traced, table):
    record = traced(table(TRANSPOSE, 60, 6))
    assert record.verdict.startswith("The rows cover 6% of about 1")
    assert "unexplained" not in [note.topic for note in record.notes]
    assert "4.0x slower" in traced(table(SGEMM, 60, 24), table(HGEMM, 60, 6)).verdict


def old_table(convolution_ms):
    rows = [(name, convolution_ms) for name in ("conv2d", "convolution", "cudnn_convolution")] + [("relu", 100)]
    header = "Name  Self CPU total %  Self CPU total  CPU total  CUDA total  Number of Calls\n"
    return header + "".join(f"{name}  25.00%  1.000ms  1.000ms  {ms:.3f}ms  10\n" for name, ms in rows)


def test_a_table_without_self_cuda_counts_each_operators_device_time_once(traced):
    record = traced(old_table(100), old_table(500))
    assert "3.0x slower" in record.verdict
    assert record.traces[1].profile.step_ms == pytest.approx(600)
    assert record.traces[1].profile.ledger["convolution"] == pytest.approx(500)


@pytest.mark.parametrize(("layout", "is_advised"), [(0, True), (1, False)])
def test_channels_last_is_not_advised_where_it_is_in_use(traced, layout, is_advised):
    (finding,) = traced(nvprof_table(f"conv2d_grouped_direct_kernel<__half, cudnnTensorFormat_t={layout}>", 9)).findings
    assert ("channels_last" in finding.advice) == is_advised


@pytest.mark.parametrize("other", ["mxnet::op::mxnet_generic_kernel<mshadow::half>", "_ZN10tensorflow7functor4FillE"])
def test_advice_suits_the_framework_of_the_kernels(traced, other):
    record = traced(nvprof_table(TRANSPOSE, 90, 90) + f"10.00%  10.00ms  10  1.0ms  1.0ms  1.0ms  {other}")
    assert record.findings[0].rule == "memory-layout"
    assert "torch" not in record.findings[0].advice


def test_time_in_cuda_graphs_is_the_time_of_the_gpu_that_ran_them(tmp_path):
    with sqlite3.connect(tmp_path / "export.sqlite") as database:
        database.executescript("""
            create table StringIds (id, value);
            create table CUPTI_ACTIVITY_KIND_GRAPH_TRACE (start, end, deviceId, globalPid, correlationId);
            insert into CUPTI_ACTIVITY_KIND_GRAPH_TRACE values (0, 9000000, 1, 1, 1), (10000000, 19000000, 1, 1, 2);
            create table TARGET_INFO_GPU (id, name, computeMajor, computeMinor);
            insert into TARGET_INFO_GPU values (0, 'NVIDIA T400', 7, 5), (1, 'NVIDIA A100', 8, 0);
        """)
    record = diagnose_files([tmp_path / "export.sqlite"])
    assert (record.traces[0].profile.busy_ms, record.traces[0].profile.device.name) == (18, "NVIDIA A100")
    assert "--cuda-graph-trace=node" in record.notes[0].text


def test_a_table_cut_down_to_its_times_is_read_against_the_total_below_it(traced):
    rows = "aten::cudnn_convolution    5.000ms    3.000ms    --\ncudaEventRecord    1.000ms    0.000us    --\n"
    totals = "Self CPU time total: 20.000ms\nSelf CUDA time total: 4.000ms\n"
    profile = traced(f"Name    Self CPU    Self CUDA    Total FLOPs\n{rows}{totals}").main_profile()
    assert (profile.ledger["convolution"], profile.step_ms) == (3, 4)


def test_operators_on_a_cpu_are_not_called_memory_bound_without_their_sizes(traced):
    record = traced("Name    Self CPU total\nt    600.000us\nmse_loss    500.000us\naddmm    200.000us\n")
    assert (record.main_profile().step_ms, record.findings) == (pytest.approx(1.3), [])


@pytest.mark.parametrize("text", ["Self CPU time total: 3.1ms", "Name  Self CPU Mem  # of Calls\naten::cat  2 b  6"])
def test_a_part_of_a_table_without_times_is_named_as_such(traced, text):
    with pytest.raises(BadInput, match="Paste the whole table"):
        traced(text)
