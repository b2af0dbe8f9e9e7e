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
