"""Causal attention over a packed row, in which no example attends to another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from .packing import Packing


# The lengths differ in every batch, and each set of them would be compiled anew.
@torch.compiler.disable
def causal_attention(query: Tensor, key: Tensor, value: Tensor, packing: Packing, dropout: float) -> Tensor:
    """Plain causal attention within each example, with the shapes of ``attend_within_examples``."""
    if not dropout and (mixed := flash_attention(query, key, value, packing, None, None)) is not None:
        return mixed

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        return mixed.transpose(1, 2)

    return attend_within_examples(query, key, value, packing, attend)


def attend_within_examples(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, attend: Callable[..., Tensor]
) -> Tensor:
    """Calls ``attend`` on each example's queries, keys and values.

    Those are of shape (1, heads, tokens, head size), and the results of shape (1, tokens, heads, head size).
    """
    parts = (tensor.split(list(packing.lengths), dim=2) for tensor in (query, key, value))
    return torch.cat([attend(*example) for example in zip(*parts, strict=True)], dim=1)


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, packing: Packing, scale: float | None, window: int | None
) -> Tensor | None:
    """Runs causal attention without dropout on all examples at once, in CUDA's variable-length kernel.

    Args:
        query: Of shape (1, heads, tokens, head size).
        key: Likewise. Several query heads may share one of its heads.
        value: Like ``key``.
        packing: The layout of the tokens.
        scale: The factor of the scores. None is one over the root of the head size.
        window: How many of the latest tokens each token sees, itself included. None is all.

    Returns:
        The result, of shape (1, tokens, heads, head size), or None if the kernel cannot take these tensors.
    """
    if not (packing.use_kernel and query.is_cuda) or query.shape[-1] % 8:
        return None
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    if dtype not in (torch.bfloat16, torch.float16):
        return None
    query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
    # torch 2.11's function needs as many key heads as query heads.
    if (groups := query.shape[1] // key.shape[1]) > 1:
        key, value = (x.unsqueeze(2).expand(-1, -1, groups, -1, -1).flatten(1, 2) for x in (key, value))
    cuda = torch.backends.cuda
    if not cuda.can_use_flash_attention(cuda.SDPAParams(query, key, value, None, 0.0, True, False)):
        return None
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = (tensor[0].transpose(0, 1).contiguous() for tensor in (query, key, value))
    offsets, longest = packing.offsets, max(packing.lengths)
    before = -1 if window is None or window >= longest else window - 1
    mixed: Any = varlen_attn(
        query, key, value, offsets, offsets, longest, longest, scale=scale, window_size=(before, 0)
    )
    return mixed[None]
