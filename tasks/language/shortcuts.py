"""Decides whether a run packs its examples and chunks its output head, from the settings and the model."""

import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

import torch
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from .head import ChunkedHead, head_of, vocabulary_of
from .kernel_check import is_kernel_sound
from .packer import Packer
from .probe_models import Unsupported

log = logging.getLogger(__name__)

T = TypeVar("T")
Choice = bool | Literal["auto"]

# Below this, the logits are no larger than other activations.
_LARGE_VOCABULARY = 4096


class Shortcuts:
    """The chunked head and the packer of one task, each of which is None unless it is wanted and sound.

    Args:
        chunked_head: True, False or "auto".
        packing: The same, or None to leave the choice to the data module.
    """

    def __init__(self, chunked_head: Choice, packing: Choice | None) -> None:
        for name, value in (("chunked_head", chunked_head), ("packing", packing)):
            if not (isinstance(value, bool) or value == "auto" or (name, value) == ("packing", None)):
                raise ValueError(f"task.{name}={value}: it should be true, false or auto.")
        self.chunked_head = chunked_head
        self.packing = packing
        self.model: Any = None
        """The model that was checked."""
        self.head: ChunkedHead | None = None
        self.packer: Packer | None = None
        self.batch_tokens: int | None = None
        self._verdict_for: Any = None
        self._checked_packer: Packer | None = None

    def start(self, model: nn.Module, data: Any, device: torch.device, overrides_forward: bool) -> None:
        """Checks the model, unless that has been done, and makes it take packed examples if it will get any.

        Args:
            model: The task's model, before it is split or wrapped.
            data: The data module or None. Its ``packing`` and ``batch_tokens`` are read if it has them.
            device: Where the model will run.
            overrides_forward: Whether the task has its own ``forward``, which must get ordinary batches and
                real logits.

        Raises:
            MisconfigurationException: If a setting is True and the model does not allow it.
        """
        packing = getattr(data, "packing", None) if self.packing is None else self.packing
        self.batch_tokens = getattr(data, "batch_tokens", None)

        def checked(key: str, choice: Any, check: Callable[[nn.Module], T], instead: str) -> T | None:
            if not choice:
                return None
            try:
                if overrides_forward:
                    raise Unsupported("the task has a forward of its own")
                return check(model)
            except Unsupported as reason:
                name = type(model).__name__
                if choice is True:
                    raise MisconfigurationException(
                        f"{key}=true cannot be used with {name}, as {reason}. Set {key}=false."
                    ) from reason
                log.info(f"{key}: {instead} for {name}, as {reason}.")
                return None

        if model is not self.model or packing != self._verdict_for:
            # Data that can be packed has padding and prompts, which need no logits at any vocabulary size.
            pays = vocabulary_of(model) >= _LARGE_VOCABULARY or (packing is not None and head_of(model))
            chunked = False if self.chunked_head == "auto" and not pays else self.chunked_head
            self.head = checked("task.chunked_head", chunked, ChunkedHead, "the full logits are computed")
            key = "data.packing" if self.packing is None else "task.packing"
            self._checked_packer = checked(key, packing, Packer, "batches stay padded")
            if self._checked_packer is not None:
                log.info(
                    f"{key}: each batch's examples are packed into one row, and do not attend to each other."
                )
            self.model, self._verdict_for = model, packing
        self.packer = self._checked_packer
        if self.packer is not None:
            self.packer.install(model)
            self.packer.use_kernel = is_kernel_sound(device)

    def stop(self) -> None:
        """Gives the model its own attention back. Batches stay padded until the next ``start``."""
        if self.packer is not None:
            self.packer.remove(self.model)
            self.packer = None

    def prefer_plain_head(self) -> None:
        """Makes "auto" mean the plain head."""
        if self.chunked_head == "auto":
            self.chunked_head, self.head = False, None

    def packed_length(self, lengths: Sequence[int]) -> int:
        """Returns the length of the row that examples are packed into.

        Under ``batch_tokens`` that is the same in every step, which suits a compiler. A part of a batch, such
        as a micro-batch, gets a half, a third and so on.
        """
        tokens = sum(lengths)
        if self.batch_tokens is None or tokens > self.batch_tokens:
            return tokens
        return self.batch_tokens // (self.batch_tokens // tokens)
