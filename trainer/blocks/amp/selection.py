"""Chooses the weights that ``master_weights`` stores in 16 bits."""

from collections.abc import Collection, Iterable

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm


def low_precision_weights(root: nn.Module, kept: Collection[nn.Module]) -> dict[str, Tensor]:
    """Returns the weights that get a 16-bit copy, by name. Those of the ``kept`` modules get none."""
    in_fp32 = {param for module in kept for param in module.parameters()}
    for module in root.modules():
        in_fp32.update(_sensitive_weights(module))
    return {name: p for name, p in root.named_parameters() if p.dtype == torch.float32 and p not in in_fp32}


def _sensitive_weights(module: nn.Module) -> Iterable[nn.Parameter]:
    """Returns those of a module's weights that must stay in fp32."""
    if isinstance(module, ParametrizationList):
        # The weight is computed from these, with fp32 buffers or with operations that fail in 16 bits.
        return module.parameters()
    if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (module.sparse or module.max_norm is not None):
        # torch cannot add sparse gradients in 16 bits, and max_norm writes to the weight in every step.
        return module.parameters(recurse=False)
    if any("Norm" in cls.__name__ for cls in type(module).__mro__):
        return module.parameters(recurse=False)
    hooks = module._forward_pre_hooks.values()
    if any(isinstance(hook, SpectralNorm | WeightNorm | BasePruningMethod) for hook in hooks):
        # torch's older parametrizations keep their parameters in the module itself.
        own = module.named_parameters(recurse=False)
        return [param for name, param in own if name.endswith(("_orig", "_g", "_v"))]
    return ()
