"""Tensors that stay in a checkpoint folder until it is known which part of each this rank needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from trainer.chain.distributed import dtensor
from trainer.chain.trees import map_leaves

_MARK = "__stored__"

Keys = tuple[Any, ...]


@dataclass(frozen=True)
class LazyTensor:
    folder: Path
    key: str
    shape: torch.Size
    dtype: torch.dtype
    layout: str
    """How it was held when it was saved: ``whole``, or as a DTensor of ``rows`` or of ``copies``."""


def reference(key: str, tensor: Tensor) -> dict[str, Any]:
    layout = "rows" if dtensor.is_split(tensor) else "copies" if dtensor.is_distributed(tensor) else "whole"
    return {_MARK: key, "shape": list(tensor.shape), "dtype": tensor.dtype, "layout": layout}


def resolve_references(value: Any, folder: Path) -> Any:
    if isinstance(value, dict):
        if _MARK in value:
            return LazyTensor(
                folder, value[_MARK], torch.Size(value["shape"]), value["dtype"], value["layout"]
            )
        for key in value:
            value[key] = resolve_references(value[key], folder)
    elif type(value) in (list, tuple):
        return type(value)(resolve_references(item, folder) for item in value)
    return value


def read_whole(tree: Any, wanted: Callable[[Keys], bool] = lambda _: True) -> Any:
    """``tree`` with the ``wanted`` stored tensors in memory."""
    reading = Reading()
    result = map_leaves(
        tree,
        lambda keys, value: reading.place(value) if isinstance(value, LazyTensor) and wanted(keys) else value,
    )
    reading.finish()
    return result


def read_like(tree: Any, weights: Mapping[str, Tensor], name_of: Callable[[Keys], Any]) -> Any:
    """``tree`` with each tensor laid out as the weight that it belongs to, or else as it was saved."""
    reading = Reading(next((w.device_mesh for w in weights.values() if dtensor.is_distributed(w)), None))  # type: ignore[attr-defined]
    result = map_leaves(tree, lambda keys, value: reading.place(value, weights.get(name_of(keys))))
    reading.finish()
    return result


class Reading:
    """Allocates each tensor at once, and fills them all in one pass over the files."""

    def __init__(self, mesh: Any = None) -> None:
        self.mesh = mesh
        self.targets: dict[Path, dict[str, Tensor]] = {}

    def place(self, value: Any, weight: Tensor | None = None) -> Any:
        if not isinstance(value, LazyTensor | Tensor) or dtensor.is_distributed(value):
            return value
        if weight is not None and dtensor.is_distributed(weight) and weight.shape == value.shape:
            part = torch.empty_like(dtensor.local(weight), dtype=value.dtype)
            if isinstance(value, Tensor):
                return dtensor.from_local(part.copy_(dtensor.own_shard(value, weight)), weight)
            return self.fill(dtensor.from_local(part, weight), value)
        if isinstance(value, Tensor):
            return value
        if self.mesh is None or value.layout == "whole":
            return self.fill(torch.empty(value.shape, dtype=value.dtype), value)
        from torch.distributed.tensor import Replicate, Shard, empty

        placement = Shard(0) if value.layout == "rows" else Replicate()
        return self.fill(
            empty(value.shape, dtype=value.dtype, device_mesh=self.mesh, placements=[placement]), value
        )

    def fill(self, target: Tensor, source: LazyTensor) -> Tensor:
        self.targets.setdefault(source.folder, {})[source.key] = target
        return target

    def finish(self) -> None:
        for folder, targets in self.targets.items():
            from trainer.engine.checkpoint.sharded.folder_format import read_tensors

            read_tensors(targets, folder)
