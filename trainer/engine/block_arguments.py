"""Reads the ``blocks`` argument of ``ChainStrategy``."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from trainer.chain import Block, Refused


def blocks_from(given: Any) -> tuple[Block, ...]:
    """Returns the blocks for one or several instances, or LightningCLI's descriptions of them."""
    entries = (given,) if isinstance(given, Block | type | str | Mapping) else given
    return tuple(entry if isinstance(entry, Block) else _described(entry) for entry in entries)


def _described(entry: Any) -> Block:
    if not isinstance(entry, Mapping) or not {"class_path"} <= entry.keys() <= {"class_path", "init_args"}:
        raise Refused(
            f"ChainStrategy takes a list of block instances, such as [Ema()], but got {entry!r}. In a "
            "LightningCLI file, give each block a class_path, such as trainer.blocks.Ema, and its init_args."
        )
    try:
        cls = pkgutil.resolve_name(entry["class_path"])
    except (ImportError, AttributeError, ValueError) as error:
        raise Refused(f"blocks: class_path {entry['class_path']} cannot be imported: {error}") from error
    if not (isinstance(cls, type) and issubclass(cls, Block)):
        raise Refused(f"blocks: class_path {entry['class_path']} is no block. Name a subclass of Block.")
    return cls(**entry.get("init_args") or {})
