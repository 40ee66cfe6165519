import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._layerwise import LayerwiseOptimizer
from trainer.blocks.lamb import Lamb
from trainer.chain.optimizers import Group
from trainer.chain.shards import local


class LambOptimizer(LayerwiseOptimizer):
    """You et al. 2020, arXiv:1904.00962, with bias correction.

    r = m̂ / (√v̂ + ε) + λw, then w ← w − lr·ρ·r, where ρ = ‖w‖/‖r‖ if both are positive and 1 otherwise.
    """

    def __init__(self, base: Optimizer, settings: Lamb, excluded: set[Tensor]) -> None:
        super().__init__(base, settings.weight_decay, excluded, settings.always_adapt)
        # Moments that were loaded into Adam mean the same here.
        self.state.update(base.state)
        self.use_fused = hasattr(torch, "_fused_adamw_")

    def _update(
        self, group: Group, params: list[Tensor], grads: list[Tensor], decay: float, adapt: bool
    ) -> None:
        states = [self.state[param] for param in params]
        for param, state in zip(params, states, strict=True):
            if not state:
                state["step"] = torch.zeros((), dtype=torch.float32, device=param.device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
            elif state["step"].device != param.device:
                state["step"] = state["step"].to(param.device)
        steps, means, squares = (
            [local(state[key]) for state in states] for key in ("step", "exp_avg", "exp_avg_sq")
        )
        wholes, params = params, [local(param) for param in params]
        if params[0].is_complex():
            # As in Adam, the two parts have a moment each.
            params, grads, means, squares = (
                [torch.view_as_real(tensor.resolve_conj()) for tensor in tensors]
                for tensors in (params, grads, means, squares)
            )
        torch._foreach_add_(steps, 1)
        direction = _fused_direction if self.use_fused and _fusable(params, grads, means) else _direction
        directions = direction(group, params, grads, means, squares, steps, decay)
        rate = float(group["lr"])
        if not adapt:
            torch._foreach_add_(params, directions, alpha=-rate)
            return
        weight_norms, direction_norms = self.norm_pairs(wholes, params, directions)
        ratios = torch.where((weight_norms > 0) & (direction_norms > 0), weight_norms / direction_norms, 1.0)
        torch._foreach_addcmul_(params, directions, ratios.unbind(), value=-rate)
        self.trust_ratios.append(ratios)


def _fusable(params: list[Tensor], grads: list[Tensor], means: list[Tensor]) -> bool:
    """The kernel walks raw memory, so the tensors must be laid out alike."""
    return (
        params[0].device.type in ("cpu", "cuda")
        and params[0].dtype in (torch.float32, torch.float64)
        and all(
            (p.is_contiguous() and g.is_contiguous() and m.is_contiguous())
            or p.stride() == g.stride() == m.stride()
            for p, g, m in zip(params, grads, means, strict=True)
        )
    )


def _fused_direction(
    group: Group,
    params: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    decay: float,
) -> list[Tensor]:
    """AdamW's kernel, on a copy of w with a rate of −1 and a decay of λ−1, leaves r there in one pass."""
    directions = [torch.empty_like(param) for param in params]
    torch._foreach_copy_(directions, params)
    beta1, beta2 = map(float, group["betas"])
    torch._fused_adamw_(
        directions, grads, means, squares, [], steps,
        lr=-1.0, beta1=beta1, beta2=beta2, weight_decay=decay - 1.0, eps=group["eps"],
        amsgrad=False, maximize=False,
    )  # fmt: skip
    return directions


def _direction(
    group: Group,
    params: list[Tensor],
    grads: list[Tensor],
    means: list[Tensor],
    squares: list[Tensor],
    steps: list[Tensor],
    decay: float,
) -> list[Tensor]:
    beta1, beta2 = map(float, group["betas"])
    torch._foreach_lerp_(means, grads, 1 - beta1)
    torch._foreach_mul_(squares, beta2)
    torch._foreach_addcmul_(squares, grads, grads, value=1 - beta2)
    counts, dtype = torch.stack(steps).double(), torch.promote_types(params[0].dtype, torch.float32)
    roots = torch._foreach_div(squares, (1 - beta2**counts).to(dtype).unbind())
    torch._foreach_sqrt_(roots)
    torch._foreach_add_(roots, group["eps"])
    directions = list(torch._foreach_div(means, (1 - beta1**counts).to(dtype).unbind()))
    torch._foreach_div_(directions, roots)
    if decay:
        torch._foreach_add_(directions, params, alpha=decay)
    return directions
