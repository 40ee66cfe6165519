"""Bytes and speed of each exchange between two hosts on a rate-limited link. It takes root and iproute2.

    python -m benchmarks.slow_links

Bytes are the first host's, by its interface's counter. The variants alternate within each round, so that
other load on the machine falls on all alike.
"""

import argparse
import logging
import os
import statistics
import sys
import time
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

from benchmarks import hosts
from trainer import ChainStrategy
from trainer.blocks import ASync, Dgc, Fp16Allreduce, LocalSgd

WIDTH, LAYERS, BATCH = 1024, 5, 128
WARM_UP = 4
STEPS = {
    "100mbit": {"ddp": 3, "fp16_allreduce": 3, "localsgd": 8, "dgc": 20, "powersgd": 20},
    "1gbit": {"ddp": 10, "fp16_allreduce": 10, "localsgd": 12, "dgc": 20, "powersgd": 20},
}
UNEVEN_STEPS, UNEVEN_SECONDS = {"ddp": 10, "a_sync": 50}, (0.05, 0.2)


class Figures(NamedTuple):
    """For one step."""

    seconds: float
    in_exchange: float
    counted: float
    logged: float


class Timed(pl.LightningModule):
    def __init__(self, width: int, rate: str | None, pause: float) -> None:
        super().__init__()
        layers = [(nn.Linear(width, width, bias=False), nn.ReLU()) for _ in range(LAYERS)]
        self.model = nn.Sequential(*(part for layer in layers for part in layer))
        self.inputs, self.rate, self.pause = torch.randn(2, BATCH, width), rate, pause
        self.marks: list[tuple[float, ...]] = []
        self.lengths: list[int] = []

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        time.sleep(self.pause)
        return (self.model(self.inputs[0]) - self.inputs[1]).square().mean()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)

    def on_train_epoch_end(self) -> None:
        """The first epoch warms up, and the second is measured."""
        if not self.marks:
            hosts.limit_rate(self.rate)
        dist.barrier()
        strategy: Any = self.trainer.strategy
        waited, logged = strategy.chain.exchange_timer.seconds, strategy.ranks.bytes_sent
        self.marks.append((time.perf_counter(), waited, hosts.bytes_transmitted(), logged, self.global_step))

    def train_dataloader(self) -> Any:
        return torch.utils.data.DataLoader(range(self.lengths[self.current_epoch]))


def strategy_for(name: str) -> ChainStrategy:
    if name == "powersgd":
        # torch's hook starts collectives from callbacks. Any other in flight, for a second bucket or for
        # unused parameters, can then come in another order on each rank.
        state = powerSGD_hook.PowerSGDState(None, matrix_approximation_rank=4, start_powerSGD_iter=2)
        hook = {"ddp_comm_state": state, "ddp_comm_hook": powerSGD_hook.powerSGD_hook, "bucket_cap_mb": 100}
        return ChainStrategy(exact_resume=True, find_unused_parameters=False, **hook)
    blocks = [Fp16Allreduce(), LocalSgd(begin_step=0), Dgc(), ASync()]
    return ChainStrategy([block for block in blocks if block.name == name], exact_resume=True)


def measure(name: str, steps: int, rate: str | None, width: int = WIDTH, pause: float = 0.0) -> Figures:
    task = Timed(width, rate, pause)
    # Under a_sync a step takes one sample, and otherwise one on each rank.
    task.lengths = [count * (1 if name == "a_sync" else 2) for count in (WARM_UP, steps)]
    hosts.limit_rate(None)
    quiet = dict.fromkeys(
        ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False
    )
    trainer = pl.Trainer(
        strategy=strategy_for(name),
        accelerator="cpu",
        devices=1,
        num_nodes=2,
        plugins=[LightningEnvironment()],
        max_steps=WARM_UP + steps,
        reload_dataloaders_every_n_epochs=1,
        **quiet,
    )
    trainer.fit(task)
    *totals, made = (after - before for before, after in zip(*task.marks, strict=True))
    return Figures(*(total / made for total in totals))


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):.0f} [{min(values):.0f}, {max(values):.0f}]"


def report(results: dict[tuple[str, str], list[Figures]]) -> None:
    def median(link: str, name: str) -> Figures:
        return Figures(*map(statistics.median, zip(*results[link, name], strict=True)))

    for link, names in STEPS.items():
        heads = f"{'counter B':>11}{'logged B':>11}{'fewer':>8}{'ms a step':>22}{'exchange':>10}{'faster':>8}"
        print(f"\n{link:<15}{heads}")
        for name in names:
            own, plain = median(link, name), median(link, "ddp")
            logged = "" if name == "powersgd" else f"{own.logged:.0f}"
            times = spread([1000 * figures.seconds for figures in results[link, name]])
            print(
                f"{name:<15}{own.counted:>11.0f}{logged:>11}{plain.counted / own.counted:>8.2f}{times:>22}"
                f"{1000 * own.in_exchange:>10.0f}{plain.seconds / own.seconds:>8.2f}"
            )
    plain, free = 2 / median("uneven", "ddp").seconds, 1 / median("uneven", "a_sync").seconds
    print(f"\nA worker 4x slower: ddp {plain:.1f}, a_sync {free:.1f} batches a second ({free / plain:.2f}x)")


def as_rank(rank: int, rounds: int) -> None:
    warnings.simplefilter("ignore")
    for name in ("trainer", "pytorch_lightning", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    dist.init_process_group("gloo", rank=rank, world_size=2)
    results: dict[tuple[str, str], list[Figures]] = defaultdict(list)
    for _ in range(rounds):
        for link, variants in STEPS.items():
            for name, steps in variants.items():
                results[link, name].append(measure(name, steps, link))
        for name, steps in UNEVEN_STEPS.items():
            results["uneven", name].append(measure(name, steps, "1gbit", 128, UNEVEN_SECONDS[rank]))
    dist.barrier()
    if rank == 0:
        report(results)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rank is not None:
        as_rank(options.rank, options.rounds)
        return
    print(
        f"{LAYERS * WIDTH**2:,} parameters, {os.cpu_count()} cores, load {os.getloadavg()[0]:.1f}", flush=True
    )
    hosts.run_on_two([sys.executable, "-m", __spec__.name, f"--rounds={options.rounds}"])
    print(f"Load at the end: {os.getloadavg()[0]:.1f}")


if __name__ == "__main__":
    try:
        main()
    except hosts.NoNamespaces as error:
        sys.exit(f"Two hosts cannot be made here: {error}")
