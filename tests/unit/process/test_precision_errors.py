from pathlib import Path

import pytest
import torch
from conftest import recent

from ampdoctor.probe.core.status import summary_of
from ampdoctor.process.ended import Ended
from ampdoctor.process.start_errors import explain
from ampdoctor.process.target import Target


def unscale_half_weights():
    weight, scaler = torch.ones(1).half().requires_grad_(), torch.amp.GradScaler("cpu")
    scaler.scale(weight).backward()
    scaler.unscale_(torch.optim.SGD([weight]))


def clip_infinite_gradients():
    weight = torch.ones(1, requires_grad=True)
    (weight / 0).backward()
    torch.nn.utils.clip_grad_norm_(weight, 1.0, error_if_nonfinite=True)


@recent
@pytest.mark.parametrize(
    ("fail", "advice"),
    [
        (lambda: torch.ones(2).half().masked_fill(torch.ones(2).bool(), -1e9), "torch.finfo"),
        (unscale_half_weights, "Leave them in fp32"),
        (clip_infinite_gradients, "leave error_if_nonfinite off"),
        (lambda: torch.ones(2).bfloat16().numpy(), "NumPy has no bf16"),
        (lambda: torch.fft.rfft(torch.ones(4).bfloat16()), "no kernel"),
        (lambda: torch.linalg.cholesky(torch.eye(2).half()), "no kernel"),
        (lambda: torch.nn.Linear(2, 2).half()(torch.ones(1, 2)), "two dtypes"),
        (lambda: torch.nn.Conv1d(1, 1, 1)(torch.ones(1, 1, 2).bfloat16()), "two dtypes"),
        (lambda: torch.nn.Linear(2, 2).double()(torch.ones(1, 2)), "Make it run on its own first"),
    ],
)
def test_torchs_errors_about_half_precision_get_their_next_step(fail, advice):
    with pytest.raises((RuntimeError, TypeError, ValueError)) as raised:
        fail()
    ended = Ended(1, summary_of(raised.value))
    assert advice in str(explain(ended, Target(["python", "train.py"], "train.py"), Path("log"), 1))
