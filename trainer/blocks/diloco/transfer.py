"""Averages tensors over the islands in the background, whole or quantized."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from trainer.blocks.diloco import QUANTIZATION_BLOCK
from trainer.chain.distributed.group import Ranks

Mean = Callable[[], list[Tensor]]
"""Waits for a transfer, and returns the islands' mean of each tensor."""


def start_exact(changes: Sequence[Tensor], ranks: Ranks) -> Mean:
    """Starts one all-reduce of the fp32 ``changes``."""
    shapes = [change.shape for change in changes]
    wait = ranks.start_all_reduce(torch.cat([change.flatten() for change in changes]).div_(ranks.size))
    return lambda: _split(wait(), shapes, [shape.numel() for shape in shapes])


def start_quantized(changes: Sequence[Tensor], residuals: Sequence[Tensor], bits: int, ranks: Ranks) -> Mean:
    """Starts one all-gather of ``changes`` plus ``residuals``, which then hold what rounding has left out."""
    shapes = [change.shape for change in changes]
    # No block spans two tensors, whose magnitudes may differ widely.
    padded = [
        functional.pad((change + residual).flatten(), (0, -change.numel() % QUANTIZATION_BLOCK))
        for change, residual in zip(changes, residuals, strict=True)
    ]
    lengths, values = list(map(len, padded)), torch.cat(padded)
    del padded
    message = encode(values, bits)
    torch._foreach_copy_(list(residuals), _split(values.sub_(decode(message, bits)), shapes, lengths))
    wait = ranks.start_all_gather(message)

    def mean() -> list[Tensor]:
        # Every rank adds in the same order, and so gets the same bits.
        first, *others = wait()
        total = decode(first, bits)
        for other in others:
            total += decode(other, bits)
        return _split(total.div_(ranks.size), shapes, lengths)

    return mean


def encode(values: Tensor, bits: int) -> Tensor:
    """Returns a row of bytes for each block of ``values``: its signed integers, then its scale in bf16."""
    blocks, largest = values.view(-1, QUANTIZATION_BLOCK), 2 ** (bits - 1) - 1
    scales = (blocks.abs().amax(1, keepdim=True) / largest).bfloat16()
    integers = (blocks / scales.float().clamp(min=torch.finfo().tiny)).round_().clamp_(-largest, largest)
    codes = (integers + largest).to(torch.uint8)
    if bits == 4:
        codes = codes[:, ::2] * 16 + codes[:, 1::2]
    return torch.cat([codes, scales.view(torch.uint8)], 1)


def decode(message: Tensor, bits: int) -> Tensor:
    """Returns the values that ``encode`` has rounded."""
    codes, scales = message[:, :-2], message[:, -2:].flatten().clone().view(torch.bfloat16)
    if bits == 4:
        codes = torch.stack([codes // 16, codes % 16], 2).flatten(1)
    return codes.float().sub_(2 ** (bits - 1) - 1).mul_(scales[:, None]).flatten()


def _split(flat: Tensor, shapes: Sequence[torch.Size], lengths: list[int]) -> list[Tensor]:
    return [
        part[: shape.numel()].view(shape) for part, shape in zip(flat.split(lengths), shapes, strict=True)
    ]
