import pytest
import torch

from ampdoctor.edits.settings import Editor
from ampdoctor.record.script import ModelCall, Optimizer, Phase, Script
from ampdoctor.record.setting import Change, RemedyUse, use
from ampdoctor.remedies.spec import Workload

SOURCE = '''\
"""Docstring."""
import torch
optimizer = torch.optim.AdamW(net.parameters())  # keep me
for epoch in range(3):
    for x in DataLoader(data, 8, num_workers=0):
        loss = net(x)
'''


@pytest.mark.parametrize(
    ("change", "old", "new"),
    [
        (use("fused-optimizer"), "parameters())", "parameters(), fused=True)"),
        (use("loader-workers", workers=4), "num_workers=0", "num_workers=4, pin_memory=True"),
        (use("channels-last"), "for epoch", "net.to(memory_format=torch.channels_last)\nfor epoch"),
        (use("compile"), "for epoch", "net.compile()\nfor epoch"),
        (use("compile", mode="reduce-overhead"), "", ""),
        (use("half-weights"), "", ""),
        (use("fused-loss"), "", ""),
        (Change(remedies=[RemedyUse("compile"), RemedyUse("fused-loss")]), "for epoch", "net.compile()\nfor epoch"),
        (Change(env={"X": None}), "import torch", "import os\nos.environ.pop('X', None)\nimport torch"),
        (Change(precision="bf16"), "loss =", 'with torch.autocast("cuda", torch.bfloat16):\n            loss ='),
        (Change(precision="fp16"), "", ""),
    ],
)
def test_edits(change, old, new):
    phases = [Phase(0, (False, True), [("fp32", None, None)])]
    script = Script(("train.py", 6), variable="net", trains=True, optimizers=[Optimizer("AdamW", False)], phases=phases)
    workload = Workload(
        unfused_optimizers=["AdamW"],
        models={"net": False},
        loader_line=5,
        on_gpu=True,
        image_ranks=[4],
    )
    editor = Editor(SOURCE.encode(), script, workload, "cuda")
    assert editor.add(change) == bool(old)
    assert editor.edited().decode() == SOURCE.replace(old, new)


def edited(source, change, **script):
    script = Script(("train.py", source.count("\n")), autocast=[("cuda", "fp16", None)], **script)
    editor = Editor(source.encode(), script, Workload(unfused_optimizers=["SGD"], loader_line=1), "cuda")
    return editor.add(change), editor.edited().decode()


@pytest.mark.parametrize(
    ("call", "new"),
    [
        (
            'torch.autocast("cuda", cache_enabled=False)',
            'torch.autocast("cuda", cache_enabled=False, dtype=torch.bfloat16)',
        ),
        ('torch.autocast("cuda", torch.half)', 'torch.autocast("cuda", torch.bfloat16)'),
        ('torch.autocast("cuda", enabled=False)', None),
        ('torch.autocast("cuda", None, False)', None),
        ("autocast(False)", None),
    ],
)
def test_an_edit_of_autocast_leaves_only_islands_of_fp32_alone(call, new):
    source = f"import torch\nwith {call}: net(x)\n"
    assert edited(source, Change(precision="bf16")) == (bool(new), source.replace(call, new or call))


def test_an_edit_obeys_the_preconditions_that_the_probe_found():
    source = "import torch\noptimizer = torch.optim.SGD(weights, momentum=0.9)\n"
    assert edited(source, use("fused-optimizer"), edit_obstacles={"fused-optimizer": "NaN"}) == (False, source)


def test_workers_are_added_only_to_the_loader_that_was_checked():
    source = "train = DataLoader(first)\ntest = DataLoader(second)\n"
    assert edited(source, use("loader-workers", workers=2))[1] == source.replace("first", "first, num_workers=2")


def test_gradients_are_turned_off_for_the_loop_alone():
    source = "import torch\nfor x in data:\n    net(x)\n"
    assert (
        edited(source, use("no-grad"))[1] == "import torch\nwith torch.no_grad():\n    for x in data:\n        net(x)\n"
    )


def graphed(source, *remedies, is_torchs=False, **workload):
    line = next(number for number, text in enumerate(source.splitlines(), 1) if "net(x)" in text)
    script = Script(("train.py", line), calls=[ModelCall(("train.py", line), "net", "net")])
    editor = Editor(source.encode(), script, Workload(models={"net": is_torchs}, **workload), "cuda")
    return all(editor.add(use(name)) for name in remedies), editor.edited().decode()


