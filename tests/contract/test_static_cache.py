"""`generate` gives the same tokens from a cache of a fixed size, with each token's kernels replayed."""

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import applied, twins
from test_traced_graphs import replays  # noqa: F401

from ampdoctor.probe.torch.tracing import dynamo
from ampdoctor.probe.torch.twin.answers import with_answer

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
    options = {"max_new_tokens": 8, "pad_token_id": 0, **options}
    return model.generate(prompts, attention_mask=prompts.ne(0).long(), **options)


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


@pytest.mark.parametrize(("is_broken", "guarded"), [(False, 1), (True, 7)])
def test_the_guards_of_a_whole_graph_are_checked_only_for_an_answers_first_tokens(is_broken, guarded, monkeypatch):
    calls, cautiously = [], dynamo.call_cautiously
    with applied(remedies=["static-cache"]):
        model = decoder("gpt2")
        if is_broken:
            norm = type(model.transformer.ln_f)
            monkeypatch.setattr(norm, "forward", torch.compiler.disable(norm.forward))
        completed(model, 5)
        monkeypatch.setattr(dynamo, "call_cautiously", lambda *args: calls.append(1) or cautiously(*args))
        completed(model, 5)
    assert len(calls) == guarded


@pytest.mark.parametrize("way", ["between answers", "processor", "stopping", "subclass", "replaced method"])
def test_a_change_to_the_model_is_noticed_at_the_next_token(way, replays):  # noqa: F811
    def job():
        model = decoder("llama")

        def change(tokens):
            model.model.layers[0].self_attn.scaling = -9.0 if tokens.shape[1] > 9 else 0.3

        class Changing(type(model)):
            def _update_model_kwargs_for_generation(self, outputs, given, **options):
                change(given["attention_mask"])
                return super()._update_model_kwargs_for_generation(outputs, given, **options)

        model.__class__ = Changing if way == "subclass" else type(model)
        if way == "replaced method":
            update = model._update_model_kwargs_for_generation
            model._update_model_kwargs_for_generation = lambda outputs, given, **options: (
                change(given["attention_mask"]) or update(outputs, given, **options)
            )
        options = {
            "processor": {"logits_processor": [lambda tokens, scores: change(tokens) or scores]},
            "stopping": {"stopping_criteria": [lambda tokens, _: change(tokens) or tokens[:, 0] < 0]},
        }.get(way, {})
        texts = [completed(model, 5, **options) for _ in range(2)]
        change(texts[0])
        return [text.tolist() for text in (*texts, completed(model, 5, **options))]

    plain, fixed, said = twins(job, remedies=["static-cache"])
    assert (fixed, said) == (plain, "")
    assert replays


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


@pytest.fixture
def prepared(monkeypatch):
    """Holds an entry for each token that transformers' own loop has prepared."""
    from transformers import GenerationMixin

    calls, update = [], GenerationMixin._update_model_kwargs_for_generation
    monkeypatch.setattr(
        GenerationMixin,
        "_update_model_kwargs_for_generation",
        lambda *args, **named: calls.append(1) or update(*args, **named),
    )
    return calls


ENDS = list(range(1, 97, 6))  # so that the rows end early, and not together
WAYS = {
    "greedy": ("gpt2", {}, {"eos_token_id": ENDS, "repetition_penalty": 1.5, "no_repeat_ngram_size": 2}),
    "sampled": ("qwen2", {}, {"eos_token_id": ENDS, "do_sample": True, "top_p": 0.9, "num_return_sequences": 2}),
    "not too short": ("llama", {"attn_implementation": "eager"}, {"eos_token_id": ENDS * 2, "min_new_tokens": 9}),
    "to the last position": ("gpt2", {"n_positions": 25}, {"do_sample": True, "temperature": 9.0}),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("way", WAYS)
def test_our_loop_ends_an_answer_with_the_same_tokens_and_draws(way, device, prepared):
    kind, config, options = WAYS[way]

    def job():
        model, texts = decoder(kind, device, **config), []
        prepared.clear()
        for _ in range(12):
            texts.append(completed(model, 5, max_new_tokens=20, **options).tolist())
        return texts, torch.rand(1, device=device).item()

    plain, fixed, said = twins(job, remedies=["static-cache"], device=device)
    assert (fixed, said) == (plain, "")
    lengths = {len(each[0]) for each in plain[0]}
    assert len(prepared) <= 3 * 12 and max(lengths) > 10 and (len(lengths) > 2 or "eos_token_id" not in options)


@pytest.mark.parametrize("way", ["other positions", "unknown padding", "a time limit"])
def test_transformers_loop_goes_on_where_ours_might_differ(way, monkeypatch, prepared):
    from transformers import GenerationMixin

    update = GenerationMixin._update_model_kwargs_for_generation

    def skipping(*args, **named):
        given = update(*args, **named)
        return {**given, "position_ids": given["position_ids"] + 1}

    if way == "other positions":
        monkeypatch.setattr(GenerationMixin, "_update_model_kwargs_for_generation", skipping)
    options = {
        "unknown padding": {"pad_token_id": 97, "eos_token_id": 1, "min_new_tokens": 8},
        "a time limit": {"max_time": 1e6},
    }.get(way, {})
    plain, same, _ = twins(lambda: completed(decoder("llama"), 5, **options), remedies=["static-cache"])
    assert torch.equal(plain, same) and len(prepared) == 2 * 8


def test_a_twin_run_sees_the_scores_of_every_token(prepared):
    plain, fixed, _ = twins(lambda: with_answer(completed, decoder("llama"), 5)[1], remedies=["static-cache"])
    assert fixed.read == plain.read and len(plain.read) == 8 and len(prepared) == 8 + 3
    torch.testing.assert_close(fixed.scores, plain.scores, rtol=1e-3, atol=1e-3)
