"""Saves a module's hyper-parameters so that ``torch.load`` can read them with ``weights_only=True``.

Only this module below ``trainer.app`` imports OmegaConf. docs/architecture.md gives the reason.
"""

import inspect
import re
from collections.abc import Mapping
from typing import Any

import torch
from omegaconf import DictConfig, ListConfig, OmegaConf

from trainer.chain.audience import on_command_line
from trainer.chain.runtime import State
from trainer.chain.trees import flatten, map_leaves
from trainer.engine.checkpoint import serialize


def make_loadable(checkpoint: State, keep_objects: bool) -> None:
    """Replaces the hyper-parameters in ``checkpoint`` by plain containers and configs of plain values.

    Args:
        checkpoint: As Lightning made it.
        keep_objects: Whether other objects stay as they are, or else are saved by name.
    """
    for prefix in ("", "datamodule_"):
        key = f"{prefix}hyper_parameters"
        if key not in checkpoint:
            continue
        if on_command_line():
            # The command line rebuilds a task from the run's config, and reads no config objects.
            checkpoint[key] = serialize.plain(checkpoint[key], keep_objects)
            if f"{prefix}hparams_type" in checkpoint:
                # Given any name in place of a class, Lightning makes an AttributeDict.
                checkpoint[f"{prefix}hparams_type"] = "AttributeDict"
        else:
            checkpoint[key] = _to_save(checkpoint[key], keep_objects)


def allow_configs() -> None:
    """Adds to torch's safe globals what a saved config names, unless the command line is the caller."""
    if not on_command_line():
        # Any is the default of the constructors' type arguments.
        torch.serialization.add_safe_globals([DictConfig, ListConfig, Any])


def _to_save(value: Any, keep_objects: bool) -> Any:
    if OmegaConf.is_config(value):
        return _config_to_save(value, keep_objects)
    if isinstance(value, Mapping):
        items = value.items()
        return {serialize.plain(key, keep_objects): _to_save(item, keep_objects) for key, item in items}
    if type(value) in (list, tuple):
        return type(value)(_to_save(item, keep_objects) for item in value)
    return serialize.plain(value, keep_objects)


def _config_to_save(config: DictConfig | ListConfig, keep_objects: bool) -> Any:
    values, written = serialize.plain(config, keep_objects), OmegaConf.to_container(config)
    if not _is_basic(values) or (keep_objects and OmegaConf.get_type(config) not in (dict, list)):
        # Such a file needs weights_only=False in any case.
        return config if keep_objects else values
    # An interpolation stays one, unless it refers to something outside this config.
    if not (_is_basic(written) and serialize.plain(OmegaConf.create(written)) == values):
        written = map_leaves(values, lambda _, value: _escaped(value))
    flags = {"struct": OmegaConf.is_struct(config), "readonly": OmegaConf.is_readonly(config)}
    return _PickledAsCall(type(config), written, {name: on for name, on in flags.items() if on is not None})


def _is_basic(values: Any) -> bool:
    return all(
        type(value) in (str, bytes, bool, int, float, type(None)) for value in flatten(values).values()
    )


def _escaped(value: Any) -> Any:
    """A resolved value may hold ``${``, which must stay text."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


class _PickledAsCall:
    """Is pickled as ``cls(...)``. A config's own pickle needs many more classes, and holds its parents."""

    def __init__(self, cls: type, values: Any, flags: dict[str, bool]) -> None:
        self.cls, self.values, self.flags = cls, values, flags

    def __reduce__(self) -> Any:
        # A pickle can only pass arguments by position.
        call = inspect.signature(self.cls).bind(self.values, flags=self.flags)
        call.apply_defaults()
        return self.cls, call.args