@pytest.mark.parametrize("remedies", [("cuda-graphs",), ("compile", "cuda-graphs"), ("cuda-graphs", "compile")])
@pytest.mark.parametrize("is_torchs", [False, True])
def test_only_the_step_calls_torchs_graphs_and_it_keeps_copies_of_their_outputs(monkeypatch, remedies, is_torchs):
    source = "import torch\ndef train(net):\n  for x in torch.eye(2):\n    kept.append(net(x))\n    net(-x)\n"
    modes, static, kept = [], torch.zeros(2), []
    monkeypatch.setattr(torch, "compile", lambda _, mode: modes.append(mode) or (lambda x: {"y": static.copy_(x)}))
    is_made, patched = graphed(source, *remedies, is_torchs=is_torchs)
    exec(f"{patched}train(abs)", {"kept": kept})
    assert is_made and modes == ["reduce-overhead"] and [each["y"].tolist() for each in kept] == [[1, 0], [0, 1]]


@pytest.mark.parametrize(
    ("source", "workload"),
    [
        ("for fold in folds:\n    net = Net()\n    for x in fold:\n        net(x)\n", {}),
        ("for net in nets:\n    net(x)\n", {}),
        ("def reset():\n    global net\n    net = Net()\nfor x in data:\n    net(x)\n", {}),
        ("def step(net, x):\n    return net(x)\n", {}),
        ("for fold in folds:\n    def step(net, x):\n        return net(x)\n", {}),
        ("for x in data:\n    trainer.net(x)\n", {}),
        ("compiled_net = 1\nfor x in data:\n    net(x)\n", {}),
        ("for x in data:\n    net(x)\n", {"fixed_shapes": False}),
    ],
)
def test_graphs_are_no_edit_where_the_loop_may_call_another_model(source, workload):
    assert graphed(source, "cuda-graphs", **workload) == (False, source)


def test_a_class_is_defined_once_and_torch_is_imported_after_the_scripts_own_variables():
    head = "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nfrom torch import nn\n"
    is_made, patched = graphed(
        f"{head}# One step.\ndef step(x):\n    return net(x)\n", "pad-linear", "half-activations"
    )
    assert is_made and patched.startswith(f"{head}import torch\n\n\nclass PaddedProducts(")
    assert patched.endswith(
        "\n\n\n# One step.\ndef step(x):\n    with PaddedProducts(), HalfActivations():\n        return net(x)\n"
    )


@pytest.mark.parametrize("source", ["PaddedProducts = 1\nnet(x)\n", "for x in data: net(x)\n"])
def test_no_class_goes_around_a_call_whose_name_is_taken_or_that_shares_its_loops_line(source):
    assert graphed(source, "pad-linear") == (False, source)


GAN = """\
import torch
for real in data:
    fake = G(noise())
    loss = bce(D(real), D(fake))
    with torch.autocast("cuda", enabled=False):
        score = judge(fake)
    best = G(noise()).argmax()
"""
PATCHED_GAN = """\
import torch
G.compile()
compiled_D = torch.compile(D)
for real in data:
    with torch.autocast("cuda", torch.bfloat16):
        fake = G(noise()).float()
    with torch.autocast("cuda", torch.bfloat16):
        loss = bce(compiled_D(real), compiled_D(fake))
    with torch.autocast("cuda", enabled=False):
        score = judge(fake)
    with torch.autocast("cuda", torch.bfloat16):
        best = G(noise()).argmax()
"""


def test_every_model_of_the_step_is_edited_and_an_output_that_is_kept_is_fp32_again():
    named = {3: "G", 4: "D", 6: "judge", 7: "G"}
    calls = [
        ModelCall(("gan.py", at), name, name, sets_autocast=at == 6, returns_fp32=True) for at, name in named.items()
    ]
    script = Script(("gan.py", 3), calls=calls, phases=[Phase(0, (False, True), [("fp32", None, None)])])
    editor = Editor(GAN.encode(), script, Workload(models={"G": False, "D": True}), "cuda")
    assert editor.add(Change(precision="bf16")) and editor.add(use("compile"))
    assert not editor.add(Change(remedies=[RemedyUse("pad-linear"), RemedyUse("whole-step")]))
    assert editor.edited().decode() == PATCHED_GAN


def test_what_is_done_once_goes_before_the_loop_and_not_into_the_function_that_it_calls():
    source = "import torch\ndef step(net, x):\n    return net(x)\nfor x in data:\n    step(model, x)\n"
    script = Script(("train.py", 3), calls=[ModelCall(("train.py", 3), "net", "model")], loop_site=("train.py", 5))
    editor = Editor(source.encode(), script, Workload(models={"model": False}), "cuda")
    assert (editor.add(use("cuda-graphs")), editor.add(use("compile"))) == (False, True)
    assert editor.edited().decode() == source.replace("for x", "model.compile()\nfor x")
