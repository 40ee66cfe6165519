"""What a block is, and how blocks become a chain. This package knows no particular block.

- The interface of a block: ``block``, ``runtime``, ``site``, ``scheduling`` and ``costs``.
- From blocks to a running chain: ``resolve``, ``conversion``, ``chain``, ``accumulation`` and
  ``optimizer_modes``.
- For blocks and the engine to use: ``patterns``, ``optimizers``, ``kernels``, ``randomness``, ``seeds``,
  ``checksums``, ``base_weights``, ``trees``, ``lazy``, ``distributed``, ``deferred`` and ``asynchronous``.
- Messages: ``errors`` and ``audience``.
"""

from trainer.chain.block import Block, Needs, Order, Pace, Phase, Split, Trait
from trainer.chain.errors import Refused
from trainer.chain.resolve import Context, Plan, resolve
from trainer.chain.runtime import Runtime
from trainer.chain.site import Site, Step

__all__ = [
    "Block",
    "Context",
    "Needs",
    "Order",
    "Pace",
    "Phase",
    "Plan",
    "Refused",
    "Runtime",
    "Site",
    "Split",
    "Step",
    "Trait",
    "resolve",
]
