"""Bytes held and sent per rank at each stage, and the distance from unsharded training.

python -m benchmarks.sharding [RANKS]
"""

import gc
import sys

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.nn import functional

from tests.blocks.harness import fit, snapshot
from tests.processes import on_ranks
from trainer.blocks import Clip, Sharding
from trainer.chain.distributed.dtensor import local

STEPS, VOCABULARY, CONTEXT = 5, 256, 32


def gpt():
    from tasks.models.gpt import GPT

    return GPT(vocab_size=VOCABULARY, context=CONTEXT, layers=4, width=128, heads=4)


def bert():
    from transformers import BertConfig, BertForMaskedLM

    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 512}
    return BertForMaskedLM(BertConfig(vocab_size=VOCABULARY, max_position_embeddings=CONTEXT, **sizes))


def live_bytes():
    """Of every tensor that Python holds, so that a whole copy would show."""
    gc.collect()
    tensors = (value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter))
    return sum({(s := tensor.untyped_storage()).data_ptr(): s.nbytes() for tensor in tensors}.values())


class Task(pl.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.sent = model, []

    def training_step(self, tokens, index):
        output = self.model(tokens[:, :-1])
        return functional.cross_entropy(getattr(output, "logits", output).transpose(1, 2), tokens[:, 1:])

    def on_before_optimizer_step(self, optimizer):
        self.sent.append(self.trainer.strategy.ranks.bytes_sent)
        if self.global_step == STEPS - 1:
            # Looking at a gradient gives it the Python object that is counted.
            grads = [local(param.grad) for param in self.parameters()]
            self.held = live_bytes()
            del grads

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-4, eps=1e-6)


def run(build, stage):
    before = live_bytes()
    torch.manual_seed(0)
    task = Task(build())
    generator = torch.Generator().manual_seed(dist.get_rank())
    batches = torch.randint(VOCABULARY, (STEPS, 4, CONTEXT + 1), generator=generator)
    fit(task, batches, [Clip(), *([Sharding(stage=stage)] if stage else [])])
    return task.held - before, task.sent[-1] - task.sent[-2], snapshot(task)


def run_all():
    return {build.__name__: [run(build, stage) for stage in range(4)] for build in (gpt, bert)}


def main(size):
    results = on_ranks(size, run_all)
    print("| Model | Stage | Held, MiB | Of unsharded | Sent per step, MiB | Largest difference |")
    print("|---|---|---|---|---|---|")
    for name, runs in results[0].items():
        for stage, (_, sent, weights) in enumerate(runs):
            held = max(of_rank[name][stage][0] for of_rank in results)
            error = max((weights[key] - runs[0][2][key]).abs().max().item() for key in weights)
            cells = f"{held / 2**20:.2f}", f"{held / runs[0][0]:.3f}", f"{sent / 2**20:.2f}", f"{error:.1g}"
            print(f"| {name} | {stage or 'none'} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 2)
