"""Jobs that train soundly in half precision, for counting false alarms. With no name, it lists them."""

import copy
import sys

import torch
from torch import nn
from torch.nn import functional

device = "cuda" if torch.cuda.is_available() else "cpu"


def classes(model, *shape):
    def loss():
        labels = torch.randint(4, shape[:1], device=device)
        x = torch.randn(shape, device=device) + labels.view(-1, *[1] * (len(shape) - 1)) / 2
        return functional.cross_entropy(model(x.to(next(model.parameters()).dtype)).float(), labels)

    return model, loss


def mlp():
    return classes(nn.Sequential(nn.Linear(32, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 4)), 64, 32)


def cnn(depth=3):
    blocks = [nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(depth)]
    return classes(nn.Sequential(*blocks, nn.Dropout(), nn.Flatten(), nn.Linear(512, 4)), 16, 8, 8, 8)


def encoder():
    layers = [nn.TransformerEncoderLayer(32, 4, 64, batch_first=True) for _ in range(4)]
    return classes(nn.Sequential(*layers, nn.Flatten(), nn.Linear(512, 4)), 16, 16, 32)


def recurrent():
    class Reader(nn.GRU):
        def forward(self, x):
            return super().forward(x)[0][:, -1, :4]

    return classes(Reader(8, 32, batch_first=True), 16, 20, 8)


def autoencoder():
    model = nn.ModuleList([nn.Linear(32, 16), nn.Sequential(nn.Linear(8, 64), nn.SiLU(), nn.Linear(64, 32))])

    def loss():
        x = torch.rand(64, 32, device=device)
        mean, spread = model[0](x).chunk(2, 1)
        decoded = model[1](mean + torch.randn_like(mean) * (spread / 2).exp())
        return functional.mse_loss(decoded, x) + 0.01 * (mean**2 + spread.exp() - spread).mean()

    return model, loss


def contrastive():
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 32))

    def loss():
        x = torch.randn(64, 32, device=device)
        first, second = (functional.normalize(model(x + torch.randn_like(x))) for _ in range(2))
        return functional.cross_entropy(first @ second.T / 0.07, torch.arange(64, device=device))

    return model, loss


def language(kind, task="CausalLM", adapters=False, **sizes):
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 500, **sizes}
    model = getattr(transformers, f"AutoModelFor{task}").from_config(transformers.AutoConfig.for_model(kind, **sizes))
    if adapters:
        import peft

        model = peft.get_peft_model(model.bfloat16(), peft.LoraConfig(target_modules="all-linear"))

    def loss():
        tokens = (torch.randint(400, (4, 1), device=device) + torch.arange(48, device=device)) % 500
        return model(input_ids=tokens, labels=tokens).loss

    return model, loss


BF16, FP16 = torch.bfloat16, torch.float16
JOBS = {
    "mlp": (mlp, BF16, {}),
    "mlp_scaled": (mlp, FP16, {}),
    "mlp_clipped": (mlp, FP16, {"clips": True}),
    "mlp_accumulated": (mlp, FP16, {"passes": 4}),
    "mlp_cast": (mlp, BF16, {"casts": True, "rate": 3e-3}),
    "mlp_cast_warming_up": (mlp, BF16, {"casts": True, "rate": 3e-3, "warm_up": 100}),
    "cnn_sgd": (cnn, BF16, {"optimizer": "SGD", "rate": 0.02}),
    "cnn_averaged": (cnn, FP16, {"averages": True}),
    "cnn_deep": (lambda: cnn(24), BF16, {}),
    "encoder": (encoder, BF16, {}),
    "encoder_scaled": (encoder, FP16, {"clips": True}),
    "recurrent": (recurrent, BF16, {"optimizer": "RMSprop"}),
    "autoencoder": (autoencoder, BF16, {}),
    "contrastive": (contrastive, BF16, {}),
    "gpt2": (lambda: language("gpt2"), BF16, {"warm_up": 50}),
    "llama": (lambda: language("llama", intermediate_size=128), BF16, {"clips": True}),
    "llama_lora": (lambda: language("llama", adapters=True, intermediate_size=128), BF16, {"rate": 2e-4}),
    "bert": (lambda: language("bert", "MaskedLM", intermediate_size=128), FP16, {"rate": 1e-4}),
}


def train(make, dtype, optimizer="AdamW", rate=1e-3, warm_up=1, passes=1, casts=False, clips=False, averages=False):
    model, loss = make()
    model.to(device, *[dtype] * casts).train()
    average = copy.deepcopy(model).requires_grad_(False)
    optimizer = getattr(torch.optim, optimizer)([each for each in model.parameters() if each.requires_grad], rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / warm_up))
    scaler = torch.amp.GradScaler(device, enabled=dtype is FP16)
    while True:
        optimizer.zero_grad()
        for _ in range(passes):
            with torch.autocast(device, dtype, enabled=not casts):
                value = loss()
            scaler.scale(value / passes).backward()
        if clips:
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        for slow, fast in zip(average.parameters(), model.parameters(), strict=True) if averages else ():
            slow.lerp_(fast.detach(), 1e-3)


if __name__ == "__main__":
    if sys.argv[1:]:
        make, dtype, options = JOBS[sys.argv[1]]
        train(make, dtype, **options)
    print(*JOBS)
