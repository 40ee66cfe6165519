"""Weights that cannot be sharded, such as scalars. Every rank keeps all of their values."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate

from trainer.blocks.sharding import torch_internals
from trainer.chain.distributed import dtensor


class ReplicatedWeights:
    """Makes such weights plain tensors during a pass, and replicated DTensors between passes.

    torch's optimizers do not accept a mixture of DTensors and plain tensors.

    Args:
        slots: A module, an attribute name and the weight, for each place that holds such a weight.
        mesh: The mesh of the sharded weights.
    """

    def __init__(self, slots: Sequence[tuple[nn.Module, str, Tensor]], mesh: DeviceMesh) -> None:
        self.slots = slots
        self.are_plain = True
        self.dtensors: dict[Tensor, Tensor] = {}
        """The DTensor for each plain weight."""
        for _, _, plain in slots:
            if plain not in self.dtensors:
                value = plain.detach()
                # One that a model axis has split is a DTensor already, in a pass too.
                if not dtensor.is_distributed(value):
                    value = DTensor.from_local(value, mesh, [Replicate()])
                self.dtensors[plain] = nn.Parameter(value, plain.requires_grad)

    @torch.no_grad()
    def install(self, plain: bool) -> None:
        """Puts the plain tensors in the modules, or else the DTensors."""
        if plain == self.are_plain:
            return
        self.are_plain = plain
        for original, replicated in self.dtensors.items():
            source, target = (replicated, original) if plain else (original, replicated)
            target.requires_grad = source.requires_grad
            # The two share their memory, until something assigns to the .data of the one that is installed.
            if dtensor.local(replicated).is_set_to(dtensor.local(original)):
                continue
            if plain and dtensor.is_distributed(original):
                original.data = replicated.detach()
            elif plain:
                original.data = dtensor.local(replicated)
            else:
                replicated.data = original.detach()
        for owner, name, original in self.slots:
            torch_internals.parameter_table(owner)[name] = original if plain else self.dtensors[original]
