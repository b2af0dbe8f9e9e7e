import pytest

from ampdoctor.edits.origins import origins_of
from ampdoctor.frameworks import words_for
from ampdoctor.probe.wire import Option
from ampdoctor.record.script import Loader, Phase, Script


def words(options=(), half="bf16", weights="fp32", **fields):
    script = Script(phases=[Phase(0, (False, False), [(weights, half, None)])], **fields)
    script.origins = origins_of(script, [Option(*each, *[[]] * (len(each) == 3)) for each in options])
    return words_for("torch", script)


AMP = [("given switch", "--amp", "True"), ("flag", "--amp-dtype", "float16")]


@pytest.mark.parametrize(
    ("options", "half", "wanted", "advice"),
    [
        ([("flag", "--precision", "bf16-mixed")], "bf16", "fp32", "pass --precision 32-true"),
        ([("override", "trainer.precision", "16")], "fp16", "bf16", "pass trainer.precision=bf16"),
        ([("flag", "--mixed_precision", "fp16", ["no", "fp16"])], "fp16", "fp32", "pass --mixed_precision no"),
        (AMP, "fp16", "fp32", "leave out --amp"),
        (AMP, "fp16", "bf16", "pass --amp-dtype bfloat16"),
        ([("switch", "--bf16", "False")], None, "bf16", "pass --bf16"),
        # Its value is not what the script was seen to do.
        ([("flag", "--dtype", "float16")], "bf16", "fp32", "autocast(..., enabled=False)"),
        ([("flag", "--eval-dtype", "bfloat16")], "bf16", "fp32", "autocast(..., enabled=False)"),
    ],
)
def test_a_precision_is_advised_through_the_scripts_own_option(options, half, wanted, advice):
    assert words(options, half).switch_to(wanted) == advice


def test_weights_that_were_loaded_in_half_are_not_blamed_on_the_trainer(tmp_path):
    path = tmp_path / "train.py"
    path.write_text("model = Auto.from_pretrained(name,\n    torch_dtype=torch.bfloat16)\n")
    found = words((), None, "bf16", files=[str(path)], framework="transformers")
    assert found.switch_to("fp32") == "load the model with from_pretrained(torch_dtype=torch.float32) at train.py:1"


def test_workers_and_batch_size_lead_to_a_flag_or_a_key(tmp_path):
    path = tmp_path / "data.py"
    path.write_text("loader = DataLoader(data, batch_size=n, num_workers=config['loading']['workers'])\n")
    found = words([("flag", "--batch-size", "32")], loader=Loader(2, None, (str(path), 1), 32))
    assert found.add_workers(8, True) == "Set `config['loading']['workers']`, which data.py:1 reads, to 8."
    assert found.larger_batch(2) == "Pass --batch-size 64."


@pytest.mark.parametrize(
    ("half", "wanted", "keywords"),
    [("fp16", "bf16", "bf16=True, fp16=False"), (None, "bf16", "bf16=True"), ("bf16", "fp32", "bf16=False")],
)
def test_a_trainer_is_never_left_with_both_half_types(half, wanted, keywords):
    assert words((), half, framework="transformers").switch_to(wanted) == f"TrainingArguments({keywords})"


@pytest.mark.parametrize(("wrapper", "inside"), [("DataParallel", True), ("DistributedDataParallel", False)])
def test_bf16_goes_inside_a_model_whose_threads_would_lose_it(wrapper, inside):
    assert ("inside forward()" in words((), "fp16", parallel=[wrapper]).switch_to("bf16")) == inside


@pytest.mark.parametrize(
    ("framework", "wanted", "advice"),
    [
        ("transformers", "bf16", "TrainingArguments(bf16=True, use_cpu=True)"),
        ("lightning", "bf16", 'Trainer(precision="bf16-mixed")'),
        ("lightning", "fp16", "autocast(..., dtype=torch.float16)"),
        ("transformers", "fp16", "autocast(..., dtype=torch.float16)"),
        ("accelerate", "fp16", "autocast(..., dtype=torch.float16)"),
    ],
)
def test_advice_for_a_cpu_is_what_the_trainer_takes_there(framework, wanted, advice):
    assert words((), None, framework=framework, on_cpu=True).switch_to(wanted) == advice
