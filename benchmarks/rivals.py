"""Trains one of the plain loops in benchmarks/models as a rival of ampdoctor would.

    python benchmarks/rivals.py SCRIPT reduce-overhead|max-autotune|liger|by-hand|by-hand-fp8

By hand: bf16 weights with fp32 masters, a padded vocabulary, channels_last, the model and its loss compiled together,
a fused optimizer, and one CUDA graph of the whole step. That also stands in for the Trainer's loop, and decoding.py for
`generate()`. plain.py times it by this file's last line.
"""

import ast
import sys
from functools import partial
from pathlib import Path

import torch
from decoding import greedy_decoder
from torch import nn
from torch.utils.data import default_collate

_NORMS = (nn.BatchNorm2d,)  # cuDNN wants their weights in fp32


def run_up_to_loop(path):
    """Gives the script's variables."""
    script = {}
    exec(compile(ast.Module(ast.parse(Path(path).read_bytes()).body[:-1], []), path, "exec"), script)
    return script


def set_up(path):
    """Gives a script's model, its device and the arguments of a step."""
    script = run_up_to_loop(path)
    return script["model"], script["device"], batch_of(script)


def batch_of(script):
    """The arguments of a step."""
    if "data" in script:
        samples = script["data"][: script["arguments"].per_device_train_batch_size]
        return ({name: each.to(script["device"]) for name, each in default_collate(samples).items()},)
    return (script["batch"],) if "batch" in script else (script["x"], script["y"])


def loss_of(model, batch, labels=None):
    return model(**batch).loss if labels is None else nn.functional.cross_entropy(model(batch), labels)


def under_autocast(model, device, batch):
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        with torch.autocast(device, torch.bfloat16):
            loss = loss_of(model, *batch)
        loss.backward()
        optimizer.step()

    return step


def trained(model):
    return [weight for weight in model.parameters() if weight.requires_grad]


def in_half(model, batch, fp8):
    if hasattr(model, "lm_head"):
        model.resize_token_embeddings(pad_to_multiple_of=64, mean_resizing=False)
    model.to(memory_format=torch.channels_last)
    masters = [weight.detach().clone() for weight in trained(model)]
    for part in model.modules():
        for weight in () if isinstance(part, _NORMS) else part.parameters(recurse=False):
            weight.data = weight.data.bfloat16()
    if fp8:
        from torchao.float8 import convert_to_float8_training

        convert_to_float8_training(model)
    if len(batch) == 2:
        layout = torch.channels_last if batch[0].dim() == 4 else torch.contiguous_format
        batch = batch[0].to(torch.bfloat16, memory_format=layout), batch[1]
    return masters, batch


def by_hand(model, device, batch, fp8, clips):
    torch.backends.cudnn.benchmark = True
    masters, batch = in_half(model, batch, fp8)
    weights, compiled = trained(model), torch.compile(loss_of)
    for master in masters:
        master.grad = torch.zeros_like(master)
    optimizer = torch.optim.AdamW(masters, lr=1e-4, fused=True, capturable=device == "cuda")

    def step():
        gradients = torch.autograd.grad(compiled(model, *batch), weights)
        with torch.no_grad():
            torch._foreach_copy_([master.grad for master in masters], gradients)
            if clips:
                nn.utils.clip_grad_norm_(masters, 1.0)
            optimizer.step()
            torch._foreach_copy_(weights, masters)

    return recorded(step) if device == "cuda" else step


def recorded(step):
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph, stream=stream):
        step()
    # The graph reads the tensors that `step` holds.
    return lambda _kept=step: graph.replay()


def step_of(path, rival):
    script = run_up_to_loop(path)
    model, device = script["model"], script["device"]
    if not model.training:
        complete = partial(greedy_decoder(model, 32, 64), torch.randint(1, 50000, (32,), device=device))
        return recorded(complete) if device == "cuda" else complete
    batch = batch_of(script)
    if rival.startswith("by-hand"):
        return by_hand(model, device, batch, rival.endswith("fp8"), clips="Trainer" in script)
    if rival == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(model=model)
        return under_autocast(model, device, batch)
    return under_autocast(torch.compile(model, mode=rival), device, batch)


if __name__ == "__main__":
    step = step_of(*sys.argv[1:])
    while True:
        step()
