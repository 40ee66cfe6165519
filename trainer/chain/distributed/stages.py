"""What spans the stages of a pipeline. Without one, every function here treats the run as a single stage.

A weight of another stage is a meta tensor under its own name, and never has a gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trainer.chain.lazy import torch

if TYPE_CHECKING:
    from torch import Tensor

    from trainer.chain.distributed.group import Ranks
    from trainer.chain.distributed.mesh import Mesh
    from trainer.chain.site import Site

PIPELINE = "pp"
"""The mesh axis along which ranks hold different layers."""


def ranks_of(mesh: Mesh) -> Ranks:
    """Returns this rank's pipeline, in the order of the stages."""
    return mesh[(PIPELINE,) if PIPELINE in mesh.shape else ()]


def same_stage(mesh: Mesh) -> Ranks:
    """Returns all ranks that hold this rank's stage. All ranks must first call this at the same point."""
    return mesh[tuple(axis for axis in mesh.shape if axis != PIPELINE)]


def all_norms(site: Site, params: Sequence[Tensor], norms: Tensor) -> Tensor:
    """Adds the other stages' norms to this stage's. All stages call this, even with no ``params``.

    Args:
        site: Where the block runs.
        params: Weights of this stage.
        norms: One for each of them.

    Returns:
        The same vector on every stage, in which each weight counts once, and one that has no norm is zero.
    """
    if not site.layout.staged:
        return norms
    ranks = ranks_of(site.mesh)
    places = {weight: (place, name) for place, (name, weight) in enumerate(site.weights.items())}
    # The last place takes what must not count: the later stages' copies of a weight that all of them hold.
    unused = len(places)
    indices = [
        places[param][0] if ranks.rank == 0 or places[param][1] in site.layout.staged else unused
        for param in params
    ]
    table = torch.zeros(unused + 1, device=site.device)
    table[torch.tensor(indices, dtype=torch.long).to(site.device, non_blocking=True)] = norms.to(table)
    return ranks.all_reduce_(table[:unused])
