"""Seeded jobs that mix the ordinary habits of training scripts. Each habit begins at a random step."""

import contextlib
import copy
import io
import random
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, Dataset

STEPS = 20
HABITS = (
    "accumulation",
    "clipping",
    "gradient edits",
    "kept gradients",
    "gradient surgery",
    "gradient penalty",
    "moving average",
    "teacher",
    "unfreezing",
    "resuming",
    "evaluation",
    "second loss",
    "second call",
    "two backward passes",
    "scheduled setting",
    "weight hook",
    "module hook",
    "output hook",
    "written view",
    "kept outputs",
    "checkpointing",
    "skipped update",
    "data counter",
    "data generator",
    "curriculum",
)
# These take gradients that DDP does not reduce, or several backward passes from one forward pass.
_NOT_UNDER_DDP = ("gradient surgery", "gradient penalty", "two backward passes", "unfreezing", "second call")


@dataclass(frozen=True)
class Plan:
    seed: int
    habits: dict  # the step at which each begins
    optimizer: str = "AdamW"
    dropout: float = 0.0
    autocast: bool = False
    weights: torch.dtype = torch.float32
    trains: bool = True
    device: str = "cpu"
    ranks: int = 1
    stacked: bool = False  # with repeated blocks, a shared layer and a loss over classes

    @classmethod
    def drawn(cls, seed, **fixed):
        draw = random.Random(seed)
        habits = {name: draw.randrange(STEPS - 2) for name in draw.sample(HABITS, draw.randint(2, 7))}
        if fixed.get("ranks", 1) > 1:
            habits = {name: step for name, step in habits.items() if name not in _NOT_UNDER_DDP}
        chosen = {"optimizer": draw.choice(["AdamW", "Adam", "SGD", "momentum"]), "dropout": draw.choice([0, 0.1])}
        return cls(seed, habits, **chosen | fixed)


class Samples(Dataset):
    def __init__(self, plan, rank):
        generator = torch.Generator().manual_seed(plan.seed + 1000 * rank)
        self.images = torch.randn(32, 3, 6, 6, generator=generator)
        self.counts = self.draws = False
        self.count, self.level, self.generator = 0, 1.0, np.random.default_rng(plan.seed)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index] * self.level
        if self.counts:
            self.count += 1
            image = image + 0.01 * self.count
        if self.draws:
            image = image + float(self.generator.normal())
        return image, image.mean((1, 2)).mul(4).tanh()


class Stack(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        blocks = [
            nn.Sequential(nn.Linear(5, 5), nn.Tanh(), nn.BatchNorm1d(5, eps=0.1), nn.Dropout(dropout)) for _ in range(2)
        ]
        self.blocks, self.shared, self.words = nn.Sequential(*blocks), nn.Linear(5, 9), nn.Linear(9, 11)

    def forward(self, pooled, targets):
        logits = self.words(self.shared(self.blocks(pooled)) + self.shared(pooled))
        return functional.cross_entropy(logits.float(), targets.argmax(1), ignore_index=2, reduction="sum") / 4


class Net(nn.Module):
    def __init__(self, dropout, stacked):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.SiLU())
        self.frozen, self.mixer = nn.Linear(8, 8).requires_grad_(False), nn.Linear(8, 15, bias=False)
        self.dropout, self.head, self.second = nn.Dropout(dropout), nn.Linear(5, 3), nn.Linear(5, 3)
        self.stack = Stack(dropout) if stacked else None
        self.temperature, self.masks, self.recomputes = 1.0, False, False

    def forward(self, images, targets):
        features = self.stem(images) * 2
        if self.masks:
            features.view(len(features), -1)[:, ::3] = 0
        tokens = features.flatten(2).transpose(1, 2)
        mixed = checkpoint(self.attend, tokens, use_reentrant=False) if self.recomputes else self.attend(tokens)
        pooled = mixed.gather(1, torch.zeros_like(mixed[:, :4], dtype=torch.long)).mean(1) + mixed.mean(1)
        predictions = self.head(self.dropout(pooled)) / self.temperature
        loss = functional.mse_loss(predictions.float(), targets.float())
        return predictions, self.second(pooled), loss + self.stack(pooled, targets) if self.stack else loss

    def attend(self, tokens):
        return functional.scaled_dot_product_attention(*self.mixer(self.frozen(tokens).tanh()).chunk(3, -1))


