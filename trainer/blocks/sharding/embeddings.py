"""Embeddings with ``max_norm``, which renormalize the rows that they look up, in place."""

from typing import Any

import torch
from torch import Tensor, nn

from trainer.chain import Site
from trainer.chain.distributed import dtensor


class MaxNorms:
    """Renormalizes this rank's rows that other ranks looked up, as their unsharded tables are discarded."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self.used: dict[str, Tensor] = {}
        """For each table, the rows that this rank has looked up since the last update."""
        self.tables: dict[str, nn.Embedding | nn.EmbeddingBag] = {}
        for name, table in site.module.named_modules():
            if not isinstance(table, nn.Embedding | nn.EmbeddingBag) or table.max_norm is None:
                continue
            if "weight" in dict(table.named_parameters(recurse=False)) and not table.weight.is_meta:
                self.tables[name] = table
                self.used[name] = torch.zeros(len(table.weight), dtype=torch.int32, device=site.device)
                table.register_forward_pre_hook(_RecordRows(self.used[name]), with_kwargs=True)

    def apply(self) -> None:
        """Renormalizes the rows that any rank has used since the last update. All ranks call it."""
        for name, table in self.tables.items():
            used = self.site.ranks.all_reduce_(self.used[name])
            rows = used[dtensor.shard_slices(table.weight)[0]].nonzero().view(-1)
            assert table.max_norm is not None
            torch.embedding_renorm_(
                dtensor.local(table.weight).detach(), rows, table.max_norm, table.norm_type
            )
            used.zero_()

    def pending(self) -> dict[str, Tensor]:
        """Returns ``used`` for a checkpoint. It is empty after an update, and so suits any other layout."""
        return {name: used for name, used in self.used.items() if used.any()}

    def load(self, used: dict[str, Tensor]) -> None:
        """Restores ``used`` from a checkpoint."""
        for name in used.keys() & self.used.keys():
            self.used[name].copy_(used[name])


class _RecordRows:
    """A forward pre-hook that sets ``used`` to 1 for the rows that an embedding looks up."""

    def __init__(self, used: Tensor) -> None:
        self.used = used

    @torch.compiler.disable
    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        indices = args[0] if args else kwargs["input"]
        self.used.index_fill_(0, indices.reshape(-1).long(), 1)
