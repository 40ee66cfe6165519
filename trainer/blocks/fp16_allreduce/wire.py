"""All-reduces one bucket of gradients, sending 16 bits and summing in fp32.

Each rank scales each tensor by a power of two that it chooses alone, and sends the exponents along. So no
value overflows or underflows, and no rank waits for the others before it sends. Rank r sums the r-th piece
of every rank's values, and the pieces are then all-gathered, which is the traffic of a ring all-reduce. With
two ranks, one all-gather of everything sends the same number of bytes.
"""

import math
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from trainer.chain.distributed.group import Ranks

# A tensor's largest value is brought just below 2¹⁵. The limits keep the factors finite in fp32.
_TARGET_EXPONENT = 15
_MIN_EXPONENT, _MAX_EXPONENT = -110, 128


class Transfer:
    """The all-reduce of one bucket. Creating it starts the sending. Then call ``reduce`` and ``write``.

    Args:
        grads: Flat, real gradients. None stands for zeros.
        sizes: The number of values of each.
        like: A tensor with the dtype to send, on the gradients' device.
        ranks: The group to average over.
    """

    def __init__(self, grads: Sequence[Tensor | None], sizes: list[int], like: Tensor, ranks: Ranks) -> None:
        self.sizes = sizes
        self.ranks = ranks
        self.pieces = ranks.size if ranks.size > 2 else 1
        self.width = math.ceil(sum(sizes) / self.pieces)
        zero = like.new_zeros((), dtype=torch.float32)
        largest = torch.stack([zero if grad is None else _max_magnitude(grad) for grad in grads])
        exponents = (
            torch.frexp(largest)
            .exponent.masked_fill(largest == 0, _MIN_EXPONENT)
            .clamp(_MIN_EXPONENT, _MAX_EXPONENT)
        )
        flat = like.new_empty(self.pieces * self.width + len(sizes))
        *parts, padding, tail = flat.split([*sizes, self.pieces * self.width - sum(sizes), len(sizes)])
        for grad, part, factor in zip(
            grads, parts, _powers_of_two(_TARGET_EXPONENT - exponents)[:, None], strict=True
        ):
            if grad is None:
                part.zero_()
            else:
                torch.mul(grad, factor, out=part)
        padding.zero_()
        tail.copy_(exponents)
        if self.pieces == 1:
            self.received = ranks.start_all_gather(flat)
        else:
            rows = flat[: -len(sizes)].view(self.pieces, self.width)
            self.received = ranks.start_all_to_all(torch.cat([rows, tail.expand(self.pieces, -1)], dim=1))

    def reduce(self) -> None:
        """Waits for the others' values, and sums this rank's piece under each tensor's largest exponent."""
        received = self.received()
        exponents = received[:, self.width :].float()
        self.exponents = exponents.amax(dim=0)
        factors = _powers_of_two(exponents - self.exponents) / self.ranks.size
        first = self.ranks.rank * self.width if self.pieces > 1 else 0
        total = received.new_zeros(self.width, dtype=torch.float32)
        for number, end in enumerate(accumulate(self.sizes)):
            span = slice(max(0, end - self.sizes[number] - first), min(self.width, end - first))
            if span.start >= span.stop:
                continue
            if self.pieces > 1:
                total[span] = (received[:, span] * factors[:, number, None]).sum(dim=0)
            else:
                for values, factor in zip(received[:, span], factors[:, number, None], strict=True):
                    total[span].addcmul_(values, factor)
        if self.pieces > 1:
            self.received = self.ranks.start_all_gather(total.to(received.dtype))
        else:
            self.received = lambda: total

    def write(self, targets: Sequence[Tensor | None]) -> None:
        """Puts each tensor's mean into its flat target."""
        parts = self.received().view(-1)[: sum(self.sizes)].split(self.sizes)
        for target, part, factor in zip(
            targets, parts, _powers_of_two(self.exponents - _TARGET_EXPONENT)[:, None], strict=True
        ):
            if target is not None:
                torch.mul(part, factor, out=target)


def _max_magnitude(values: Tensor) -> Tensor:
    low, high = torch.aminmax(values)
    return torch.maximum(high, -low).float()


def _powers_of_two(exponents: Tensor) -> Tensor:
    """Returns exactly 2ⁿ, or zero below 2⁻¹²⁶. It sets the bits, as devices round ``exp2`` differently."""
    return ((exponents.int() + 127).clamp_min(0) << 23).view(torch.float32)
