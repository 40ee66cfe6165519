"""Finds out which frozen weights are those of a pretrained model's files.

A model does not say whether it was loaded or initialized, or what was written to it since, so the values are
compared. They are compared row by row, because transformers renames, splits and stacks tensors as it loads.
"""

import hashlib
import json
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

from trainer.blocks._common.layers import transformers_models
from trainer.chain import base_weights, deferred

_VALUES_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Origin:
    """What is known of one frozen weight."""

    digest: str
    """A hash of its shape and values, which is the same in any type that holds those values exactly."""
    source: str | None
    """The hub name, folder or file of the pretrained model that has those values, or None."""


def origins(root: nn.Module, trained: Collection[Tensor]) -> dict[str, Origin]:
    """Returns the origin of each parameter of ``root`` but the ``trained`` ones, under each of its names."""
    found: dict[Tensor, Origin] = {}
    rows: dict[Tensor, np.ndarray] = {}
    for source, model in _named_models(root):
        frozen = [param for param in model.parameters() if param not in trained and param.numel()]
        unknown = [param for param in frozen if param not in found or found[param].source is None]
        files = weight_files(source)
        if any(isinstance(param, FakeTensor) for param in unknown):
            # A plan has no values to compare.
            found |= dict.fromkeys(unknown, Origin("", source if files else None))
            continue
        rows |= {param: _frozen_rows(param, root) for param in unknown if param not in rows}
        same = _in_files({param: rows[param] for param in unknown}, files)
        for param in unknown:
            digest = hashlib.sha256(f"{tuple(param.shape)}".encode() + rows[param].tobytes()).hexdigest()
            found[param] = Origin(digest, source if param in same else None)
    return {name: found[p] for name, p in root.named_parameters(remove_duplicate=False) if p in found}


def _named_models(root: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yields the modules that may be pretrained, each with the name that it may have been loaded from."""
    # This comes first, so that a weight which both have does not make two sources of one base.
    if path := base_weights.initial_file(root):
        yield path, root
    for _, model in transformers_models(root):
        yield model.name_or_path, model
    of_transformers = {part for _, model in transformers_models(root) for part in model.modules()}
    for module in (module for module in root.modules() if module not in of_transformers):
        if isinstance(name := vars(module).get("name_or_path"), str | Path):
            yield str(name), module
        elif isinstance(timm_config := vars(module).get("pretrained_cfg"), dict):
            yield timm_config.get("hf_hub_id") or "", module


def _frozen_rows(param: Tensor, root: nn.Module) -> np.ndarray:
    """Returns the hashes of the rows of ``param``, apart from those of tokens that will be trained."""
    hashes = _row_hashes(deferred.read(param))
    for _, model in transformers_models(root):
        if token_ids := getattr(model, "trained_token_ids", None):
            layers = (model.get_input_embeddings(), model.get_output_embeddings())
            if any(layer is not None and layer.weight is param for layer in layers):
                return np.delete(hashes, token_ids)
    return hashes


def _in_files(rows: dict[Tensor, np.ndarray], files: list[Path]) -> set[Tensor]:
    """Returns the parameters all of whose ``rows`` are in the files."""
    if not rows or not files:
        return set()
    dtypes = {param.dtype for param in rows}
    stored = [_row_hashes(tensor, dtype) for tensor in _stored_tensors(files) for dtype in dtypes]
    own = list(rows.values())
    is_stored = np.isin(np.concatenate(own), np.concatenate(stored))
    parts = np.split(is_stored, np.cumsum([len(hashes) for hashes in own[:-1]], dtype=int))
    same = {param for param, part in zip(rows, parts, strict=True) if part.all()}
    # A newly initialized model shares only constants with the files, such as a norm's ones.
    return same if any(param.ndim > 1 for param in same) else set()


def _row_hashes(tensor: Tensor, rounded_to: torch.dtype | None = None) -> np.ndarray:
    """Returns the CRC of each row's values in fp32. Checkpoints depend on these, so they must not change."""
    tensor = torch.atleast_2d(tensor.detach())
    rows = tensor.flatten(1) if tensor.ndim > 3 else tensor.flatten(0, -2)
    hashes: list[int] = []
    for part in rows.split(max(1, _VALUES_AT_ONCE // max(1, rows.shape[1]))):
        hashes += map(zlib.crc32, part.to("cpu", rounded_to).float().contiguous().numpy())
    return np.array(hashes, dtype="<u4")


def weight_files(source: str) -> list[Path]:
    """Returns the weight files that a path, or a name in the Hugging Face cache, stands for.

    Nothing is fetched.
    """
    if not source:
        return []
    folder = Path(source).expanduser()
    if folder.is_file():
        return [folder] if folder.suffix == ".safetensors" else []
    if not folder.is_dir():
        try:
            cached = [try_to_load_from_cache(source, name) for name in ("config.json", "model.safetensors")]
        except HFValidationError:
            return []
        folders = [Path(path).parent for path in cached if isinstance(path, str)]
        if not folders:
            return []
        folder = folders[0]
    if (single := folder / "model.safetensors").is_file():
        return [single]
    if (index := folder / "model.safetensors.index.json").is_file():
        return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    return sorted(folder.glob("pytorch_model*.bin"))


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
