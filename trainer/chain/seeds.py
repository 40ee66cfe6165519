"""Seeds that follow from the run's seed and a position in the run, so that no random state needs saving."""

from __future__ import annotations

import hashlib
from typing import TYPE_CHECKING

from trainer.chain.lazy import torch

if TYPE_CHECKING:
    from torch import Generator


def derive(*keys: object) -> int:
    """A 63-bit seed that depends only on ``keys``."""
    return int.from_bytes(hashlib.blake2b(repr(keys).encode(), digest_size=8).digest(), "little") >> 1


class SharedGenerators:
    """One generator for each block, seeded alike on all ranks."""

    def __init__(self, seed: int = 0) -> None:
        self.seed = seed
        self._position: tuple[object, ...] = ()
        self._generators: dict[str, Generator] = {}

    def move_to(self, *position: object) -> None:
        """Starts every block's random numbers anew, from this position in the run."""
        self._position, self._generators = position, {}

    def get(self, name: str) -> Generator:
        if name not in self._generators:
            self._generators[name] = torch.Generator().manual_seed(derive(self.seed, name, self._position))
        return self._generators[name]
