"""Times a script with none of ampdoctor's code, and can record a trace of it.

    python benchmarks/plain.py [--fp32] [--trace FILE.json.gz] SCRIPT [ARGS]

A step is the time from one call of the first model to the next. The last line of output is the mean step in ms.
"""

import argparse
import os
import runpy
import statistics
import sys
import time
from pathlib import Path

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook


def synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def timed(steps):
    synchronize()
    begin = time.perf_counter()
    for _ in range(steps):
        yield
    synchronize()
    return (time.perf_counter() - begin) / steps


def measure(options):
    yield from timed(options.warm_up)
    steps = max(2, round(options.seconds / 3 / (yield from timed(2))))
    if options.gate:
        # Lets several scripts start side by side, and then be timed one at a time.
        Path(f"{options.gate}.ready").touch()
        while not Path(options.gate).exists():
            time.sleep(0.01)
        yield from timed(2)
    blocks = []
    for _ in range(3):
        blocks.append((yield from timed(steps)))
    if options.trace:
        schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=1)
        with torch.profiler.profile(schedule=schedule, record_shapes=True) as profiler:
            for step in range(3):
                yield
                if step != 1:
                    synchronize()
                profiler.step()
        if os.environ.get("RANK", "0") == "0":
            profiler.export_chrome_trace(options.trace)
    print(f"\n{1000 * statistics.fmean(blocks):.4f}", flush=True)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os._exit(0)


def take_out_half_precision():
    construct = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *_, **__: construct(self, device_type, enabled=False)
    torch.amp.GradScaler.__init__.__defaults__ = (*torch.amp.GradScaler.__init__.__defaults__[:-1], False)
    torch.float16 = torch.bfloat16 = torch.float32


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fp32", action="store_true")
    parser.add_argument("--trace")
    parser.add_argument("--by-updates", action="store_true", help="count optimizer steps, leaving the model unhooked")
    parser.add_argument("--gate")
    parser.add_argument("--warm-up", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.fp32:
        torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # torch's lazy imports must see the real dtypes
        take_out_half_precision()
    steps = measure(options)

    def adopt(module, _):
        if next(module.parameters(), None) is not None:
            searching.remove()
            module.register_forward_pre_hook(torch.compiler.disable(lambda *_: next(steps)))

    if options.by_updates:
        register_optimizer_step_post_hook(lambda *_: next(steps))
    else:
        searching = torch.nn.modules.module.register_module_forward_pre_hook(adopt)
    sys.argv = options.script
    runpy.run_path(options.script[0], run_name="__main__")


if __name__ == "__main__":
    main()
