"""``data=documents``: pretraining on documents from any number of shards and sources."""

from .datamodule import Documents

__all__ = ["Documents"]
