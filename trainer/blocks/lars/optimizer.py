"""The LARS optimizer."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.layerwise import Chunk, LayerwiseOptimizer
from trainer.blocks._common.stacks import Stacks, is_stacked, laid_out_alike, norms
from trainer.blocks.lars import Lars
from trainer.chain.distributed.dtensor import local_parts
from trainer.chain.kernels import coefficients, sum_of_squares, widened
from trainer.chain.optimizers import Group


class LarsOptimizer(LayerwiseOptimizer):
    """LARS (You, Gitman and Ginsburg 2017, arXiv:1708.03888).

    ρ = coeff·‖w‖ / (‖g‖ + λ‖w‖ + ε) if both norms are positive and 1 otherwise; d = lr·ρ·(g + λw);
    u ← μu + d; w ← w − u, or with Nesterov w ← w − (d + μu). The velocity includes the learning rate.
    """

    decoupled_decay = False

    def __init__(self, base: Optimizer, settings: Lars, excluded: set[Tensor]) -> None:
        super().__init__(base, settings.weight_decay, excluded, always_adapt=False)
        self.coeff, self.epsilon = settings.coeff, settings.epsilon

    def _update(self, group: Group, chunk: Chunk) -> None:
        states = [self.state[param] for param in chunk.params]
        for param, state in zip(chunk.params, states, strict=True):
            if not state:
                state["momentum_buffer"] = torch.zeros_like(param)
        velocities = local_parts([state["momentum_buffer"] for state in states])
        params = local_parts(chunk.params)
        if chunk.fused:
            self._compiled_update(group, chunk, params, velocities)
            return
        decay = chunk.decay
        lr = float(group["lr"])
        changes = chunk.copy_of_grads()
        # A copy of small weights serves both their norms and their decay.
        weights = None
        if is_stacked(chunk.params[0]) and (decay or chunk.adapt):
            weights = Stacks(params, chunk.counts)
        if chunk.adapt:
            own_norms = norms(params) if weights is None else weights.norms()
            ratios = self._ratios(chunk, own_norms, changes.norms())
        if decay and weights is not None:
            changes.add_(weights, decay)
        elif decay:
            torch._foreach_add_(changes.rows, params, alpha=decay)
        if chunk.adapt:
            changes.scale_(ratios * lr)
        else:
            torch._foreach_mul_(changes.tables, lr)
        _momentum_step(params, changes.rows, velocities, float(group["momentum"]), group["nesterov"])

    def _ratios(self, chunk: Chunk, weight_norms: Tensor, grad_norms: Tensor) -> Tensor:
        """Returns and records the trust ratios, given the norms of this rank's shards."""
        weight_norms, grad_norms = self.norm_pairs(chunk, weight_norms, grad_norms)
        ratios = self.coeff * weight_norms / (grad_norms + chunk.decay * weight_norms + self.epsilon)
        self.trust_ratios.append(torch.where((weight_norms > 0) & (grad_norms > 0), ratios, 1.0))
        return self.trust_ratios[-1]

    def _compiled_update(
        self, group: Group, chunk: Chunk, params: list[Tensor], velocities: list[Tensor]
    ) -> None:
        """One pass for the norms, and one for the step."""
        run, pairs = self.kernels.run, list(zip(params, chunk.grads(), strict=True))
        shared = coefficients(params[0], chunk.decay, float(group["momentum"]))
        if chunk.adapt:
            sums = [total for pair in pairs for total in run(_squared_norms, pair)]
            ratios = self._ratios(chunk, *torch.stack(sums).sqrt().view(-1, 2).T)
        else:
            ratios = shared.new_ones(len(params))
        formula = _nesterov_step if group["nesterov"] else _plain_step
        for pair, velocity, factor in zip(pairs, velocities, ratios * float(group["lr"]), strict=True):
            run(formula, [*pair, velocity], shared, factor)


def _squared_norms(w: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
    return sum_of_squares(w), sum_of_squares(g)


def _plain_step(w: Tensor, g: Tensor, u: Tensor, shared: Tensor, factor: Tensor) -> None:
    decay, momentum = shared.unbind()
    w.sub_(u.copy_(momentum * widened(u) + factor * (g + decay * widened(w))))


def _nesterov_step(w: Tensor, g: Tensor, u: Tensor, shared: Tensor, factor: Tensor) -> None:
    decay, momentum = shared.unbind()
    change = factor * (g + decay * widened(w))
    u.copy_(momentum * widened(u) + change)
    w.sub_(change + momentum * widened(u))


def _momentum_step(
    params: list[Tensor], changes: list[Tensor], velocities: list[Tensor], momentum: float, nesterov: bool
) -> None:
    # Without momentum SGD's kernel keeps no velocity, and a schedule may raise the momentum later.
    if momentum and laid_out_alike(changes, params, velocities):
        torch._fused_sgd_(
            params, changes, velocities, lr=1.0, momentum=momentum, nesterov=nesterov,
            weight_decay=0.0, dampening=0.0, maximize=False, is_first_step=False,
        )  # fmt: skip
        return
    torch._foreach_mul_(velocities, momentum)
    torch._foreach_add_(velocities, changes)
    if nesterov:
        torch._foreach_add_(changes, velocities, alpha=momentum)
    torch._foreach_sub_(params, changes if nesterov else velocities)
