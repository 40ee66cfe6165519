"""2:4 sparsity against the dense model, by test accuracy on Fashion-MNIST, at equal steps."""

import statistics
from pathlib import Path

from benchmarks.quality.runs import command, length, parser_for, read, train

STEPS, SEEDS = 900, (0, 1, 2)
RECIPE = ("+experiment=fashion_mnist", "model.widths=[8,16]", "data.batch_size=64", "trainer.max_epochs=null")
VARIANTS = {
    "dense": (),
    "asp": ("+strategy=asp",),
    "asp-from300": ("+strategy=asp", "strategy.asp.begin_step=300"),
}


def accuracy(folder: Path, name: str, seed: int) -> float:
    run = train(
        folder / f"{name}-seed{seed}", *RECIPE, *VARIANTS[name], *length(STEPS), f"seed={seed}"
    ).folder
    if not (run / "eval.json").exists():
        command(Path(f"{run}.txt"), "command=eval", f"run={run}", "eval.split=test")
    return 100 * read(run / "eval.json")["metrics"]["test_accuracy"]


if __name__ == "__main__":
    options = parser_for("asp", __doc__, text=False).parse_args()
    for variant in VARIANTS:
        scores = [accuracy(options.folder, variant, seed) for seed in SEEDS]
        print(
            f"{variant}: {statistics.mean(scores):.2f} ({', '.join(f'{s:.2f}' for s in scores)})", flush=True
        )
