"""The checkpoint format's version, and the migration from the earlier one."""

from typing import Any

from trainer.chain import Refused
from trainer.chain.runtime import State
from trainer.chain.trees import Keys, map_leaves

FORMAT_VERSION = 2

# Format 1 sharded along one mesh axis, the data-parallel ranks, and only a tensor's first dimension.
_PLACEMENTS_OF_FORMAT_1: dict[str, list[tuple[str, int | None]]] = {
    "whole": [],
    "rows": [("dp", 0)],
    "copies": [("dp", None)],
}


def migrate(checkpoint: Any, path: object) -> Any:
    """Returns what was loaded from ``path`` in the present format. Other programs' files stay as they are.

    Raises:
        Refused: If a later release wrote it.
    """
    version = checkpoint.get("format_version") if isinstance(checkpoint, dict) else None
    if not isinstance(version, int):
        # A module that was trained without this package may use the key for a version of its own.
        return checkpoint
    if version > FORMAT_VERSION:
        raise Refused(
            f"{path} has checkpoint format version {version}, newer than the version {FORMAT_VERSION} that "
            "this release reads. Upgrade chain-trainer."
        )
    if version == 1 and "chain" in checkpoint:
        return _from_format_1(checkpoint)
    return checkpoint


def _from_format_1(checkpoint: State) -> State:
    """In format 1 no block converted the model, and every rank was a data-parallel replica."""
    checkpoint = map_leaves(checkpoint, _with_placements, is_leaf=_has_layout)
    checkpoint["format_version"] = 2
    chain = checkpoint["chain"]
    chain.setdefault("converted_by", [])
    world_size = chain.get("rank_files") or len(chain.get("ranks", ()))
    if world_size:
        chain.setdefault("mesh", {"dp_replicate": world_size, "dp_shard": 1})
    return checkpoint


def _has_layout(value: Any) -> bool:
    return isinstance(value, dict) and "__stored__" in value and "layout" in value


def _with_placements(_: Keys, value: Any) -> Any:
    if not _has_layout(value):
        return value
    reference = dict(value)
    reference["placements"] = _PLACEMENTS_OF_FORMAT_1[reference.pop("layout")]
    return reference
