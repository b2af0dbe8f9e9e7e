"""Times a script with none of ampdoctor's code, and can record a trace of it.

    python benchmarks/plain.py [--fp32] [--trace FILE.json.gz] [--line N] [--whole] SCRIPT [ARGS]

A step is the time from one call of the first model to the next, or from one run of line N to the next. With --keras it
is a batch of `fit`, and with --backward the time from one backward pass to the next. The last line of output is the
mean step in ms.
"""

import argparse
import ast
import math
import os
import runpy
import sys
import time
from importlib.machinery import SourceFileLoader
from pathlib import Path

import torch


def synchronize():
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    if jax := sys.modules.get("jax"):
        jax.block_until_ready([array for array in jax.live_arrays() if not array.is_deleted()])


def timed(steps):
    """The mean of this many steps. If the script ends sooner, its mean so far is the result."""
    synchronize()
    begin, done = time.perf_counter(), 0
    try:
        while done < steps:
            done += 1
            yield
    except GeneratorExit:
        synchronize()
        report((time.perf_counter() - begin) / done)
        raise
    synchronize()
    return (time.perf_counter() - begin) / steps


def report(step_s):
    print(f"\n{1000 * step_s:.4f}", flush=True)


def measure(options):
    if options.ready:
        # Lets several scripts start and compile side by side, and then be timed one at a time.
        yield from timed(1 if options.whole else options.ready_after)
        Path(options.ready).touch()
        sys.stdin.read()  # polling would disturb a script that computes on every core
    if options.whole:
        yield from timed(math.inf)
    yield from timed(options.warm_up)
    if options.steps:
        report((yield from timed(options.steps)))
        os._exit(0)
    # Long enough to empty a loader's queue, which has filled meanwhile.
    steps = 2
    while (step_s := (yield from timed(steps))) * steps < options.seconds / 8:
        steps *= 2
    steps = 0
    # A burst of batches from loader workers makes the first estimate far too short.
    while steps * step_s < 0.75 * options.seconds:
        steps = max(6, round(options.seconds / step_s))
        step_s = yield from timed(steps)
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
    report(step_s)
    if torch.distributed.is_initialized():
        torch.distributed.barrier()
    os._exit(0)


def take_out_half_precision():
    construct = torch.autocast.__init__
    torch.autocast.__init__ = lambda self, device_type, *_, **__: construct(self, device_type, enabled=False)
    torch.amp.GradScaler.__init__.__defaults__ = (*torch.amp.GradScaler.__init__.__defaults__[:-1], False)
    torch.float16 = torch.bfloat16 = torch.float32


class Ticking(SourceFileLoader):
    """Loads a script with a call of `__tick__` before the simple statement that covers a line."""

    line = None

    def get_data(self, path):
        lines = super().get_data(path).splitlines(True)
        for node in ast.walk(ast.parse(b"".join(lines))) if self.line else ():
            if isinstance(node, ast.stmt) and not hasattr(node, "body") and node.lineno <= self.line <= node.end_lineno:
                first = lines[node.lineno - 1]
                lines[node.lineno - 1] = first[: node.col_offset] + b"__tick__(); " + first[node.col_offset :]
                break
        return b"".join(lines)

    def path_stats(self, path):
        raise OSError  # so that no bytecode is read or saved


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fp32", action="store_true")
    parser.add_argument("--trace")
    parser.add_argument("--line", type=int, help="leaves the model without a hook, which CUDA graphs need")
    parser.add_argument("--keras", action="store_true")
    parser.add_argument("--backward", action="store_true", help="for a loop inside a library")
    parser.add_argument("--ready", help="makes this file after the first steps, and waits until standard input ends")
    parser.add_argument("--ready-after", type=int, default=1, help="how many, since some jobs compile in later ones")
    parser.add_argument("--whole", action="store_true", help="times every step from the second to the script's end")
    parser.add_argument("--compile-ahead", action="store_true", help="lets max-autotune use several cores")
    parser.add_argument("--steps", type=int, help="times this many, in place of --seconds")
    parser.add_argument("--warm-up", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=1.5)
    parser.add_argument("script", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if options.fp32:
        torch.optim.SGD([torch.zeros(1, requires_grad=True)])  # torch's lazy imports must see the real dtypes
        take_out_half_precision()
    if options.compile_ahead:
        import compile_ahead

        compile_ahead.install()
    steps = measure(options)

    def adopt(module, _):
        if next(module.parameters(), None) is not None:
            searching.remove()
            module.register_forward_pre_hook(torch.compiler.disable(lambda *_: next(steps)))

    path = Path(options.script[0]).absolute()
    if options.line:
        Ticking.line = options.line
    elif options.keras:
        import keras

        keras.callbacks.CallbackList.on_train_batch_begin = lambda *_: next(steps)
    elif options.backward:
        backward = torch.Tensor.backward
        torch.Tensor.backward = lambda *given, **named: next(steps) or backward(*given, **named)
    else:
        searching = torch.nn.modules.module.register_module_forward_pre_hook(adopt)
    sys.argv, sys.path[0] = options.script, str(path.parent)
    code = Ticking("__main__", str(path)).get_code("__main__")
    try:
        # As `run_path` does. Holding the script's module here would make the remedy whole-step step aside.
        runpy._run_module_code(code, {"__tick__": steps.__next__}, "__main__", script_name=str(path))
    finally:
        steps.close()


if __name__ == "__main__":
    main()
