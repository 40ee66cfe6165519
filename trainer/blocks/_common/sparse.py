"""Sparse gradients, for exchanges that stand between them and the optimizer."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.chain.optimizers import Group, rule_of


def usable(grad: Tensor, optimizer: Optimizer, group: Group) -> Tensor:
    """The gradient, sparse only where the optimizer needs that or gains from it."""
    if isinstance(optimizer, torch.optim.SparseAdam):
        return grad if grad.is_sparse else grad.to_sparse(1)
    by_rows = rule_of(optimizer) in ("sgd", "Adagrad")
    whole = any(group.get(option) for option in ("weight_decay", "momentum", "fused"))
    return grad.to_dense() if grad.is_sparse and (whole or not by_rows) else grad


def make_usable(optimizer: Optimizer) -> None:
    for group in optimizer.param_groups:
        for param in group["params"]:
            if param.grad is not None and (
                param.grad.is_sparse or isinstance(optimizer, torch.optim.SparseAdam)
            ):
                param.grad = usable(param.grad, optimizer, group)
