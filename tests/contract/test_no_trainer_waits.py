"""The Hugging Face Trainer reads nothing from the device between its logs, and logs and learns the same."""

import importlib.util
import inspect
import math
import sys
import textwrap

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import twins
from torch import nn

from ampdoctor.remedies.no_trainer_waits import torch as remedy

pytestmark = recent
NO_WAITS, STEPS = ["no-trainer-waits"], 12


class Regression(nn.Linear):
    def forward(self, x, penalty):
        return {"loss": super().forward(x).square().mean() + penalty.sum()}


def train(kind, folder, device="cpu", collate=None, **options):
    from transformers import TrainingArguments

    penalties = [0.0] * 2 * STEPS
    penalties[4], penalties[5], penalties[9] = math.nan, math.inf, -math.inf
    data = [{"x": torch.randn(4), "penalty": torch.tensor(each)} for each in penalties]
    arguments = TrainingArguments(
        str(folder),
        use_cpu=device == "cpu",
        per_device_train_batch_size=1,
        max_steps=STEPS,
        logging_steps=4,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **options,
    )
    trainer = kind(Regression(4, 2), arguments, collate, data)
    trainer._get_train_sampler = lambda *_: None  # in order
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry], trainer.model.weight.tolist()


@pytest.fixture
def reads(monkeypatch):
    """How many conditions on a tensor the Trainer's own code has asked, for each job."""
    counts, ask = [], torch.Tensor.__bool__

    def counted(tensor):
        counts[-1] += sys._getframe(1).f_globals["__name__"] == "transformers.trainer"
        return ask(tensor)

    monkeypatch.setattr(torch.Tensor, "__bool__", counted)
    return counts


def trainers():
    from transformers import Trainer

    class Doubling:
        def training_step(self, *args):
            loss = super().training_step(*args)
            return loss * 2 if torch.isfinite(loss) else loss

    class Idle(Trainer):
        pass

    class Halving(Trainer):
        def training_step(self, *args):
            return (super().training_step(*args) / 2).bfloat16()

    return {"own": Trainer, "mixin": type("", (Doubling, Trainer), {}), "two bases": type("", (Idle, Halving), {})}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("name", "batches"), [("own", 1), ("own", 2), ("mixin", 1), ("two bases", 1)])
def test_losses_that_are_not_finite_are_logged_as_written_without_being_read(tmp_path, reads, device, name, batches):
    def job():
        reads.append(0)
        return train(trainers()[name], tmp_path, device, gradient_accumulation_steps=batches)

    plain, applied, said = twins(job, remedies=NO_WAITS, device=device)
    assert plain == applied and all(map(math.isfinite, plain[0]))
    assert reads[0] > STEPS and reads[1] == 2  # the first step had begun
    assert "ampdoctor" not in said


def test_a_script_that_wants_such_losses_logged_gets_them(tmp_path):
    plain, applied, _ = twins(
        lambda: train(trainers()["own"], tmp_path, logging_nan_inf_filter=False), remedies=NO_WAITS
    )
    assert repr(plain) == repr(applied) and math.isnan(applied[0][1])


def test_a_loop_that_does_more_about_such_a_loss_still_sees_it(tmp_path):
    from transformers import Trainer

    functions = filter(inspect.isfunction, vars(Trainer).values())
    loop = next(each for each in functions if "tr_loss_step" in each.__code__.co_varnames)
    source = textwrap.dedent(inspect.getsource(loop)).replace("# if loss is nan", "model.zero_grad()  #")
    (tmp_path / "loop.py").write_text(source)
    spec = importlib.util.spec_from_file_location("loop", tmp_path / "loop.py")
    exec(spec.loader.get_code("loop"), names := dict(loop.__globals__))
    skipping = type("", (Trainer,), {loop.__name__: names[loop.__name__]})

    plain, applied, said = twins(lambda: train(skipping, tmp_path), remedies=NO_WAITS)
    assert plain == applied != twins(lambda: train(Trainer, tmp_path))[0]
    assert "checks its loss in a way that ampdoctor does not know" in said


