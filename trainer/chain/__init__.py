"""What a block is, and how blocks become a chain. Knows no particular block."""

from trainer.chain.block import Block, Needs, Pace, Phase, Split
from trainer.chain.errors import Refused
from trainer.chain.resolve import Context, Plan, resolve
from trainer.chain.runtime import Runtime, Site, Step

__all__ = [
    "Block",
    "Context",
    "Needs",
    "Pace",
    "Phase",
    "Plan",
    "Refused",
    "Runtime",
    "Site",
    "Split",
    "Step",
    "resolve",
]
