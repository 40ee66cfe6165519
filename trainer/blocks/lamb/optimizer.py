"""The LAMB optimizer."""

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.layerwise import Chunk, LayerwiseOptimizer, lamb_trust_ratios
from trainer.blocks._common.stacks import Stacks, is_stacked
from trainer.blocks._common.stacks import laid_out_alike as _fusable
from trainer.blocks.lamb import Lamb
from trainer.chain.distributed.dtensor import is_split, local_parts
from trainer.chain.kernels import coefficients, sum_of_squares, widened
from trainer.chain.optimizers import Group


class LambOptimizer(LayerwiseOptimizer):
    """LAMB (You et al. 2020, arXiv:1904.00962), with bias correction.

    r = m̂ / (√v̂ + ε) + λw, then w ← w − lr·ρ·r, where ρ = ‖w‖/‖r‖ if both are positive and 1 otherwise.
    """

    decoupled_decay = True

    def __init__(self, base: Optimizer, settings: Lamb, excluded: set[Tensor]) -> None:
        super().__init__(base, settings.weight_decay, excluded, settings.always_adapt)
        # Moments that were loaded into Adam mean the same here.
        self.state.update(base.state)

    def _update(self, group: Group, chunk: Chunk) -> None:
        states = [self.state[param] for param in chunk.params]
        device = chunk.params[0].device
        for param, state in zip(chunk.params, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
            elif state["step"].device != device:
                state["step"] = state["step"].to(device)
        steps, means, squares = (
            local_parts([state[key] for state in states]) for key in ("step", "exp_avg", "exp_avg_sq")
        )
        params, grads = local_parts(chunk.params), chunk.grads()
        if params[0].is_complex():
            # As in Adam, the real and the imaginary part have separate moments.
            params, grads, means, squares = (
                [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
                for tensors in (params, grads, means, squares)
            )
        if device.type == "cpu":
            # A Python number would be wrapped in a new tensor for each step counter.
            torch._foreach_add_(steps, torch.ones((), device=device), alpha=1.0)
        else:
            torch._foreach_add_(steps, 1)
        if chunk.fused:
            self._compiled_update(group, chunk, list(zip(params, grads, means, squares, strict=True)), steps)
            return
        lr = float(group["lr"])
        scratch = Stacks(params, chunk.counts)
        weight_norms = scratch.norms() if chunk.adapt else None
        fused = _fusable(scratch.rows, grads, means, squares)
        compute_direction = _fused_direction if fused else _direction
        compute_direction(group, scratch.rows, grads, means, squares, steps, chunk.decay)
        if weight_norms is None:
            torch._foreach_add_(params, scratch.rows, alpha=-lr)
            return
        ratios = lamb_trust_ratios(*self.norm_pairs(chunk, weight_norms, scratch.norms()))
        scratch.add_scaled_to(params, ratios * -lr, stacked=is_stacked(chunk.params[0]))
        self.trust_ratios.append(ratios)

    def _compiled_update(
        self, group: Group, chunk: Chunk, tensors: list[tuple[Tensor, ...]], steps: list[Tensor]
    ) -> None:
        """Steps large tensors with fused kernels, which make two passes over each."""
        beta1, beta2 = map(float, group["betas"])
        run, lr = self.kernels.run, float(group["lr"])
        shared = coefficients(tensors[0][0], 1 - beta1, beta2, 1 - beta2, group["eps"], chunk.decay, lr)
        counts = torch.stack(steps).double()
        corrections = torch.stack([(1 - beta1**counts).reciprocal(), (1 - beta2**counts).rsqrt()], dim=1)
        pairs = list(zip(tensors, corrections.to(shared.dtype), strict=True))
        if not chunk.adapt:
            ratios = shared.new_ones(len(tensors))
        elif any(map(is_split, chunk.params)):
            # The norms are all-reduced between the passes. Computing r twice saves keeping it for all shards.
            sums = [total for own, row in pairs for total in run(_norms, own, shared, row)]
            ratios = lamb_trust_ratios(*self.norm_pairs(chunk, *torch.stack(sums).sqrt().view(-1, 2).T))
            self.trust_ratios.append(ratios)
        else:
            self.trust_ratios.append(torch.stack([run(_whole_step, own, shared, row) for own, row in pairs]))
            return
        for (own, row), ratio in zip(pairs, ratios, strict=True):
            run(_step, own, shared, row, ratio)


def _moments_and_direction(
    w: Tensor, g: Tensor, m: Tensor, v: Tensor, shared: Tensor, corrections: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns the next m and v, and r."""
    mean_share, beta2, square_share, eps, decay, _ = shared.unbind()
    w, g, m, v = widened(w), widened(g), widened(m), widened(v)
    m = m + (g - m) * mean_share
    v = v * beta2 + g * g * square_share
    return m, v, m * corrections[0] / (v.sqrt() * corrections[1] + eps) + decay * w


def _norms(
    w: Tensor, g: Tensor, m: Tensor, v: Tensor, shared: Tensor, corrections: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns ‖w‖² and ‖r‖²."""
    return sum_of_squares(w), sum_of_squares(_moments_and_direction(w, g, m, v, shared, corrections)[2])


def _step(
    w: Tensor, g: Tensor, m: Tensor, v: Tensor, shared: Tensor, corrections: Tensor, ratio: Tensor
) -> None:
    mean, square, direction = _moments_and_direction(w, g, m, v, shared, corrections)
    w.sub_(direction * (shared[-1] * ratio))
    m.copy_(mean)
    v.copy_(square)


def _whole_step(w: Tensor, g: Tensor, m: Tensor, v: Tensor, shared: Tensor, corrections: Tensor) -> Tensor:
    """Steps a tensor that is not sharded, and returns its trust ratio. The second pass reads only w and r."""
    mean, square, direction = _moments_and_direction(w, g, m, v, shared, corrections)
    m.copy_(mean)
    v.copy_(square)
    ratio = lamb_trust_ratios(sum_of_squares(w).sqrt(), sum_of_squares(direction).sqrt())
    w.sub_(direction * (shared[-1] * ratio))
    return ratio


def _fused_direction(
    group: Group,
    copies: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    decay: float,
) -> None:
    """AdamW's kernel, on a copy of w with lr = −1 and a decay of λ−1, leaves r there in one pass."""
    beta1, beta2 = map(float, group["betas"])
    torch._fused_adamw_(
        copies, grads, means, squares, [], steps,
        lr=-1.0, beta1=beta1, beta2=beta2, weight_decay=decay - 1.0, eps=group["eps"],
        amsgrad=False, maximize=False,
    )  # fmt: skip


def _direction(
    group: Group,
    copies: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    decay: float,
) -> None:
    """Turns copies of w into r."""
    beta1, beta2 = map(float, group["betas"])
    torch._foreach_lerp_(means, grads, 1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, grads, grads, value=1 - beta2)
    counts = torch.stack(steps).double()
    dtype = torch.promote_types(copies[0].dtype, torch.float32)
    roots = torch._foreach_div(squares, (1 - beta2**counts).to(dtype).unbind())
    torch._foreach_sqrt_(roots)
    torch._foreach_add_(roots, group["eps"])
    directions = list(torch._foreach_div(means, (1 - beta1**counts).to(dtype).unbind()))
    torch._foreach_div_(directions, roots)
    if decay:
        torch._foreach_add_(directions, copies, alpha=decay)
    torch._foreach_copy_(copies, directions)
