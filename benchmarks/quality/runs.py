"""Runs the command line in forked processes, and keeps each result so that it is not measured twice."""

import argparse
import json
import multiprocessing
import os
import resource
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple


class Result(NamedTuple):
    folder: Path
    metrics: dict[str, float]
    seconds: float
    """The CPU time of the whole command, without its imports."""

    @property
    def loss(self) -> float:
        return self.metrics["val_loss"]


def parser_for(name: str, description: str | None, text: bool = True) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m benchmarks.quality.{name}", description=description)
    if text:
        parser.add_argument("--text", type=Path, required=True, help="Tiny Shakespeare")
    parser.add_argument("--folder", type=Path, default=Path("outputs/quality", name))
    return parser


def command(log: Path, *arguments: str) -> float:
    """Forks, so that Lightning is imported once for all runs. Returns the command's CPU seconds."""
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for module in ("torch._dynamo", "trainer.app.commands.job"):
        import_module(module)
    log.parent.mkdir(parents=True, exist_ok=True)

    def run() -> None:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 1)
        os.dup2(descriptor, 2)
        import_module("trainer.app.cli").main(arguments)

    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    process = multiprocessing.get_context("fork").Process(target=run)
    process.start()
    process.join()
    if process.exitcode:
        raise SystemExit(f"A run failed: see {log}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def read(path: Path) -> Any:
    return json.loads(path.read_text())


def train(folder: Path, *overrides: str) -> Result:
    """Trains into ``folder``, unless a run has finished there."""
    timing = folder / "seconds.json"
    if not timing.exists():
        seconds = command(Path(f"{folder}.txt"), *overrides, f"hydra.run.dir={folder}", "resume=auto")
        timing.write_text(json.dumps(seconds))
    return Result(folder, read(folder / "summary.json")["metrics"], read(timing))


def length(steps: int) -> list[str]:
    """The overrides for a run of that many steps, which validates once."""
    return [f"trainer.max_steps={steps}", f"trainer.val_check_interval={steps}"]


def validation_loss(model: Any, data: Any) -> float:
    """Returns a language model's mean loss on the held-out part of ``data``, a ``Text`` that is set up."""
    import torch

    total = count = 0.0
    with torch.no_grad():
        for inputs, targets in torch.utils.data.DataLoader(data.parts["val"], 128):
            total += torch.nn.functional.cross_entropy(
                model.eval()(inputs).mT, targets, reduction="sum"
            ).item()
            count += (targets >= 0).sum().item()
    return total / count
