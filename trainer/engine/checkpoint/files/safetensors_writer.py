"""Writes a model as safetensors files of bounded size, with one tensor in memory at a time.

The safetensors library needs all of a file's tensors at once. The format is the length of a JSON header, that
header, and the tensors' bytes end to end.
"""

import functools
import json
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import save
from torch import Tensor

from trainer.chain import deferred

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"

_LENGTH_BYTES = 8


def write_model(
    tensors: Mapping[str, Tensor], folder: Path, max_bytes: int, metadata: dict[str, str]
) -> None:
    """Writes ``model.safetensors``, or numbered files and their index, as transformers names them.

    Args:
        tensors: By name. They may be deferred.
        folder: An existing folder.
        max_bytes: The most tensor data in one file. A larger tensor gets a file of its own.
        metadata: Goes into each file's header.
    """
    groups: list[dict[str, Tensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if groups[-1] and filled + tensor.nbytes > max_bytes:
            groups.append({})
            filled = 0
        groups[-1][name] = tensor
        filled += tensor.nbytes
    if len(groups) == 1:
        _write_file(groups[0], folder / SINGLE_FILE, metadata)
        return
    files: dict[str, str] = {}
    for number, group in enumerate(groups, 1):
        path = folder / f"model-{number:05d}-of-{len(groups):05d}.safetensors"
        _write_file(group, path, metadata)
        files.update(dict.fromkeys(group, path.name))
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX_FILE).write_text(json.dumps(index, indent=2) + "\n", encoding="utf-8")


def _write_file(tensors: Mapping[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    # With the widest types first, every tensor is aligned and can be memory-mapped.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, object] = {"__metadata__": metadata}
    offset = 0
    for name in names:
        tensor = tensors[name]
        span = [offset, offset + tensor.nbytes]
        header[name] = {
            "dtype": _format_name(tensor.dtype),
            "shape": list(tensor.shape),
            "data_offsets": span,
        }
        offset = span[1]
    encoded = json.dumps(header, separators=(",", ":")).encode()
    encoded += b" " * (-len(encoded) % _LENGTH_BYTES)
    with path.open("wb") as file:
        file.write(len(encoded).to_bytes(_LENGTH_BYTES, "little") + encoded)
        for name in names:
            if tensors[name].numel():
                file.write(_as_bytes(tensors[name]))


def _as_bytes(tensor: Tensor) -> memoryview:
    values = deferred.read(tensor).detach().contiguous()
    return values.as_strided((values.numel(),), (1,)).view(torch.uint8).numpy().data


@functools.cache
def _format_name(dtype: torch.dtype) -> str:
    """Returns the format's name for a type, such as BF16, from a file that the library writes."""
    sample = save({"sample": torch.zeros(1, dtype=dtype)})
    length = int.from_bytes(sample[:_LENGTH_BYTES], "little")
    return json.loads(sample[_LENGTH_BYTES : _LENGTH_BYTES + length])["sample"]["dtype"]
