"""Makes a pass that is traced on the CPU keep for backward what it would keep on a GPU.

The CPU's fused attention has no dropout, so torch falls back to a kernel that keeps the whole attention
matrix. CUDA's fused kernels keep one number for each query, with dropout or without. The replacements here
serve only to count memory and FLOPs: their values mean nothing.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

_ATTENTION = torch.ops.aten.scaled_dot_product_attention.default
_DROPOUT = torch.ops.aten.dropout.default
_MAX_FLASH_HEAD_DIM = 256


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """Within it, attention and dropout on CPU tensors save for backward what they would on a GPU.

    It replaces the ATen operators for the whole process, so it reaches every caller, and also layers that are
    recomputed in backward.
    """
    with torch.library._scoped_library("aten", "IMPL") as library:
        # This dispatch key lies below autocast, so the replacements get the dtypes that a kernel would.
        library.impl(_ATTENTION, _attention, "AutogradCPU")
        library.impl(_DROPOUT, _dropout, "AutogradCPU")
        yield


def is_fused_on_gpu(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> bool:
    """Whether CUDA's flash or memory-efficient kernel takes these, on an Ampere or a later GPU."""
    if any(part.ndim != 4 or part.stride(-1) != 1 or len(part) != len(query) for part in (query, key, value)):
        return False
    head_dim, value_head_dim = query.shape[-1], value.shape[-1]
    flash = (
        torch.backends.cuda.flash_sdp_enabled()
        and query.dtype in (torch.float16, torch.bfloat16)
        and mask is None
        and head_dim == value_head_dim <= _MAX_FLASH_HEAD_DIM
    )
    efficient = (
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and query.dtype != torch.float64
        and query.shape[1] == key.shape[1] == value.shape[1]
        and all(size * query.element_size() % 16 == 0 for size in (head_dim, value_head_dim))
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
    """Replaces ``scaled_dot_product_attention``: uses the CPU's fused kernel wherever CUDA has one."""

    def run(backend: SDPBackend, *args: Tensor | float | None) -> Tensor:
        with sdpa_kernel(backend):
            output: Tensor = _ATTENTION.decompose(*args, is_causal, scale=scale, enable_gqa=enable_gqa)
        return output

    heads_match = enable_gqa or query.shape[:-2] == key.shape[:-2]
    if not (heads_match and query.numel() and key.numel() and is_fused_on_gpu(query, key, value, attn_mask)):
        return run(SDPBackend.MATH, query, key, value, attn_mask, dropout_p)
    # The CPU's fused kernel needs heads of one size, and a mask with four axes that takes no gradient.
    head_dim = max(query.shape[-1], value.shape[-1])
    parts = [part if part.shape[-1] == head_dim else _padded(part, head_dim) for part in (query, key, value)]
    mask = None if attn_mask is None else attn_mask.detach()[(None,) * (4 - attn_mask.ndim)]
    output = run(SDPBackend.FLASH_ATTENTION, *parts, mask, 0.0)[..., : value.shape[-1]]
    if attn_mask is not None and attn_mask.requires_grad:
        # A learned bias, such as T5's, gets a gradient of the matrix's size for a moment.
        scores = attn_mask.expand(*query.shape[:-1], key.shape[-2]) * 0
        output = output + scores.sum(-1, keepdim=True).to(output.dtype)
    return output


def _padded(part: Tensor, head_dim: int) -> Tensor:
    return functional.pad(part, (0, head_dim - part.shape[-1]))


def _dropout(tensor: Tensor, p: float, train: bool) -> Tensor:
    """Replaces ``dropout``: a GPU saves a one-byte mask, where a CPU saves noise of the input's dtype."""
    if train and 0 < p < 1 and tensor.numel():
        return torch.native_dropout(tensor, p, train)[0]
    output: Tensor = _DROPOUT.decompose(tensor, p, train)
    return output
