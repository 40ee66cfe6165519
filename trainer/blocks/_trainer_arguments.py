"""Turns the Lightning Trainer's precision, clipping and accumulation arguments into blocks."""

from collections.abc import Iterable
from typing import Any

from trainer.blocks.amp import Amp
from trainer.blocks.clip import Clip
from trainer.blocks.gradient_merge import GradientMerge
from trainer.chain import Block
from trainer.chain.errors import Problems

MIXED_PRECISIONS = {"16": "fp16", "16-mixed": "fp16", "bf16": "bf16", "bf16-mixed": "bf16"}
"""The ``amp.dtype`` for each value of ``trainer.precision`` that means mixed precision."""
_CLIP_ALGORITHMS = {"norm": "global_norm", "value": "value"}


def with_trainer_arguments(
    blocks: Iterable[Block],
    precision: str | int | None = None,
    gradient_clip_val: float | None = None,
    gradient_clip_algorithm: str | None = None,
    accumulate_grad_batches: int | None = None,
) -> list[Block]:
    """Returns ``blocks`` and the blocks that these Trainer arguments ask for. None means not given.

    Raises:
        Refused: If an argument contradicts the settings of one of ``blocks``.
    """
    result = list(blocks)
    problems = Problems()

    def merge(key: str, value: Any, cls: type[Block], settings: dict[str, Any], enabled: bool) -> None:
        present = next((block for block in result if isinstance(block, cls)), None)
        if present is None:
            if enabled:
                result.append(cls(**settings))
            return
        for name, wanted in settings.items():
            given = getattr(present, name)
            if enabled and given == "auto":
                result[result.index(present)] = present.model_copy(update={name: wanted})
            elif given != wanted:
                problems.append(
                    f"trainer.{key}={value} disagrees with {present.key(name)}={given}. "
                    "They are two spellings of one setting: keep one."
                )

    if precision is not None:
        dtype = MIXED_PRECISIONS.get(str(precision))
        merge("precision", precision, Amp, {"dtype": dtype}, enabled=dtype is not None)
    by = {"by": _CLIP_ALGORITHMS[gradient_clip_algorithm.lower()]} if gradient_clip_algorithm else {}
    if gradient_clip_val is not None:
        settings = {"max": gradient_clip_val, "by": "global_norm", **by}
        merge("gradient_clip_val", gradient_clip_val, Clip, settings, enabled=gradient_clip_val > 0)
    elif by:
        merge("gradient_clip_algorithm", gradient_clip_algorithm, Clip, by, enabled=False)
    if accumulate_grad_batches is not None:
        k = accumulate_grad_batches
        merge("accumulate_grad_batches", k, GradientMerge, {"k_steps": k, "avg": True}, enabled=k > 1)
    problems.refuse()
    return result
