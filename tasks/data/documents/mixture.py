"""Samples the windows of several sources so that each gives its share of the tokens."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, repeat

import torch
from torch.utils.data import Sampler

from ..splits import Shuffled

_BLOCK = 1 << 12


def windows_per_epoch(windows: Sequence[int], tokens: Sequence[int], shares: Sequence[float]) -> list[int]:
    """Returns how many windows each source gives to an epoch.

    Args:
        windows: The number of windows that each source has.
        tokens: The tokens in them.
        shares: Each source's share of the tokens, on any scale.

    Returns:
        The smallest counts that keep the shares and take all windows of every source whose share is not 0.
    """
    passes = [share / count for share, count in zip(shares, tokens, strict=True)]
    fewest = min(filter(None, passes))
    return [round(count * own / fewest) for count, own in zip(windows, passes, strict=True)]


class Mixture(Sampler[int]):
    """Yields indices into the concatenation of several datasets, in constant memory.

    Each dataset is spread evenly over the epoch, so the shares hold for any stretch of it and not only on
    average. A dataset is shuffled, and repeats an index only after it has given all of them.

    Args:
        sizes: The datasets' lengths.
        counts: How many indices each gives to an epoch.
    """

    def __init__(self, sizes: Sequence[int], counts: Sequence[int]) -> None:
        self.sizes, self.counts = list(sizes), list(counts)

    def __len__(self) -> int:
        return sum(self.counts)

    def __iter__(self) -> Iterator[int]:
        offsets = [0, *accumulate(self.sizes)]
        orders = [chain.from_iterable(repeat(Shuffled(size))) for size in self.sizes]
        blocks = math.ceil(len(self) / _BLOCK)
        for block in range(blocks):
            times, owners = [], []
            for number, count in enumerate(self.counts):
                start, stop = count * block // blocks, count * (block + 1) // blocks
                # A dataset's k-th index comes at a random moment in the k-th of its equal parts of the epoch.
                # At fixed moments, two equal datasets would alternate, and each rank would see only one.
                jitter = torch.rand(stop - start, dtype=torch.float64)
                times.append((torch.arange(start, stop) + jitter) / max(1, count))
                owners += [number] * (stop - start)
            for position in torch.cat(times).argsort(stable=True).tolist():
                yield offsets[owners[position]] + next(orders[owners[position]])
