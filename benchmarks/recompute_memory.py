"""Peak activation memory of a 12-layer GPT, plain against recompute.

    python -m benchmarks.recompute_memory

The peak is the highest running sum of the allocator's events over one forward and backward pass. It leaves
out weights and optimizer state, and includes the gradients that the pass creates.
"""

import gc
import logging
import sys
import warnings
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch.profiler import ProfilerActivity, profile
from torch.utils.data import DataLoader

from tasks.models.gpt import GPT
from trainer import ChainStrategy
from trainer.blocks import Recompute
from trainer.chain import Block

REQUIRED_RATIO = 5


class Measured(pl.LightningModule):
    def __init__(self, model: GPT) -> None:
        super().__init__()
        self.model = model
        self.peaks: list[int] = []

    def training_step(self, batch: torch.Tensor, index: int) -> torch.Tensor:
        # Old gradients and garbage would otherwise be freed while the profiler counts.
        self.zero_grad()
        gc.collect()
        self.profiler = profile(activities=[ProfilerActivity.CPU], profile_memory=True)
        self.profiler.start()
        return torch.nn.functional.cross_entropy(
            self.model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten()
        )

    def on_after_backward(self) -> None:
        self.profiler.stop()
        results: Any = self.profiler.profiler
        events = [event for event in results.kineto_results.events() if event.name() == "[memory]"]
        events.sort(key=lambda event: event.start_ns())
        self.peaks.append(max(accumulate(event.nbytes() for event in events)))

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters())


def peaks(
    blocks: Sequence[Block],
    width: int = 256,
    context: int = 256,
    batch: int = 8,
    vocab_size: int = 256,
    steps: int = 3,
) -> list[int]:
    """The peak of each step, in bytes."""
    torch.manual_seed(0)
    task = Measured(GPT(vocab_size=vocab_size, context=context, layers=12, width=width, heads=4, dropout=0.0))
    tokens: Any = torch.randint(vocab_size, (steps * batch, context + 1))
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=1,
        strategy=ChainStrategy(blocks),
        max_epochs=1,
        barebones=True,
        plugins=[LightningEnvironment()],
    )
    trainer.fit(task, DataLoader(tokens, batch_size=batch))
    return task.peaks


def main() -> int:
    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    pairs = list(zip(peaks([]), peaks([Recompute()]), strict=True))
    print("step  plain MiB  recompute MiB  ratio")
    for step, (plain, recomputed) in enumerate(pairs, 1):
        print(f"{step:4}  {plain / 2**20:9.1f}  {recomputed / 2**20:13.1f}  {plain / recomputed:5.2f}")
    return int(any(plain < REQUIRED_RATIO * recomputed for plain, recomputed in pairs))


if __name__ == "__main__":
    sys.exit(main())