@pytest.mark.parametrize("device", DEVICES)
def test_a_small_batch_is_uploaded_without_blocking_from_a_copy(monkeypatch, tmp_path, device):
    from accelerate import data_loader
    from transformers import BatchEncoding, default_data_collator

    made, sent, send = [], [], data_loader.send_to_device

    def collate(samples):
        made.append(BatchEncoding(default_data_collator(samples)))
        return made[-1]

    def noting(batch, to, non_blocking=False):
        sent.append((non_blocking, any(batch["x"] is each["x"] for each in made), type(batch)))
        return send(batch, to, non_blocking)

    monkeypatch.setattr(data_loader, "send_to_device", noting)
    if device == "cpu":
        monkeypatch.setattr(remedy, "DEVICES", ("cpu",))
        monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    plain, applied, _ = twins(
        lambda: train(trainers()["own"], tmp_path, device, collate), remedies=NO_WAITS, device=device
    )
    assert plain == applied
    assert sent[1][0] is False and sent[-1] == (True, False, BatchEncoding)


@pytest.mark.parametrize("batch", [{"x": torch.ones(2**18)}, {"x": torch.ones(2), "text": ["a"]}, [torch.ones(2)]])
def test_another_batch_is_uploaded_as_written(batch):
    sent, blocks = remedy._upload(lambda given, _, non_blocking: (given, not non_blocking), batch, "cuda")
    assert sent is batch and blocks


class Frozen(nn.Dropout):
    calls = 0

    def train(self, _=True):
        self.calls += 1
        return super().train(False)


class Hiding(nn.Sequential):
    def named_modules(self, *_, **__):
        yield "", self


def language_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=16, n_embd=8, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))


def replace_a_layer(model):
    model.transformer.h[0].mlp.c_proj = nn.Sequential(nn.Linear(32, 4), nn.Linear(4, 8)).eval()


CHANGES = {
    "none": lambda _: None,
    "a part is in eval mode": lambda model: model.transformer.h[1].attn.eval(),
    "a layer is replaced": replace_a_layer,
    "a weight is frozen": lambda model: model.transformer.ln_f.requires_grad_(False),
    "a class has its own train": lambda model: setattr(model.transformer.h[0].mlp, "dropout", Frozen()),
    "an object has its own train": lambda model: setattr(model.transformer.drop, "train", lambda _: torch.rand(1)),
    "a class hides weights": lambda model: setattr(model.transformer, "ln_f", Hiding(model.transformer.ln_f)),
}


def fine_tune(folder, change):
    """The model is changed after the fourth step."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class Changing(TrainerCallback):
        def on_step_end(self, _, state, *__, model, **___):
            if state.global_step == 4:
                change(model)

    data = [{"input_ids": text, "labels": text} for text in torch.randint(16, (16, 4))]
    options = {"max_steps": 8, "logging_steps": 1, "max_grad_norm": 0.1, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments(str(folder), use_cpu=True, report_to=[], **options)
    trainer = Trainer(model := language_model(), arguments, train_dataset=data, callbacks=[Changing])
    trainer.train()
    logs = [(entry["loss"], entry["grad_norm"]) for entry in trainer.state.log_history[:-1]]
    parts = [(part.training, getattr(part, "calls", None)) for part in model.modules()]
    return logs, trainer.state.total_flos, parts, [(each.tolist(), each.grad) for each in model.parameters()]


@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes_is_counted_clipped_cleared_and_set_to_train_as_written(tmp_path, change):
    plain, applied, _ = twins(lambda: fine_tune(tmp_path, CHANGES[change]), remedies=NO_WAITS)
    assert plain == applied


@pytest.mark.parametrize("walk", ["named_modules", "named_children"])
def test_later_steps_do_not_go_through_the_modules_in_torchs_way(monkeypatch, tmp_path, walk):
    counts, original = [], getattr(nn.Module, walk)

    def counted(part, *args, **kwargs):
        counts[-1] += isinstance(part, nn.LayerNorm)
        return original(part, *args, **kwargs)

    def job():
        counts.append(0)
        fine_tune(tmp_path, lambda _: counts.append(0))
        return counts[-1]

    monkeypatch.setattr(nn.Module, walk, counted)
    plain, applied, _ = twins(job, remedies=NO_WAITS)
    assert plain - applied >= 5 * 4 * (4 if walk == "named_modules" else 1)  # norms, steps, and walks in a step
