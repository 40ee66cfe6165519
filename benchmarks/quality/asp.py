"""2:4 sparsity against the dense model, by test accuracy on Fashion-MNIST, at equal steps."""

import statistics
from pathlib import Path

from benchmarks.quality.runs import command, length, parser_for, read, train

MODELS = {
    "small": (
        ["model.widths=[8,16]", "data.batch_size=64", "trainer.max_epochs=null", *length(900)],
        (0, 1, 2),
    ),
    "recipe": ([], (0,)),
}
"""The overrides of the recipe fashion_mnist, and the seeds."""
VARIANTS = {"dense": (), "asp": ("+strategy=asp",)}


def accuracy(folder: Path, *overrides: str) -> float:
    train(folder, "+experiment=fashion_mnist", *overrides)
    if not (folder / "eval.json").exists():
        command(Path(f"{folder}.txt"), "command=eval", f"run={folder}", "eval.split=test")
    return 100 * read(folder / "eval.json")["metrics"]["test_accuracy"]


def main() -> None:
    folder = parser_for("asp", __doc__, text=False).parse_args().folder
    for model, (sizes, seeds) in MODELS.items():
        for variant, block in VARIANTS.items():
            scores = [
                accuracy(folder / f"{model}-{variant}-seed{n}", *sizes, *block, f"seed={n}") for n in seeds
            ]
            each = ", ".join(f"{score:.2f}" for score in scores)
            print(f"{model}, {variant}: {statistics.mean(scores):.2f} ({each})", flush=True)


if __name__ == "__main__":
    main()
