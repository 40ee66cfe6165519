"""Converts gradients between sparse and dense for the optimizer, in blocks that replace DDP."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.chain.optimizers import Group, rule_of


def usable(grad: Tensor, optimizer: Optimizer, group: Group) -> Tensor:
    """Returns the gradient, sparse only where the optimizer needs that or gains from it."""
    if isinstance(optimizer, torch.optim.SparseAdam):
        return grad if grad.is_sparse else grad.to_sparse(1)
    accepts_sparse = rule_of(optimizer) in ("sgd", "Adagrad")
    updates_all_rows = any(group.get(option) for option in ("weight_decay", "momentum", "fused"))
    return grad.to_dense() if grad.is_sparse and (updates_all_rows or not accepts_sparse) else grad


def make_usable(optimizer: Optimizer) -> None:
    """Applies ``usable`` to the gradients of all of the optimizer's parameters."""
    needs_sparse = isinstance(optimizer, torch.optim.SparseAdam)
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is not None and (param.grad.is_sparse or needs_sparse):
                param.grad = usable(param.grad, optimizer, group)