class Job:
    def __init__(self, plan, rank=0):
        torch.manual_seed(plan.seed)
        self.plan, self.step = plan, 0
        self.net = self.model = Net(plan.dropout, plan.stacked).to(plan.device, plan.weights)
        if plan.ranks > 1:
            self.model = nn.parallel.DistributedDataParallel(self.net, find_unused_parameters=True)
        self.average = copy.deepcopy(self.net).requires_grad_(False).eval()
        self.start = copy.deepcopy(self.net.state_dict())
        self.optimizer = self._new_optimizer() if plan.trains else None
        self.data, self.seen, self.kept = Samples(plan, rank), {"batches": [], "losses": []}, []
        self.loader = DataLoader(self.data, 4, shuffle=True, generator=torch.Generator().manual_seed(0))

    def has(self, habit):
        return self.step >= self.plan.habits.get(habit, STEPS)

    def begins(self, habit):
        return self.step == self.plan.habits.get(habit)

    def run(self, each_step=lambda _: None):
        """What the job read, saw and learned, by name."""
        # From torch 2.14 this job's attention takes a fused kernel by itself, which has no second derivative.
        needs_math = "gradient penalty" in self.plan.habits and torch.__version__ >= "2.14"
        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH) if needs_math else contextlib.nullcontext():
            return self._run(each_step)

    def _run(self, each_step):
        self.net.train(self.plan.trains)
        while self.step < STEPS:
            for batch in self.loader:
                self.seen["batches"].append(batch[0].clone())
                self._change_course()
                images, targets = (each.to(self.plan.device, self.plan.weights) for each in batch)
                (self._train if self.plan.trains else self._infer)(images, targets)
                self.step += 1
                each_step(self.step)
                if self.step == STEPS:
                    break
        return self._results()

    def _call(self, model, images, targets):
        with torch.autocast(self.plan.device, torch.bfloat16) if self.plan.autocast else contextlib.nullcontext():
            return model(images, targets)

    @torch.no_grad()
    def _without_gradients(self, model, images, targets):
        return self._call(model, images, targets)

    def _note(self, name, tensor):
        self.seen.setdefault(name, []).append(tensor.detach().clone())

    def _new_optimizer(self):
        weights, kind = list(self.net.parameters()), self.plan.optimizer
        if kind in ("SGD", "momentum"):
            return torch.optim.SGD(weights, 0.1, momentum=0.5 * (kind == "momentum"), weight_decay=0.01)
        return getattr(torch.optim, kind)(weights, 1e-2, eps=1e-3, weight_decay=0.1 * (kind == "AdamW"))

    def _change_course(self):
        net, data = self.net, self.data
        data.counts, data.draws = self.has("data counter"), self.has("data generator")
        data.level = 1.5 if self.has("curriculum") else 1.0
        net.masks, net.recomputes = self.has("written view"), self.has("checkpointing") and self.plan.trains
        net.temperature = 2.0 if self.has("scheduled setting") else 1.0
        if self.begins("unfreezing"):
            net.frozen.requires_grad_(True)
        if self.begins("weight hook"):
            flat = torch.flatten if "gradient penalty" in self.plan.habits else lambda gradient: gradient.view(-1)
            net.stem[0].weight.register_hook(lambda gradient: flat(gradient).clamp(-0.01, 0.01).view_as(gradient))
        if self.begins("module hook"):
            net.mixer.register_forward_hook(lambda _, __, output: 0.5 * output)
        if self.begins("resuming") and self.optimizer:
            saved = io.BytesIO()
            torch.save([net.state_dict(), self.optimizer.state_dict()], saved)
            weights, state = torch.load(io.BytesIO(saved.getvalue()))
            self.seen["checkpoint"] = [[str(value.dtype) for value in weights.values()], state["param_groups"]]
            self.optimizer = self._new_optimizer()
            net.load_state_dict(weights)
            self.optimizer.load_state_dict(state)

    def _infer(self, images, targets):
        predictions, _, loss = self._call(self.model, images, targets)
        self.kept.append(predictions)
        self._note("losses", loss)
        if self.begins("gradient surgery") or self.begins("kept gradients") or self.begins("clipping"):
            self.kept += torch.autograd.grad(loss, [self.net.head.weight, self.net.mixer.weight])

    def _train(self, images, targets):
        net = self.net
        images = images.requires_grad_(self.has("gradient penalty"))
        predictions, second, loss = self._call(self.model, images, targets)
        self._note("losses", loss)
        if self.has("output hook"):
            predictions.register_hook(lambda gradient: None if gradient is None else self._note("slopes", gradient))
        if self.has("kept outputs"):
            self.kept.append(predictions.detach())
        if self.has("second loss"):
            loss = loss + 0.5 * functional.mse_loss(second.float(), -targets.float())
        if self.has("second call"):
            loss = loss + self._call(self.model, images * 0.5, targets)[2]
        if self.has("teacher"):
            taught = self._without_gradients(self.average, images, targets)[0]
            loss = loss + functional.mse_loss(predictions.float(), taught.float())
        if self.has("gradient penalty"):
            (slope,) = torch.autograd.grad(predictions.float().sum(), images, create_graph=True)
            loss = loss + slope.float().square().mean()
        if self.has("gradient surgery"):
            weights = [net.head.weight, net.stem[0].weight]
            gradients = torch.autograd.grad(loss, weights, retain_graph=True)
            # A penalty's gradients come transposed.
            self.kept += gradients if self.has("gradient penalty") else [each.view(-1) for each in gradients]
        if self.has("two backward passes"):
            (0.1 * second.float().square().mean()).backward(retain_graph=True)
        loss.backward()
        self._update()
        if self.has("evaluation") and self.step % 4 == 0:
            net.eval()
            self._note("evaluations", self._without_gradients(net, images[:3].detach(), targets[:3])[0])
            net.train()

    def _update(self):
        net = self.net
        if self.has("kept gradients"):
            self.kept.append(net.head.weight.grad)
        if self.has("clipping"):
            self._note("norms", nn.utils.clip_grad_norm_(net.parameters(), 0.5))
        if self.has("gradient edits"):
            net.head.weight.grad.clamp_(-0.05, 0.05).add_(0.01 * net.head.weight.detach())
        if (self.has("accumulation") and self.step % 2) or self.begins("skipped update"):
            return
        self.optimizer.step()
        self.optimizer.zero_grad()
        if self.has("moving average") and self.step % 3 == 0:
            for slow, fast in zip(self.average.parameters(), net.parameters(), strict=True):
                slow.data.lerp_(fast.data, 0.3)

    def _results(self):
        def moved(module, kind):
            state = {
                name: value for name, value in module.state_dict().items() if ("running" in name) == (kind == "buffers")
            }
            return [
                value.double() - self.start[name].double() for name, value in state.items() if value.is_floating_point()
            ]

        states = self.optimizer.state.values() if self.optimizer else ()
        return self.seen | {
            "updates": moved(self.net, "weights"),
            "buffers": moved(self.net, "buffers"),
            "average": moved(self.average, "weights"),
            "kept": [tensor.detach() for tensor in self.kept],
            "step counts": [float(state["step"]) if "step" in state else None for state in states],
            "dtypes": [value.dtype for module in (self.net, self.average) for value in module.state_dict().values()],
            "samples read": [self.data.count],
        }


def differences(plain, other):
    """The relative difference of each result. What is no tensor, and the batches, must be equal."""
    found = {}
    for name in plain.keys() | other.keys():
        ours, theirs = plain.get(name, []), other.get(name, [])
        if len(ours) != len(theirs) or not ours or not isinstance(ours[0], torch.Tensor):
            found[name] = 0.0 if len(ours) == len(theirs) and ours == theirs else float("inf")
            continue
        ours, theirs = (torch.cat([each.double().flatten().cpu() for each in side]) for side in (ours, theirs))
        error = 0.0 if torch.equal(ours, theirs) else float((ours - theirs).norm() / ours.norm())
        found[name] = float("inf") if error != error or (error and name == "batches") else error
    return found
