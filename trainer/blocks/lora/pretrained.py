"""Finds out which frozen weights are those of a pretrained model's files.

A model does not say whether it was loaded or initialized, or what was written to it since, so the values are
compared. They are compared row by row, because transformers renames, splits and stacks tensors as it loads.
"""

import hashlib
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.errors import HFValidationError
from safetensors import safe_open
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from trainer.blocks.lora.selection import transformers_models
from trainer.chain import deferred

_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Origin:
    """What is known of one frozen weight."""

    digest: str
    """A hash of its shape and values, which is the same in any type that holds those values exactly."""
    source: str | None
    """The name of the pretrained model whose files hold those values, or None."""


def origins(root: nn.Module, trained: Collection[Tensor]) -> dict[str, Origin]:
    """Returns the origin of each parameter of ``root`` but the ``trained`` ones, under each of its names."""
    found: dict[Tensor, Origin] = {}
    for source, model in _named_models(root):
        frozen = [param for param in model.parameters() if param not in trained and param.numel()]
        found |= _compare(model, frozen, source)
    return {name: found[p] for name, p in root.named_parameters(remove_duplicate=False) if p in found}


def _named_models(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the models of transformers and timm, each with the name that it may have been loaded from."""
    for _, model in transformers_models(root):
        yield model.name_or_path, model
    for module in root.modules():
        if isinstance(config := vars(module).get("pretrained_cfg"), dict):
            yield config.get("hf_hub_id") or "", module


def _compare(model: nn.Module, frozen: list[nn.Parameter], source: str) -> dict[Tensor, Origin]:
    files = weight_files(source)
    if any(isinstance(param, FakeTensor) for param in frozen):
        # A plan has no values to compare.
        return dict.fromkeys(frozen, Origin("", source if files else None))
    rows = {param: _row_hashes(deferred.read(param)) for param in frozen}
    if token_ids := getattr(model, "trained_token_ids", None):
        # Trained rows take the place of these.
        for layer in (model.get_input_embeddings(), model.get_output_embeddings()):  # type: ignore[operator]
            if layer is not None and layer.weight in rows:
                rows[layer.weight] = np.delete(_row_hashes(deferred.read(layer.weight)), token_ids)
    dtypes = {param.dtype for param in frozen}
    stored = {
        row
        for tensor in _stored_tensors(files)
        for dtype in dtypes
        for row in _row_hashes(tensor, dtype).tolist()
    }
    same = {param for param, hashes in rows.items() if stored.issuperset(hashes.tolist())}
    if not any(param.ndim > 1 for param in same):
        # A newly initialized model shares only constants with the files, such as a norm's ones.
        same = set()
    return {
        param: Origin(
            hashlib.sha256(f"{tuple(param.shape)}".encode() + hashes.tobytes()).hexdigest(),
            source if param in same else None,
        )
        for param, hashes in rows.items()
    }


def _row_hashes(tensor: Tensor, rounded_to: torch.dtype | None = None) -> np.ndarray:
    """Returns the CRC of each row's values in fp32. Checkpoints depend on these, so they must not change."""
    tensor = torch.atleast_2d(tensor.detach())
    rows = tensor.flatten(1) if tensor.ndim > 3 else tensor.flatten(0, -2)
    hashes: list[int] = []
    for part in rows.split(max(1, _VALUES_AT_ONCE // max(1, rows.shape[1]))):
        hashes += map(zlib.crc32, part.to("cpu", rounded_to).float().contiguous().numpy())
    return np.array(hashes, dtype="<u4")


def weight_files(source: str) -> list[Path]:
    """Returns the weight files of a folder, or of a model in the Hugging Face cache. Nothing is fetched."""
    folder = Path(source).expanduser() if source else None
    if folder is not None and not folder.is_dir():
        try:
            cached = [try_to_load_from_cache(source, name) for name in ("config.json", "model.safetensors")]
        except HFValidationError:
            cached = []
        folder = next((Path(path).parent for path in cached if isinstance(path, str)), None)
    if folder is None:
        return []
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def _stored_tensors(files: list[Path]) -> Iterator[Tensor]:
    for path in files:
        if path.suffix == ".bin":
            yield from torch.load(path, "cpu", weights_only=True).values()
            continue
        with safe_open(path, "pt") as file:
            names = file.keys()
        for name in names:
            # Opened for each tensor, so that the pages that were read do not stay in this process's memory.
            with safe_open(path, "pt") as file:
                yield file.get_tensor(name)
