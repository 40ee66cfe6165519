"""Gradient clipping."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import reduce
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from trainer.blocks._common.tensors import as_real
from trainer.chain import Block, Phase, Runtime, Site, Step
from trainer.chain.block import Real
from trainer.chain.distributed.dtensor import whole_norms
from trainer.chain.kernels import coefficients, sum_of_squares
from trainer.chain.lazy import torch
from trainer.chain.optimizers import dense_values
from trainer.chain.site import all_norms

if TYPE_CHECKING:
    from torch import Tensor


class Clip(Block):
    """Gradient clipping: by the global norm, by each tensor's norm, or by value.

    By norm, g ← g·c / max(c, ‖g‖), with no epsilon. Gradients that another block compresses are clipped
    on each of the N ranks beforehand, to c·√N: the mean of N independent ones then has about norm c.

    Reference: Pascanu, Mikolov and Bengio 2013, arXiv:1211.5063.
    """

    claims = (Phase.GRADIENT,)

    by: Literal["global_norm", "norm", "value"] = "global_norm"
    """What is limited: the L2 norm of all gradients together, that of each tensor, or each value."""
    max: Real = Field(default=1.0, gt=0)
    """The limit."""

    def start(self, site: Site) -> Runtime:
        return _Clipping(self, site)


class _Clipping(Runtime):
    """Clips the gradients, and logs their global norm before clipping."""

    def __init__(self, settings: Clip, site: Site) -> None:
        self.settings = settings
        self.site, self.ranks = site, site.ranks
        self.norms: list[Tensor] = []
        self.clipped_locally = False
        """Whether the latest call had ``step.local``, so that the next one belongs to the same step."""

    def transform(self, step: Step) -> None:
        by, limit = self.settings.by, self.settings.max
        params = list(step.params.values())
        if step.local and by == "global_norm":
            params = [param for group in step.optimizer.param_groups for param in group["params"]]
        if not self.clipped_locally:
            self.norms = []
        params = [param for param in params if param.grad is not None and param.numel()]
        grads = [as_real(grad) for grad in dense_values(params)]
        norms = torch.zeros(0, device=self.site.device)
        if grads:
            norms = whole_norms(self._norms(grads), params, self.ranks)
        of_all_stages = all_norms(self.site, params, norms)
        # The local call has already measured every tensor for the global norm.
        if len(of_all_stages) and not (self.clipped_locally and by == "global_norm"):
            self.norms.append(of_all_stages)
        if grads:
            norm_limit = limit * math.sqrt(self.ranks.size) if step.local else limit
            self._clip(grads, of_all_stages if by == "global_norm" else norms, norm_limit)
        self.clipped_locally = step.local

    def _norms(self, grads: list[Tensor]) -> Tensor:
        kernels = self.site.kernels
        dtype = reduce(torch.promote_types, {grad.dtype for grad in grads}, torch.float32)
        norms = {
            place: kernels.run(sum_of_squares, [grad]).sqrt().to(dtype)
            for place, grad in enumerate(grads)
            if kernels.takes(grad)
        }
        if others := {place: grad for place, grad in enumerate(grads) if place not in norms}:
            norms.update(zip(others, torch._foreach_norm(list(others.values()), 2, dtype=dtype), strict=True))
        return torch.stack([norms[place] for place in range(len(grads))])

    def _clip(self, grads: list[Tensor], norms: Tensor, norm_limit: float) -> None:
        # Scaling is one multi-tensor pass, which a compiler cannot improve on.
        if self.settings.by == "value":
            kernels, limit = self.site.kernels, self.settings.max
            for grad in filter(kernels.takes, grads):
                kernels.run(_clamp, [grad], coefficients(grad, limit))
            if others := [grad for grad in grads if not kernels.takes(grad)]:
                torch._foreach_clamp_min_(others, -limit)
                torch._foreach_clamp_max_(others, limit)
        elif self.settings.by == "norm":
            torch._foreach_mul_(grads, _clip_factor(norms, norm_limit).unbind())
        else:
            torch._foreach_mul_(grads, _clip_factor(torch.linalg.vector_norm(norms), norm_limit))

    def describe(self) -> str:
        return f"by {self.settings.by}, to {self.settings.max:g}"

    def metrics(self) -> Mapping[str, float | Tensor]:
        return {"grad_norm": torch.linalg.vector_norm(torch.cat(self.norms))} if self.norms else {}


def _clamp(grad: Tensor, limit: Tensor) -> None:
    grad.copy_(grad.clamp(-limit, limit))


def _clip_factor(norm: Tensor, limit: float) -> Tensor:
    # A true division is exactly 1 below the limit, which `limit / tensor` (a reciprocal) is not.
    return torch.full_like(norm, limit).div_(norm.clamp_min(limit))
