"""``init_from``: weights alone, from a file in which nothing is run."""

import logging
import pickle
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from trainer.app.run.folder import read_json
from trainer.app.run.resume import Source
from trainer.chain import Refused
from trainer.engine.checkpoint.io import find_damage, peek
from trainer.engine.checkpoint.sharded.lazy_tensor import read_whole

log = logging.getLogger("trainer")

_INDEX = "model.safetensors.index.json"


def load_initial_weights(task: nn.Module, name: str) -> None:
    found, own = _read(name), task.state_dict()
    given = _renamed(found, task)
    reshaped = [key for key in given if key in own and given[key].shape != getattr(own[key], "shape", None)]
    usable = {key: value for key, value in given.items() if key in own and key not in reshaped}
    if not usable:
        raise Refused(
            f"init_from: no tensor in {name} fits the model by name and shape. It holds {_some(found)}; the "
            f"model has {_some(own)}. Choose the model that the file was saved from."
        )
    task.load_state_dict(usable, strict=False)
    # A file holds a tied weight once.
    filled = {own[key].data_ptr() for key in usable}
    missing = [
        key
        for key, value in own.items()
        if key not in given and torch.is_tensor(value) and value.data_ptr() not in filled
    ]
    log.info(f"init_from: took {len(usable)} tensors from {name}.")
    for what, keys in (
        ("missing from the file, and left as initialised", missing),
        ("of another shape, and left as initialised", reshaped),
        ("unexpected, and not used", [key for key in given if key not in own]),
    ):
        if keys:
            log.warning(f"init_from: {len(keys)} {what}: {_some(keys, 40)}.")


def _some(names: Iterable[str], most: int = 3) -> str:
    listed = list(names)
    return ", ".join(listed[:most]) + (", ..." if len(listed) > most else "")


def _read(name: str) -> dict[str, Tensor]:
    path = Path(name).expanduser()
    if (path / "model.safetensors").is_file():
        path /= "model.safetensors"
    elif (path / _INDEX).is_file():
        return _read_shards(path / _INDEX)
    elif not path.is_file():
        return _read_checkpoint(Source.named(name, "init_from").checkpoint())
    try:
        return load_file(path)
    except (SafetensorError, OSError):
        return _read_checkpoint(path)


def _read_shards(index: Path) -> dict[str, Tensor]:
    """The index says which files belong to the model: the folder may hold others."""
    files = read_json(index).get("weight_map")
    if not isinstance(files, dict):
        raise Refused(f"init_from: {index} is damaged: it has no weight_map. Copy the folder again.")
    state = {}
    for name in sorted(set(map(str, files.values()))):
        try:
            state.update(load_file(index.parent / name))
        except (SafetensorError, OSError) as error:
            raise Refused(
                f"init_from: {index} lists {name}, which cannot be read: {error}. Copy the folder again."
            ) from error
    return state


def _read_checkpoint(path: Path) -> dict[str, Tensor]:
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
    if path.is_dir():
        contents = read_whole(contents, lambda keys: keys[0] == "state_dict")
    state = contents.get("state_dict", contents) if isinstance(contents, dict) else {}
    return {str(key): value for key, value in state.items() if torch.is_tensor(value)}


def _renamed(state: dict[str, Tensor], task: nn.Module) -> dict[str, Tensor]:
    """The file may use the task's names, the model's, or those of the model's backbone."""
    own = task.state_dict().keys()
    prefixes = [f"{name}." if name else "" for name, _ in task.named_modules() if name.count(".") < 2]
    options = [
        {prefix + key.removeprefix(dropped): value for key, value in state.items()}
        for dropped in ("", "model.", "module.")
        for prefix in prefixes
    ]
    return max(options, key=lambda option: len(option.keys() & own))
