"""Lays the examples of a padded batch end to end in one row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..batches import IGNORED


@dataclass(frozen=True)
class Packing:
    """Where the examples of a packed row begin and end."""

    lengths: tuple[int, ...]
    offsets: Tensor
    """The running total of ``lengths``, from 0, as int32 on the model's device."""
    positions: Tensor
    """Each token's position in its example, of shape (1, tokens)."""
    use_kernel: bool = False
    """Whether attention may use CUDA's variable-length kernel, in place of a call for each example."""


def example_lengths(inputs: Any, targets: Tensor) -> list[int] | None:
    """Returns the number of tokens in each row, or None if packing would change the batch's meaning.

    A batch can be packed if it has only tokens and a mask, and padding only on the right and with no targets.
    """
    if not isinstance(inputs, Mapping) or inputs.keys() != {"input_ids", "attention_mask"}:
        return None
    if inputs["attention_mask"].shape != targets.shape or targets.dim() != 2:
        return None
    is_token = inputs["attention_mask"] != 0
    has_gap = (is_token[:, 1:] & ~is_token[:, :-1]).any()
    has_stray_target = (~is_token & (targets != IGNORED)).any()
    *lengths, unfit = torch.cat([is_token.sum(1), (has_gap | has_stray_target).long()[None]]).tolist()
    return None if unfit or not any(lengths) else lengths


def pack(
    tokens: Tensor, targets: Tensor, lengths: Sequence[int], size: int = 0
) -> tuple[Tensor, Tensor, Tensor, Packing]:
    """Packs a batch, without reading from the device.

    Args:
        tokens: Token ids of shape (examples, longest), padded on the right.
        targets: Their targets.
        lengths: The number of tokens in each row.
        size: The least length of the result. It is filled up with examples that have no targets.

    Returns:
        The tokens, their targets and a mask that is 0 for filling, each of shape (1, tokens); and the layout.
    """
    width, longest, real = tokens.shape[1], max(lengths), sum(lengths)
    whole, rest = divmod(max(0, size - real), longest)
    # The filling repeats the longest example, so its positions are ones that the model takes.
    model_row = list(lengths).index(longest)
    pieces = [*enumerate(lengths), *[(model_row, longest)] * whole, (model_row, rest)]
    pieces = [(row, length) for row, length in pieces if length]
    sizes = tuple(length for _, length in pieces)
    index = torch.cat([torch.arange(row * width, row * width + length) for row, length in pieces])
    index = index.to(tokens.device, non_blocking=True)[None]
    offsets = torch.tensor([0, *accumulate(sizes)], dtype=torch.int32).to(tokens.device, non_blocking=True)
    is_real = torch.arange(index.shape[1], device=tokens.device)[None] < real
    targets = targets.flatten()[index].where(is_real, IGNORED)
    return tokens.flatten()[index], targets, is_real.long(), Packing(sizes, offsets, index % width)
