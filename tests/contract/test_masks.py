"""A traced model of transformers gets the attention that it has as written."""

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import twins
from torch import nn
from torch.nn import functional

from ampdoctor.probe.torch.tracing import masks
from ampdoctor.remedies.cuda_graphs.graph import Graph

pytestmark = recent
SIZES = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.fixture
def attentions(monkeypatch):
    """For each recording, whether its attention has a mask, and whether it is causal."""
    seen, record = [], Graph.__init__
    monkeypatch.setattr(masks, "LONG_ATTENTION", 6)

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is functional.scaled_dot_product_attention:
                found = kwargs["attn_mask"] is not None, kwargs.get("is_causal", False)
                seen.extend([found] * (seen[-1:] != [found]))
            return function(*args, **kwargs or {})

    def watched(*args):
        with Watch():
            record(*args)

    monkeypatch.setattr(Graph, "__init__", watched)
    return seen


def padded_from(first_step):
    def arguments(step, tokens):
        mask = torch.ones_like(tokens)
        mask[0, :2] = step < first_step
        return {"attention_mask": mask}

    return arguments


def packed(step, tokens):
    return {"position_ids": (torch.arange(tokens.shape[1], device=tokens.device) % 3).expand_as(tokens)}


CAUSAL, OPEN, MASKED = (False, True), (False, False), (True, False)
JOBS = {
    "a decoder": ("Llama", 4, lambda *_: {}, [CAUSAL]),
    "an encoder": ("Bert", 4, lambda *_: {}, [OPEN]),
    "padding from some step on": ("Llama", 6, padded_from(7), [CAUSAL, MASKED]),
    "sequences too short to check": ("Llama", 4, padded_from(7), [MASKED]),
    "packed sequences": ("Llama", 6, packed, [MASKED]),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", JOBS)
def test_a_mask_is_left_out_while_it_hides_no_more_than_the_future(attentions, name, device):
    transformers = pytest.importorskip("transformers")
    family, length, arguments, expected = JOBS[name]

    def job():
        config = getattr(transformers, f"{family}Config")(**SIZES, use_cache=False)
        model, outputs = getattr(transformers, f"{family}Model")(config).to(device), []
        for step in range(12):
            tokens = torch.randint(8, (2, length), device=device)
            outputs.append(model(tokens, **arguments(step, tokens)).last_hidden_state)
            outputs[-1].sum().backward()
        return outputs

    torch.testing.assert_close(*twins(job, remedies=["cuda-graphs"], device=device)[:2], atol=1e-4, rtol=1e-4)
    assert attentions == expected


def test_a_scripts_own_mask_stays(attentions):
    class Attention(nn.Linear):
        def forward(self, x):
            x, mask = super().forward(x), torch.ones(1, 1, 4, 4, dtype=torch.bool).tril()
            return functional.scaled_dot_product_attention(x, x, x, attn_mask=mask)

    def job():
        model = Attention(8, 8)
        return [model(torch.randn(1, 1, 4, 8)).detach() for _ in range(7)]

    torch.testing.assert_close(*twins(job, remedies=["cuda-graphs"])[:2])
    assert attentions == [MASKED]
