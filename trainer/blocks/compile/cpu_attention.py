"""Has inductor run the backward pass of short 16-bit attention in fp32 on a CPU.

torch's kernel makes five small matrix products for each head, and in 16 bits each has a large fixed cost.
"""

from typing import Any

import torch
from torch import Tensor

from trainer.blocks.compile.torch_internals import CPU_ATTENTION_BACKWARD, CustomGraphPass, get_hash_for_files

# Beyond this, the 16-bit products are large enough to win.
_MOST_TOKENS = 256


@torch.library.custom_op("chain_trainer::attention_backward", mutates_args=())
def _attention_backward(
    grad_out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    out: Tensor,
    logsumexp: Tensor,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    wide = [tensor.float() for tensor in (grad_out, query, key, value, out)]
    mask = None if attn_mask is None else attn_mask.float()
    grads = CPU_ATTENTION_BACKWARD(*wide, logsumexp, dropout_p, is_causal, attn_mask=mask, scale=scale)
    del wide
    return grads[0].to(query.dtype), grads[1].to(query.dtype), grads[2].to(query.dtype)


@_attention_backward.register_fake
def _results_like_torchs(*args: Any, **kwargs: Any) -> Any:
    options = dict(zip(("attn_mask", "scale"), args[8:], strict=False))
    return CPU_ATTENTION_BACKWARD(*args[:8], **options, **kwargs)


class AttentionBackwardInFp32(CustomGraphPass):
    """Replaces the operation in a backward graph. What the forward pass saves stays in 16 bits."""

    def __call__(self, graph: torch.fx.Graph) -> None:
        for node in graph.find_nodes(op="call_function", target=CPU_ATTENTION_BACKWARD):
            key = node.args[2].meta["val"]
            tokens = key.shape[-2]
            if key.dtype.itemsize == 2 and isinstance(tokens, int) and tokens <= _MOST_TOKENS:
                node.target = torch.ops.chain_trainer.attention_backward.default

    def uuid(self) -> Any:
        return get_hash_for_files((__file__,))
