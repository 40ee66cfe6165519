"""A copy of a checkpoint in host memory, which training cannot change while it is written."""

import copy
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainer.chain import shards

T = TypeVar("T")


def _tensors(state: Any) -> list[Tensor]:
    found: dict[int, Any] = {}
    shards.map_leaves(state, lambda _, value: found.setdefault(id(value), value))
    return [value for value in found.values() if isinstance(value, Tensor)]


def _is_plain(tensor: Tensor) -> bool:
    """Whether its storage, type and strides say all there is to say of it."""
    special = tensor.is_quantized or tensor.is_nested or tensor.is_conj() or tensor.is_neg() or tensor.is_meta
    return type(tensor) is Tensor and tensor.layout == torch.strided and not special and not vars(tensor)


def _place(tensor: Tensor) -> tuple[torch.device, int]:
    return tensor.device, tensor.untyped_storage().data_ptr()


def size_of(state: Any) -> int:
    parts = [shards.local(tensor) for tensor in _tensors(state)]
    storages = {_place(part): part.untyped_storage().nbytes() for part in parts if _is_plain(part)}
    others = (part.numel() * part.element_size() for part in parts if not _is_plain(part))
    return sum(storages.values()) + sum(others)


def snapshot(state: T) -> T:
    """Tensors that share memory, as tied weights do, share it in the copy too."""
    storages: dict[tuple[torch.device, int], torch.UntypedStorage] = {}
    copies: dict[int, Any] = {}
    for tensor in _tensors(state):
        if shards.is_distributed(tensor):
            copies[id(tensor)] = tensor.detach().to("cpu", copy=True)
        elif _is_plain(tensor) and tensor.numel():
            if (place := _place(tensor)) not in storages:
                source = tensor.untyped_storage()
                room = torch.empty(
                    source.nbytes(), dtype=torch.uint8, device="cpu", pin_memory=tensor.is_cuda
                )
                storages[place] = room.untyped_storage().copy_(source, non_blocking=tensor.is_cuda)
            own = torch.empty(0, dtype=tensor.dtype, device="cpu")
            own.set_(storages[place], tensor.storage_offset(), tensor.shape, tensor.stride())
            copies[id(tensor)] = own.requires_grad_(tensor.requires_grad)
    for device in {device for device, _ in storages if device.type == "cuda"}:
        torch.cuda.synchronize(device)
    return copy.deepcopy(state, copies)
