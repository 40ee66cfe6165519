"""Checkpoints and final weights, for chains whose ranks hold different models between meetings.

A checkpoint's usual keys hold the one model that the ranks agree on, so that anything can load it. Under
``Pace.APART`` each rank's own model, optimizer and blocks are saved beside that, for an exact resume.
"""

import os
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from trainer.chain import Pace
from trainer.chain.runtime import State
from trainer.engine.checkpoint.io import read_in
from trainer.engine.checkpoint.rank_states import gather_for_checkpoint
from trainer.engine.checkpoint.state_means import mean_of, mean_over_ranks
from trainer.engine.data.fingerprint import digest

if TYPE_CHECKING:
    from trainer.engine.strategy import ChainStrategy


class ReplicaStates:
    """Belongs to one fit, and outlasts it."""

    def __init__(self, strategy: "ChainStrategy") -> None:
        self.strategy, self.chain, self.ranks = strategy, strategy.chain, strategy.ranks
        self.module, self.pace = self.chain.site.module, self.chain.pace
        self.parted: tuple[State, str] | None = None
        """Once the fit has ended: this rank's own model, and a digest of the one that took its place."""

    def _own(self) -> State:
        blocks = {name: runtime.state_dict() for name, runtime in self.chain.runtimes.items()}
        return _on_host({"weights": dict(self.module.state_dict()), "blocks": blocks})

    def before_saving(self, checkpoint: State) -> None:
        if self.pace is Pace.FREE:
            # The checkpoint's weights share memory with the module's, and so follow them.
            self.chain.gather(saving=True)
            if "optimizer_states" in checkpoint:
                checkpoint["optimizer_states"] = [*map(self.strategy.optimizer_state, self.chain.optimizers)]

    def add_to(self, checkpoint: State, path: str | None = None) -> None:
        """The other ranks' tensors wait beside ``path``, or else in the Trainer's folder."""
        if self.pace is not Pace.APART:
            return
        if self.parted is None:
            own, state = self._own(), checkpoint["state_dict"]
            with self.chain.averaged_model():
                for name, live in self.module.state_dict().items():
                    # A callback may have put other weights in the checkpoint.
                    if torch.is_tensor(live) and _shares_memory(state.get(name), live):
                        state[name] = _on_host(live)
        elif self.ranks.all_reduce_numbers([self.parted[1] == self._digest()], "min")[0]:
            own = self.parted[0]
        else:
            return
        resumable = "optimizer_states" in checkpoint
        optimizers = _on_host(checkpoint["optimizer_states"]) if resumable and self.ranks.rank else []
        replica = {**own, "optimizers": optimizers} if resumable else {"blocks": own["blocks"]}
        if path is None:
            assert self.strategy.lightning_module is not None
            path = os.path.join(self.strategy.lightning_module.trainer.default_root_dir, "checkpoint")
        replicas = gather_for_checkpoint(replica, self.ranks, path)
        if replicas:
            checkpoint["chain"]["blocks"] = mean_of([replica["blocks"] for replica in replicas])
        if replicas and resumable:
            checkpoint["chain"]["replicas"] = replicas

    def load(self, checkpoint: State) -> None:
        """Comes before the optimizers are loaded from ``checkpoint``."""
        replicas = checkpoint.get("chain", {}).get("replicas", ())
        if self.pace is not Pace.APART or len(replicas) != self.ranks.size:
            if replicas:
                self.chain.site.say(
                    "The ranks go on from their saved average, and the first one's optimizer."
                )
            return
        own = read_in(replicas[self.ranks.rank])
        self.strategy.restore_weights(own["weights"])
        self._load_blocks(own["blocks"])
        if own["optimizers"]:
            checkpoint["optimizer_states"] = [
                {**mine, "param_groups": first["param_groups"]} if "param_groups" in first else mine
                for mine, first in zip(own["optimizers"], checkpoint["optimizer_states"], strict=True)
            ]

    def _load_blocks(self, states: State) -> None:
        for name, runtime in self.chain.runtimes.items():
            if name in states:
                runtime.load_state_dict(states[name])

    def finish(self) -> None:
        """Leaves every rank with the model that they agree on."""
        if self.pace is Pace.TOGETHER:
            return
        continuation = self.strategy.resume_state
        with continuation.settling() if continuation else nullcontext():
            if self.pace is Pace.FREE:
                self.chain.gather(saving=True)
                self.chain.exchange.end_async()
                return
            own = self._own()
            with self.chain.averaged_model():
                agreed = _on_host(self.module.state_dict())
            self.strategy.restore_weights(agreed)
            self._load_blocks(mean_over_ranks(own["blocks"], self.ranks))
            self.parted = own, self._digest()

    def _digest(self) -> str:
        return digest(list(self.chain.site.weights.values()))


def _shares_memory(value: Any, live: Tensor) -> bool:
    return torch.is_tensor(value) and live.layout == torch.strided and value.data_ptr() == live.data_ptr()


def _on_host(value: Any) -> Any:
    return apply_to_collection(value, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
