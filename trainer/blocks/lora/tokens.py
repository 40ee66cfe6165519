"""Trains the rows of added tokens in a frozen embedding and output head."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize


class TrainedRows(nn.Module):
    """A parametrization that replaces some rows of a frozen weight by trainable ones.

    The layer keeps its class and its ``weight``, so a loss that reads the head's weight sees these rows too.

    Args:
        weight: The frozen weight, which gives the rows their initial values.
        indices: The rows.
    """

    indices: Tensor

    def __init__(self, weight: Tensor, indices: Sequence[int]) -> None:
        super().__init__()
        self.token_ids = list(indices)
        self.register_buffer("indices", torch.tensor(self.token_ids, device=weight.device), persistent=False)
        self.rows = nn.Parameter(weight.detach()[self.indices].float())

    def forward(self, weight: Tensor) -> Tensor:
        return weight.index_copy(0, self.indices, self.rows.to(weight.dtype))


def train_added_tokens(model: Any) -> None:
    """Makes the frozen rows of ``model.trained_token_ids`` trainable. Tied layers share theirs."""
    indices = getattr(model, "trained_token_ids", None)
    if not indices:
        return
    shared: dict[Tensor, TrainedRows] = {}
    for layer in (model.get_input_embeddings(), model.get_output_embeddings()):
        if layer is not None and not layer.weight.requires_grad:
            if layer.weight not in shared:
                shared[layer.weight] = TrainedRows(layer.weight, indices)
            parametrize.register_parametrization(layer, "weight", shared[layer.weight], unsafe=True)


def layers_with_trained_rows(root: nn.Module) -> Iterator[tuple[str, nn.Module, TrainedRows]]:
    """Yields each such layer with its name and its rows."""
    for name, layer in list(root.named_modules()):
        if parametrize.is_parametrized(layer, "weight"):
            rows = layer.parametrizations.weight[0]
            if isinstance(rows, TrainedRows):
                yield name, layer, rows


def merge_rows(root: nn.Module) -> None:
    """Writes the trained rows into their weights, which stay tied if they were."""
    for _, layer, _ in list(layers_with_trained_rows(root)):
        parametrize.remove_parametrizations(layer, "weight")
