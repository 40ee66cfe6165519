"""Makes activation checkpointing correct for a layer whose last saved tensor is RReLU's noise.

torch stops a recomputation as soon as the last tensor has been saved for backward. RReLU saves its noise
tensor before it fills it, so stopping there would give backward uninitialized memory.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def triggered_recomputation() -> bool:
    """Whether the backward node that is asking for its saved tensors is RReLU's.

    Backward runs a device's nodes in reverse order of creation. So if RReLU was a layer's last operation to
    save a tensor, its node is the one that starts the layer's recomputation.
    """
    node = torch._C._current_autograd_node()
    return node is not None and node.name().startswith("RreluWithNoise")


def run_to_the_end(forward: Callable[[], object]) -> None:
    """Runs all of ``forward``, and only then passes the tensors that it saved to torch's checkpoint."""
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> Tensor:
        saved.append(tensor.detach())
        return saved[-1]

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    _SaveForBackward.apply(torch.empty(0, requires_grad=True), saved)


class _SaveForBackward(torch.autograd.Function):
    """Passes tensors to the active saved-tensor hooks, in order. It is never differentiated."""

    @staticmethod
    def forward(ctx: Any, requires_grad: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*tensors)
        return requires_grad.clone()
