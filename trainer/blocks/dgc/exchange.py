"""DGC's step: one all-reduce for the small tensors, and one all-gather of indices and values."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._tensors import refuse_lazy
from trainer.blocks.dgc import Dgc, rules, sent_values, transport_bytes
from trainer.blocks.dgc.selection import top_k_indices
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.runtime import State

_INT32_VALUES = 1 << 31


@dataclass
class _Update:
    """w ← w − rate·(Σ values at their indices / N + decay·w). Without indices, ``values`` is that mean."""

    param: Tensor
    rate: float
    decay: float
    indices: Tensor | None
    values: Tensor


class SparseExchange(Runtime):
    def __init__(self, settings: Dgc, site: Site) -> None:
        refuse_lazy(settings.name, site.weights.items())
        self.settings, self.site = settings, site
        self.memories: dict[str, rules.Memory] = {}
        self.updates: list[_Update] = []
        self.sparsity = 0.0
        self.large = [
            name
            for name, weight in site.weights.items()
            if weight.numel() >= settings.min_numel and weight.is_floating_point()
        ]

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        for name in self.large:
            if self.site.weights[name].numel() > _INT32_VALUES:
                raise Refused(f"dgc sends 32-bit indices, and {name} has more values. Split that parameter.")
        if optimizers and not any(self.site.weights[name].requires_grad for name in self.large):
            largest = max((w.numel() for w in self.site.weights.values() if w.requires_grad), default=0)
            self.site.say(
                f"dgc compresses nothing: the largest trainable tensor has {largest} values. "
                f"Lower {self.settings.key('min_numel')} from {self.settings.min_numel}."
            )

    def compressed(self, step: Step) -> Sequence[str]:
        if self.settings.sparsity_at(step.index) is None:
            return ()
        return [name for name in self.large if name in step.params]

    def exchange(self, step: Step) -> None:
        large = {name: step.params[name] for name in self.compressed(step)}
        small = [param for name, param in step.params.items() if name not in large]
        used = self.site.ranks.average_gradients_(small, probed=list(large.values()))
        self.sparsity = self.settings.sparsity_at(step.index) or 0.0
        groups = {param: group for group in step.optimizer.param_groups for param in group["params"]}
        self.updates = []
        for (name, param), any_rank_used in zip(large.items(), used, strict=True):
            if not any_rank_used:
                continue
            group = groups[param]
            if name not in self.memories:
                self.memories[name] = rules.new_memory(param, step.optimizer, group)
            decay = rules.accumulate(self.memories[name], param, step.optimizer, group)
            # Without a gradient, the optimizer leaves the tensor to this block.
            param.grad = None
            self.updates.append(_Update(param, float(group["lr"]), decay, *self._take(self.memories[name])))
        if self.site.ranks.size > 1:
            sparse: list[_Update] = []
            dense: list[_Update] = []
            for update in self.updates:
                sizes = update.param.numel(), len(update.values), update.values.element_size()
                pairs, whole = transport_bytes(*sizes, self.site.ranks.size)
                (dense if whole < pairs else sparse).append(update)
            self._send_dense(dense)
            self._send_sparse(sparse)

    def _take(self, memory: rules.Memory) -> tuple[Tensor, Tensor]:
        residual = memory["residual"]
        indices = top_k_indices(residual, sent_values(residual.numel(), self.sparsity))
        values = residual.index_select(0, indices)
        residual.index_fill_(0, indices, 0)
        if "velocity" in memory:
            memory["velocity"].index_fill_(0, indices, 0)
        return indices, values

    def _send_dense(self, updates: list[_Update]) -> None:
        """Averages the ranks' selections as whole tensors, which are zero elsewhere."""
        for update in updates:
            assert update.indices is not None
            whole = update.values.new_zeros(update.param.numel())
            update.values, update.indices = whole.index_copy_(0, update.indices, update.values), None
        self.site.ranks.average_([update.values for update in updates])

    def _send_sparse(self, updates: list[_Update]) -> None:
        """Replaces each update's indices and values with those of all ranks."""
        if not updates:
            return
        counts = [len(update.values) for update in updates]
        indices = torch.cat([update.indices for update in updates if update.indices is not None]).int()
        values = torch.cat([update.values for update in updates])
        # Values travel as 32-bit words beside the indices, so that one collective carries both.
        words = values.view(torch.int32)
        gathered = self.site.ranks.gather(torch.cat([indices, words]))
        all_indices = gathered[:, : len(indices)].long().split(counts, dim=1)
        all_values = (
            gathered[:, len(indices) :].clone(memory_format=torch.contiguous_format).view(values.dtype)
        )
        for update, where, what in zip(updates, all_indices, all_values.split(counts, dim=1), strict=True):
            update.indices, update.values = where.reshape(-1), what.reshape(-1)

    def before_update(self, step: Step) -> None:
        for update in self.updates:
            param, changes = (
                update.param,
                update.values * (-update.rate / (1 if update.indices is None else self.site.ranks.size)),
            )
            if update.decay:
                param.mul_(1 - update.rate * update.decay)
            if update.indices is None:
                param.add_(changes.view(param.shape))
            elif param.is_contiguous() and param.dtype == changes.dtype:
                _add_at(param.view(-1), update.indices, changes)
            else:
                param.add_(
                    _add_at(changes.new_zeros(param.numel()), update.indices, changes).view(param.shape)
                )
        self.updates = []

    def describe(self) -> str:
        settings = self.settings
        start = f", from update {settings.rampup_begin_step}" if settings.rampup_begin_step else ""
        count = sum(self.site.weights[name].requires_grad for name in self.large)
        return f"sends the top {100 * (1 - settings.sparsity[-1]):.3g}% of {count} large tensors{start}"

    def metrics(self) -> Mapping[str, float | Tensor]:
        residuals = [memory["residual"] for memory in self.memories.values()]
        norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(residuals))) if residuals else 0.0
        return {"sparsity": self.sparsity, "residual_norm": norm}

    def rank_state_dict(self) -> State:
        return {name: dict(memory) for name, memory in self.memories.items()}

    def load_rank_state_dict(self, state: State) -> None:
        self.memories = {
            name: {k: v.to(self.site.device) if isinstance(v, Tensor) else v for k, v in memory.items()}
            for name, memory in state.items()
        }


def _add_at(flat: Tensor, indices: Tensor, values: Tensor) -> Tensor:
    """Adds repeated indices in a fixed order, or the ranks' weights would drift apart."""
    if flat.device.type == "cpu":
        return flat.index_add_(0, indices, values)
    return flat.index_put_((indices,), values, accumulate=True)
