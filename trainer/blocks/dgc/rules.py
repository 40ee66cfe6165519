"""DGC's update rules: what a rank adds to its residuals on each step, for each optimizer."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.layerwise import TensorOptions, lamb_trust_ratios
from trainer.blocks._common.stacks import laid_out_alike
from trainer.blocks.dgc.tables import Batch, Memory
from trainer.chain.distributed.dtensor import CountsTraffic, local, local_parts, whole_norms
from trainer.chain.optimizers import Group, l1_of


def new_memory(param: Tensor, optimizer: Optimizer, group: Group) -> Memory:
    """Returns a tensor's initial DGC state. It takes over the optimizer's state from uncompressed updates."""
    dense = optimizer.state.pop(param, {})
    dtype = torch.promote_types(param.dtype, torch.float32)
    part = local(param)

    def inherited(key: str) -> Tensor:
        if dense.get(key) is None:
            return part.new_zeros(part.numel(), dtype=dtype)
        return local(dense[key]).to_dense().to(part.device, dtype).reshape(-1)

    memory: Memory = {"residual": part.new_zeros(part.numel(), dtype=dtype)}
    if "betas" in optimizer.defaults:
        memory.update(second_moment=inherited("exp_avg_sq"), step=int(dense.get("step", 0)))
    else:
        memory.update(velocity=inherited("momentum_buffer"))
    return memory


def accumulate(
    batch: Batch, optimizer: Optimizer, group: Group, options: TensorOptions, ranks: CountsTraffic
) -> None:
    """Adds this step to the residuals, and uses up the gradients.

    The arithmetic runs on lists of tensors, not on the tables: a CPU kernel may round the last few values
    of a tensor differently, so a tensor's bits would depend on its position in the table.
    """
    dtype = batch.matrices["residual"].dtype
    grads = [_take_gradient(param, dtype, optimizer, group) for param in batch.params]
    if options.decay and not options.decoupled:
        torch._foreach_add_(grads, [local(param).contiguous() for param in batch.params], alpha=options.decay)
    if "velocity" in batch.tensors:
        _momentum(batch, grads, group)
    else:
        _preconditioned(batch, grads, group, options.adapt, ranks)


def _take_gradient(param: Tensor, dtype: torch.dtype, optimizer: Optimizer, group: Group) -> Tensor:
    """Removes the gradient from ``param``, so that the optimizer skips it, and returns it dense."""
    grad = param.grad
    param.grad = None
    if grad is None:
        # Another rank used the tensor. The chain adds L1 only to gradients that exist.
        return local(param).sign().contiguous().to(dtype).mul_(l1_of(optimizer, group))
    return local(grad).to_dense().contiguous().to(dtype)


def _momentum(batch: Batch, grads: list[Tensor], group: Group) -> None:
    """The paper's momentum correction. u ← μu + g, v ← v + u; Nesterov: u ← μ(u + g), v ← v + u + g."""
    residuals, velocities = list(batch.tensors["residual"]), list(batch.tensors["velocity"])
    momentum = float(group["momentum"])
    if group["nesterov"]:
        torch._foreach_add_(velocities, grads)
        torch._foreach_mul_(velocities, momentum)
        torch._foreach_add_(residuals, velocities)
        torch._foreach_add_(residuals, grads)
    elif momentum and laid_out_alike(velocities, grads):
        # SGD's kernel at a learning rate of −1 does both in one pass.
        torch._fused_sgd_(
            residuals, grads, velocities, lr=-1.0, momentum=momentum, nesterov=False,
            weight_decay=0.0, dampening=0.0, maximize=False, is_first_step=False,
        )  # fmt: skip
    else:
        torch._foreach_add_(grads, velocities, alpha=momentum)
        torch._foreach_copy_(velocities, grads)
        torch._foreach_add_(residuals, velocities)


def _preconditioned(
    batch: Batch, grads: list[Tensor], group: Group, adapt: bool, ranks: CountsTraffic
) -> None:
    """s ← β₂s + (1−β₂)g²; r = g / (√ŝ + ε); v ← v + r.

    There is no first moment, because values accumulate in the residual v until they are sent.
    LAMB scales r by ‖w‖ / (c‖r‖), where c = √((1−β₁)/(1+β₁)) is how much a first moment shrinks noise.
    """
    residuals, second_moments = list(batch.tensors["residual"]), list(batch.tensors["second_moment"])
    beta1, beta2 = map(float, group["betas"])
    for memory in batch.memories:
        memory["step"] += 1
    root_correction = math.sqrt(1 - beta2 ** batch.memories[0]["step"])
    torch._foreach_mul_(second_moments, beta2)
    torch._foreach_addcmul_(second_moments, grads, grads, value=1 - beta2)
    denominators = torch._foreach_sqrt(second_moments)
    torch._foreach_add_(denominators, group["eps"] * root_correction)
    # The gradients become r / root_correction, which saves a pass.
    torch._foreach_div_(grads, denominators)
    if not adapt:
        torch._foreach_add_(residuals, grads, alpha=root_correction)
        return
    dtype = grads[0].dtype
    noise_factor = math.sqrt((1 - beta1) / (1 + beta1))
    norms = torch.stack([_norms(local_parts(batch.params), dtype), _norms(grads, dtype)])
    weight_norms, update_norms = whole_norms(norms, batch.params, ranks)
    factors = lamb_trust_ratios(weight_norms, noise_factor * update_norms, default=root_correction)
    torch._foreach_addcmul_(residuals, grads, factors.unbind())


def _norms(tensors: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.stack(torch._foreach_norm(list(tensors), 2, dtype=dtype))
