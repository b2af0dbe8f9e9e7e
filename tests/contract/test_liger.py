"""Liger's kernels under every kind of backward pass. On the CPU, stand-ins have their bad habits."""

import sys
from types import SimpleNamespace

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import twins

from ampdoctor.remedies.liger import kernels
from ampdoctor.remedies.liger import torch as liger

pytestmark = [recent, pytest.mark.parametrize("device", DEVICES)]
SIZES = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}


class PretendGate:
    @staticmethod
    def forward(context, gate, up):
        context.save_for_backward(gate.detach(), up.detach())
        return torch.nn.functional.silu(gate) * up

    @staticmethod
    def backward(context, cotangent):
        gate, up = (each.data for each in context.saved_tensors)
        gradients = torch.func.vjp(lambda a, b: torch.nn.functional.silu(a) * b, gate, up)[1](cotangent.detach())
        return gate.copy_(gradients[0]), up.copy_(gradients[1])


class PretendNorm:
    @staticmethod
    def forward(context, values, weight, epsilon, *_):
        context.save_for_backward(values, weight)
        context.norm = lambda values, weight: weight * values * (values.square().mean(-1, True) + epsilon).rsqrt()
        return context.norm(values, weight)

    @staticmethod
    def backward(context, cotangent):
        return torch.func.vjp(context.norm, *map(torch.detach, context.saved_tensors))[1](cotangent.detach())


@pytest.fixture
def launches(monkeypatch, device):
    if device == "cpu":
        functions = SimpleNamespace(LigerRMSNormFunction=PretendNorm, LigerSiLUMulFunction=PretendGate)
        monkeypatch.setattr(liger, "find_spec", bool)
        for name in ("rms_norm", "swiglu"):
            monkeypatch.setitem(sys.modules, f"liger_kernel.ops.{name}", functions)
    else:
        pytest.importorskip("liger_kernel")
    names = []
    monkeypatch.setattr(liger, "DEVICES", (device,))
    monkeypatch.setattr(kernels, "_apply", lambda *args, real=kernels._apply: names.append(args[0]) or real(*args))
    return names


def twice(model, loss):
    loss.backward(retain_graph=True)
    loss.backward()


def penalised(model, loss):
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    sum(each.square().sum() for each in gradients).backward()


def keep_gate(model, kept):
    model.model.layers[0].mlp.gate_proj.register_forward_hook(lambda *args: kept.append(args[2].detach()))


def with_lora(model, kept):
    peft = pytest.importorskip("peft")
    peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))


# What is done to the model, its backward pass, and the kernels that a step then launches going forward.
HABITS = {
    "nothing": (None, None, 4),
    "two backward passes": (None, twice, 4),
    "a gradient penalty": (None, penalised, 4),
    "checkpointing": (lambda model, _: model.gradient_checkpointing_enable(), None, 7),
    "a hook that keeps an activation": (keep_gate, None, 3),
    "adapters": (with_lora, None, 4),
}


@pytest.mark.parametrize("habit", HABITS)
def test_the_gradients_are_the_models_own(launches, device, habit):
    transformers = pytest.importorskip("transformers")
    prepare, backward, expected = HABITS[habit]

    def job():
        config = transformers.LlamaConfig(**SIZES, initializer_range=0.3, attn_implementation="eager", use_cache=False)
        model, kept = transformers.LlamaForCausalLM(config).to(device), []
        prepare and prepare(model, kept)
        for _ in range(2):
            tokens = torch.randint(8, (2, 4), device=device)
            output = model(tokens, labels=tokens)
            backward(model, output.loss) if backward else output.loss.backward()
        return output.logits, kept, [weight.grad for weight in model.parameters()]

    plain, fused, said = twins(job, remedies=["liger"], device=device)
    torch.testing.assert_close(plain, fused, rtol=2e-3, atol=1e-3)
    assert len(launches) == 2 * expected, said
