"""What the remedies for DDP leave to the script. test_contract.py runs them on two ranks."""

import pytest
import torch
from conftest import recent
from recipes import applied
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

pytestmark = recent


@pytest.fixture(autouse=True)
def one_rank():
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


@pytest.mark.parametrize(("own", "megabytes"), [({}, 3), ({"bucket_cap_mb": None}, 3), ({"bucket_cap_mb": 7}, 7)])
def test_the_bucket_size_is_set_unless_the_script_sets_it(own, megabytes):
    with applied(remedies={"ddp-buckets": {"megabytes": 3}}):
        assert DistributedDataParallel(nn.Linear(2, 2), **own).bucket_bytes_cap == megabytes << 20


@pytest.mark.parametrize("has_hook", [False, True])
def test_gradients_are_rounded_unless_the_script_has_a_hook(has_hook):
    x = torch.rand(1, 8)
    with applied(remedies=["compress-gradients"]) as said:
        model = DistributedDataParallel(nn.Linear(8, 1))
        if has_hook:
            model.register_comm_hook(None, allreduce_hook)
        model(x).sum().backward()
    assert torch.equal(model.module.weight.grad, x if has_hook else x.bfloat16().float())
    assert ("communication hook" in said.getvalue()) == has_hook
