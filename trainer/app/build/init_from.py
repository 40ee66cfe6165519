"""``init_from``: starts a new run from the weights in a file, without running any code in that file."""

import logging
import pickle
from collections.abc import Iterable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from trainer.app.build.task import model_of
from trainer.app.build.transformers_names import as_transformers_loads
from trainer.app.run.folder import read_json
from trainer.app.run.resume import Source
from trainer.blocks._common.layers import transformers_models
from trainer.blocks.lora.adapter import is_adapter, load_adapter
from trainer.blocks.qat.files import dequantized
from trainer.chain import Block, Refused, Trait, base_weights, deferred, resolve
from trainer.chain.conversion import convert, converted_by
from trainer.engine.checkpoint.base_reference import BaseReference
from trainer.engine.checkpoint.contents import check_conversion_settings
from trainer.engine.checkpoint.deferred_state import defer, open_safetensors
from trainer.engine.checkpoint.files.remote import Location, location
from trainer.engine.checkpoint.files.safetensors_writer import INDEX_FILE, SINGLE_FILE
from trainer.engine.checkpoint.io import find_damage, peek

log = logging.getLogger("trainer")

_USE_AN_EXPORT = "export that run with command=export and start from the export"


@dataclass(frozen=True)
class _Weights:
    """What a file holds. A tensor is only read when, and as far as, it is used."""

    tensors: dict[str, Tensor]
    chain: dict[str, Any] = field(default_factory=dict)
    """What a checkpoint records of its blocks."""

    @property
    def converted_by(self) -> tuple[str, ...]:
        """The blocks that had converted the model when it was saved."""
        return tuple(self.chain.get("converted_by", ()))


def load_initial_weights(task: Any, name: str, blocks: Sequence[Block] = (), seed: int = 0) -> None:
    """Copies the file's tensors into ``task``, and warns of every tensor that is left out on either side.

    Weights with the model's own names load before any block converts the model. Weights that were saved
    from a converted model load after the same conversions.

    Args:
        task: The LightningModule, which no block has converted yet.
        name: A safetensors file, a checkpoint, or the folder of a run, an export, an adapter or a Hugging
            Face model.
        blocks: The new run's blocks.
        seed: The run's seed, for the parameters that a conversion adds.

    Raises:
        Refused: If the file cannot be read, if no tensor fits, or if its conversions cannot be repeated.
    """
    if is_adapter(path := Path(name).expanduser()):
        load_adapter(task, model_of(task), path, blocks, seed)
        return
    weights = _read(name)
    note_if_lasting(task, name)
    converters = [block for block in resolve(blocks).blocks if block.converts()]
    repeated = _conversions_to_repeat(converters, weights, name)
    if repeated:
        _load_initial_file(task, weights.chain)
    convert(task, [block for block in blocks if block in repeated or not block.converts()], seed)
    check_conversion_settings(weights.chain.get("settings", {}), task)
    checkpoint = {"chain": weights.chain, "state_dict": weights.tensors}
    with BaseReference().loading(checkpoint, task) if repeated else nullcontext():
        match = _best_match(weights.tensors, task)
        task.load_state_dict(match.usable, strict=False)
    absent = [block for block in weights.converted_by if block not in {each.name for each in repeated}]
    if absent and match.unexpected:
        raise Refused(
            f"init_from: {name} was written after strategy.{absent[0]} had changed the model, and without "
            f"that block there is no place for {_abridged(match.unexpected)}. Add it, or {_USE_AN_EXPORT}."
        )
    if match.unexpected and not weights.converted_by:
        # A safetensors file can hold a converted model too, and only its names show that.
        convert(task, blocks, seed)
        converted = _Match(weights.tensors, task)
        if len(converted.usable) > len(match.usable):
            match = converted
            task.load_state_dict(match.usable, strict=False)
    if not match.usable:
        raise Refused(
            f"init_from: no tensor in {name} fits the model by name and shape. It holds "
            f"{_abridged(weights.tensors)}; the model has {_abridged(task.state_dict())}. Choose the model "
            "that the file was saved from."
        )
    match.report(name)


def note_if_lasting(task: nn.Module, name: str) -> None:
    """Lets checkpoints refer to ``name`` if it holds safetensors. A run may overwrite its checkpoints."""
    path = Path(name).expanduser()
    if path.suffix == ".safetensors" or (path / SINGLE_FILE).is_file() or (path / INDEX_FILE).is_file():
        base_weights.note_initial_file(task, name)


def reload_initial_file(task: nn.Module, blocks: Sequence[Block], checkpoint: Any, weights_only: Any) -> None:
    """Gives a newly built ``task`` the ``init_from`` weights that the checkpoint at this path refers to."""
    if not converted_by(task) and any(Trait.FREEZES_MODEL in block.traits() for block in blocks):
        _load_initial_file(task, peek(location(checkpoint), weights_only is not False).get("chain", {}))


def _load_initial_file(task: nn.Module, chain: dict[str, Any]) -> None:
    name = chain.get("base", {}).get("initial_file")
    if name is None:
        return
    if not Path(name).expanduser().exists():
        raise Refused(
            f"The checkpoint does not hold the frozen weights, but refers to those of init_from={name}, "
            "which no longer exists. Put it back."
        )
    task.load_state_dict(_best_match(_read(name).tensors, task).usable, strict=False)
    base_weights.note_initial_file(task, name)


