"""What each exchange costs in quality on real data, at equal samples.

    python -m benchmarks.exchange_quality --text input.txt

Every run goes through the command line, and finished runs in ``--folder`` are not repeated. Fashion-MNIST
is scored on its 10,000 test images, and the text on its last tenth.
"""

import argparse
import json
import statistics
from dataclasses import dataclass
from pathlib import Path

from benchmarks.quality.runs import command

STAIRS = "strategy.dgc.sparsity=[0.75,0.9375,0.984,0.996,0.999]"
IMAGE_STEPS, TEXT_STEPS = 1800, 1500
IMAGES = (
    "+experiment=fashion_mnist",
    "model.widths=[8,16]",
    "optimizer=momentum",
    "optimizer.lr=0.05",
    "trainer.max_epochs=null",
)
TEXT = ("+experiment=shakespeare", "model.layers=2", "data.batch_size=6", "optimizer.betas=[0.9,0.99]")


@dataclass(frozen=True)
class Variant:
    task: str
    blocks: tuple[str, ...] = ()
    ranks: int = 2
    seeds: int = 3

    @property
    def name(self) -> str:
        return f"{self.task}-{'+'.join(self.blocks) or 'dense'}-{self.ranks}"

    def overrides(self, text: Path | None) -> list[str]:
        if self.task == "images":
            steps, words = IMAGE_STEPS, [*IMAGES, f"data.batch_size={128 // self.ranks}"]
        else:
            rate = 1e-2 if "lamb" in self.blocks else 2e-3
            steps, words = TEXT_STEPS, [*TEXT, f"data.path={text}", f"optimizer.lr={rate}"]
        if self.blocks:
            words.append(f"+strategy=[{','.join(self.blocks)}]")
        if "dgc" in self.blocks:
            words += [STAIRS, f"strategy.dgc.rampup_step={steps // 10}"]
        if "a_sync" in self.blocks:
            # One of its updates takes one worker's batch, where the others' take a batch of every rank.
            steps *= self.ranks
            words.append(f"optimizer.lr={0.05 / self.ranks}")
        length = [f"trainer.max_steps={steps}", f"trainer.val_check_interval={steps}"]
        return [*words, *length, f"trainer.devices={self.ranks}"]


VARIANTS = (
    Variant("images"),
    Variant("images", ("dgc",)),
    Variant("images", ("localsgd",)),
    Variant("images", ("a_sync",)),
    Variant("images", ("dgc",), ranks=4, seeds=1),
    Variant("text"),
    Variant("text", ("dgc",)),
    Variant("text", ("lamb",)),
    Variant("text", ("lamb", "dgc")),
)


def score(variant: Variant, seed: int, folder: Path, text: Path | None) -> float:
    run = folder / f"{variant.name}-seed{seed}".replace("+", "-")
    log, summary = run.with_suffix(".txt"), run / "summary.json"
    if not summary.exists() or json.loads(summary.read_text())["status"] != "finished":
        command(log, *variant.overrides(text), f"seed={seed}", f"hydra.run.dir={run}", "resume=auto")
    if variant.task == "text":
        return json.loads(summary.read_text())["metrics"]["val_loss"]
    if not (run / "eval.json").exists():
        command(log, "command=eval", f"run={run}", "eval.split=test", "trainer.devices=1")
    return 100 * json.loads((run / "eval.json").read_text())["metrics"]["test_accuracy"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--text", type=Path, help="Tiny Shakespeare; without it, only the images are run")
    parser.add_argument("--folder", type=Path, default=Path("outputs/exchange_quality"))
    parser.add_argument("--only", nargs="*", choices=[variant.name for variant in VARIANTS])
    options = parser.parse_args()
    for variant in VARIANTS:
        if (options.only and variant.name not in options.only) or (
            variant.task == "text" and not options.text
        ):
            continue
        scores = [score(variant, seed, options.folder, options.text) for seed in range(variant.seeds)]
        each = ", ".join(f"{value:.3f}" for value in scores)
        print(f"{variant.name:<20} mean {statistics.mean(scores):.3f}  ({each})", flush=True)


if __name__ == "__main__":
    main()
