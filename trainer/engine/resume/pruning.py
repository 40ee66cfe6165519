"""Saves and restores the masks of ``torch.nn.utils.prune``, which Lightning's ModelPruning applies."""

from typing import Any

from torch import nn
from torch.nn.utils import prune

from trainer.chain.runtime import State
from trainer.engine.resume.module_state import on_host


def pruned_tensors(module: nn.Module) -> dict[str, State]:
    """Returns, by name, each pruned weight's unpruned value, its mask, and their latest product.

    By default ModelPruning saves only the product.
    """
    found = {}
    for path, owner in module.named_modules():
        for name, mask in owner.named_buffers(recurse=False):
            attribute = name.removesuffix("_mask")
            if attribute != name and hasattr(owner, f"{attribute}_orig"):
                found[f"{path}.{attribute}".lstrip(".")] = {
                    "orig": on_host(getattr(owner, f"{attribute}_orig")),
                    "mask": on_host(mask),
                    "masked": on_host(getattr(owner, attribute)),
                }
    return found


def apply_masks(module: nn.Module, pruned: dict[str, State]) -> None:
    """Prunes an unpruned ``module`` as ``pruned_tensors`` or ``MaskMerger.found`` describes."""
    for name, tensors in pruned.items():
        path, _, attribute = name.rpartition(".")
        owner = module.get_submodule(path)
        weight = getattr(owner, attribute)
        weight.detach().copy_(tensors["orig"])
        prune.custom_from_mask(owner, attribute, tensors["mask"].to(weight.device))
        if "masked" in tensors:
            # The next pruning ranks the weights as the latest forward pass saw them.
            setattr(owner, attribute, tensors["masked"].to(weight.device))


class MaskMerger:
    """A ``load_state_dict`` pre-hook that lets an unpruned model load separate weights and masks."""

    def __init__(self) -> None:
        self.found: dict[str, State] = {}
        """The weights and masks that were taken out of the state dict, by parameter name."""

    def __call__(self, module: nn.Module, state: State, *_: Any) -> None:
        for name, _param in module.named_parameters():
            if f"{name}_orig" in state and f"{name}_mask" in state:
                self.found[name] = {"orig": state.pop(f"{name}_orig"), "mask": state.pop(f"{name}_mask")}
                state[name] = self.found[name]["orig"] * self.found[name]["mask"]
