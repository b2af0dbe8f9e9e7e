"""`generate` gives the same tokens from a cache of a fixed size, with each token's kernels replayed."""

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import twins
from test_traced_graphs import replays  # noqa: F401

pytestmark = recent
SMALL = {"vocab_size": 97, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "eos_token_id": None}


def decoder(kind, device="cpu", **options):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {} if kind == "gpt2" else {"num_key_value_heads": 1, "intermediate_size": 32}
    config = AutoConfig.for_model(kind, bos_token_id=None, initializer_range=0.5, **SMALL, **sizes, **options)
    return AutoModelForCausalLM.from_config(config).to(device).eval()


def completed(model, length, **options):
    prompts = torch.randint(1, 97, (2, length), device=model.device)
    prompts[0, :2] = 0
    return model.generate(prompts, attention_mask=prompts.ne(0).long(), max_new_tokens=8, pad_token_id=0, **options)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("kind", "samples"), [("gpt2", False), ("llama", True)])
def test_the_tokens_are_the_same(kind, samples, device, replays):  # noqa: F811
    def job():
        model = decoder(kind, device)
        texts = [completed(model, length, do_sample=samples) for length in (5, 30, 4)]
        model.get_output_embeddings().weight.data.neg_()
        return [text.tolist() for text in (*texts, completed(model, 9, do_sample=samples))]

    plain, fixed, said = twins(job, remedies=["static-cache"], device=device)
    assert (fixed, said) == (plain, "")
    assert len(replays) >= 3 * 7


@pytest.mark.parametrize(
    ("kind", "config", "options", "reason"),
    [
        ("gpt2", {}, {"num_beams": 2}, "num_beams"),
        ("gpt2", {}, {"guidance_scale": 1.5}, "guidance_scale"),
        ("gpt2", {}, {"use_cache": False}, "use_cache"),
        ("mistral", {"sliding_window": 4}, {}, "sliding windows"),
        ("llama", {"max_position_embeddings": 8}, {}, "too large"),
    ],
)
def test_other_ways_of_decoding_run_as_written(kind, config, options, reason, replays):  # noqa: F811
    plain, same, said = twins(lambda: completed(decoder(kind, **config), 5, **options), remedies=["static-cache"])
    assert torch.equal(plain, same) and reason in said and not replays
