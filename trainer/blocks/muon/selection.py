"""Chooses the tensors that take Muon's step, and says how each is seen as matrices."""

import math
import re
from typing import NamedTuple

from torch import Tensor, nn

from trainer.blocks._common.layers import CONVOLUTIONS, base_layer, is_linear, named_layers, output_heads
from trainer.blocks._common.tensors import refuse_lazy
from trainer.blocks.muon import Muon
from trainer.chain import Refused
from trainer.chain.patterns import select_tensors

_FILTERS = (*CONVOLUTIONS, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
_NOT_LINEAR_MAPS = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
# Tables that models hold as bare parameters, such as pos_embed or relative_position_bias_table.
_TABLE_NAME = re.compile(r"emb|token|bias|(^|_)pos(ition(al|s)?)?($|_)")


class Matrices(NamedTuple):
    """The shape in which a tensor is orthogonalized. Only stacked experts have more than one matrix."""

    depth: int
    rows: int
    columns: int

    @property
    def work(self) -> int:
        """Proportional to the iteration's FLOPs."""
        short, long = sorted((self.rows, self.columns))
        return self.depth * short * short * (2 * long + short)


def hidden_matrices(root: nn.Module, settings: Muon) -> dict[str, Matrices]:
    """Returns the parameters of ``root`` that take Muon's step, frozen ones too, by name.

    Raises:
        Refused: If a pattern matches nothing, or no such parameter is left.
    """
    params = dict(root.named_parameters())
    refuse_lazy(settings.name, params.items())
    others: set[Tensor] = {param for head in output_heads(root) for param in head.parameters()}
    filters: set[Tensor] = set()
    for layer in named_layers(root).values():
        base = base_layer(layer)
        if isinstance(base, _NOT_LINEAR_MAPS):
            others.update(layer.parameters())
        elif isinstance(base, _FILTERS):
            filters.update(layer.parameters())
        elif not is_linear(base):
            others.update(p for name, p in layer.named_parameters(recurse=False) if _TABLE_NAME.search(name))
    excluded = select_tensors(root, settings.exclude, settings.key("exclude"))
    chosen = {}
    for name, param in params.items():
        if param.ndim < 2 or not param.is_floating_point() or param in others or name in excluded:
            continue
        if param.ndim == 3 and param not in filters:
            matrices = Matrices(*param.shape)
        else:
            matrices = Matrices(1, len(param), math.prod(param.shape[1:]))
        if min(matrices.rows, matrices.columns) > 1:
            chosen[name] = matrices
    if not chosen:
        raise Refused(
            f"{settings.name} would have no effect: the model has no matrix or convolution apart from its "
            f"embeddings, its output head and what {settings.key('exclude')} names. Exclude less, or remove "
            f"{settings.name}."
        )
    return chosen
