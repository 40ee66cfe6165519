"""Chooses how a user's loader is wrapped for training under exact resume."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from trainer.engine.data.base import LoaderContext, ResumableLoader, is_ordinary
from trainer.engine.data.iterable import IterableLoader
from trainer.engine.data.map_style import MapStyleLoader


def unwrapped(loader: Any) -> Any:
    """Returns the loader as the user gave it. Lightning writes wrapped ones into a ``CombinedLoader``."""
    wrapper = loader if isinstance(loader, ResumableLoader) else getattr(loader, "chain_shard", None)
    return loader if wrapper is None else wrapper.given


def resumable(
    loader: Any, context: LoaderContext, shard: bool, stock: Callable[[Any], Any]
) -> ResumableLoader:
    """Wraps a training loader so that it can continue from any batch.

    Args:
        loader: The user's loader.
        context: The data-parallel ranks and the run's seed.
        shard: Whether to divide a map-style dataset among the ranks.
        stock: Prepares a loader as Lightning would.
    """
    if is_ordinary(loader) and not isinstance(loader.dataset, IterableDataset):
        return MapStyleLoader(loader, context, shard)
    stream = IterableLoader(stock(loader), context)
    stream.given = loader
    return stream
