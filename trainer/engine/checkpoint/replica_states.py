"""Checkpoints and final weights, for chains whose ranks hold different models between meetings.

A checkpoint's usual keys hold the one model that the ranks agree on, so that anything can load it. Under
``Pace.APART`` each rank's own model, optimizer and blocks are saved beside that, for an exact resume.
"""

from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from trainer.chain.chain import Chain
from trainer.chain.runtime import State
from trainer.engine.checkpoint.io import read_in
from trainer.engine.checkpoint.rank_states import gather_for_checkpoint
from trainer.engine.checkpoint.state_means import mean_of, mean_over_ranks
from trainer.engine.data.fingerprint import digest


class ReplicaStates:
    """The replicas of one fit under ``Pace.APART``. It outlasts the fit, for checkpoints saved afterwards."""

    def __init__(self, chain: Chain) -> None:
        self.chain, self.ranks, self.module = chain, chain.site.world, chain.site.module
        self.parted: tuple[State, str] | None = None
        """Once the fit has ended: this rank's own model, and a digest of the one that took its place."""

    def _own(self) -> State:
        blocks = {name: runtime.state_dict() for name, runtime in self.chain.runtimes.items()}
        return _on_host({"weights": dict(self.module.state_dict()), "blocks": blocks})

    def add_to(self, checkpoint: State, path: str) -> None:
        """The other ranks' tensors wait in a temporary file beside ``path``."""
        if self.parted is None:
            own, state = self._own(), checkpoint["state_dict"]
            with self.chain.exchange.averaged_model():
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
        replicas = gather_for_checkpoint(replica, self.ranks, path)
        if replicas:
            checkpoint["chain"]["blocks"] = mean_of([replica["blocks"] for replica in replicas])
        if replicas and resumable:
            checkpoint["chain"]["replicas"] = replicas

    def load(self, checkpoint: State) -> None:
        """Comes before the optimizers are loaded from ``checkpoint``."""
        replicas = checkpoint.get("chain", {}).get("replicas", ())
        if len(replicas) != self.ranks.size:
            if replicas:
                self.chain.site.say(
                    "The ranks go on from their saved average, and the first one's optimizer."
                )
            return
        own = read_in(replicas[self.ranks.rank])
        self.chain.load_weights(own["weights"])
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
        """Leaves every rank with the averaged model."""
        own = self._own()
        with self.chain.exchange.averaged_model():
            averaged = _on_host(self.module.state_dict())
        self.chain.load_weights(averaged)
        self._load_blocks(mean_over_ranks(own["blocks"], self.ranks))
        self.parted = own, self._digest()

    def _digest(self) -> str:
        return digest(list(self.chain.site.weights.values()))


def _shares_memory(value: Any, live: Tensor) -> bool:
    return torch.is_tensor(value) and live.layout == torch.strided and value.data_ptr() == live.data_ptr()


def _on_host(value: Any) -> Any:
    return apply_to_collection(value, Tensor, lambda tensor: tensor.detach().to("cpu", copy=True))
