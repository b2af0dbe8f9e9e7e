"""The plain PyTorch that a patch holds in place of a remedy does what that remedy does."""

from functools import partial

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import patched
from test_masks import SIZES

from ampdoctor.probe.torch.script import _mask_makers

pytestmark = recent
JOB = """\
import torch
model = torch.nn.Sequential(torch.nn.Embedding(9, 250), torch.nn.LayerNorm(250), torch.nn.Linear(250, 1001)).to(device)
model[2].register_forward_pre_hook(lambda _, given: seen.append(given[0].dtype))
tokens = torch.randint(9, (rows,), device=device)
with torch.autocast(device, torch.bfloat16, enabled=half), torch.set_grad_enabled(trains):
    for _ in range(1):
        logits = model(tokens)  # the step
if trains:
    logits.view(-1).float().square().sum().backward()
results = [logits, *(weight.grad for weight in model.parameters() if trains)]
"""


def ended(remedies, device, rows=512, half=False, trains=True):
    torch.manual_seed(0)
    names = {"device": device, "rows": rows, "half": half, "trains": trains, "seen": []}
    with torch.profiler.profile(record_shapes=True) as profile:
        exec(patched(JOB, remedies), names)
    weights = [event.input_shapes[1] for event in profile.events() if event.name == "aten::linear"]
    return names["results"], weights[-1], names["seen"][0]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("rows", "weight"), [(512, [1024, 256]), (4, [1001, 250])])
def test_large_products_are_padded_and_give_the_same(rows, weight, device):
    plain, padded = (ended(remedies, device, rows) for remedies in ({}, {"pad-linear": {}}))
    torch.testing.assert_close(padded[0], plain[0], rtol=1e-3, atol=1e-3)
    assert padded[1] == weight


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("half", "trains"), [(True, True), (True, False), (False, True)])
def test_activations_stay_in_bf16_only_in_training_under_autocast(half, trains, device):
    plain, kept = (ended(remedies, device, 8, half, trains) for remedies in ({}, {"half-activations": {}}))
    assert (plain[2], kept[2]) == (torch.float32, torch.bfloat16 if half and trains else torch.float32)
    assert all((a - b).norm() < 0.05 * a.norm() and a.dtype == b.dtype for a, b in zip(plain[0], kept[0], strict=True))


def test_a_compiled_decoder_keeps_its_causal_kernel_and_a_padded_batch_its_mask(monkeypatch):
    from transformers import LlamaConfig, LlamaModel
    from transformers.models.llama import modeling_llama

    def backend(graph, _):
        attentions = [node for node in graph.graph.nodes if "scaled_dot_product" in str(node.target)]
        masked.extend(node.kwargs["attn_mask"] is not None for node in attentions)
        return graph.forward

    model, masked, outputs = LlamaModel(LlamaConfig(**SIZES, use_cache=False)), [], []
    tokens = torch.tensor([[0, 0, 3, 4]])
    batches = [
        {"input_ids": tokens, "attention_mask": mask} for mask in (torch.ones_like(tokens), tokens.bool().long())
    ]
    plain = [model(**batch).last_hidden_state for batch in batches]
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=backend))
    monkeypatch.setattr(modeling_llama, "create_causal_mask", modeling_llama.create_causal_mask)
    source = "for batch in batches:\n    outputs.append(model(**batch).last_hidden_state)  # the step\n"
    source = patched(source, {"compile": {}}, mask_makers=_mask_makers({LlamaModel.__module__, "torch.nn"}))
    exec(source, {"model": model, "batches": batches, "outputs": outputs})
    torch.testing.assert_close(outputs, plain)
    assert masked == [False, True]


def test_a_sequential_model_is_really_compiled(monkeypatch):
    graphs, model = [], torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
    monkeypatch.setattr(
        torch, "compile", partial(torch.compile, backend=lambda graph, _: graphs.append(graph) or graph)
    )
    source = "import torch\nfor x in torch.eye(2):\n    model(x)  # the step\n"
    exec(patched(source, {"compile": {}}, is_torchs=True), {"model": model})
    assert len(graphs) == 1


IN_THE_TRAINER = """\
from transformers import Trainer, TrainingArguments
class Net(torch.nn.Linear):
    def forward(self, x, labels):
        seen.append(torch.compiler.is_dynamo_compiling())
        return {"loss": super().forward(x).sum()}
data = [{"x": torch.ones(2), "labels": 0}] * 8
arguments = TrainingArguments(folder, use_cpu=True, max_steps=2, save_strategy="no", report_to=[])
trainer = Trainer(Net(2, 2), arguments, train_dataset=data)
trainer.train()  # the step
trainer.evaluate(data)
"""


@pytest.mark.parametrize(
    ("names", "mode"),
    [
        (["compile"], None),
        (["compile", "cuda-graphs"], "reduce-overhead"),
        (["cuda-graphs", "compile"], "reduce-overhead"),
    ],
)
def test_the_trainer_compiles_its_training_steps_alone(monkeypatch, tmp_path, names, mode):
    from transformers import Trainer

    def noting_mode(model, mode=None, real=torch.compile):
        modes.append(mode)
        return real(model, backend="eager")

    modes, seen = [], []
    monkeypatch.setattr(torch, "compile", noting_mode)
    monkeypatch.setattr(Trainer, "training_step", Trainer.training_step)
    source = patched(IN_THE_TRAINER, {name: {} for name in names}, trains_in_transformers=True)
    exec(source, {"torch": torch, "seen": seen, "folder": str(tmp_path)})
    assert (modes, seen) == ([mode], [True, True, False])
