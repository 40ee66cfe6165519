"""Fetching the rows of sparse embeddings as a batch looks them up."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from trainer.chain import Site


class Tables:
    """The sparse embeddings whose weights serve only for lookups, so that a worker pulls single rows.

    Args:
        site: Where the worker runs.
        fetch: Called with a weight's name and some row indices, and pulls those rows into the weight.
    """

    def __init__(self, site: Site, fetch: Callable[[str, Tensor], None]) -> None:
        self.fetch = fetch
        self.fetched: dict[str, Tensor] | None = None
        """During a step, each table's rows that are fetched. A second lookup must see the same values."""
        names = {weight: name for name, weight in site.weights.items()}
        uses: Counter[Tensor] = Counter(
            param for module in site.module.modules() for param in module.parameters(recurse=False)
        )
        self.hooks = {
            names[module.weight]: module.register_forward_pre_hook(
                _LookUp(self, names[module.weight]), with_kwargs=True
            )
            for module in site.module.modules()
            if isinstance(module, nn.Embedding | nn.EmbeddingBag)
            and type(module).forward in (nn.Embedding.forward, nn.EmbeddingBag.forward)
            and module.sparse
            and uses[module.weight] == 1
        }

    def look_up(self, name: str, indices: Tensor, rows: int) -> None:
        """Fetches those of ``indices`` that this step has not fetched yet. The table has ``rows`` rows."""
        if self.fetched is None:
            return
        wanted = (indices.values() if indices.is_nested else indices).unique().cpu().long()
        fetched = self.fetched.get(name, wanted[:0])
        # An index that is out of range is left for the embedding to report.
        new = wanted[~torch.isin(wanted, fetched) & (wanted >= 0) & (wanted < rows)]
        if len(new):
            self.fetched[name] = torch.cat([fetched, new])
            self.fetch(name, new)

    def drop(self, name: str) -> None:
        """Stops fetching rows of this table, so that it is pulled like any other weight."""
        self.hooks.pop(name).remove()


class _LookUp:
    """A forward pre-hook that fetches the rows that an embedding is about to read."""

    def __init__(self, tables: Tables | None, name: str) -> None:
        self.tables = tables
        self.name = name

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy of the model has no servers.
        return type(self), (None, self.name)

    @torch.compiler.disable
    def __call__(
        self, module: nn.Embedding | nn.EmbeddingBag, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if self.tables is not None:
            self.tables.look_up(self.name, args[0] if args else kwargs["input"], len(module.weight))
