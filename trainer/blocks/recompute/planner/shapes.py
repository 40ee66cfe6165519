"""Summarizes the sizes in a batch, to tell whether an existing plan covers it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from trainer.blocks._common.arguments import is_plain_object
from trainer.chain.seeds import derive

_DEPTH = 6
_MAX_RECORD_FIELDS = 4


@dataclass(frozen=True)
class Shape:
    """What the memory of a pass depends on. Checkpoints save it by field name."""

    circumstances: int
    """A digest of which weights train, which modules are in training mode, and the number of threads."""
    sizes: dict[str, list[int]]
    """For each path into the batch, the largest size along each axis, and then the number of elements."""

    @classmethod
    def of(cls, module: nn.Module, batch: Any) -> "Shape":
        """Returns the shape of a pass of ``module`` on ``batch``."""
        sizes: dict[str, list[int]] = {}
        _measure(batch, "", sizes, _DEPTH)
        # A module may name sizes that no shape shows, such as the number of tokens without padding.
        if declared := getattr(module, "data_dependent_sizes", None):
            sizes |= {f"declared:{name}": [size] for name, size in declared(batch).items()}
        training = bytes(member.training for member in module.modules())
        trainable = bytes(param.requires_grad for param in module.parameters())
        return cls(derive(training, trainable, torch.get_num_threads()), sizes)

    def covers(self, other: "Shape") -> bool:
        """Whether ``other`` has the same circumstances, and is nowhere larger."""
        return self.circumstances == other.circumstances and all(
            path in self.sizes and all(map(int.__le__, sizes, self.sizes[path]))
            for path, sizes in other.sizes.items()
        )


def _measure(value: Any, path: str, sizes: dict[str, list[int]], depth: int) -> None:
    """Adds the sizes of the tensors, arrays, strings and sequences in ``value`` to ``sizes``."""

    def record(kind: str, numbers: list[int]) -> None:
        key = f"{path}:{kind}"
        *largest, total = sizes.get(key, [*numbers, 0])
        sizes[key] = [*map(max, numbers, largest), total + math.prod(numbers)]

    if isinstance(value, Tensor) and value.is_nested:
        _measure(list(value.unbind()), path, sizes, depth)
    elif isinstance(value, Tensor | np.ndarray):
        kind = value.dtype if isinstance(value, Tensor) else value.dtype.kind
        record(f"{kind}/{value.ndim}", list(value.shape))
    elif isinstance(value, str | bytes):
        record("text", [len(value)])
    elif depth and isinstance(value, Mapping):
        for key, item in value.items():
            _measure(item, f"{path}.{key}", sizes, depth - 1)
    elif depth and isinstance(value, list | tuple):
        record("items", [len(value)])
        # A short sequence at the top is a record with fields. Others hold samples in no particular order.
        is_record = not path and len(value) <= _MAX_RECORD_FIELDS
        for index, item in enumerate(value):
            _measure(item, f"{path}.{index if is_record else '*'}", sizes, depth - 1)
    elif depth and is_plain_object(value):
        slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
        _measure({**slots, **getattr(value, "__dict__", {})}, path, sizes, depth - 1)
