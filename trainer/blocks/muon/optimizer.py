"""One optimizer that gives hidden matrices Muon's step, and all other tensors Adam's."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.adam import adam

from trainer.blocks.muon import Muon
from trainer.blocks.muon.selection import Matrices
from trainer.blocks.muon.team import Job, Team
from trainer.chain.distributed.dtensor import local_parts
from trainer.chain.distributed.group import Ranks
from trainer.chain.kernels import Kernels, coefficients, widened
from trainer.chain.optimizers import Group

# An orthogonal matrix's values have an RMS of 1 / √max(rows, columns), and AdamW's updates one of about 0.2.
_ADAMW_RMS = 0.2


class MuonOptimizer(Optimizer):
    """b ← μb + (1 − μ)g, then w ← (1 − lr·λ)w − lr·s·NewtonSchulz((1 − μ)g + μb).

    Args:
        base: The Adam or AdamW that it replaces. They share their parameter groups, so schedulers still work.
        settings: The block.
        matrices: The tensors that take Muon's step.
        dtype: The type of the iteration.
    """

    def __init__(
        self, base: Optimizer, settings: Muon, matrices: Mapping[Tensor, Matrices], dtype: torch.dtype
    ) -> None:
        super().__init__(base.param_groups, base.defaults)
        for hooks in ("_optimizer_step_pre_hooks", "_optimizer_step_post_hooks"):
            setattr(self, hooks, getattr(base, hooks))
        self.state.update({param: state for param, state in base.state.items() if param not in matrices})
        self.settings, self.matrices, self.dtype = settings, matrices, dtype
        self.kernels = Kernels()
        self.teams = [Team(Ranks(), settings.ns_steps)]
        self.team_of: dict[Tensor, int] = {}
        """An index into ``teams``. By default a matrix belongs to the first, which is this rank alone."""

    def __getstate__(self) -> dict[str, Any]:
        """A copy has no process groups and no compiler, and works alone."""
        own = {name: getattr(self, name) for name in ("settings", "matrices", "dtype")}
        return {**super().__getstate__(), **own, "teams": self.teams[:1], "team_of": {}, "kernels": Kernels()}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        groups: dict[Tensor, Group] = {}
        with torch.no_grad():
            for group in self.param_groups:
                params = [param for param in group["params"] if param.grad is not None]
                groups.update({param: group for param in params if param in self.matrices})
                self._adam(group, [param for param in params if param not in self.matrices])
            for number, team in enumerate(self.teams):
                params = [param for param in groups if self.team_of.get(param, 0) == number]
                for jobs in team.rounds(params, [self.matrices[param] for param in params]):
                    self._muon(team, jobs, [groups[job.param] for job in jobs])
        return loss

    def _adam(self, group: Group, params: list[Tensor]) -> None:
        if not params:
            return
        states = [self.state[param] for param in params]
        for param, state in zip(params, states, strict=True):
            if not state:
                device = param.device if group["fused"] or group["capturable"] else "cpu"
                state["step"] = torch.zeros((), dtype=torch.float32, device=device)
                state["exp_avg"], state["exp_avg_sq"] = torch.zeros_like(param), torch.zeros_like(param)
        means, squares, steps = (
            local_parts([state[key] for state in states]) for key in ("exp_avg", "exp_avg_sq", "step")
        )
        options = ("foreach", "capturable", "fused", "decoupled_weight_decay", "lr", "weight_decay", "eps")
        adam(
            local_parts(params), _gradients(params), means, squares, [], steps,
            has_complex=any(map(torch.is_complex, params)), amsgrad=False, maximize=False,
            beta1=group["betas"][0], beta2=group["betas"][1], **{key: group[key] for key in options},
        )  # fmt: skip

    def _muon(self, team: Team, jobs: list[Job], groups: list[Group]) -> None:
        settings, params = self.settings, [job.param for job in jobs]
        weights, directions = local_parts(params), []
        for param in params:
            if "momentum_buffer" not in self.state[param]:
                self.state[param] = {"momentum_buffer": torch.zeros_like(param)}
        buffers = local_parts([self.state[param]["momentum_buffer"] for param in params])
        for weight, grad, buffer, group in zip(weights, _gradients(params), buffers, groups, strict=True):
            if group["weight_decay"] and not group["decoupled_weight_decay"]:
                grad = grad.add(weight, alpha=group["weight_decay"])
            if self.kernels.takes(weight):
                directions.append(weight.new_empty(weight.shape, dtype=self.dtype))
                shares = coefficients(
                    buffer, 1 - settings.momentum, settings.momentum if settings.nesterov else 1
                )
                self.kernels.run(_momentum, [directions[-1], grad, buffer], shares)
                continue
            buffer.lerp_(grad, 1 - settings.momentum)
            direction = grad.lerp(buffer, settings.momentum) if settings.nesterov else buffer
            directions.append(direction.to(self.dtype, memory_format=torch.contiguous_format, copy=True))
        for job, weight, update, group in zip(
            jobs, weights, team.orthogonalize(jobs, directions), groups, strict=True
        ):
            lr = float(group["lr"])
            decay = group["weight_decay"] if group["decoupled_weight_decay"] else 0
            scale = settings.lr_scale * _ADAMW_RMS * math.sqrt(max(job.shape.rows, job.shape.columns))
            if self.kernels.takes(weight):
                self.kernels.run(
                    _decay_and_add, [weight, update], coefficients(weight, 1 - lr * decay, -lr * scale)
                )
                continue
            if decay:
                weight.mul_(1 - lr * decay)
            weight.add_(update, alpha=-lr * scale)


def _momentum(direction: Tensor, grad: Tensor, buffer: Tensor, shares: Tensor) -> None:
    grad = widened(grad)
    momentum = widened(buffer).lerp(grad, shares[0])
    direction.copy_(grad.lerp(momentum, shares[1]))
    buffer.copy_(momentum)


def _decay_and_add(weight: Tensor, update: Tensor, factors: Tensor) -> None:
    weight.copy_(widened(weight) * factors[0] + widened(update) * factors[1])


def _gradients(params: list[Any]) -> list[Tensor]:
    """Returns this rank's parts of the gradients, dense."""
    return local_parts([param.grad.to_dense() if param.grad.is_sparse else param.grad for param in params])
