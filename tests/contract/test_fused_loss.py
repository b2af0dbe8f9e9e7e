"""However the script looks at the logits' gradient, and from whichever step, it sees what it would without a recipe."""

import logging
import weakref
from functools import partial

import pytest
import torch
from conftest import recent
from in_process import DEVICES
from recipes import applied, twins
from torch import nn
from torch.utils.checkpoint import checkpoint

from ampdoctor.probe.torch.gradients import nodes_behind
from ampdoctor.probe.torch.tracing import dynamo
from ampdoctor.remedies.fused_loss import torch as fused_loss

pytestmark = recent
JOINED = ["cuda-graphs", "fused-loss"]


class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.2), nn.Tanh()), nn.Linear(6, 9)

    def forward(self, x, labels):
        logits = self.head(self.body(x))
        return logits, nn.functional.cross_entropy(logits[1:], labels[1:])


def hooked(logits, loss, seen):
    logits.register_hook(lambda gradient: seen.append(gradient) or gradient.clamp(-0.01, 0.01))
    return loss + logits.square().mean()


def node_hooked(logits, loss, seen):
    logits.grad_fn.register_prehook(lambda gradients: seen.append(gradients[0]))
    return loss


def retained(logits, loss, seen):
    logits.retain_grad()
    loss.backward(retain_graph=True)
    seen.append(logits.grad.clone())
    return loss


def differentiated_twice(logits, loss, seen):
    (slope,) = torch.autograd.grad(loss, logits, create_graph=True)
    seen += torch.autograd.grad(slope.square().sum(), logits, retain_graph=True)
    return loss + slope.square().sum()


def written(logits, loss, seen):
    seen.append(logits.div_(2).detach())
    return loss + logits.mean()


USES = {
    "read": lambda logits, loss, seen: seen.append(logits.detach().softmax(1)) or loss,
    "second loss": lambda logits, loss, seen: loss + logits.square().mean(),
    "other loss": lambda logits, loss, seen: logits.square().mean(),
    "grad": lambda logits, loss, seen: seen.extend(torch.autograd.grad(loss, logits, retain_graph=True)) or loss,
    **{use.__name__: use for use in (hooked, node_hooked, retained, differentiated_twice, written)},
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("use", USES)
def test_a_late_use_of_the_logits_gives_the_plain_result(use, device):
    def job():
        model, seen, nodes = Words().to(device), [], []
        for step in range(9):
            logits, loss = model(torch.randn(5, 4, device=device), torch.randint(9, (5,), device=device))
            nodes.append(loss.grad_fn.name())
            (USES[use](logits, loss, seen) if step > 5 else loss).backward()
        return [*seen, *(weight.grad for weight in model.parameters())], nodes

    (plain, _), (joined, nodes), said = twins(job, remedies=JOINED, device=device)
    torch.testing.assert_close(joined, plain)
    assert (nodes[6], nodes[8] == "_LossBackward", "logits" in said) == ("_LossBackward", use == "read", use != "read")


def test_a_loss_that_is_kept_holds_neither_its_batch_nor_its_logits():
    model, kept = Words(), []
    with applied(remedies=JOINED):
        for _ in range(7):
            x = torch.randn(5, 4)
            logits, loss = model(x, torch.randint(9, (5,)))
            loss.backward()
            kept.append((loss, weakref.ref(x), weakref.ref(logits)))
        assert (kept[-2][0].grad_fn.name(), kept[-2][1](), kept[-2][2]()) == ("_LossBackward", None, None)


@pytest.mark.parametrize("device", DEVICES)
def test_logits_that_compiled_code_has_written_do_not_pass_for_the_scripts_writing(device):
    class Classifier(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits, logits.square().mean()

    model = Classifier(4, 2, device=device)
    with applied(remedies=["compile", "fused-loss"], device=device) as said:
        for _ in range(6):
            model(torch.ones(3, 4, device=device))[1].backward()
    assert "steps aside" not in said.getvalue()


def test_a_warning_that_transformers_gives_once_is_given_and_does_not_cut_the_graph(caplog):
    import transformers.utils.logging  # noqa: F401

    logger = logging.getLogger("words")

    class Warns(Words):
        is_late = False

        def forward(self, x, labels):
            logits = self.head(self.body(x))
            if self.is_late:
                logger.warning_once("late")
            return logits, nn.functional.cross_entropy(logits, labels)

    model = Warns()
    with applied(remedies=JOINED):
        for step in range(7):
            model.is_late = step > 3
            _, loss = model(torch.randn(5, 4), torch.randint(9, (5,)))
    assert (loss.grad_fn.name(), caplog.messages.count("late")) == ("_LossBackward", 1)


def then_written(logits, labels):
    loss = nn.functional.cross_entropy(logits, labels)
    logits.detach().div_(2)
    return loss.div_(3)


def with_a_penalty(logits, labels):
    loss = nn.functional.cross_entropy(logits, labels)
    return loss + torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum()


def checkpointed(logits, labels):
    return checkpoint(nn.functional.cross_entropy, logits, labels, use_reentrant=False)


# Each with whether it is compiled.
OWN_LOSSES = {
    "a module with options": (nn.CrossEntropyLoss(ignore_index=1, label_smoothing=0.1, reduction="sum"), True),
    "soft targets": (lambda logits, _: nn.functional.cross_entropy(logits, logits.detach().exp().softmax(1)), False),
    "then written": (then_written, True),
    "with a penalty": (with_a_penalty, True),
    "checkpointed": (checkpointed, False),
}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", OWN_LOSSES)
def test_a_loss_that_the_script_makes_is_compiled_where_that_is_safe(monkeypatch, name, device):
    (loss_of, is_compiled), usual = OWN_LOSSES[name], torch._C._nn.cross_entropy_loss
    monkeypatch.setattr(fused_loss, "FEWEST_LOGITS", 20)
    if device == "cpu":  # it saves what Inductor would, and needs no C++ compiler
        monkeypatch.setattr(dynamo, "compile_own", partial(with_partitioner, dynamo.compile_own))

    def job():
        model, losses = nn.Linear(4, 9).to(device), []
        for rows in (5, 5, 5, 7):
            losses.append(loss_of(model(torch.randn(rows, 4, device=device)), torch.randint(9, (rows,), device=device)))
            losses[-1].backward()
            assert torch._C._nn.cross_entropy_loss is usual
        return (losses, model.weight.grad), [node.name() for node in nodes_behind(losses[-1:])]

    (plain, _), (compiled, nodes), said = twins(job, remedies=["fused-loss"], device=device)
    torch.testing.assert_close(plain, compiled)
    assert (any("TracedGraph" in node for node in nodes), said) == (is_compiled, "")


def with_partitioner(compile_own, function, options=None, backend="aot_eager_decomp_partition"):
    return compile_own(function, backend=backend)
