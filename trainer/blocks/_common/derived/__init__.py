"""Tensors that a model derives from its weights, and that therefore cannot be averaged along with them.

The mean of unit vectors is shorter than one, the mean of masks is no mask, and the singular vectors of a mean
are not the mean of the singular vectors. ``Derived`` finds such tensors and fits them to averaged weights.
"""

from trainer.blocks._common.derived.survey import Derived

__all__ = ["Derived"]
