"""Lets a layer change its input in place, as one that starts with ``ReLU(inplace=True)`` does.

``fully_shard`` passes a layer's inputs through an autograd function, to learn when the layer's backward pass
is over, and autograd forbids in-place changes to what that function returns.
"""

from typing import Any

import torch
from torch import Tensor

from trainer.blocks.sharding import torch_internals
from trainer.chain import Refused


class _Alias(torch.autograd.Function):
    """Returns the same memory as a tensor that autograd does not treat as a view."""

    generate_vmap_rule = True

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.data

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return grad


class WritableInputs:
    """The tensor arguments of one call of a layer."""

    def __init__(self) -> None:
        self.pairs: list[tuple[Tensor, Tensor]] = []

    def alias(self, given: Any, passed: Any) -> Any:
        """Returns the layer's argument. The caller gave ``given``, and ``fully_shard`` made it ``passed``."""
        if type(given) is not Tensor or passed is given or given.is_leaf or torch_internals.is_in_transform():
            return passed
        alias = _Alias.apply(passed)
        self.pairs.append((given, alias))
        return alias

    def pass_changes_back(self) -> None:
        """Adds in-place changes to the autograd history of the caller's tensors, which have the values."""
        for given, alias in self.pairs:
            if not torch_internals.version(alias):
                continue
            if sum(other is given for other, _ in self.pairs) > 1:
                raise Refused(
                    "A sharded layer got one tensor as two arguments and changed it in place, which would "
                    "make its gradients wrong. Pass a clone, or do not work in place."
                )
            given.copy_(alias)
