"""What a benchmark runs on, and at what size. Importing this does not import torch."""

from dataclasses import dataclass, replace
from pathlib import Path


@dataclass(frozen=True)
class Gpt:
    layers: int
    width: int
    heads: int
    context: int
    batch: int
    vocabulary: int = 256

    def overrides(self) -> list[str]:
        return [
            f"model.layers={self.layers}",
            f"model.width={self.width}",
            f"model.heads={self.heads}",
            f"model.vocab_size={self.vocabulary}",
            f"data.context={self.context}",
            f"data.batch_size={self.batch}",
        ]


TINY = Gpt(layers=1, width=16, heads=2, context=8, batch=2)
GPT2 = Gpt(layers=12, width=768, heads=12, context=1024, batch=8, vocabulary=50304)
_CUT_GPT2 = replace(GPT2, layers=4, vocabulary=16384)


@dataclass(frozen=True)
class Sizes:
    rounds: int = 15
    """Turns of each variant, where a turn takes under a second."""
    command_rounds: int = 3
    long_rounds: int = 1
    large: Gpt = _CUT_GPT2
    small_tensors: int = 1000
    channels: tuple[int, ...] = (64, 128, 256, 512)
    """Each has five 3×3 convolutions with their norms' vectors."""
    dgc_values: int = 25_000_000
    step: Gpt = Gpt(layers=4, width=128, heads=4, context=64, batch=16)
    steps_a_turn: int = 10
    """A multiple of the logging interval, so that every turn holds its share of logging."""
    short_step: Gpt = Gpt(layers=4, width=128, heads=4, context=32, batch=1)
    """So little arithmetic that the cost of Python shows."""
    saved: Gpt = Gpt(layers=6, width=256, heads=4, context=8, batch=1)
    run_steps: int = 200
    corpus_bytes: int = 1_000_000
    sweep_jobs: int = 8
    growth: int = 10
    toy: bool = False


CPU = Sizes()
CUDA = Sizes(rounds=7, large=GPT2, dgc_values=124_000_000, step=GPT2, saved=replace(GPT2, batch=1))
TOY = Sizes(
    rounds=2,
    command_rounds=1,
    large=TINY,
    small_tensors=10,
    channels=(4,),
    dgc_values=20_000,
    step=replace(TINY, layers=2),
    steps_a_turn=1,
    short_step=replace(TINY, layers=2),
    saved=TINY,
    run_steps=2,
    corpus_bytes=2000,
    sweep_jobs=1,
    growth=2,
    toy=True,
)


@dataclass(frozen=True)
class Setting:
    sizes: Sizes
    device: str
    scratch: Path
    shakespeare: Path | None = None

    def text(self, size: int | None = None) -> Path:
        """A file of words, for runs whose loss does not matter."""
        size = size or self.sizes.corpus_bytes
        path = self.scratch / f"text-{size}.txt"
        if not path.exists():
            path.write_text(("to be or not to be\n" * (size // 19 + 1))[:size])
        return path

    def command(self, model: Gpt, text: Path | None = None) -> list[str]:
        """The arguments of ``python -m trainer`` that train ``model``."""
        return [
            *model.overrides(),
            f"data.path={text or self.text()}",
            f"data.cache_dir={self.scratch / 'cache'}",
            f"trainer.accelerator={self.device}",
        ]
