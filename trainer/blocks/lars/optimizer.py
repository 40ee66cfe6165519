import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._layerwise import LayerwiseOptimizer
from trainer.blocks.lars import Lars
from trainer.chain.optimizers import Group
from trainer.chain.shards import local


class LarsOptimizer(LayerwiseOptimizer):
    """You, Gitman and Ginsburg 2017, arXiv:1708.03888.

    ρ = coeff·‖w‖ / (‖g‖ + λ‖w‖ + ε) if both norms are positive and 1 otherwise; d = lr·ρ·(g + λw);
    u ← μu + d; w ← w − u, or with Nesterov w ← w − (d + μu). The rate sits inside the velocity.
    """

    def __init__(self, base: Optimizer, settings: Lars, excluded: set[Tensor]) -> None:
        super().__init__(base, settings.weight_decay, excluded, always_adapt=False)
        self.coeff, self.epsilon = settings.coeff, settings.epsilon

    def _update(
        self, group: Group, params: list[Tensor], grads: list[Tensor], decay: float, adapt: bool
    ) -> None:
        for param in params:
            if not self.state[param]:
                self.state[param]["momentum_buffer"] = torch.zeros_like(param)
        velocities = [local(self.state[param]["momentum_buffer"]) for param in params]
        wholes, params = params, [local(param) for param in params]
        changes = torch._foreach_add(grads, params, alpha=decay)
        if adapt:
            weight_norms, grad_norms = self.norm_pairs(wholes, params, grads)
            ratios = self.coeff * weight_norms / (grad_norms + decay * weight_norms + self.epsilon)
            ratios = torch.where((weight_norms > 0) & (grad_norms > 0), ratios, 1.0)
            self.trust_ratios.append(ratios)
            torch._foreach_mul_(changes, (ratios * float(group["lr"])).unbind())
        else:
            torch._foreach_mul_(changes, float(group["lr"]))
        torch._foreach_mul_(velocities, group["momentum"])
        torch._foreach_add_(velocities, changes)
        if group["nesterov"]:
            torch._foreach_add_(changes, velocities, alpha=group["momentum"])
        torch._foreach_sub_(params, changes if group["nesterov"] else velocities)
