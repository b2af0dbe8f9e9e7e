"""Greedy decoding of a GPT-2 by hand: a static cache, a compiled step, and nothing read from the device."""

import torch
from torch.nn.functional import scaled_dot_product_attention


def greedy_decoder(model, given, wanted):
    """Gives a function from `given` tokens to the next `wanted`, none of which ends the text."""
    body, config, device = model.transformer, model.config, model.device
    positions = torch.arange(given + wanted, device=device)
    shape = config.n_head, given + wanted, config.n_embd // config.n_head
    caches = [[torch.zeros(shape, device=device) for _ in "kv"] for _ in body.h]
    is_end = torch.arange(config.vocab_size, device=device) == config.eos_token_id

    def next_token(tokens, places):
        x, is_seen = body.wte(tokens) + body.wpe(places), places[:, None] >= positions
        for block, (keys, values) in zip(body.h, caches, strict=True):
            projected = block.attn.c_attn(block.ln_1(x)).view(len(x), 3, config.n_head, -1)
            queries, keys[:, places], values[:, places] = projected.permute(1, 2, 0, 3)
            mixed = scaled_dot_product_attention(queries, keys, values, is_seen)
            x = x + block.attn.c_proj(mixed.transpose(0, 1).flatten(1))
            x = x + block.mlp(block.ln_2(x))
        return model.lm_head(body.ln_f(x[-1:])).masked_fill(is_end, -torch.inf).argmax(-1)

    compiled = torch.compile(next_token, fullgraph=True)

    @torch.no_grad()
    def complete(prompt):
        tokens = [next_token(prompt, positions[:given])]
        for place in range(given, given + wanted - 1):
            tokens.append(compiled(tokens[-1], positions[place : place + 1].clone()))
        return torch.cat(tokens)

    return complete
