"""Quantization-aware training at 4 bits, against quantizing the plain run afterwards, on Tiny Shakespeare.

Both are scored on the exported integer model. The plain run is the recipe shakespeare_quick.
"""

import statistics
from pathlib import Path

from benchmarks.quality.runs import Result, length, parser_for, train, validation_loss

STEPS, SEEDS, LEARNING_RATE = 1000, (0,), 5e-3
BITS = 4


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
    block = ["+strategy=qat", f"strategy.qat.weight_bits={BITS}"]
    pairs = [
        (
            train(options.folder / f"plain-seed{seed}", *words, f"seed={seed}"),
            train(options.folder / f"qat-seed{seed}", *words, *block, f"seed={seed}"),
        )
        for seed in SEEDS
    ]
    rows = []
    for plain, aware in pairs:
        runs = ((plain, False), (plain, True), (aware, True))
        rows.append([exported_loss(run, options.text, quantize) for run, quantize in runs])
        print("plain {:.4f}, quantized afterwards {:.4f}, qat {:.4f}".format(*rows[-1]), end="")
        print(f", qat's own validation {aware.loss:.4f}", flush=True)
    exact, afterwards, trained = map(statistics.mean, zip(*rows, strict=True))
    print(f"qat regains {(afterwards - trained) / (afterwards - exact):.0%} of {afterwards - exact:.4f}")


if __name__ == "__main__":
    main()
