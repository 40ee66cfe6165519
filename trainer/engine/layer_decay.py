"""Layer-wise learning rate decay: each layer below the head trains at a fraction of the rate above it."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import TYPE_CHECKING

from trainer.blocks._common.repeated_layers import repeated_layers
from trainer.chain import Refused
from trainer.chain.optimizers import Group

if TYPE_CHECKING:
    from torch import nn

# Models define these before or after their layers, whichever end they run at.
_OUTPUT = re.compile(r"(^|[._])(head|classifier|score|fc|pooler|final)([._]|$)")
_INPUT = re.compile(r"(^|[._])(embed|stem)|embedding")


def layer_depths(module: nn.Module) -> dict[str, int]:
    """Returns the depth of each repeated layer, and of each parameter outside them, by name.

    The embeddings have depth 0, the N layers 1 to N in the order of their definition, and the head N + 1.
    What lies between two layers goes with the earlier one. The name "" has the head's depth, for parameters
    that are added later. The result is empty if the module repeats no layer.
    """
    layers = repeated_layers(module)
    depths = {name: number for number, name in enumerate(layers, 1)}
    outside, passed = {}, 0
    for name, _ in module.named_parameters() if layers else ():
        if (depth := _depth_of(name, depths)) is not None:
            passed = depth
        elif _INPUT.search(name) and not _OUTPUT.search(name):
            outside[name] = 0
        elif _OUTPUT.search(name) or passed == len(layers):
            outside[name] = len(layers) + 1
        else:
            outside[name] = passed
    return depths | outside | ({"": len(layers) + 1} if layers else {})


def _depth_of(name: str, depths: dict[str, int]) -> int | None:
    """The depth of ``name``, or of the nearest module around it that has one."""
    while name and name not in depths:
        name = name.rpartition(".")[0]
    return depths.get(name)


def split_by_depth(
    module: nn.Module, groups: list[Group], decay: float, depths: dict[str, int]
) -> list[Group]:
    """Splits each group by depth, from the head down, and multiplies its ``lr_scale`` by ``decay`` each time.

    Args:
        module: Holds the groups' parameters.
        groups: What ``build_groups`` returned.
        decay: The factor between neighbouring depths.
        depths: What ``layer_depths`` returned, perhaps before a block added or renamed parameters.
    """
    if not depths:
        raise Refused(
            "layer_decay: the model repeats no layer, so it has no depths. Set layer_decay=1, and give the "
            "parts their lr_scale in param_groups."
        )
    # An adapter goes with the layer that it is added to.
    around = {name.rpartition(".")[0]: depth for name, depth in depths.items() if name.endswith(".weight")}
    known = around | depths
    depth_of = {param: _depth_of(name, known) or 0 for name, param in module.named_parameters()}
    split = []
    for group in groups:
        members = defaultdict(list)
        for param in group["params"]:
            members[depths[""] - depth_of[param]].append(param)
        for below_head, params in sorted(members.items()):
            split.append(
                {**group, "params": params, "lr_scale": group.get("lr_scale", 1) * decay**below_head}
            )
    return split
