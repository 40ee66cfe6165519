"""Muon against AdamW at its best learning rate, on Tiny Shakespeare.

``scale`` sweeps lr_scale on three model sizes. ``speedup`` finds the steps and the time that Muon needs for
AdamW's final loss. A shorter run has its own schedule, which ends with it.
"""

import statistics
from pathlib import Path

from benchmarks.quality.runs import Result, length, parser_for, train

MODELS = {"2x64": (2, 64, 1000), "1x32": (1, 32, 400), "4x128": (4, 128, 150)}
"""Layers, width and steps. The first is the recipe shakespeare_quick as it is."""
LEARNING_RATES = (1.25e-3, 2.5e-3, 5e-3, 1e-2, 2e-2, 4e-2)
SCALES = (1, 2, 4)
SEEDS = (0, 1, 2)
SHARES = (2 / 3, 0.5, 0.8, 1.0)
"""Muon's steps, as a share of AdamW's, in the order in which they are tried."""


def run(folder: Path, text: Path, model: str, lr: float, steps: int, seed: int = 0, **muon: float) -> Result:
    layers, width, _ = MODELS[model]
    words = ["+experiment=shakespeare_quick", f"data.path={text}", f"seed={seed}", *length(steps)]
    words += [f"model.layers={layers}", f"model.width={width}", f"optimizer.lr={lr}"]
    if muon:
        words += ["+strategy=muon", *(f"strategy.muon.{key}={value}" for key, value in muon.items())]
    rule = f"muon{muon['lr_scale']:g}" if muon else "adamw"
    return train(folder / f"{model}-{rule}-lr{lr:g}-steps{steps}-seed{seed}", *words)


def best_learning_rate(folder: Path, text: Path, model: str) -> float:
    """Walks along ``LEARNING_RATES`` until both neighbours are worse."""
    index = LEARNING_RATES.index(5e-3)
    while True:
        near = range(max(0, index - 1), min(len(LEARNING_RATES), index + 2))
        losses = {i: run(folder, text, model, LEARNING_RATES[i], MODELS[model][2]).loss for i in near}
        if (best := min(losses, key=losses.__getitem__)) == index:
            print(model, "AdamW", *(f"lr {LEARNING_RATES[i]:g}: {loss:.3f} " for i, loss in losses.items()))
            return LEARNING_RATES[index]
        index = best


def scale(folder: Path, text: Path) -> None:
    for model, (_, _, steps) in MODELS.items():
        lr = best_learning_rate(folder, text, model)
        for value in SCALES:
            loss = run(folder, text, model, lr, steps, lr_scale=value).loss
            print(f"{model} muon lr {lr:g} lr_scale {value}: {loss:.3f}", flush=True)


def speedup(folder: Path, text: Path) -> None:
    from trainer.blocks import Muon

    model = next(iter(MODELS))
    lr, steps = best_learning_rate(folder, text, model), MODELS[model][2]

    def mean(count: int, **muon: float) -> tuple[float, float]:
        runs = [run(folder, text, model, lr, count, seed, **muon) for seed in SEEDS]
        loss, seconds = (statistics.mean(getattr(each, key) for each in runs) for key in ("loss", "seconds"))
        each = ", ".join(f"{result.loss:.3f}" for result in runs)
        print(
            f"{'muon' if muon else 'AdamW'}, {count} steps: {loss:.3f} ({each}), {seconds:.1f} s", flush=True
        )
        return loss, seconds

    target, plain_seconds = mean(steps)
    reached = 2.0
    for share in SHARES:
        if share < reached:
            loss, seconds = mean(round(share * steps), lr_scale=Muon().lr_scale)
            if loss <= target:
                reached = share
                print(f"Reached in {1 / share:.2f}x fewer steps and {plain_seconds / seconds:.2f}x less time")


if __name__ == "__main__":
    parser = parser_for("muon", __doc__)
    parser.add_argument("what", choices=("scale", "speedup"))
    options = parser.parse_args()
    {"scale": scale, "speedup": speedup}[options.what](options.folder, options.text)
