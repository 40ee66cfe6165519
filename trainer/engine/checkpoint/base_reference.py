"""Leaves a pretrained base out of checkpoints, and puts the module's own copy of it back at loading."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from trainer.chain.base_weights import base_of, referred_weights
from trainer.chain.distributed.group import Ranks
from trainer.chain.runtime import State


class BaseReference:
    """Follows a module's ``BaseWeights`` through a strategy's Trainer calls. Without any it does nothing."""

    def __init__(self) -> None:
        self._running: Mapping[str, Tensor] | None = None

    def _weights(self, module: nn.Module) -> Mapping[str, Tensor]:
        # While a chain runs, the module may hold temporary all-gathered weights.
        return dict(module.named_parameters()) if self._running is None else self._running

    def forget_changed(self, module: nn.Module) -> None:
        """Notes which weights have changed. Call it before the engine casts, shards or gathers them."""
        if base := base_of(module):
            base.forget_changed(self._weights(module))

    def watch(self, module: nn.Module, running: Mapping[str, Tensor] | None = None) -> None:
        """Takes the weights to be unchanged as they now are. ``running`` has those of a started chain."""
        self._running = running
        if base := base_of(module):
            base.watch(self._weights(module))

    def leave_out(self, checkpoint: State, module: nn.Module, world: Ranks) -> None:
        """Replaces the unchanged pretrained weights in ``checkpoint`` by a reference. All ranks call this."""
        base = base_of(module)
        if base is None:
            return
        self.forget_changed(module)
        # A weight may have changed in another rank's shard only.
        base.refer_only_to(set.intersection(*world.all_gather_object(set(base.pretrained))))
        if base.pretrained:
            checkpoint["chain"]["base"] = base.reference()
            for name in base.pretrained:
                checkpoint["state_dict"].pop(name, None)

    @contextmanager
    def loading(self, checkpoint: Mapping[str, Any], module: nn.Module) -> Iterator[None]:
        """Surrounds the loading of ``checkpoint``, whose ``state_dict`` it completes in place.

        Raises:
            Refused: If the module's base is not the one that the checkpoint refers to.
        """
        self.forget_changed(module)
        referred = referred_weights(checkpoint, module)
        if base := base_of(module):
            base.refer_only_to(set(checkpoint.get("chain", {}).get("base", {}).get("weights", ())))
        held = checkpoint["state_dict"].keys() - referred.keys()
        checkpoint["state_dict"].update(referred)
        yield
        if base:
            base.digests = {name: digest for name, digest in base.digests.items() if name not in held}
        self.watch(module, self._running)
