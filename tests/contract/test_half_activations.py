"""The residual stream goes into bf16, and the script sees nothing of it but rounding."""

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import twins
from torch import nn
from torch.utils.checkpoint import checkpoint

pytestmark = [recent, pytest.mark.parametrize("device", DEVICES)]
HALF = ["half-activations"]


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(9, 16), nn.Linear(16, 9)
        self.block = nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 16))

    def forward(self, words, recomputes=False, says_more=False):
        stream = self.embed(words)
        stream = stream + (checkpoint(self.block, stream, use_reentrant=False) if recomputes else self.block(stream))
        width = torch.tensor(stream.detach().view(torch.uint8).shape[-1] // 16)  # bytes for each value
        return self.head(stream), stream, width, *[2 * stream] * says_more


def trained(device, dtype=torch.bfloat16, accumulates=1, options=lambda step: {}):
    model, seen = Words().to(device), []
    start, optimizer = model.embed.weight.detach().clone(), torch.optim.SGD(model.parameters(), 0.5)
    for step in range(12):
        words = torch.randint(9, (32,)).to(device)
        with torch.autocast(device, dtype):
            outputs = model(words, **options(step))
        nn.functional.cross_entropy(outputs[0].float(), words).backward()
        if (step + 1) % accumulates == 0:
            optimizer.step(), optimizer.zero_grad()
        seen.append(([each.dtype for each in outputs], int(outputs[2])))
    with torch.no_grad(), torch.autocast(device, dtype):
        validated = int(model(words)[2])
    return *map(list, zip(*seen, strict=True)), validated, model.embed.weight.detach() - start


@pytest.mark.parametrize("accumulates", [1, 3])
@pytest.mark.parametrize("recomputes", [False, True])
def test_it_begins_after_the_first_update_and_keeps_the_outputs_dtypes(device, accumulates, recomputes):
    def job():
        return trained(device, accumulates=accumulates, options=lambda _: {"recomputes": recomputes})

    (dtypes, _, _, moved), (halved_dtypes, widths, validated, halved_moved), said = twins(job, remedies=HALF)
    assert (halved_dtypes, validated, said) == (dtypes, 4, "")
    assert widths == [4] * accumulates + [2] * (12 - accumulates)
    assert halved_moved.dtype is torch.float32 and 0 < (halved_moved - moved).norm() < 0.02 * moved.norm()


def test_a_new_output_comes_in_fp32_and_ends_it(device):
    def job():
        return trained(device, options=lambda step: {"says_more": step >= 5})

    plain, (dtypes, widths, *_), said = twins(job, remedies=HALF)
    assert dtypes[5][1] is dtypes[5][3] is torch.float32 and dtypes[6:] == plain[0][6:]
    assert widths == [4] + [2] * 5 + [4] * 6 and "other outputs" in said


def test_fp16_could_overflow_and_is_left_alone(device):
    plain, under_it, _ = twins(lambda: trained(device, torch.float16), remedies=HALF)
    assert under_it[1] == [4] * 12
    torch.testing.assert_close(under_it[3], plain[3])


def test_it_reaches_a_traced_graph(device):
    def job():
        model = nn.Sequential(nn.Embedding(9, 16), nn.LayerNorm(16)).to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(8):
            output = model(torch.arange(9, device=device))
            output.sin().mean().backward(), optimizer.step(), optimizer.zero_grad()
        return output.detach()

    plain, halved, said = twins(job, "bf16", [*HALF, "cuda-graphs"], device)
    assert said == "" and halved.dtype is torch.float32 and torch.equal(halved, halved.bfloat16().float())
    torch.testing.assert_close(halved, plain, rtol=0.03, atol=0.03)
