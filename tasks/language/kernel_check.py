"""Checks CUDA's variable-length attention kernel against attention under an explicit mask.

A model's own check runs in fp32, which the kernel does not take.
"""

import logging
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional

from .attention import flash_attention
from .packing import Packing

log = logging.getLogger(__name__)

# One example is longer than the kernel's tiles, and one shorter than the window.
_LENGTHS = (150, 3, 39)
_WINDOW = 5
_SCALE = 0.2
# Several times the rounding of bf16, and far below the effect of one token too many in a window.
_TOLERANCE = 0.03


@cache
def is_kernel_sound(device: torch.device) -> bool:
    """Whether packed examples on ``device`` may use the kernel. Warns if it fails or gives other results."""
    if device.type != "cuda" or not torch.cuda.is_available():
        return False
    try:
        fault = kernel_fault(device)
    except Exception as error:  # Its arguments differ between versions of torch.
        fault = f"failed with {error!r}"
    if fault:
        log.warning(
            f"data.packing: on {device}, torch's variable-length attention {fault}. Attention runs on one "
            "example at a time instead, which is slower."
        )
    return not fault


def kernel_fault(device: torch.device) -> str | None:
    """Returns what is wrong with the kernel's results or gradients on random tensors, if anything."""
    with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
        generator, tokens = torch.Generator().manual_seed(0), sum(_LENGTHS)
        query, key, value, gradient = (
            torch.randn(shape, generator=generator).bfloat16().float().to(device)
            for shape in ((1, 4, tokens, 64), (1, 2, tokens, 64), (1, 2, tokens, 64), (1, tokens, 4, 64))
        )
        inputs = [tensor.requires_grad_() for tensor in (query, key, value)]
        gradients_of = partial(torch.autograd.grad, inputs=inputs, grad_outputs=gradient)
        offsets = torch.tensor((0, *_LENGTHS), device=device).cumsum(0).int()
        positions = torch.cat([torch.arange(length, device=device) for length in _LENGTHS])
        packing = Packing(_LENGTHS, offsets, positions[None], use_kernel=True)
        for window in (None, _WINDOW):
            found = flash_attention(
                query.bfloat16(), key.bfloat16(), value.bfloat16(), packing, _SCALE, window
            )
            if found is None:
                return "is not available"
            expected = _masked_attention(query, key, value, positions, window or tokens)
            results = ((result, *gradients_of(result)) for result in (found.float(), expected))
            for one, other in zip(*results, strict=True):
                if not (one - other).abs().max() <= _TOLERANCE * other.abs().max():
                    return "differs from attention on each example alone"
    return None


def _masked_attention(query: Tensor, key: Tensor, value: Tensor, positions: Tensor, window: int) -> Tensor:
    index = torch.arange(len(positions), device=positions.device)
    distance = index[:, None] - index
    mask = (distance >= 0) & (distance <= positions[:, None]) & (distance < window)
    mixed = functional.scaled_dot_product_attention(query, key, value, mask, scale=_SCALE, enable_gqa=True)
    return mixed.transpose(1, 2)
