"""Each format, in its dialects and as people save it."""

import gzip
import json
import os
import sqlite3
import subprocess
import sys

import pytest
from conftest import DATA, recent
from hypothesis import given
from hypothesis import strategies as st

from ampdoctor.errors import BadInput
from ampdoctor.record.run import load, save
from ampdoctor.traces import source
from ampdoctor.traces.kernels import classify, short_name
from ampdoctor.traces.ledger import scaled_to
from ampdoctor.traces.pairing import pair_operators
from ampdoctor.traces.readers import read_timeline
from ampdoctor.traces.summary import summarise
from ampdoctor.traces.timeline import SpanKind, TimelineBuilder, WorkKind
from ampdoctor.workflows.trace import diagnose_files

REAL = gzip.decompress((DATA / "h100/graph_messages.half.json.gz").read_bytes())
GEMM = "cutlass_75_tensorop_bf16_s1688gemm_bf16_64x64_tn_align1"


@pytest.fixture
def saved(tmp_path):
    def save(content, name="profile"):
        if not isinstance(content, (bytes, str)):
            content = json.dumps(content)
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tmp_path / name

    return save


def totals(path):
    timeline = read_timeline(path)
    return timeline.kernel_count, timeline.kernel_time_us


def event(cat, name, ts, dur, tid=1, pid=1, **args):
    return {"ph": "X", "cat": cat, "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args}


def step(kernel=GEMM, device=None, old=False, duration=400, **top):
    op, launch, on_gpu = ("Operator", "Runtime", "Kernel") if old else ("cpu_op", "cuda_runtime", "kernel")
    inputs = {"Input Dims": [[4096, 512], [512, 1001]], "Input type": ["c10::BFloat16"] * 2, "External id": 5}
    events = [
        event(op if old else "user_annotation", "ProfilerStep#3", 0, 50),
        event(
            op, "aten::mm", 1, 10, **inputs, **{"Call stack": "/x/site-packages/torch/a.py(1): f;net.py(7): forward"}
        ),
        event(launch, "cudaLaunchKernel", 2, 3, correlation=9),
        event(on_gpu, kernel, 6, duration, "stream 7", 0, correlation=9, **{"External id": 9}),
    ]
    return {"deviceProperties": [device] if device else [], **top, "traceEvents": events}


@pytest.mark.parametrize("trace", [step(), step(old=True), step(old=True)["traceEvents"]])
def test_kineto_dialects(saved, trace):
    profile = summarise(read_timeline(saved(trace)))
    (operator,) = profile.operators
    assert (operator.name, operator.dtype, operator.ms, operator.file, operator.line) == (
        "aten::mm",
        "bf16",
        0.4,
        "net.py",
        7,
    )
    assert profile.step_ms == pytest.approx(0.406)


@pytest.mark.parametrize(
    "rewrite",
    [
        gzip.compress,
        lambda raw: raw.decode().encode("utf-16"),
        lambda raw: raw.decode().encode("utf-8-sig").replace(b"\n", b"\r\n"),
        lambda raw: json.dumps(json.loads(raw), separators=(",", ":")).encode(),
        lambda raw: json.dumps(json.loads(raw), sort_keys=True, indent=1).encode(),
        lambda raw: raw.replace(b"aten::gather", b'say "hi", twice'),
        lambda raw: raw.replace(b"aten::gather", b"C:\\Users\\x\t\xff"),
        lambda raw: raw.replace(b'"queued": 0', b'"queued": N/A').replace(b'"context": 1', b'"context": inf'),
        lambda raw: raw.replace(b'"record_shapes": 1', b'"record_shapes": ,"nccl": 2.21.5'),
    ],
)
@pytest.mark.parametrize("chunk", [5000, 4 << 20])
def test_a_real_trace_however_it_was_written(saved, rewrite, chunk, monkeypatch):
    monkeypatch.setattr(source, "_CHUNK_BYTES", chunk)
    kernels = [each["dur"] for each in json.loads(REAL)["traceEvents"] if each.get("cat") == "kernel"]
    timeline = read_timeline(saved(rewrite(REAL)))
    assert (timeline.kernel_count, timeline.kernel_time_us) == (len(kernels), pytest.approx(sum(kernels)))
    assert timeline.warnings == []
    assert timeline.device.capability == (9, 0)


@pytest.mark.parametrize("whole", [REAL, gzip.compress(REAL)], ids=["plain", "gzip"])
def test_a_truncated_trace_yields_what_is_readable(saved, whole):
    record = diagnose_files([saved(whole[: len(whole) * 3 // 4])])
    assert 0 < record.traces[0].kernels < 88
    assert "truncated" in record.notes[0].text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\x1f\x8b\x08junk", "damaged gzip"),
        (b"a,b\n1,2\n", "not a profile"),
        (b'{"name": "package"}', "not a profile"),
        (bytes(range(256)), "not a profile"),
        (b'{"traceEvents": []}', "no operators and no kernels"),
        (b'{"traceEvents": [' + b"[" * 100_000, "levels deep"),
        (b"SQLite format 3\0" + bytes(200), "truncated or damaged"),
        (gzip.compress(b'{"traceEvents": [' + b" " * (80 << 20)), "the limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files(saved, content, message):
    with pytest.raises(BadInput, match=message):
        read_timeline(saved(content))


def test_launches_without_kernels_are_not_a_cpu_run(saved):
    trace = step()
    trace["traceEvents"].pop()
    record = diagnose_files([saved(trace)])
    assert "launches but no kernels" in record.verdict
    assert record.findings == []


@pytest.mark.parametrize(
    ("device", "fires"),
    [
        ({"name": "Tesla T4", "computeMajor": 7, "computeMinor": 5}, True),
        ({"name": "NVIDIA A100", "computeMajor": 8, "computeMinor": 0}, False),
        ({"name": "", "computeMajor": 7, "computeMinor": 5, "warpSize": 64}, False),
    ],
)
def test_bf16_before_ampere(saved, device, fires):
    findings = diagnose_files([saved(step("magma_sgemmEx_kernel", device))]).findings
    assert any(finding.rule == "no-hardware-support" and "Use fp16" in finding.advice for finding in findings) == fires


def test_a_folder_of_ranks_is_judged_on_the_one_that_waits_least(saved, tmp_path):
    for rank, waiting in enumerate([900, 100]):
        trace = step(duration=1000 - waiting, distributedInfo={"rank": rank})
        trace["traceEvents"] += [
            event("cuda_runtime", "cudaLaunchKernel", 20, 3, correlation=10),
            event("kernel", "ncclDevKernel_AllReduce_Sum_f32", 1006 - waiting - 50, waiting + 50, 9, 0, correlation=10),
        ]
        saved(trace, f"ranks/{rank}.json")
    record = diagnose_files([tmp_path / "ranks"])
    assert record.traces[0].kernels == 4
    assert [rank.ledger["communication"] for rank in record.ranks] == pytest.approx([0.9, 0.1])
    assert next(f.cost_ms for f in record.findings if f.rule == "communication-bound") == pytest.approx(0.1)


def test_skipped_updates_in_a_trace(saved):
    events = [each for each in json.loads(REAL)["traceEvents"] if not each["name"].startswith("Optimizer.step")]
    assert diagnose_files([saved(events)]).findings[0].rule == "overflow"


def nsys_export(path):
    with sqlite3.connect(path) as database:
        database.executescript(f"""
            create table StringIds (id, value);
            insert into StringIds values (1, '{GEMM}'), (2, 'cudaLaunchKernel_v7000');
            create table CUPTI_ACTIVITY_KIND_KERNEL (start, end, deviceId, correlationId, globalPid, demangledName);
            insert into CUPTI_ACTIVITY_KIND_KERNEL values
                (5000, 9000, 0, 7, {1 << 24}, 1), (5000, 6000, 1, 7, {2 << 24}, 1);
            create table CUPTI_ACTIVITY_KIND_RUNTIME (start, end, globalTid, correlationId, nameId);
            insert into CUPTI_ACTIVITY_KIND_RUNTIME values (2000, 3000, {2 << 24}, 7, 2), (2000, 3000, {1 << 24}, 7, 2);
            create table NVTX_EVENTS (start, end, globalTid, text, textId);
            insert into NVTX_EVENTS values (0, 9500, {1 << 24}, 'step 1', null), (1, null, {1 << 24}, 'mark', null),
                (1000, 4000, {1 << 24}, 'aten::mm, seq = 3, op_id = 8, sizes = [[8, 16], [16, 1001]]', null),
                (1000, 4000, {2 << 24}, 'aten::bmm, op_id = 8', null);
        """)
    return path


def test_nsys_sqlite_keeps_processes_apart(tmp_path):
    timeline = read_timeline(nsys_export(tmp_path / "odd?name#.db"))
    assert (timeline.kernel_count, timeline.kernel_time_us) == (2, 5)
    profile = summarise(timeline)
    assert [(op.name, op.shapes, op.dtype) for op in profile.operators] == [("aten::mm", [[8, 16], [16, 1001]], "bf16")]
    assert profile.steps == 1


def test_nsys_report_is_exported_or_the_command_is_given(saved, tmp_path, monkeypatch):
    report = saved(b"NVIDIA Tegra Profiler Report \0", "my run.nsys-rep")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BadInput, match=r"nsys export --type sqlite '.*my run\.nsys-rep'"):
        read_timeline(report)
    saved(f'#!/bin/sh\n/bin/cp "{nsys_export(tmp_path / "db")}" "$5"\n', "nsys").chmod(0o755)
    assert totals(report) == (2, 5)


@pytest.mark.parametrize("name", ["nsys.csv", "nsys.txt", "nvprof.txt", "nvprof.csv", "table.txt"])
@pytest.mark.parametrize(
    "rewrite",
    [
        str.encode,
        lambda text: text.replace("\n", "\r\n").encode("utf-16"),
        lambda text: text.replace("\n", "\r").encode("cp1252"),
        lambda text: text.replace("\n", "\n  \n").encode(),
        lambda text: f"My run, on Monday\n\n{text}\n\nThanks!".encode("utf-8-sig"),
        lambda text: "".join(f"> {line}\n" for line in text.splitlines()).encode(),
    ],
)
def test_summaries(saved, name, rewrite):
    path = saved(rewrite((DATA / "summaries" / name).read_text()))
    assert totals(path) == (1230, 3750.5)
    assert diagnose_files([path]).findings[0].rule == "misaligned-shape"


@pytest.mark.parametrize(
    "rows",
    [
        "Time (%);Total Time (ns);Instances;Name\n80,0;3.000.500;30;k<a, b>\n20,0;750.000;1.200;j",
        "Time (%);Total Time (ms);Instances;Name\n80,0;3,0005;30;k\n;;;\n20,0;0,750;1200;j",
        "Time\tTotal Time\tInstances\tCategory\tName\n80.0%\t3.0005 ms\t30\tx\tk\n20.0%\t750.000 μs\t1,200\tx\tj",
        "Time(%)  Total Time (ns)  Instances  Name\n-----  ---\n  80,0   3 000 500   30  k\n  20,0   750 000  1 200  j",
    ],
)
def test_number_formats(saved, rows):
    assert totals(saved(rows)) == (1230, 3750.5)


def test_a_table_printed_by_torch(saved):
    import torch

    with torch.profiler.profile(record_shapes=True) as profiler:
        for _ in range(3):
            torch.ones(64, 64) @ torch.ones(64, 64)
    averages = profiler.key_averages(group_by_input_shape=True)
    profile = summarise(read_timeline(saved(averages.table())))
    (matmul,) = [operator for operator in profile.operators if operator.kind == "matmul"]
    assert (matmul.calls, matmul.shapes) == (3, [[64, 64], [64, 64]])
    assert matmul.ms == pytest.approx(
        next(row.self_cpu_time_total for row in averages if row.key == "aten::mm") / 1000, 0.01
    )


def mxnet_trace(batch_dot):
    operators = [("batch_dot", 0, batch_dot), ("relu", 90_000, 1000)]
    return {
        "traceEvents": [
            {
                "name": name,
                "cat": "operator",
                "ph": phase,
                "ts": start + duration * (phase in "Ee"),
                "pid": 2**63 + 5,
                "tid": 1,
            }
            for name, start, duration in operators
            for phase in "BEbe"
        ]
    }


def mxnet_text(batch_dot):
    rows = f"batch_dot   1   {batch_dot / 1000:.4f}  0.1  0.1  0.1\nrelu   1   1.0000  0.1  0.1  0.1\n"
    return f"Profile Statistics:\noperator\n=====\nName   Total Count   Time (ms)  Min  Max  Avg\n----  ----\n{rows}"


def mxnet_dump(batch_dot):
    return {
        "Time": {"operator": {"batch_dot": {"Count": 1, "Total": batch_dot / 1000}, "relu": {"Count": 1, "Total": 1}}}
    }


@pytest.mark.parametrize("form", [mxnet_trace, mxnet_text, mxnet_dump])
def test_mxnet_names_the_slower_operator(saved, form):
    (finding,) = diagnose_files([saved(form(2000), "fp32"), saved(form(9000), "fp16")]).findings
    assert (finding.where[0].op, finding.cost_ms) == ("batch_dot", pytest.approx(7))
    assert "apache/mxnet#13716" in finding.advice


def test_tensorflow_counts_each_kernel_once(saved):
    names = [
        ("process_name", None, "/device:GPU:0"),
        ("thread_name", 1, "Stream #7(Compute)"),
        ("thread_name", 2, "TensorFlow Ops"),
    ]
    events = [{"ph": "M", "name": kind, "pid": 1, "tid": tid, "args": {"name": name}} for kind, tid, name in names]
    events += [
        event("", "volta_fp16_s884gemm", 0, 30, annotation="model/dense/MatMul:MatMul", correlation_id="4"),
        event("", "MemcpyH2D", 40, 5),
        event("", "MatMul", 0, 30, tid=2),
        {},
    ]
    path = saved({"displayTimeUnit": "ns", "traceEvents": events})
    assert totals(path) == (1, 30)
    operator = summarise(read_timeline(path)).operators[0]
    assert (operator.name, operator.kind, operator.dtype) == ("MatMul", "matmul", "fp16")


@pytest.mark.parametrize(
    ("name", "kind", "dtype", "tensor_core"),
    [
        (GEMM, "matmul", "bf16", True),
        (
            "sm80_xmma_gemm_f32f32_f32f32_f32_tn_n_tilesize128x128x8_stage3_warpsize2x2x1_ffma_aligna4",
            "matmul",
            "fp32",
            False,
        ),
        ("cutlass_80_tensorop_s1688gemm_128x128_32x3_tn_align4", "matmul", "tf32", True),
        ("volta_sgemm_128x64_nn", "matmul", "fp32", False),
        ("turing_fp16_s1688gemm_fp16_128x128_ldg8_f2f_tn", "matmul", "fp16", True),
        ("nvjet_sm100_tst_128x256_64x6_2x1_2cta_v_bz_TNT", "matmul", "bf16", True),
        ("Cijk_Ailk_Bljk_BBS_BH_MT128x128x32_MI16x16x16x1", "matmul", "bf16", True),
        ("sm90_xmma_fprop_implicit_gemm_tf32f32_tf32f32_f32", "convolution", "tf32", True),
        ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16", "attention", "half", True),
        ("vectorized_elementwise_kernel<4, launch_clamp_scalar(float)>", "other", "fp32", None),
        ("ampere_cgemm_32x32_tn", "matmul", None, False),
        ("volta_gcgemm_32x32_nt", "convolution", None, False),
        ("cutlass3x_sm100_tensorop_s128x128x16_9xbf16gemm_f32_f32_f32", "matmul", "fp32", True),
        ("triton_poi_fused_add_all_reduce_3", "other", None, None),
        ("triton_poi_fused_gelu_matmul_0", "other", None, None),
        ("triton_per_fused_matmul_native_layer_norm_2", "norm", None, None),
        ("triton_red_fused__softmax_matmul_1", "softmax", None, None),
        ("triton_tem_fused_matmul_4", "matmul", None, None),
        ("my_own_thing", None, None, None),
    ],
)
def test_kernel_names(name, kind, dtype, tensor_core):
    kernel = classify(name)
    assert (kernel.kind, kernel.dtype, kernel.tensor_core) == (kind, dtype, tensor_core)


def test_unknown_kernels_are_reported(saved):
    assert "100.0%" in next(
        n.text for n in diagnose_files([saved(step("my_own_thing"))]).notes if n.topic == "unknown-kernels"
    )


def test_trace_needs_no_torch(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError")
    command = [sys.executable, "-m", "ampdoctor", "trace", DATA / "h100/small_gpt.half.json.gz"]
    result = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True, check=True
    )
    assert "misaligned-shape" in result.stdout


TIME = st.floats(0, 5000)
HOST = [
    "aten::mm",
    "aten::copy_",
    "ProfilerStep#1",
    "cudaStreamSynchronize",
    "cudaLaunchKernel",
    "enumerate(DataLoader)#x",
    "gloo:all_reduce",
]


@given(
    st.lists(st.tuples(st.sampled_from(HOST), st.integers(0, 1), TIME, TIME), min_size=1, max_size=25),
    st.lists(
        st.tuples(st.sampled_from([GEMM, "ncclKernel", "x"]), st.integers(0, 1), TIME, TIME, st.integers(-1, 25)),
        max_size=15,
    ),
    st.floats(0.01, 50),
    st.floats(0, 50),
)
def test_the_ledger_sums_to_the_step_with_no_negative_row(spans, kernels, step_ms, loader_ms):
    builder = TimelineBuilder()
    for link, (name, thread, start, duration) in enumerate(spans):
        kind = (
            SpanKind.RUNTIME if name.startswith("cuda") else SpanKind.OPERATOR if "::" in name else SpanKind.ANNOTATION
        )
        builder.add_span(name, kind, thread, start, duration, link=link if kind is SpanKind.RUNTIME else -1)
    for name, device, start, duration, link in kernels:
        builder.add_work(name, WorkKind.KERNEL, device, start, duration, link)
    profile = summarise(builder.finish("kineto"))
    for each in (profile, scaled_to(profile, step_ms, loader_ms)):
        assert min(each.ledger.values()) >= -1e-9
        assert sum(each.ledger.values()) == pytest.approx(each.step_ms, abs=1e-6)


@given(st.sampled_from(sorted((DATA / "summaries").iterdir())), st.data())
def test_a_damaged_file_gives_a_result_or_a_message(tmp_path_factory, path, data):
    raw = data.draw(st.sampled_from([path.read_bytes(), json.dumps(step()).encode()]))
    start = data.draw(st.integers(0, len(raw)))
    damaged = tmp_path_factory.mktemp("damaged") / "file"
    damaged.write_bytes(raw[:start] + data.draw(st.binary(max_size=4)) + raw[start + data.draw(st.integers(0, 400)) :])
    try:
        assert diagnose_files([damaged]).verdict
    except BadInput as error:
        assert str(error).endswith(".")


def test_input_code_that_the_profiler_slowed_does_not_take_the_whole_step(saved):
    events = [
        event("user_annotation", "ProfilerStep#0", 0, 4000),
        event("user_annotation", "ampdoctor::input 1000", 1000, 0),
    ]
    profile = summarise(read_timeline(saved([*events, event("cpu_op", "aten::mm", 1000, 1000)])))
    assert profile.ledger["waiting for input"] == pytest.approx(1)
    assert scaled_to(profile, 1.0, 0).ledger["waiting for input"] < 0.4


@pytest.mark.parametrize("new_shapes", [True, False])
@recent
def test_recompiles_in_a_trace_that_torch_wrote(tmp_path, new_shapes):
    import torch

    torch.compiler.reset()
    model = torch.compile(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.ReLU()), backend="eager", dynamic=False)
    with torch.profiler.profile(record_shapes=True) as profiler:
        for number in range(3):
            with torch.profiler.record_function(f"ProfilerStep#{number}"):
                model(torch.ones(2 + number if new_shapes else 1, 8))
    profiler.export_chrome_trace(str(tmp_path / "trace.json"))
    summaries = [finding.summary for finding in diagnose_files([tmp_path / "trace.json"]).findings]
    assert any("compiles again" in summary for summary in summaries) == new_shapes


@pytest.mark.parametrize("strides", [[], [1], [1024, 64, 8, 1]])
def test_strides_count_only_where_they_fit_the_shape(saved, strides):
    trace = step("batch_norm_kernel")
    trace["traceEvents"][1]["name"] = "aten::native_batch_norm"
    trace["traceEvents"][1]["args"] = {
        "Input Dims": [[4, 16, 8, 8]],
        "Input type": ["c10::Half"],
        "Input Strides": [strides],
    }
    (operator,) = diagnose_files([saved(trace)]).traces[0].profile.operators
    assert operator.strides == ([strides] if len(strides) == 4 else [])


@pytest.mark.parametrize("field", ["size", "computeMajor", "computeMinor", "numSms"])
def test_true_in_place_of_a_number_leaves_a_record_that_opens(saved, tmp_path, field):
    trace = step(device={"name": "GPU", "computeMajor": 8, "computeMinor": 0, "numSms": 9, field: True})
    if field == "size":
        trace["traceEvents"][1]["args"]["Input Dims"][1][1] = True
    save(diagnose_files([saved(trace)]), tmp_path / "r.json")
    assert load(tmp_path / "r.json").traces[0].kernels == 1


@pytest.mark.parametrize(("duration", "stated"), [(400, True), (5e-321, False)])
def test_work_that_takes_no_time_has_no_ceiling(saved, duration, stated):
    trace = step("sgemm", {"name": "NVIDIA H100 80GB HBM3", "computeMajor": 9, "computeMinor": 0}, duration=duration)
    trace["traceEvents"][1]["args"].update({"Input Dims": [[64, 512], [512, 64]], "Input type": ["float"] * 2})
    trace["traceEvents"][-1]["ts"] = 0
    assert (diagnose_files([saved(trace)] * 2).ceiling is not None) == stated


def test_autocasts_outer_call_is_not_an_fp32_matmul(saved):
    shapes = {"Input Dims": [[8, 8], [8, 8]]}
    outer = event("cpu_op", "aten::mm", 0, 1000, **shapes, **{"Input type": ["float"] * 2})
    inner = event("cpu_op", "aten::mm", 800, 100, **shapes, **{"Input type": ["c10::BFloat16"] * 2})
    assert summarise(read_timeline(saved([outer, inner]))).heavy_time_by_dtype() == {"bf16": pytest.approx(0.1)}


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("_ZN17cutlass__5x_cudnn6KernelINS_4conv6kernel23ImplicitGemmConvolutionINS1_11t", "ImplicitGemmConvolution"),
        ("_Z11relu_kernelPf", "relu_kernel"),
        ("_Z", "_Z"),
        ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD"),
    ],
)
def test_a_mangled_kernel_name_is_readable(name, shown):
    assert short_name(name) == shown


def like_layers(path, count, operators=("aten::tanh",)):
    events = [
        {"ph": "X", "cat": kind, "name": name, "pid": 1, "tid": 1, "ts": 20 * number + start, "dur": length}
        for number in range(count)
        for kind, name, start, length in (
            ("user_annotation", f"ampdoctor::module {number}", 0, 18),
            *(("cpu_op", operator, 1 + 5 * at, 4) for at, operator in enumerate(operators)),
        )
    ]
    path.write_text(json.dumps({"traceEvents": events}))
    return summarise(read_timeline(path))


def test_thousands_of_like_layers_become_one_row_with_their_whole_time(tmp_path):
    (row,) = like_layers(tmp_path / "many.json", 5000).operators
    assert (row.calls, row.ms) == (5000, pytest.approx(20))


def test_such_a_row_is_compared_with_all_of_its_layers(tmp_path):
    few, many = (like_layers(tmp_path / "t.json", 2500, ["aten::tanh", *more]) for more in ([], ["aten::exp"]))
    assert (len(few.operators), len(many.operators)) == (2500, 2)
    (pair,) = [pair for pair in pair_operators(few, many) if pair.baseline]
    assert pair.baseline_ms == pytest.approx(pair.half_ms)


@pytest.mark.parametrize(("marks", "matmul_ms"), [(["ampdoctor::line train.py:8"], 0.1), ([], 1.7)])
def test_the_probes_profile_leaves_out_one_hold_up_and_keeps_work_that_is_rare(saved, marks, matmul_ms):
    events = [event("cpu_op", "aten::sort", 6000, 3000)]
    for number, duration in enumerate([4900, 100, 100]):
        names = [f"ProfilerStep#{number}", *marks]
        events += [event("user_annotation", name, 10_000 * number, 10_000 - len(name)) for name in names]
        events.append(event("cpu_op", "aten::mm", 10_000 * number + 10, duration))
    profile = summarise(read_timeline(saved(events)))
    assert (profile.ledger["matmul"], profile.ledger["other kernels"]) == pytest.approx((matmul_ms, 1))
    assert profile.step_ms == pytest.approx(10, abs=0.01)
