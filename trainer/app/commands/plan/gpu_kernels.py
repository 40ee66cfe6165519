"""Makes a pass that is traced on the CPU keep for backward what it would keep on a GPU.

The CPU's fused attention has no dropout, so torch falls back to a kernel that keeps the whole attention
matrix. CUDA's fused kernels keep one number for each query, with dropout or without. The stand-ins here
serve only to count memory and FLOPs: their values mean nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from trainer.blocks.recompute.planner import torch_internals

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_DROPOUT = torch.ops.aten.dropout.default
_LARGEST_FLASH_HEAD = 256


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """Replaces the operators themselves, so it reaches every caller, and layers that rerun in backward."""
    with torch_internals.cpu_operators_replaced({_ATTENTION: _attention, _DROPOUT: _dropout}):
        yield


def is_fused_on_gpu(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether CUDA's flash or memory-efficient kernel takes these, on an Ampere or a later GPU."""
    if any(part.ndim != 4 or part.stride(-1) != 1 or len(part) != len(query) for part in (query, key, value)):
        return False
    head, value_head = query.shape[-1], value.shape[-1]
    flash = (
        torch.backends.cuda.flash_sdp_enabled()
        and query.dtype in (torch.float16, torch.bfloat16)
        and mask is None
        and head == value_head <= _LARGEST_FLASH_HEAD
    )
    efficient = (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and query.dtype != torch.float64
        and query.shape[1] == key.shape[1] == value.shape[1]
        and all(size * query.element_size() % 16 == 0 for size in (head, value_head))
    )
    return flash or efficient


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    def run(backend: SDPBackend, *args: Tensor | float | None) -> Tensor:
        with sdpa_kernel(backend):
            output: Tensor = _ATTENTION.decompose(*args, is_causal, scale=scale, enable_gqa=enable_gqa)
        return output

    has_heads = enable_gqa or query.shape[:-2] == key.shape[:-2]
    if not (has_heads and query.numel() and key.numel() and is_fused_on_gpu(query, key, value, attn_mask)):
        return run(SDPBackend.MATH, query, key, value, attn_mask, dropout_p)
    # The CPU's fused kernel needs heads of one size, and a mask with four axes that takes no gradient.
    head = max(query.shape[-1], value.shape[-1])
    parts = [part if part.shape[-1] == head else _padded(part, head) for part in (query, key, value)]
    mask = None if attn_mask is None else attn_mask.detach()[(None,) * (4 - attn_mask.ndim)]
    output = run(SDPBackend.FLASH_ATTENTION, *parts, mask, 0.0)[..., : value.shape[-1]]
    if attn_mask is not None and attn_mask.requires_grad:
        # A learned bias, such as T5's, gets a gradient of the matrix's size for a moment.
        scores = attn_mask.expand(*query.shape[:-1], key.shape[-2]) * 0
        output = output + scores.sum(-1, keepdim=True).to(output.dtype)
    return output


def _padded(part: Tensor, head: int) -> Tensor:
    return functional.pad(part, (0, head - part.shape[-1]))


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    """A GPU keeps a mask of one byte for each value, where a CPU keeps noise of the input's type."""
    if train and 0 < p < 1 and tensor.numel():
        return torch.native_dropout(tensor, p, train)[0]
    output: Tensor = _DROPOUT.decompose(tensor, p, train)
    return output
