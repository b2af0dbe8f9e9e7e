"""Times `ampdoctor trace` beside HolisticTraceAnalysis, and again on a trace ten times the size.

python benchmarks/trace_speed.py TRACE.json.gz PYTHON_WITH_HTA
"""

import gzip
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rows import report

HTA = """
import sys, time
from hta.trace_analysis import TraceAnalysis
begin = time.perf_counter()
TraceAnalysis(trace_dir=sys.argv[1]).get_gpu_kernel_breakdown(visualize=False)
print(time.perf_counter() - begin)
"""
# A child inherits its parent's peak, so a small parent of its own measures it.
PEAK = "import resource as r, subprocess, sys; subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True); "
PEAK += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
REPEATS = 5


def ours(path):
    begin = time.perf_counter()
    peak_kb = subprocess.check_output([sys.executable, "-c", PEAK, sys.executable, "-m", "ampdoctor", "trace", path])
    return time.perf_counter() - begin, int(peak_kb) * 1024 / 1e6


def write_ten_times(trace, path):
    """Each copy is later in time and has ids of its own. The layout is close to Kineto's, and so is the size."""
    events = trace.pop("traceEvents")
    length = max(event.get("dur", 0) for event in events)
    with gzip.open(path, "wt", compresslevel=1) as file:
        file.write(json.dumps(trace)[:-1] + ', "traceEvents": [\n')
        for copy in range(10):
            for event in events:
                event["ts"] = round(event.get("ts", 0) + length, 3)
                for key in {"correlation", "Sequence number"} & event.get("args", {}).keys():
                    event["args"][key] += 10**7
            file.write(",\n" * bool(copy) + ",\n".join(json.dumps(event, separators=(",  ", ": ")) for event in events))
        file.write("]}")


def row(path, seconds, peak_mb):
    with gzip.open(path) as file:
        return {"Unpacked": f"{file.seek(0, 2) / 1e6:.0f} MB", "ampdoctor, s": seconds, "Peak memory, MB": peak_mb}


def main(path, python_with_hta):
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(path, folder)
        runs = [
            (
                ours(path),
                float(
                    subprocess.check_output([python_with_hta, "-c", HTA, folder], stderr=subprocess.DEVNULL).split()[-1]
                ),
            )
            for _ in range(REPEATS)
        ]
        seconds, peak = (statistics.median(run[0][index] for run in runs) for index in (0, 1))
        hta = statistics.median(run[1] for run in runs)
        report(row(path, seconds, peak) | {"HolisticTraceAnalysis, s": hta, "Ahead by, x": hta / seconds})
        large = Path(folder, "large.json.gz")
        write_ten_times(json.loads(gzip.decompress(Path(path).read_bytes())), large)
        report(row(large, *ours(large)))


if __name__ == "__main__":
    main(*sys.argv[1:])
