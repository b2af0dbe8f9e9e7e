"""Turns the way in which a script ended before its first step into an error that names the cause."""

import re
from pathlib import Path

from ampdoctor.errors import AmpdoctorError, BadInput, OutOfMemory, ScriptFailed
from ampdoctor.probe import wire
from ampdoctor.process.ended import Ended
from ampdoctor.process.precision_errors import next_step_after
from ampdoctor.process.target import Target, has_module

_MARK = (
    "If its loop calls no model and no jitted function, or calls its model only under torch.func, call "
    "ampdoctor.step() at the top of each iteration."
)
_COVERED = (
    "PyTorch, JAX, Keras, TensorFlow or MXNet. For another framework, record a profile with Nsight Systems and give "
    "that to `ampdoctor trace`."
)
_MISSING = re.compile(r"No module named '(torch|jax|keras|tensorflow|mxnet)'")


def explain(ended: Ended, target: Target, log: Path, timeout: float) -> AmpdoctorError:
    output = f"\n\n{ended.output}\n\n" if ended.output else " "
    error = ended.error or ""
    python = ended.status.python
    if ended.hung and ended.statuses and ended.status.framework is None:
        return ScriptFailed(
            f"The script ran for {timeout:g} s without importing {_COVERED} It was here:{output}"
            "If it needs longer, raise --timeout."
        )
    if ended.hung:
        return ScriptFailed(
            f"The script made no step for {timeout:g} s. It was here:{output}"
            f"If it needs longer, raise --timeout. {_MARK} Its output is in {log}."
        )
    if (missing := _MISSING.search(error)) and python and not has_module(python, missing[1]):
        return BadInput(f"{python} has no {missing[1]}. Install it there, or choose another interpreter with --python.")
    if target.command[1:2] == ["-m"] and ended.code and not error and "No module named" in ended.output:
        return BadInput(f"{ended.output.splitlines()[-1]}. Check the module's name, and the folder that you are in.")
    if error.startswith(("EOFError: EOF when reading", "bdb.BdbQuit")):
        return ScriptFailed(
            f"The script waits on standard input, which ampdoctor leaves empty since it restarts the script.{output}"
            "Pass the answer as an argument, or wrap the command: ampdoctor run -- sh -c 'python train.py < answers'."
        )
    if not ended.is_clean:
        cause = f"{error}\n" if error and error not in ended.output else ""
        how = "" if error else f": {ended.reason}"
        next_step = next_step_after(error) or "Make it run on its own first."
        return (OutOfMemory if ended.is_out_of_memory else ScriptFailed)(
            f"The script failed as written{how}.{output}{cause}{next_step} Its whole output is in {log}."
        )
    if not ended.statuses:
        return BadInput(
            "The command ended without starting a Python that ampdoctor could attach to. Python's -S option, "
            "containers, and wrappers that clear the environment prevent that: run ampdoctor inside them."
        )
    if ended.status.framework is None:
        return BadInput(f"No step was found: the script ended without importing {_COVERED} Its output is in {log}.")
    calls = ended.status.calls
    if ended.status.calls_elsewhere > calls:
        return BadInput(wire.SEVERAL_THREADS)
    if calls:
        return BadInput(
            f"No step was found: the script ended after {calls} model call(s). "
            "ampdoctor needs a loop of at least 3 steps, and 20 or more give better figures."
        )
    return BadInput(f"No step was found: the script never called a model. {_MARK} Its output is in {log}.")