def _conversions_to_repeat(converters: list[Block], weights: _Weights, name: str) -> list[Block]:
    """Returns the blocks that must convert the model before ``weights`` are loaded."""
    repeated = [block for block in converters if block.name in weights.converted_by]
    for first, block in zip(converters, repeated, strict=False):
        # A resumed run converts in the chain's order, and must arrive at the same model.
        if first is not block:
            raise Refused(
                f"init_from: strategy.{first.name} has to change the model before strategy.{block.name}, "
                f"which has already changed the one in {name}. Remove it, or {_USE_AN_EXPORT}."
            )
    return repeated


class _Match:
    """Compares a file's tensors with the task's state dict, by name and shape."""

    def __init__(self, tensors: dict[str, Tensor], task: nn.Module) -> None:
        given, own = _with_task_names(tensors, task), task.state_dict(keep_vars=True)
        self.unexpected = [key for key in given if key not in own]
        self.usable = {
            key: value for key, value in given.items() if value.shape == getattr(own.get(key), "shape", None)
        }
        self.reshaped = [key for key in given if key in own and key not in self.usable]
        # A file holds a tied weight under one of its names only.
        loaded = {_memory_of(own[key]) for key in self.usable}
        self.missing = [
            key
            for key, value in own.items()
            if key not in given and torch.is_tensor(value) and _memory_of(value) not in loaded
        ]

    def report(self, name: str) -> None:
        log.info(f"init_from: took {len(self.usable)} tensors from {name}.")
        for what, keys in (
            ("missing from the file, and left as initialised", self.missing),
            ("of another shape, and left as initialised", self.reshaped),
            ("unexpected, and not used", self.unexpected),
        ):
            if keys:
                log.warning(f"init_from: {len(keys)} {what}: {_abridged(keys, 40)}.")


def _best_match(tensors: dict[str, Tensor], task: nn.Module) -> _Match:
    """Matches the tensors as they are, or as transformers converts them if more of them fit that way."""
    matches = [_Match(tensors, task)]
    if matches[0].unexpected and matches[0].missing and not converted_by(task):
        matches += [
            _Match(as_transformers_loads(model, tensors), task) for _, model in transformers_models(task)
        ]
    return max(matches, key=lambda match: len(match.usable))


def _memory_of(tensor: Tensor) -> int:
    return id(tensor) if deferred.is_deferred(tensor) else tensor.data_ptr()


def _with_task_names(tensors: dict[str, Tensor], task: nn.Module) -> dict[str, Tensor]:
    """Renames the tensors to fit best. A file may use the names of the task, its model or its backbone."""
    own = task.state_dict().keys()
    prefixes = [f"{name}." if name else "" for name, _ in task.named_modules() if name.count(".") < 2]
    options = [
        {prefix + key.removeprefix(dropped): value for key, value in tensors.items()}
        for dropped in ("", "model.", "module.")
        for prefix in prefixes
    ]
    return max(options, key=lambda option: len(option.keys() & own))


def _abridged(names: Iterable[str], most: int = 3) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (", ..." if len(listed) > most else "")


def _read(name: str) -> _Weights:
    path = Path(name).expanduser()
    if (path / SINGLE_FILE).is_file():
        path /= SINGLE_FILE
    elif (path / INDEX_FILE).is_file():
        return _read_shards(path / INDEX_FILE)
    elif not path.is_file():
        return _read_checkpoint(Source.named(name, "init_from").checkpoint())
    try:
        return _Weights(_read_files([path]))
    except (SafetensorError, OSError):
        return _read_checkpoint(path)


def _read_shards(index: Path) -> _Weights:
    """Reads the safetensors files that ``index`` lists. Its folder may hold others."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise Refused(f"init_from: {index} is damaged: it has no weight_map. Copy the folder again.")
    names = sorted(set(map(str, files.values())))
    for name in names:
        try:
            open_safetensors(index.parent / name)
        except (SafetensorError, OSError) as error:
            raise Refused(
                f"init_from: {index} lists {name}, which cannot be read: {error}. Copy the folder again."
            ) from error
    return _Weights(_read_files([index.parent / name for name in names]))


def _read_files(paths: list[Path]) -> dict[str, Tensor]:
    """Reads the safetensors files of one model. Quantized weights come back in floating point."""
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for path in paths:
        tensors.update(open_safetensors(path))
        with safe_open(path, "pt") as file:
            metadata.update(file.metadata() or {})
    return dequantized(tensors, metadata, "init_from")


def _read_checkpoint(path: Location) -> _Weights:
    """Reads a Lightning checkpoint, sharded or not, or a state dict that ``torch.save`` wrote."""
    if damage := find_damage(path):
        raise Refused(f"init_from: {path} cannot be used: {damage}. Name a checkpoint or a safetensors file.")
    try:
        contents = peek(path)
    except Refused as refusal:
        if not isinstance(refusal.__cause__, pickle.UnpicklingError):
            raise
        raise Refused(
            f"init_from: {path} holds Python objects, and loading those could run code. Save the weights "
            "alone, as safetensors."
        ) from refusal
    if not isinstance(contents, dict):
        return _Weights({})
    state, chain = defer(contents.get("state_dict", contents)), contents.get("chain")
    return _Weights(
        {str(key): value for key, value in state.items() if torch.is_tensor(value)},
        chain if isinstance(chain, dict) else {},
    )
