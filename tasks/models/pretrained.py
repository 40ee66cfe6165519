"""Loads a Hugging Face model's weights, in the type that was asked for and with the caller's file reader."""

import json
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors.torch import load_file
from torch import Tensor

from ..extras import require

DtypeName = Literal["float32", "bfloat16", "float16", "fp32", "bf16", "fp16"]
_SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@dataclass(frozen=True)
class Loading:
    """How the weights of a pretrained model are read.

    Attributes:
        open_file: Returns the tensors of a safetensors file by name, for example as tensors that are only
            read when they are used. By default transformers reads the files.
        kept_dtypes: Unless a type is asked for, a model whose file has one of these types keeps it.
        shapes_only: Builds the architecture in the type that its config names, and reads no weights.
    """

    open_file: Callable[[Path], dict[str, Tensor]] | None = None
    kept_dtypes: Collection[torch.dtype] = ()
    shapes_only: bool = False


def named_dtype(name: DtypeName | None) -> torch.dtype:
    """Returns the type of that name. The default is fp32, because 16 bits would round small updates away."""
    return getattr(torch, _SHORT_NAMES.get(name, name)) if name else torch.float32


def from_pretrained(
    auto: Any, source: str, config: Any, dtype: DtypeName | None, loading: Loading, **options: Any
) -> tuple[Any, dict[str, Any]]:
    """Calls ``auto.from_pretrained``, and returns the model and transformers' report of its keys."""
    files = _weight_files(source, config) if loading != Loading() and not loading.shapes_only else []
    chosen = named_dtype(dtype)
    if dtype is None and loading.kept_dtypes:
        saved = _main_dtype(files) if files else config.dtype
        chosen = saved if saved in loading.kept_dtypes else chosen
    if loading.shapes_only:
        model = auto.from_config(config, dtype=chosen, trust_remote_code=False)
        return model, {"missing_keys": [], "mismatched_keys": []}
    options.update(config=config, dtype=chosen, output_loading_info=True, trust_remote_code=False)
    if loading.open_file is None or not files:
        return auto.from_pretrained(source, **options)
    tensors = {name: tensor for file in files for name, tensor in loading.open_file(file).items()}
    # Only a model's own class takes tensors in place of a name. It may also want a part of the config.
    with torch.device("meta"):
        outline = auto.from_config(config, dtype=chosen, trust_remote_code=False)
    options.update(config=outline.config, state_dict=tensors)
    model, report = type(outline).from_pretrained(None, **options)
    # Given tensors, transformers does not know where they are from.
    model.name_or_path = model.config.name_or_path = source
    if model.can_generate():
        with suppress(OSError):
            model.generation_config = type(model.generation_config).from_pretrained(source)
    return model, report


def _weight_files(source: str, config: Any) -> list[Path]:
    """Returns the model's safetensors files, or none if loading it takes more than reading those."""
    utils = require("transformers.utils", "model")
    is_special = any(getattr(config, key, None) for key in ("quantization_config", "transformers_weights"))
    if is_special or Path(source, utils.ADAPTER_CONFIG_NAME).exists():
        return []

    def find(name: str) -> Path | None:
        with suppress(OSError):
            return Path(found) if (found := utils.cached_file(source, name)) else None
        return None

    if single := find(utils.SAFE_WEIGHTS_NAME):
        return [single]
    index = find(utils.SAFE_WEIGHTS_INDEX_NAME)
    if index is None:
        return []
    names = sorted(set(json.loads(index.read_bytes()).get("weight_map", {}).values()))
    return [Path(utils.cached_file(source, name)) for name in names]


def _main_dtype(files: list[Path]) -> torch.dtype:
    """Returns the type of most of the values. A ``config.json`` may name another, or none."""
    counts: Counter[torch.dtype] = Counter()
    for file in files:
        for tensor in load_file(file).values():
            counts[tensor.dtype] += tensor.numel()
    return max(counts, key=counts.__getitem__, default=torch.float32)
