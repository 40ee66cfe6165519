"""What a block is given: the site where it runs, and each optimizer step."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from trainer.chain.distributed import dtensor, stages
from trainer.chain.distributed.mesh import Mesh
from trainer.chain.kernels import Kernels
from trainer.chain.lazy import torch
from trainer.chain.seeds import SharedGenerators

if TYPE_CHECKING:
    from torch import Generator, Tensor, device, dtype, nn
    from torch.optim import Optimizer

    from trainer.chain.distributed.group import Ranks


@dataclass
class Layout:
    """How the model is held. Blocks fill it in as they start, for later blocks and the engine to read."""

    narrow: dict[str, dtype] = field(default_factory=dict)
    """The weights that the model may compute with in low precision, each with that dtype."""
    owners: dict[str, int] = field(default_factory=dict)
    """The weights whose optimizer state only one data-parallel rank keeps, each with that rank."""
    eager: set[nn.Module] = field(default_factory=set)
    """The modules with hooks that a compiler must not trace."""
    state_on_host: set[str] = field(default_factory=set)
    """The weights whose optimizer state is kept in host memory between updates."""
    staged: dict[str, int] = field(default_factory=dict)
    """The weights that only one stage of a pipeline holds, each with that stage. Elsewhere they are meta."""
    apart: set[str] = field(default_factory=set)
    """The mesh axes along which ranks update models of their own. It is known before any block starts."""
    run: int = 0
    """Under an interleaved pipeline, the index of the model chunk that this rank is running."""


@dataclass(frozen=True)
class SampleStep:
    """A training batch that a block may look at as it starts. It is the same on all ranks."""

    batch: Any
    forward: Callable[[Any], Any]
    """Runs ``training_step`` on a batch without gradients or logging, and leaves the module as it was."""


@dataclass(frozen=True)
class Site:
    """Where a block runs: the model, the device and the other ranks."""

    module: nn.Module
    """The LightningModule."""
    device: device
    ranks: Ranks
    """The data-parallel group: the ranks that hold the same part of the model and see different batches."""
    weights: Mapping[str, Tensor]
    """The tensors that optimizers update, by parameter name. Tied weights appear once."""
    layout: Layout = field(default_factory=Layout)
    mesh: Mesh = None  # type: ignore[assignment]
    """All ranks, arranged along the axes that blocks declare. By default ``ranks`` is its only axis."""
    generators: SharedGenerators = field(default_factory=SharedGenerators)
    block_name: str = ""
    """The block that this site was given to."""
    sample_step: Callable[[], SampleStep | None] = lambda: None
    """Reads a training batch, without moving on in the data. Outside a fit it is None. All ranks call it."""
    saved_states: Callable[[], Mapping[str, Any]] = dict
    """During ``start``, gives each block's ``state_dict`` in the checkpoint that is being loaded, by name."""
    kernels: Kernels = field(default_factory=Kernels)
    """Runs a block's formulas for large tensors as fused kernels, if another block provides a compiler."""

    def __post_init__(self) -> None:
        if self.mesh is None:
            object.__setattr__(self, "mesh", Mesh(self.ranks))

    @property
    def world(self) -> Ranks:
        """Every rank of the run. It is ``ranks``, unless a block splits the model along an axis."""
        return self.mesh.world

    @property
    def generator(self) -> Generator:
        """A CPU random generator that gives the same numbers on every rank.

        It is seeded anew for each training batch, from the run's seed, the block's name and the batch's
        number, so it has no state to save. Read this attribute at each use, and do not keep the object.
        """
        return self.generators.get(self.block_name)

    def say(self, message: str) -> None:
        """Logs a warning for the user, from rank 0 only."""
        if self.ranks.rank == 0 and self.world.rank == 0:
            logging.getLogger("trainer").warning(message)


@dataclass(frozen=True)
class Step:
    """One update by one optimizer."""

    optimizer: Optimizer
    index: int
    """How many updates this optimizer has made. Skipped steps do not count."""
    params: Mapping[str, Tensor]
    """The trainable tensors that this call is about, by name. Some may have no gradient."""
    local: bool = False
    """Whether the gradients are this rank's own, which a block is about to compress and send."""
    loss: Tensor | None = None
    """This rank's loss on the update's last batch, divided by the batches per update, if there was one."""
    site: Site | None = None

    @property
    def grads(self) -> list[Tensor]:
        """The gradients of ``params`` that exist."""
        return [param.grad for param in self.params.values() if param.grad is not None]

    def grad_norm(self) -> Tensor:
        """The L2 norm of all of ``grads`` as a plain tensor. If the model is split, all ranks call it."""
        grads = [grad.coalesce().values() if grad.is_sparse else grad for grad in self.grads]
        parts = [dtensor.local(grad) for grad in grads]
        norms = [
            torch.linalg.vector_norm(part.to(torch.promote_types(part.dtype, torch.float32)))
            for part in parts
        ]
        whole = dtensor.whole_norms(torch.stack(norms), grads) if grads else torch.zeros(0)
        if self.site is not None:
            params = [param for param in self.params.values() if param.grad is not None]
            whole = all_norms(self.site, params, whole)
        return torch.linalg.vector_norm(whole)


def all_norms(site: Site, params: Sequence[Tensor], norms: Tensor) -> Tensor:
    """Adds the other pipeline stages' norms to this one's. All stages call this, even with no ``params``.

    Args:
        site: Where the block runs.
        params: Weights of this stage.
        norms: One for each of them.

    Returns:
        The same vector on every stage, in which each weight counts once, and one that has no norm is zero.
    """
    if not site.layout.staged:
        return norms
    ranks = stages.ranks_of(site.mesh)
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
