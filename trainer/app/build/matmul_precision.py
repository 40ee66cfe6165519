"""``trainer.matmul_precision``: whether fp32 matrix products may use TF32 or bf16 inside."""

import functools
import logging

import torch

from trainer.app.build.blocks import build_blocks
from trainer.app.config.schema import Settings
from trainer.chain import Phase

log = logging.getLogger("trainer")


def set_matmul_precision(settings: Settings) -> None:
    """Applies the setting, or mentions once that the GPU has TF32 which this run leaves unused."""
    # The default is torch's own. Setting it would undo a choice that the user's code made on import.
    if settings.trainer.matmul_precision != "highest":
        torch.set_float32_matmul_precision(settings.trainer.matmul_precision)
    elif _tf32_is_unused() and _trains_in_fp32(settings):
        _advise_tf32()


def _trains_in_fp32(settings: Settings) -> bool:
    if settings.command != "train" or settings.trainer.precision not in (None, 32, "32", "32-true"):
        return False
    return not any(Phase.PRECISION in block.phases() for block in build_blocks(settings))


def _tf32_is_unused() -> bool:
    # A rank that trains on a GPU has chosen its device by now, which initializes CUDA.
    if not torch.cuda.is_initialized() or not torch.cuda.is_tf32_supported():
        return False
    return torch.backends.cuda.matmul.fp32_precision != "tf32"


@functools.cache
def _advise_tf32() -> None:
    log.info(
        "This GPU has TF32: trainer.matmul_precision=high makes fp32 matrix products faster, less exact."
    )
