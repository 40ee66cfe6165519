"""Quantization-aware training at 4 bits, against quantizing the plain run afterwards, on Tiny Shakespeare.

Both are scored on the exported integer model. The plain run is the recipe shakespeare_quick.
"""

import statistics
from pathlib import Path

from benchmarks.quality.runs import Result, length, parser_for, train, validation_loss

STEPS, SEEDS, LEARNING_RATE = 1000, (0, 1, 2), 5e-3
BITS, BEGIN_STEPS = 4, (0, 700)


def exported_loss(result: Result, text: Path, quantize: bool) -> float:
    """Returns the loss of the run's export on the text's last tenth."""
    from tasks.data.text import Text
    from tasks.language_model import LanguageModel
    from tasks.models.gpt import GPT
    from trainer import export
    from trainer.blocks import Qat

    data = Text(text, context=32, val_fraction=0.1)
    data.prepare_data()
    data.setup("fit")
    task = LanguageModel(GPT(data.vocab_size, 32, layers=2, width=64))
    blocks = [Qat(weight_bits=BITS)] if quantize else []
    model = export(task, blocks, result.folder / "checkpoints/last.ckpt").model
    return validation_loss(model, data)


def main() -> None:
    options = parser_for("qat", __doc__).parse_args()
    words = ["+experiment=shakespeare_quick", f"data.path={options.text}", f"optimizer.lr={LEARNING_RATE}"]
    words += length(STEPS)

    def losses(name: str, *block: str, quantize: bool) -> float:
        runs = [
            train(options.folder / f"{name}-seed{seed}", *words, *block, f"seed={seed}") for seed in SEEDS
        ]
        each = [exported_loss(run, options.text, quantize) for run in runs]
        print(
            f"{name}, {BITS if quantize else 32} bits: {statistics.mean(each):.4f}",
            *(f"{loss:.4f}" for loss in each),
        )
        return statistics.mean(each)

    exact, afterwards = losses("plain", quantize=False), losses("plain", quantize=True)
    for step in BEGIN_STEPS:
        block = "+strategy=qat", f"strategy.qat.weight_bits={BITS}", f"strategy.qat.begin_step={step}"
        trained = losses(f"qat-from{step}", *block, quantize=True)
        print(
            f"It regains {(afterwards - trained) / (afterwards - exact):.0%} of {afterwards - exact:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
