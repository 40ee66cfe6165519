"""Puts Muon's optimizer in place, and tells it which ranks share the work."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer

from trainer.blocks.amp.runtime import is_native
from trainer.blocks.muon import Muon
from trainer.blocks.muon.optimizer import MuonOptimizer
from trainer.blocks.muon.selection import hidden_matrices
from trainer.blocks.muon.team import Team
from trainer.chain import Runtime, Site
from trainer.chain.costs import Costs
from trainer.chain.distributed.stages import PIPELINE


def _iteration_dtype(settings: Muon, device: torch.device) -> torch.dtype:
    """Emulated bf16 is many times slower than fp32."""
    if settings.dtype != "auto":
        return torch.bfloat16 if settings.dtype == "bf16" else torch.float32
    is_known = device.type != "cpu" or torch.backends.cpu.get_cpu_capability().startswith("AVX")
    return torch.bfloat16 if is_known and is_native("bf16", device) else torch.float32


def _summary(count: int, settings: Muon) -> str:
    return f"orthogonalizes the updates of {count} tensors, with lr_scale {settings.lr_scale:g}"


class MuonRuntime(Runtime):
    """The runtime of ``muon``. All of its state is the optimizer's."""

    def __init__(self, settings: Muon, site: Site) -> None:
        self.settings, self.site = settings, site
        self.shapes = hidden_matrices(site.module, settings)
        self.dtype = _iteration_dtype(settings, site.device)

    def replace_optimizer(self, optimizer: Optimizer) -> Optimizer:
        matrices = {self.site.weights[name]: shape for name, shape in self.shapes.items()}
        replacement = MuonOptimizer(optimizer, self.settings, matrices, self.dtype)
        replacement.kernels = self.site.kernels
        return replacement

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        site, layout = self.site, self.site.layout
        left_out = {PIPELINE, *layout.apart}
        if layout.owners:
            # Within a group that shards the optimizer's state, only a tensor's owner steps it.
            left_out.add("dp_shard" if site.mesh.shape["dp_shard"] > 1 else "dp_replicate")
        ranks = site.mesh[tuple(axis for axis in site.mesh.shape if axis not in left_out)]
        if ranks.size == 1 and not layout.staged:
            return
        per_rank = set(getattr(site.module, "_ddp_params_and_buffers_to_ignore", ()))
        for optimizer in optimizers:
            assert isinstance(optimizer, MuonOptimizer)
            # Rounding may depend on the batch, and the weights that every stage of a pipeline holds must
            # stay equal. So those have a team of their own.
            optimizer.teams += [Team(ranks, self.settings.ns_steps), Team(ranks, self.settings.ns_steps)]
            optimizer.team_of = {
                site.weights[name]: 2 if name in layout.staged else 1
                for name in self.shapes
                if name not in per_rank
            }

    def describe(self) -> str:
        count = sum(self.site.weights[name].requires_grad for name in self.shapes)
        return f"{_summary(count, self.settings)}, in {'bf16' if self.dtype == torch.bfloat16 else 'fp32'}"


def forecast(settings: Muon, costs: Costs, module: nn.Module) -> str:
    """A matrix has one state in place of Adam's two, and its update is sent to the other ranks."""
    trained = {name: param for name, param in module.named_parameters() if param.requires_grad}
    matrices = {name: trained[name] for name in hidden_matrices(module, settings) if name in trained}
    saved = sum(param.nbytes for param in matrices.values())
    if costs.saved_optimizer_state:
        costs.optimizer_state *= 1 - saved / costs.saved_optimizer_state
        costs.saved_optimizer_state -= saved
    bf16_on_gpu = costs.on_gpu and settings.dtype == "auto"
    size = 2 if bf16_on_gpu else _iteration_dtype(settings, torch.device("cpu")).itemsize
    costs.at_end.append(partial(_add_traffic, costs, {n: size * p.numel() for n, p in matrices.items()}))
    return _summary(len(matrices), settings)


def _add_traffic(costs: Costs, sizes: dict[str, int]) -> None:
    """Adds the mean over the ranks of the shards that go to a matrix's owner, and of those that come back."""
    shards_state_only = "dp_shard" in costs.sent_by_axis and costs.shards == 1
    replicas = 1 if shards_state_only else costs.partners // costs.shards
    for name, size in sizes.items():
        if share := costs.held.get(name, 1.0):
            parts = costs.shards / share
            ranks = parts * replicas
            costs.sent_per_step += size / parts * (parts - 1 + ranks - 1) / ranks
