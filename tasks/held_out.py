"""Logs a held-out loss, for each source of the data as well if it has several."""

from typing import Any

import pytorch_lightning as pl
from torch import Tensor


def log_loss(task: pl.LightningModule, split: str, loss: Tensor, tokens: int, dataloader_idx: int) -> None:
    """Logs a batch's loss as ``SPLIT_loss``, or as ``SPLIT_loss/NAME`` if its dataset has a ``source_name``.

    Args:
        task: The task, in its validation or test step.
        split: "val" or "test".
        loss: The mean loss of the batch.
        tokens: The number of targets that it is a mean over.
        dataloader_idx: The loader that the batch came from.
    """
    if sources := _sources(task, split):
        name = f"{split}_loss/{sources[dataloader_idx].source_name}"
        task.log(name, loss, batch_size=tokens, sync_dist=True, add_dataloader_idx=False)
    else:
        task.log(f"{split}_loss", loss, batch_size=tokens, sync_dist=True)


def log_loss_of_all_sources(task: pl.LightningModule, split: str) -> None:
    """Logs ``SPLIT_loss`` as the mean over all sources' tokens. Call it at the end of the split's epoch.

    Lightning keeps the values of different loaders apart, so the steps cannot log this mean themselves.
    """
    logged = task.trainer.callback_metrics
    counts = {f"{split}_loss/{source.source_name}": source.tokens for source in _sources(task, split)}
    if counts and counts.keys() <= logged.keys():
        total = sum(float(logged[name]) * tokens for name, tokens in counts.items())
        task.log(f"{split}_loss", total / sum(counts.values()), sync_dist=True)


def _sources(task: pl.LightningModule, split: str) -> list[Any]:
    """The dataset of each of the split's loaders, or none unless all of them name their source."""
    try:
        loaders = getattr(task.trainer, f"{split}_dataloaders")
    except RuntimeError:  # The step was called without a Trainer.
        return []
    datasets = [getattr(each, "dataset", None) for each in (loaders if type(loaders) is list else [loaders])]
    return datasets if all(hasattr(dataset, "source_name") for dataset in datasets) else []
