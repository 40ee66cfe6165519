"""Opens saved weights as deferred tensors, so that a process reads only the values that it keeps."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from trainer.chain import Refused, deferred
from trainer.chain.distributed.group import Ranks
from trainer.chain.runtime import State
from trainer.chain.trees import Keys, map_leaves
from trainer.engine.checkpoint.files import torch_file
from trainer.engine.checkpoint.files.remote import Location
from trainer.engine.checkpoint.sharded.lazy_tensor import LazyTensor
from trainer.engine.checkpoint.sharded.load import open_folder


def open_safetensors(path: str | Path) -> dict[str, Tensor]:
    """Returns the tensors of a safetensors file by name, without reading their values."""
    version = _version(Path(path))
    # load_file maps the file into memory, and touches none of its pages.
    return {
        name: deferred.stored(value.shape, value.dtype, partial(_read_safetensor, Path(path), version, name))
        for name, value in load_file(path).items()
    }


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


def _read_safetensor(path: Path, version: tuple[int, int], name: str, start: int, stop: int) -> Tensor:
    if not path.exists() or _version(path) != version:
        raise Refused(f"{path} was changed or removed while the model was being loaded. Start again.")
    # The pages that were read count as this process's memory until the file is closed.
    with safe_open(path, "pt") as file:
        return file.get_tensor(name).view(-1)[start:stop].clone()


def open_checkpoint(path: Location, ranks: Ranks, weights_only: bool, module: nn.Module) -> State:
    """Verifies a checkpoint file or folder, and returns it with deferred weights. All ranks call this."""
    if path.is_dir():
        checkpoint = open_folder(path, ranks, weights_only, module, splits_weights=True)
    else:
        checkpoint = _open_file(path, ranks, weights_only)
    checkpoint["state_dict"] = defer(checkpoint["state_dict"])
    return checkpoint


def _open_file(path: Location, ranks: Ranks, weights_only: bool) -> State:
    """Leaves the weights and their state memory-mapped, so that a rank touches only its own shards."""
    torch_file.refuse_if_damaged(
        path, ranks.broadcast_object(torch_file.find_damage(path) if ranks.rank == 0 else None)
    )
    checkpoint = torch_file.peek(path, weights_only)
    large = {
        key: checkpoint.pop(key) for key in ("state_dict", "optimizer_states", "chain") if key in checkpoint
    }
    return {**torch_file.copy_to_memory(checkpoint), **large}


def defer(tree: Any) -> Any:
    """Returns part of a checkpoint with a deferred tensor for each one that is still on disk."""
    readers: dict[Any, Any] = {}

    def deferred_leaf(_: Keys, value: Any) -> Any:
        if isinstance(value, LazyTensor):
            # It imports torch.distributed.checkpoint, which is slow.
            from trainer.engine.checkpoint.sharded.rows import RowReader

            if value.folder not in readers:
                readers[value.folder] = RowReader(value.folder)
            return deferred.stored(value.shape, value.dtype, partial(readers[value.folder].read_range, value))
        if type(value) is not Tensor or value.layout != torch.strided or value.is_quantized:
            return value
        storage = value.untyped_storage()
        if storage.resizable() or not value.numel():
            return value
        length = storage.nbytes() // value.element_size()
        whole = deferred.stored([length], value.dtype, partial(_read_mapped, storage, value.dtype))
        return whole.as_strided(value.shape, value.stride(), value.storage_offset())

    return map_leaves(tree, deferred_leaf)


def _read_mapped(storage: torch.UntypedStorage, dtype: torch.dtype, start: int, stop: int) -> Tensor:
    part = storage[start * dtype.itemsize : stop * dtype.itemsize]
    return torch_file.copy_to_memory(torch.tensor([], dtype=dtype).set_(part))
