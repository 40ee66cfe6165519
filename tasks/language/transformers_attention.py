"""Attention over packed examples for transformers models, through ``AttentionInterface``.

Each example goes through the model's own attention function, with the mask that the model would make for it
alone. Sliding windows, soft-capping, attention sinks and dropout therefore act as they do without packing.
Calls without a ``packing`` argument run as usual. Importing this module registers the functions.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from .attention import attend_within_examples, flash_attention
from .packing import Packing

PACKED = {"sdpa": "packed_sdpa", "eager": "packed_eager"}
"""For each attention implementation of transformers, the one that also takes packed examples."""

_ATTENTION, _MASKS = AttentionInterface(), AttentionMaskInterface()
# The arguments that change the scores in ways that the variable-length kernel does not offer.
_NOT_IN_KERNEL = ("softcap", "s_aux", "position_bias")


@dataclass
class DeferredMask:
    """The arguments of a mask that has not been built, as a packed row's would be quadratic in its length."""

    implementation: str
    arguments: dict[str, Any]

    @property
    def window(self) -> int | None:
        return self.arguments.get("local_size")

    def build(self, **changes: Any) -> Tensor | None:
        return _MASKS[self.implementation](**{**self.arguments, **changes})


def _mask(implementation: str, **arguments: Any) -> Any:
    mask = DeferredMask(implementation, arguments)
    may_be_packed = arguments["batch_size"] == 1 and arguments["q_length"] == arguments["kv_length"]
    return mask if may_be_packed else mask.build()


def _attention(
    implementation: str,
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    packing: Packing | None = None,
    **options: Any,
) -> tuple[Tensor, Tensor | None]:
    own = partial(_own_function(implementation, module), module)
    if packing is not None:
        return _packed_attention(own, query, key, value, attention_mask, packing, options), None
    if isinstance(attention_mask, DeferredMask):
        attention_mask = attention_mask.build()
    return own(query, key, value, attention_mask, **options)


# The lengths differ in every batch, and each set of them would be compiled anew.
@torch.compiler.disable
def _packed_attention(
    own: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: DeferredMask,
    packing: Packing,
    options: dict[str, Any],
) -> Tensor:
    is_plain = not options.get("dropout") and all(options.get(name) is None for name in _NOT_IN_KERNEL)
    if mask.implementation == "sdpa" and is_plain:
        mixed = flash_attention(query, key, value, packing, options.get("scaling"), mask.window)
        if mixed is not None:
            return mixed

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        length = query.shape[2]
        own_mask = mask.build(q_length=length, kv_length=length, attention_mask=None)
        return own(query, key, value, own_mask, **options)[0]

    return attend_within_examples(query, key, value, packing, attend)


def _own_function(implementation: str, module: nn.Module) -> Callable[..., Any]:
    if implementation != "eager":
        return _ATTENTION[implementation]
    # Each model's file defines its own.
    files = [vars(sys.modules[cls.__module__]) for cls in type(module).__mro__]
    return next(file["eager_attention_forward"] for file in files if "eager_attention_forward" in file)


for _own, _packed in PACKED.items():
    AttentionInterface.register(_packed, partial(_attention, _own))
    AttentionMaskInterface.register(_packed, partial(_mask, _own))
