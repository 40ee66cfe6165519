"""Kills runs at random moments, and checks that each ends as if it had never been disturbed.

python -m benchmarks.soak [--kills 100] [--seed 0] [--steps 60] [--only PATTERN]
"""

import argparse
import itertools
import multiprocessing
import os
import random
import re
import signal
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import psutil
import torch

from trainer.engine.checkpoint.io import find_damage, peek
from trainer.engine.checkpoint.sharded.lazy_tensor import read_unsharded

CHAINS = [
    ["+strategy=[recompute,lamb,dgc,ema,amp]", "strategy.amp.dtype=fp16", "strategy.dgc.min_numel=1024"],
    ["+strategy=[gradient_merge,clip,ema]", "data.num_workers=1"],
    ["+strategy=[dgc,recompute]", "optimizer=momentum", "strategy.dgc.min_numel=1024"],
    ["+strategy=[localsgd,lars]", "optimizer=momentum"],
    ["+strategy=[sharding,lamb,ema]"],
]
# Each with its number of ranks.
LAYOUTS = [
    (["+strategy=[tensor_parallel,lamb,ema]", "strategy.tensor_parallel.sequence=true"], 2),
    (["+strategy=[pipeline,recompute,clip]", "strategy.pipeline.micro_batches=2"], 2),
    (
        [
            "+strategy=[sharding,fp16_allreduce]",
            "strategy.sharding.degree=2",
            "strategy.sharding.offload=true",
        ],
        4,
    ),
    (["+strategy=[tensor_parallel,sharding,ema]"], 4),
    (["+strategy=[pipeline,sharding,gradient_merge]", "strategy.pipeline.micro_batches=2"], 4),
    (["+strategy=[tensor_parallel,pipeline,ema]", "strategy.pipeline.micro_batches=2"], 4),
]
RUN = [
    "model.layers=2", "model.width=32", "model.dropout=0.1", "data.context=16", "data.batch_size=4",
    "data.val_fraction=0.05", "trainer.val_check_interval=7",
    "trainer.log_every_n_steps=1", "checkpoint.every_n_steps=2", "resume=auto",
]  # fmt: skip
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["trainer.app.cli", "trainer.app.commands.job", "torch._dynamo"])


def command(arguments: list[str], output: Path) -> None:
    from trainer.app.cli import main

    os.setsid()
    multiprocessing.set_start_method("fork", force=True)
    descriptor = os.open(output, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(descriptor, 1)
    os.dup2(descriptor, 2)
    main(arguments)


def start(arguments: list[str], folder: Path) -> Any:
    process = CONTEXT.Process(
        target=command, args=([*arguments, f"hydra.run.dir={folder}"], folder.with_suffix(".txt"))
    )
    process.start()
    return process


def saving(folder: Path) -> bool:
    return any((folder / "checkpoints").glob(".*ckpt*partial*"))


def kill_at_random(process: Any, folder: Path, dice: random.Random) -> str | None:
    """Returns when the kill came, or None if the run finished first."""
    summary = folder / "summary.json"
    before = summary.stat().st_mtime_ns if summary.exists() else None
    moment = dice.choices(["start-up", "training", "a save"], [1, 5, 3])[0]
    while moment != "start-up" and process.is_alive():
        if summary.exists() and summary.stat().st_mtime_ns != before:
            break
        time.sleep(0.005)
    process.join(dice.uniform(0.1, 1.0) if moment == "start-up" else dice.uniform(0, 0.7))
    while moment == "a save" and process.is_alive() and not saving(folder):
        time.sleep(0.0005)
    try:
        ranks = psutil.Process(process.pid).children()
        victim = dice.choice([process.pid, -process.pid, *(rank.pid for rank in ranks[:2])])
        os.kill(victim if moment != "a save" else -process.pid, signal.SIGKILL)
    except (psutil.NoSuchProcess, ProcessLookupError):
        ranks = []
    process.join()
    if psutil.wait_procs(ranks, timeout=0)[1]:
        time.sleep(0.2)
    if process.exitcode == 0:
        return None
    return "a save" if saving(folder) else moment.replace("a save", "training")


def same(first: Any, second: Any) -> bool:
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    if isinstance(first, dict):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple):
        return len(first) == len(second) and all(map(same, first, second))
    return first == second


def final_state(folder: Path) -> list[Any]:
    last, best = (read_unsharded(peek(folder / "checkpoints" / f"{name}.ckpt")) for name in ("last", "best"))
    blocks = [last["chain"]["blocks"], [rank["blocks"] for rank in last["chain"]["ranks"]]]
    history = (folder / "metrics.csv").read_text()
    return [last["state_dict"], last["optimizer_states"], blocks, best["state_dict"], history]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--only", default="", help="a regular expression for the cases' overrides")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    dice, kills, tally = random.Random(options.seed), Counter[str](), Counter[str]()
    cases = [(chain, ranks) for ranks in (2, 3) for chain in CHAINS] + LAYOUTS
    cases = [(chain, ranks) for chain, ranks in cases if re.search(options.only, " ".join(chain))]
    if not cases:
        parser.error(f"--only {options.only} matches no case")
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        # A short text, so that runs cross several epochs.
        (root / "text.txt").write_text(Path(random.__file__).read_text()[:4000])
        for number, (chain, ranks) in enumerate(itertools.cycle(cases)):
            if kills.total() >= options.kills and number >= len(cases):
                break
            arguments = [*RUN, *chain, f"trainer.devices={ranks}", f"data.path={root / 'text.txt'}"]
            arguments.append(f"trainer.max_steps={options.steps}")
            whole, folder = root / f"whole-{number % len(cases)}", root / f"killed-{number}"
            if not whole.exists():
                start(arguments, whole).join()
            share = min(options.kills, kills.total() + -(-options.kills // len(cases)))
            while kills.total() < share and (
                moment := kill_at_random(start(arguments, folder), folder, dice)
            ):
                kills[moment] += 1
                for path in (folder / "checkpoints").glob("*.ckpt"):
                    tally["checkpoints read"] += 1
                    tally["unreadable"] += find_damage(path) is not None or "state_dict" not in peek(path)
            process = start(arguments, folder)
            process.join()
            identical = process.exitcode == 0 and same(final_state(whole), final_state(folder))
            tally["identical runs" if identical else "different runs"] += 1
            print(f"{chain[0]} on {ranks} ranks: {'identical' if identical else 'DIFFERENT'}", flush=True)
            if not identical:
                print(folder.with_suffix(".txt").read_text()[-3000:])
    print(f"{kills.total()} kills, during: {dict(kills)}\n{dict(tally)}")
    sys.exit(bool(tally["unreadable"] or tally["different runs"]))


if __name__ == "__main__":
    main()
