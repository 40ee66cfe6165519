"""Chooses N:M masks by magnitude, and prunes the exported model."""

from functools import partial

import torch
from torch import Tensor, nn

from trainer.blocks._common.layers import is_transposed
from trainer.blocks._common.rewriting import Target, find_targets
from trainer.blocks.asp import Asp
from trainer.chain import deferred

_SOURCES = "_asp_sources"


def targets_of(root: nn.Module, settings: Asp) -> tuple[list[Target], dict[str, list[str]]]:
    """Returns the weights to prune, and the names of those that cannot be, by reason."""
    reason = f"the number of inputs is not a multiple of {settings.m}"
    key = settings.key("exclude")
    return find_targets(
        root, settings.exclude, key, lambda each: reason if each.inputs % settings.m else None
    )


def magnitude_mask(weight: Tensor, n: int, m: int) -> Tensor:
    """Marks the n largest of every m magnitudes along dimension 1. Of equal ones, the first is kept.

    It counts the values that beat each one, which is much faster than sorting so many short rows.
    """
    groups = weight.detach().abs().unflatten(1, (-1, m))
    beaten_by = torch.zeros_like(groups, dtype=torch.int8)
    for index in range(m):
        rival = groups[:, :, index : index + 1]
        beaten_by[:, :, :index] += rival > groups[:, :, :index]
        beaten_by[:, :, index + 1 :] += rival >= groups[:, :, index + 1 :]
    return (beaten_by < n).flatten(1, 2)


def note_sources(root: nn.Module, settings: Asp) -> None:
    """Keeps the tensors whose magnitudes give the masks. Under an adapter, that is the frozen weight."""
    setattr(root, _SOURCES, {target.name: target.weight.detach() for target in targets_of(root, settings)[0]})


def prune(root: nn.Module, settings: Asp) -> None:
    """Zeroes the pruned weights. A weight that training has kept sparse stays as it is."""
    for name, source in vars(root).pop(_SOURCES).items():
        path, _, attribute = name.rpartition(".")
        owner = root.get_submodule(path)
        weight = getattr(owner, attribute)
        pruned = partial(_pruned, weight.detach(), source, is_transposed(owner), settings)
        if deferred.is_deferred(weight):
            lazy = deferred.stored(weight.shape, weight.dtype, partial(_range_of, pruned))
            setattr(owner, attribute, nn.Parameter(lazy, weight.requires_grad))
        else:
            weight.copy_(pruned())


def _pruned(weight: Tensor, source: Tensor, transposed: bool, settings: Asp) -> Tensor:
    mask = magnitude_mask(deferred.read(source), settings.n, settings.m)
    return deferred.read(weight).where(mask.T if transposed else mask, 0)


def _range_of(compute: partial[Tensor], start: int, stop: int) -> Tensor:
    return compute().flatten()[start:stop].clone()
