"""Runs a block of a test as `ampdoctor apply` would, in the test's own process."""

import contextlib
import io
from unittest import mock

import torch
import torch._dynamo
from pretend_graphs import PretendRecorder

from ampdoctor.edits.settings import Editor
from ampdoctor.probe import wire
from ampdoctor.probe.torch import tf32
from ampdoctor.probe.torch.applying import apply_recipe, withdraw_recipe
from ampdoctor.record.script import ModelCall, Script
from ampdoctor.record.setting import use
from ampdoctor.remedies.cuda_graphs import graph
from ampdoctor.remedies.cuda_graphs import torch as cuda_graphs
from ampdoctor.remedies.fused_optimizer import recorded
from ampdoctor.remedies.pad_linear import torch as pad_linear
from ampdoctor.remedies.spec import Workload


@contextlib.contextmanager
def applied(precision="as-written", remedies=(), device="cpu", thread=None):
    """`remedies` are names, or options by name. With no precision there is no recipe. Gives what ampdoctor says."""
    options = remedies if isinstance(remedies, dict) else {name: {} for name in remedies}
    with contextlib.ExitStack() as stack:
        said = stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.enter_context(mock.patch.object(pad_linear, "SMALLEST_PRODUCT", 0))
        stack.enter_context(mock.patch("gc.get_objects", list))  # or another test's optimizer would pass for this job's
        for module in (graph, cuda_graphs, recorded) if device == "cpu" else ():
            stack.enter_context(mock.patch.object(module, "Recorder", PretendRecorder))
        stack.callback(torch.set_anomaly_enabled, False)
        stack.callback(tf32.write, tf32.read())
        stack.callback(withdraw_recipe)
        tf32.write((False, False))
        if precision:
            torch._dynamo.reset()  # or the traces of earlier tests would count against this job
            uses = [wire.RemedyUse(name, each) for name, each in options.items()]
            apply_recipe(wire.RecipePlan(wire.Setting(precision, uses, in_recipe=True), thread=thread))
        yield said


def twins(job, precision="as-written", remedies=(), device="cpu"):
    """What `job` returns as written and under the recipe, from one seed, and what ampdoctor said."""
    results = []
    for chosen in (None, precision):
        torch.manual_seed(0)
        with applied(chosen, remedies, device) as said:
            results.append(job())
    return *results, said.getvalue()


def patched(source, remedies, is_torchs=False, **workload):
    """The source with the remedies' edits. A comment marks its step."""
    line = source[: source.index("# the step")].count("\n") + 1
    script = Script(("job.py", line), calls=[ModelCall(("job.py", line), "model", "model")])
    editor = Editor(source.encode(), script, Workload(models={"model": is_torchs}, **workload), "cpu")
    assert all(editor.add(use(name, **options)) for name, options in remedies.items())
    return editor.edited().decode()
