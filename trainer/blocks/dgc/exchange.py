"""DGC's step: one all-reduce for the small tensors, and one all-gather of indices and values."""

import socket
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.layerwise import tensor_options
from trainer.blocks._common.tensors import refuse_lazy
from trainer.blocks.dgc import Dgc, rules, sent_values, transport_bytes
from trainer.blocks.dgc.selection import top_k_indices
from trainer.blocks.dgc.tables import Batch, Memory, Table, for_saving, new_tables
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.distributed.dtensor import local, local_parts
from trainer.chain.optimizers import Group
from trainer.chain.runtime import State

_INT32_VALUES = 1 << 31


@dataclass
class _Update:
    """w ← w − learning_rate·(Σ values at their indices / N + decay·w), for parameters of one shape.

    ``indices`` and ``values`` have a row for each parameter. Without indices, ``values`` is that mean.
    """

    names: list[str]
    params: list[Tensor]
    learning_rate: float
    decay: float
    indices: Tensor | None
    values: Tensor


class SparseExchange(Runtime):
    """Synchronizes the gradients, and updates the large tensors itself, in place of the optimizer."""

    def __init__(self, settings: Dgc, site: Site) -> None:
        refuse_lazy(settings.name, site.weights.items())
        self.settings = settings
        self.site = site
        self.memories: dict[str, Memory] = {}
        self.tables: list[Table] = []
        self.updates: list[_Update] = []
        """What ``exchange`` has received, until ``before_update`` applies it."""
        self.sparsity = 0.0
        self.large = [
            name
            for name, weight in site.weights.items()
            if weight.numel() >= settings.min_numel and weight.is_floating_point() and not weight.is_meta
        ]
        """The names of the weights whose updates are compressed."""

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        for name in self.large:
            if local(self.site.weights[name]).numel() > _INT32_VALUES:
                raise Refused(f"dgc sends 32-bit indices, and {name} has more values. Split that parameter.")
        if optimizers and not any(self.site.weights[name].requires_grad for name in self.large):
            largest = max((w.numel() for w in self.site.weights.values() if w.requires_grad), default=0)
            self.site.say(
                f"dgc compresses nothing: the largest trainable tensor has {largest} values. "
                f"Lower {self.settings.key('min_numel')} from {self.settings.min_numel}."
            )
        if optimizers and self.site.device.type == "cuda" and self._on_one_node():
            self.site.say(
                "dgc is for slow links between nodes. On the GPUs of one node, choosing the values to send "
                "is likely to take longer than a plain all-reduce. Remove dgc, unless this run is a trial."
            )

    def _on_one_node(self) -> bool:
        return len(set(self.site.ranks.all_gather_object(socket.gethostname()))) == 1

    def compressed(self, step: Step) -> Sequence[str]:
        if self.settings.sparsity_at(step.index) is None:
            return ()
        return [name for name in self.large if name in step.params]

    def exchange(self, step: Step) -> None:
        large = {name: step.params[name] for name in self.compressed(step)}
        small = [param for name, param in step.params.items() if name not in large and not param.is_meta]
        used = self.site.ranks.average_gradients_(small, probed=list(large.values()))
        self.sparsity = self.settings.sparsity_at(step.index) or 0.0
        active = {name: param for (name, param), is_used in zip(large.items(), used, strict=True) if is_used}
        self.updates = self._select(active, step.optimizer)
        if self.site.ranks.size > 1:
            sparse: list[_Update] = []
            dense: list[_Update] = []
            for update in self.updates:
                sizes = update.params[0].numel(), update.values.shape[1], update.values.element_size()
                sparse_bytes, dense_bytes = transport_bytes(*sizes, self.site.ranks.size)
                if dense_bytes < sparse_bytes:
                    dense.append(update)
                else:
                    sparse.append(update)
            self._send_dense(dense, list(active))
            self._send_sparse(sparse)

    def _select(self, params: Mapping[str, Tensor], optimizer: Optimizer) -> list[_Update]:
        """Adds the gradients to the residuals, and takes out the values to send."""
        by_param = {param: group for group in optimizer.param_groups for param in group["params"]}
        groups = {name: by_param[param] for name, param in params.items()}
        self._add_tables(params, optimizer, groups)
        options_by_name = {name: tensor_options(params[name], optimizer, groups[name]) for name in params}
        keys: dict[str, Hashable] = {
            name: (
                id(groups[name]),
                options_by_name[name],
                self.memories[name].get("step"),
                param.is_contiguous(),
            )
            for name, param in params.items()
        }
        updates = []
        for table in self.tables:
            for batch in table.batches(keys.get):
                group = groups[batch.names[0]]
                options = options_by_name[batch.names[0]]
                rules.accumulate(batch, optimizer, group, options, self.site.ranks)
                decay = options.decay if options.decoupled else 0.0
                parts = local_parts(batch.params)
                if parts[0].numel():
                    updates.append(
                        _Update(batch.names, parts, float(group["lr"]), decay, *self._take_top_k(batch))
                    )
        return updates

    def _add_tables(
        self, params: Mapping[str, Tensor], optimizer: Optimizer, groups: Mapping[str, Group]
    ) -> None:
        """A tensor gets its row when it is first used, so one that stays frozen takes no memory."""
        in_tables = {name for table in self.tables for name in table.names}
        new = {name: param for name, param in params.items() if name not in in_tables}
        for name, param in new.items():
            if name not in self.memories:
                self.memories[name] = rules.new_memory(param, optimizer, groups[name])
        self.tables += new_tables(new, self.memories)

    def _take_top_k(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Removes the largest values from the residuals, and returns their indices and the values."""
        residuals = batch.matrices["residual"]
        indices = top_k_indices(residuals, sent_values(residuals.shape[1], self.sparsity))
        values = residuals.gather(1, indices)
        residuals.scatter_(1, indices, 0)
        if "velocity" in batch.matrices:
            # The paper's momentum factor masking.
            batch.matrices["velocity"].scatter_(1, indices, 0)
        return indices, values

    def _send_dense(self, updates: list[_Update], order: list[str]) -> None:
        """All-reduces the selected values as dense tensors, which sends less at a low sparsity."""
        rows: dict[str, Tensor] = {}
        for update in updates:
            assert update.indices is not None
            dense = update.values.new_zeros(len(update.params), update.params[0].numel())
            update.values = dense.scatter_(1, update.indices, update.values)
            update.indices = None
            rows.update(zip(update.names, dense.unbind(), strict=True))
        # An all-reduce's rounding depends on a value's position, so that must not depend on the tables.
        self.site.ranks.average_([rows[name] for name in order if name in rows])

    def _send_sparse(self, updates: list[_Update]) -> None:
        """Replaces each update's indices and values with those of all ranks."""
        if not updates:
            return
        counts = [update.values.numel() for update in updates]
        indices = torch.cat([update.indices.view(-1) for update in updates if update.indices is not None])
        values = torch.cat([update.values.view(-1) for update in updates])
        # Values travel as 32-bit words beside the indices, so that one collective carries both.
        gathered = self.site.ranks.all_gather(torch.cat([indices.int(), values.view(torch.int32)]))
        all_indices = gathered[:, : len(indices)].long().split(counts, dim=1)
        all_values = (
            gathered[:, len(indices) :].clone(memory_format=torch.contiguous_format).view(values.dtype)
        )
        for update, index, value in zip(updates, all_indices, all_values.split(counts, dim=1), strict=True):
            update.indices = _by_parameter(index, len(update.params))
            update.values = _by_parameter(value, len(update.params))

    def before_update(self, step: Step) -> None:
        for update in self.updates:
            if update.decay:
                torch._foreach_mul_(update.params, 1 - update.learning_rate * update.decay)
            if update.indices is None:
                _add_rows(update.params, update.values * -update.learning_rate)
            else:
                changes = update.values * (-update.learning_rate / self.site.ranks.size)
                _add_sparse_rows(update.params, update.indices, changes)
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
        return {name: for_saving(memory, self.site.weights[name]) for name, memory in self.memories.items()}

    def load_rank_state_dict(self, state: State) -> None:
        self.tables, device = [], self.site.device
        self.memories = {
            name: {k: v.to(device).reshape(-1) if isinstance(v, Tensor) else v for k, v in memory.items()}
            for name, memory in state.items()
            if name in self.site.weights
        }


def _by_parameter(by_rank: Tensor, params: int) -> Tensor:
    """Rearranges a row for each rank into a row for each parameter, which has the ranks in order."""
    return by_rank.view(len(by_rank), params, -1).transpose(0, 1).reshape(params, -1)


def _add_rows(params: list[Tensor], rows: Tensor) -> None:
    torch._foreach_add_(params, rows.view(len(params), *params[0].shape).unbind())


def _add_sparse_rows(params: list[Tensor], indices: Tensor, changes: Tensor) -> None:
    """Adds row i of ``changes`` to parameter i, at the flat positions in row i of ``indices``."""
    first = params[0]
    if not first.is_contiguous() or first.dtype != changes.dtype:
        _add_rows(params, _add_at(changes.new_zeros(len(params), first.numel()), indices, changes))
    elif first.is_cpu:
        for param, index, change in zip(params, indices.unbind(), changes.unbind(), strict=True):
            param.view(-1).index_add_(0, index, change)
    elif len(params) == 1:
        _add_at(first.view(1, -1), indices, changes)
    else:
        # Each sparse addition sorts its indices on a GPU. One sort and two copies replace a sort for each.
        table = torch.stack(params, out=first.new_empty(len(params), *first.shape))
        _add_at(table.view(len(params), -1), indices, changes)
        torch._foreach_copy_(params, table.unbind())


def _add_at(matrix: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """Adds ``values`` to ``matrix``. Repeated indices add in a fixed order, to keep the replicas equal."""
    starts = torch.arange(0, matrix.numel(), matrix.shape[1], device=matrix.device)
    indices = (columns + starts[:, None]).reshape(-1)
    if matrix.is_cpu:
        matrix.view(-1).index_add_(0, indices, values.reshape(-1))
    else:
        matrix.view(-1).index_put_((indices,), values.reshape(-1), accumulate=True)
    return matrix
