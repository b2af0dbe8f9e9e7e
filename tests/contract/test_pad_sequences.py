"""Batches of many lengths train as written from one recording."""

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import twins
from test_traced_graphs import replays  # noqa: F401

from ampdoctor.probe.torch.tracer import Tracer
from ampdoctor.remedies.cuda_graphs.graph import Graph
from ampdoctor.remedies.pad_sequences.preconditions import _CLASSES

pytestmark = recent
PADDED = {"pad-sequences": {"length": 16}}
LENGTHS = (5, 9, 16, 3, 12, 7, 21, 11, 4, 16, 30, 8)
SIZES = {"vocab_size": 97, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "pad_token_id": 1}
SIZES |= {"intermediate_size": 32, "num_key_value_heads": 1, "bos_token_id": None, "eos_token_id": None}


def model_of(kind, head, **options):
    import transformers

    config = transformers.AutoConfig.for_model(kind, initializer_range=0.3, **SIZES, **options)
    return steady(getattr(transformers, f"AutoModel{head}").from_config(config))


def steady(model):
    for part in model.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0
    return model.train()


def trained(model, device="cpu", masks=True, lengths=LENGTHS, **extra):
    """Gives all that the script could see."""
    seen, optimizer = [], torch.optim.SGD(model.to(device).parameters(), 0.02)
    for length in lengths:
        tokens = torch.randint(2, 97, (3, length), device=device)
        mask = torch.arange(length, device=device) < torch.tensor([[length], [length - 1], [2]], device=device)
        name, batch = type(model).__name__, {"attention_mask": mask.long()} if masks else {}
        if name.endswith("Classification"):
            batch["labels"] = tokens[:, 0] % 2 if "Sequence" in name else tokens % 2
        elif "For" in name or "Head" in name:
            batch["labels"] = tokens.masked_fill(~mask, -100)
        output = model(tokens, **batch, **extra)
        result = output.logits if "labels" in batch else output.last_hidden_state
        (output.get("loss", 0) + result.view(-1).square().mean()).backward()
        optimizer.step(), optimizer.zero_grad()
        cache = next((value for value in output.values() if hasattr(value, "layers")), None)
        seen += [result.detach(), cache and cache.layers[0].keys.detach()]
    return seen, model.state_dict()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("kind", "head", "masks"),
    [
        ("bert", "ForSequenceClassification", True),
        ("gpt2", "ForCausalLM", True),
        ("llama", "ForCausalLM", False),
    ],
)
def test_it_trains_as_written_from_one_recording(kind, head, masks, device, replays, monkeypatch):  # noqa: F811
    recorded = []
    monkeypatch.setattr(Graph, "_rehearse", lambda *args, real=Graph._rehearse: recorded.append(1) or real(*args))
    options = {"use_cache": False} if kind == "llama" else {}
    plain, padded, said = twins(
        lambda: trained(model_of(kind, head, **options), device, masks), remedies=PADDED, device=device
    )
    torch.testing.assert_close(plain, padded, atol=1e-4, rtol=1e-3)
    assert said == "" and len(replays) == 6 * len(recorded) > 0


def test_every_listed_model_ignores_the_padding(monkeypatch):
    import transformers

    monkeypatch.setattr(Tracer, "traced", lambda *_: None)
    kinds = [getattr(transformers, name) for name in sorted(_CLASSES) if hasattr(transformers, name)]
    assert len(kinds) > 35
    for kind in kinds:
        config = kind.config_class(initializer_range=0.3, **SIZES)
        plain, padded, said = twins(lambda: trained(steady(kind(config)), lengths=(5, 9)), remedies=PADDED)  # noqa: B023
        torch.testing.assert_close(plain, padded, atol=1e-4, rtol=1e-3, msg=kind.__name__)
        assert said == "", kind


def hooked(model):
    model.model.norm.register_forward_hook(lambda _, __, output: output - output.mean(1, keepdim=True))
    return model


def with_part(model):
    model.model.norm = torch.nn.Softmax(1)
    return model


def with_loss(model):
    model.loss_function = lambda logits, **_: logits.square().mean()
    return model


def with_forward(model):
    model.model.norm.forward = lambda x: x.flip(1)
    return model


LLAMA, GROWING = ("llama", "ForCausalLM"), {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
UNSAFE = {
    "a hook": (lambda: hooked(model_of(*LLAMA)), {}, "hooks"),
    "a part": (lambda: with_part(model_of(*LLAMA)), {}, "parts"),
    "a loss": (lambda: with_loss(model_of(*LLAMA)), {}, "a loss"),
    "a forward": (lambda: with_forward(model_of(*LLAMA)), {}, "parts"),
    "growing positions": (lambda: model_of(*LLAMA, rope_parameters=GROWING), {}, "depend on"),
    "a window": (lambda: model_of("mistral", "ForCausalLM", sliding_window=8), {}, "window"),
    "a pooling head": (lambda: model_of("llama", "ForSequenceClassification"), {}, "not among"),
    "convolutions": (lambda: model_of("convbert", "ForMaskedLM", embedding_size=16), {}, "not among"),
    "hidden states": (lambda: model_of(*LLAMA), {"output_hidden_states": True}, "output_hidden_states"),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_what_could_see_the_padding_runs_as_written(name, replays):  # noqa: F811
    make, extra, reason = UNSAFE[name]
    plain, same, said = twins(lambda: trained(make(), **extra), remedies=PADDED)
    torch.testing.assert_close(plain, same)
    assert said.count(reason) == 1 and not replays
