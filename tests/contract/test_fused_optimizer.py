"""The fused update equals the script's own, and advice obeys the same preconditions."""

import copy

import pytest
import torch
from conftest import recent
from in_process import DEVICES, mlp
from recipes import twins
from torch import nn

pytestmark = recent
OPTIMIZERS = {
    "Adam": lambda weights: torch.optim.Adam(weights, 1e-2, weight_decay=0.1),
    "AdamW": lambda weights: torch.optim.AdamW(weights, 1e-2, betas=(0.5, 0.9)),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
}


def change_layout(model, optimizer):
    model.to(memory_format=torch.channels_last)


def cut_a_weight(model, optimizer):
    model[2].weight.data = model[2].weight.data.repeat(1, 2)[:, :32]


SURPRISES = {
    "nothing": lambda *_: None,
    "another layout than the state's": change_layout,
    "a weight with gaps": cut_a_weight,
    "an unfrozen layer": lambda model, _: model.requires_grad_(True),
    "a reloaded state": lambda _, optimizer: optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict())),
    "a hook": lambda model, optimizer: optimizer.register_step_pre_hook(lambda *_: model.zero_grad(False)),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("surprise", SURPRISES)
def test_a_change_in_mid_job_leaves_the_update_and_the_checkpoint_as_written(surprise, kind, device):
    def job():
        model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.Flatten(), nn.Linear(32, 4)).to(device)
        model[2].bias.requires_grad = False
        optimizer = OPTIMIZERS[kind](model.parameters())
        for step in range(8):
            if step == 4:
                SURPRISES[surprise](model, optimizer)
            optimizer.zero_grad()
            model(torch.randn(4, 4, 4, 4, device=device)).square().mean().backward()
            optimizer.step()
        saved = optimizer.state_dict()
        return [dict(model.state_dict()), saved["state"]], saved["param_groups"]

    (plain, groups), (fused, fused_groups), _ = twins(job, remedies=["fused-optimizer"], device=device)
    torch.testing.assert_close(plain, fused, rtol=1e-3, atol=1e-5)
    assert groups == fused_groups


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_a_scaler_that_skips_the_first_steps(kind, device):
    def job():
        model = mlp().to(device)
        optimizer, scaler = OPTIMIZERS[kind](model.parameters()), torch.amp.GradScaler(device)
        for step in range(6):
            optimizer.zero_grad()
            loss = model(torch.randn(4, 32, device=device)).square().mean()
            scaler.scale(loss * (torch.inf if step < 2 else 1)).backward()
            scaler.step(optimizer)
            scaler.update()
        return dict(model.state_dict())

    torch.testing.assert_close(*twins(job, remedies=["fused-optimizer"], device=device)[:2], rtol=1e-3, atol=1e-5)


def test_half_weights_on_the_cpu_still_move():
    def job():
        model = nn.Linear(64, 64).bfloat16()
        optimizer = OPTIMIZERS["SGD"](model.parameters())
        model(torch.randn(4, 64).bfloat16()).sum().backward()
        optimizer.step()
        return model.weight

    torch.testing.assert_close(*twins(job, remedies=["fused-optimizer"])[:2])
