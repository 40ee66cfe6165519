"""Lightning's own spellings of amp, clip and gradient_merge."""

from collections.abc import Iterable
from typing import Any

from trainer.blocks.amp import Amp
from trainer.blocks.clip import Clip
from trainer.blocks.gradient_merge import GradientMerge
from trainer.chain import Block
from trainer.chain.errors import Problems

MIXED_PRECISIONS = {"16": "fp16", "16-mixed": "fp16", "bf16": "bf16", "bf16-mixed": "bf16"}
_CLIP_ALGORITHMS = {"norm": "global_norm", "value": "value"}


def with_trainer_arguments(
    blocks: Iterable[Block],
    precision: str | int | None = None,
    gradient_clip_val: float | None = None,
    gradient_clip_algorithm: str | None = None,
    accumulate_grad_batches: int | None = None,
) -> list[Block]:
    """``blocks``, with those that these Trainer arguments stand for. None means not given."""
    result, problems = list(blocks), Problems()

    def spell(key: str, value: Any, cls: type[Block], settings: dict[str, Any], switches_on: bool) -> None:
        present = next((block for block in result if isinstance(block, cls)), None)
        if present is None:
            if switches_on:
                result.append(cls(**settings))
            return
        open_choices = {name: wanted for name, wanted in settings.items() if getattr(present, name) == "auto"}
        agreed = present.model_copy(update=open_choices if switches_on else {})
        result[result.index(present)] = agreed
        problems.extend(
            f"trainer.{key}={value} disagrees with {present.key(name)}={getattr(present, name)}. "
            "They are two spellings of one setting: keep one."
            for name, wanted in settings.items()
            if getattr(agreed, name) != wanted
        )

    if precision is not None:
        dtype = MIXED_PRECISIONS.get(str(precision))
        spell("precision", precision, Amp, {"dtype": dtype}, dtype is not None)
    by = {"by": _CLIP_ALGORITHMS[gradient_clip_algorithm.lower()]} if gradient_clip_algorithm else {}
    if gradient_clip_val is not None:
        settings = {"max": gradient_clip_val, "by": "global_norm", **by}
        spell("gradient_clip_val", gradient_clip_val, Clip, settings, gradient_clip_val > 0)
    elif by:
        spell("gradient_clip_algorithm", gradient_clip_algorithm, Clip, by, False)
    if accumulate_grad_batches is not None:
        merge = {"k_steps": accumulate_grad_batches, "avg": True}
        spell(
            "accumulate_grad_batches",
            accumulate_grad_batches,
            GradientMerge,
            merge,
            accumulate_grad_batches > 1,
        )
    problems.refuse()
    return result
