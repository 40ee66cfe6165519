"""The built-in blocks. Importing them does not import torch."""

import pkgutil
from importlib import import_module
from typing import TYPE_CHECKING

from trainer.blocks._auto import Auto
from trainer.chain import Block

if TYPE_CHECKING:
    from trainer.blocks.a_sync import ASync as ASync
    from trainer.blocks.amp import Amp as Amp
    from trainer.blocks.asp import Asp as Asp
    from trainer.blocks.clip import Clip as Clip
    from trainer.blocks.compile import Compile as Compile
    from trainer.blocks.dgc import Dgc as Dgc
    from trainer.blocks.diloco import DiLoCo as DiLoCo
    from trainer.blocks.ema import Ema as Ema
    from trainer.blocks.fp16_allreduce import Fp16Allreduce as Fp16Allreduce
    from trainer.blocks.gradient_merge import GradientMerge as GradientMerge
    from trainer.blocks.lamb import Lamb as Lamb
    from trainer.blocks.lars import Lars as Lars
    from trainer.blocks.localsgd import LocalSgd as LocalSgd
    from trainer.blocks.lora import Lora as Lora
    from trainer.blocks.muon import Muon as Muon
    from trainer.blocks.pipeline import Pipeline as Pipeline
    from trainer.blocks.qat import Qat as Qat
    from trainer.blocks.recompute import Recompute as Recompute
    from trainer.blocks.sharding import Sharding as Sharding
    from trainer.blocks.tensor_parallel import TensorParallel as TensorParallel


def _discover() -> dict[str, type[Block]]:
    """Finds in each public module of this package the block that has the module's name."""
    return {
        info.name: value
        for info in pkgutil.iter_modules(__path__)
        if not info.name.startswith("_")
        for value in vars(import_module(f"{__name__}.{info.name}")).values()
        if isinstance(value, type) and issubclass(value, Block) and getattr(value, "name", None) == info.name
    }


BLOCKS = _discover()
"""Every built-in block, by its key under ``strategy``."""

CHOICES: dict[str, type[Block]] = {**BLOCKS, Auto.name: Auto}
"""What a config may name."""

globals().update({block.__name__: block for block in BLOCKS.values()})
