"""What a rank adds to a tensor's residual on each step, under each update rule."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._stacks import laid_out_alike
from trainer.chain.optimizers import Group, l1_of

Memory = dict[str, Any]
"""One rank's state for one tensor: flat ``residual``, and ``velocity`` or ``second_moment`` and ``step``."""


def new_memory(param: Tensor, optimizer: Optimizer, group: Group) -> Memory:
    """Takes over the state that the optimizer built for this tensor while the exchange was dense."""
    dense = optimizer.state.pop(param, {})
    dtype = torch.promote_types(param.dtype, torch.float32)

    def carried(key: str) -> Tensor:
        if dense.get(key) is None:
            return param.new_zeros(param.numel(), dtype=dtype)
        return dense[key].to_dense().to(dtype).reshape(-1)

    memory: Memory = {"residual": param.new_zeros(param.numel(), dtype=dtype)}
    if "betas" in optimizer.defaults:
        memory.update(second_moment=carried("exp_avg_sq"), step=int(dense.get("step", 0)))
    else:
        memory.update(velocity=carried("momentum_buffer"))
    return memory


def accumulate(memory: Memory, param: Tensor, optimizer: Optimizer, group: Group) -> float:
    """Adds this step to the residual, using up the gradient. Returns the decay left to apply to w."""
    residual = memory["residual"]
    if param.grad is None:
        # Another rank used the tensor. The chain adds L1 only to gradients that exist.
        grad = param.sign().reshape(-1).to(residual).mul_(l1_of(optimizer, group))
    else:
        grad = param.grad.to_dense().reshape(-1).to(residual)
    decay, adapt, decoupled = group["weight_decay"], False, group.get("decoupled_weight_decay", False)
    if hasattr(optimizer, "treatment"):
        (decay, adapt), decoupled = optimizer.treatment(param, group), True
    if decay and not decoupled:
        grad.add_(param.reshape(-1), alpha=decay)
    if "velocity" in memory:
        _momentum(memory, grad, group)
    else:
        _preconditioned(memory, grad, group, param if adapt else None)
    return decay if decoupled else 0.0


def _momentum(memory: Memory, grad: Tensor, group: Group) -> None:
    """The paper's momentum correction. u ← μu + g, v ← v + u; Nesterov: u ← μ(u + g), v ← v + u + g."""
    velocity, momentum = memory["velocity"], group["momentum"]
    if group["nesterov"]:
        velocity.add_(grad).mul_(momentum)
        memory["residual"].add_(velocity).add_(grad)
    elif momentum and hasattr(torch, "_fused_sgd_") and laid_out_alike([velocity], [grad]):
        # SGD's kernel at a rate of −1 does both in one pass.
        torch._fused_sgd_(
            [memory["residual"]], [grad], [velocity], lr=-1.0, momentum=float(momentum), nesterov=False,
            weight_decay=0.0, dampening=0.0, maximize=False, is_first_step=False,
        )  # fmt: skip
    else:
        torch.add(grad, velocity, alpha=momentum, out=velocity)
        memory["residual"].add_(velocity)


def _preconditioned(memory: Memory, grad: Tensor, group: Group, adapt_to: Tensor | None) -> None:
    """s ← β₂s + (1−β₂)g²; r = g / (√ŝ + ε); v ← v + r. The wait in v stands in for the first moment.

    LAMB scales r by ‖w‖ / (c‖r‖), where c = √((1−β₁)/(1+β₁)) is how much a first moment shrinks noise.
    """
    beta1, beta2 = map(float, group["betas"])
    memory["step"] += 1
    root_correction = math.sqrt(1 - beta2 ** memory["step"])
    second = memory["second_moment"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    # r is root_correction times this, which saves a pass.
    direction = grad.div_(second.sqrt().add_(group["eps"] * root_correction))
    if adapt_to is None:
        memory["residual"].add_(direction, alpha=root_correction)
        return
    weight_norm = torch.linalg.vector_norm(adapt_to, dtype=direction.dtype)
    direction_norm = torch.linalg.vector_norm(direction)
    ratio = weight_norm / (math.sqrt((1 - beta1) / (1 + beta1)) * direction_norm)
    factor = torch.where((weight_norm > 0) & (direction_norm > 0), ratio, root_correction)
    memory["residual"].addcmul_(direction, factor)
