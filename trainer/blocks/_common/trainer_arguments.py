"""The earlier path of ``trainer.blocks._trainer_arguments``."""

from trainer.blocks._trainer_arguments import MIXED_PRECISIONS, with_trainer_arguments

__all__ = ["MIXED_PRECISIONS", "with_trainer_arguments"]
