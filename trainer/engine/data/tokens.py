"""Counts the input tokens in a batch, and estimates how many a data module's batches hold."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any, TypeGuard

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from trainer.chain import randomness

_IGNORED = -100
_SAMPLED_BATCHES = 32


def sequence_lengths(batch: Any) -> Tensor | None:
    """Returns the input tokens in each row of ``batch``, without padding, or None if it is not tokens.

    A batch of tokens is a mapping with ``input_ids``, a pair that starts with one, or a pair of integer
    inputs and targets of one shape, where the padding is what follows the last target that is not -100.
    """
    inputs, targets = batch if isinstance(batch, Sequence) and len(batch) == 2 else (batch, None)
    if isinstance(inputs, Mapping) and _is_token_ids(ids := inputs.get("input_ids")):
        mask = inputs.get("attention_mask")
        if isinstance(mask, Tensor) and mask.shape == ids.shape:
            return mask.count_nonzero(1)
        return torch.full(ids.shape[:1], ids.shape[1])
    if _is_token_ids(inputs) and _is_token_ids(targets) and inputs.shape == targets.shape:
        return (targets != _IGNORED).flip(1).cumsum(1).count_nonzero(1)
    return None


def _is_token_ids(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.ndim == 2 and not value.is_floating_point()


def tokens_per_batch(data: Any) -> float | None:
    """Returns the mean tokens in one replica's training batch, or None if that cannot be known.

    The data module's own ``tokens_per_batch()`` has priority. Otherwise the first batches are counted.
    """
    if hasattr(data, "tokens_per_batch"):
        return data.tokens_per_batch()
    with randomness.preserved(randomness.generators_in([data])):
        randomness.reseed(0)
        loader = data.train_dataloader()
        # Reading from a stream could take batches away from the run.
        if not isinstance(loader, DataLoader) or isinstance(loader.dataset, IterableDataset):
            return None
        with randomness.preserved(randomness.generators_in(loader)):
            counted = [sequence_lengths(batch) for batch in islice(loader, _SAMPLED_BATCHES)]
    totals = [int(lengths.sum()) for lengths in counted if lengths is not None]
    return sum(totals) / len(totals) if any(totals) else None
