"""A bare fp32 loop with the model and settings of nanoGPT's CPU example. Prints its last validation loss."""

import argparse
import math
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

LAYERS, HEADS, WIDTH, CONTEXT, BATCH = 4, 4, 128, 64, 12
STEPS, WARM_UP, PEAK_RATE, FINAL_RATE = 2000, 100, 1e-3, 1e-4
VALIDATE_EVERY, VALIDATION_BATCHES = 250, 20


def linear(inputs: int, outputs: int, std: float = 0.02) -> nn.Linear:
    layer = nn.Linear(inputs, outputs, bias=False)
    nn.init.normal_(layer.weight, std=std)
    return layer


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        small = 0.02 / math.sqrt(2 * LAYERS)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), linear(WIDTH, 3 * WIDTH))
        self.out = linear(WIDTH, WIDTH, small)
        up, down = linear(WIDTH, 4 * WIDTH), linear(4 * WIDTH, WIDTH, small)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH, bias=False), up, nn.GELU(), down)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (
            part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in self.qkv(x).split(WIDTH, -1)
        )
        mixed = functional.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Model(nn.Module):
    def __init__(self, characters: int) -> None:
        super().__init__()
        self.tokens = nn.Parameter(0.02 * torch.randn(characters, WIDTH))
        self.positions = nn.Parameter(0.02 * torch.randn(CONTEXT, WIDTH))
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH, bias=False))

    def forward(self, text: Tensor) -> Tensor:
        """The loss on a random batch of ``text``."""
        windows = text[torch.randint(len(text) - CONTEXT, (BATCH, 1)) + torch.arange(CONTEXT + 1)]
        features = self.layers(functional.embedding(windows[:, :-1], self.tokens) + self.positions)
        logits = functional.linear(features, self.tokens)
        return functional.cross_entropy(logits.flatten(0, 1), windows[:, 1:].flatten())


def rate(step: int) -> float:
    if step < WARM_UP:
        return PEAK_RATE * (step + 1) / (WARM_UP + 1)
    progress = (step - WARM_UP) / (STEPS - WARM_UP)
    return FINAL_RATE + (PEAK_RATE - FINAL_RATE) * (1 + math.cos(math.pi * progress)) / 2


def train(path: Path, steps: int, validation_batches: int) -> None:
    torch.manual_seed(1337)
    characters, codes = np.unique(np.fromfile(path, np.uint8), return_inverse=True)
    training, held_out = torch.from_numpy(codes).tensor_split([len(codes) * 9 // 10])
    model = Model(len(characters))
    groups = [
        {"params": [p for p in model.parameters() if p.dim() == dim], "weight_decay": decay}
        for dim, decay in ((2, 0.1), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.99))
    for step in range(steps):
        for group in optimizer.param_groups:
            group["lr"] = rate(step)
        optimizer.zero_grad()
        model(training).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        if (step + 1) % VALIDATE_EVERY == 0 or step + 1 == steps:
            with torch.no_grad():
                loss = sum(model(held_out).item() for _ in range(validation_batches)) / validation_batches
            print(f"step {step + 1}: validation loss {loss:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--toy", action="store_true")
    arguments = parser.parse_args()
    train(arguments.text, *((1, 1) if arguments.toy else (STEPS, VALIDATION_BATCHES)))
