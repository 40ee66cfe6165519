"""What spans the stages of a pipeline. Without one, every function here treats the run as a single stage.

A weight of another stage is a meta tensor under its own name, and never has a gradient.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainer.chain.distributed.group import Ranks
    from trainer.chain.distributed.mesh import Mesh

PIPELINE = "pp"
"""The mesh axis along which ranks hold different layers."""


def ranks_of(mesh: Mesh) -> Ranks:
    """Returns this rank's pipeline, in the order of the stages."""
    return mesh[(PIPELINE,) if PIPELINE in mesh.shape else ()]


def same_stage(mesh: Mesh) -> Ranks:
    """Returns all ranks that hold this rank's stage. All ranks must first call this at the same point."""
    return mesh[tuple(axis for axis in mesh.shape if axis != PIPELINE)]
