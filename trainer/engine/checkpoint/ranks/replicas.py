"""Checkpoints and final weights for chains whose replicas train apart between synchronizations.

A checkpoint's usual keys hold the replicas' averaged model, so that anything can load it. Each rank's own
model, optimizers and block state are saved beside that, under ``chain.replicas``, for an exact resume.
"""

from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from trainer.chain.base_weights import state_without_base
from trainer.chain.chain import Chain
from trainer.chain.distributed import dtensor
from trainer.chain.runtime import State
from trainer.chain.trees import flatten, map_leaves
from trainer.engine.checkpoint.files.torch_file import copy_to_memory
from trainer.engine.checkpoint.optimizers.parameter_names import Groups, reorder, same_members
from trainer.engine.checkpoint.ranks.gather import gather_for_checkpoint
from trainer.engine.checkpoint.ranks.means import mean_of, mean_over_ranks
from trainer.engine.checkpoint.ranks.restore import same_replica_layout
from trainer.engine.checkpoint.sharded.load import by_name
from trainer.engine.data.fingerprint import digest

CONTINUES_FROM_AVERAGE = "The ranks continue from their saved average, and the optimizer of rank 0."


class ReplicaStates:
    """The replicas of one fit under ``Pace.APART``. It outlasts the fit, for checkpoints saved afterwards.

    Args:
        chain: The started chain.
        sharded: Whether checkpoints are folders, to which each rank writes its part of its replica.
    """

    def __init__(self, chain: Chain, sharded: bool) -> None:
        self.chain = chain
        self.sharded = sharded
        self.world = chain.site.world
        self.replicas = chain.site.mesh["dp_replicate"] if sharded else self.world
        """The ranks that hold the same part of different replicas."""
        self.module = chain.site.module
        self._final: tuple[State, str] | None = None
        """Once the fit has ended: this rank's own replica, and a digest of the average that replaced it."""

    def _replica(self) -> State:
        blocks = {name: runtime.state_dict() for name, runtime in self.chain.runtimes.items()}
        return _cpu_copy({"weights": self._held_weights(), "blocks": blocks})

    def _held_weights(self) -> State:
        state = state_without_base(self.chain.site)
        return {name: value for name, value in state.items() if not getattr(value, "is_meta", False)}

    def _mean_blocks(self, blocks: State) -> State:
        """Returns the mean over the replicas of this rank's part of the blocks' state."""
        own = flatten(blocks)
        mean = mean_over_ranks(map_leaves(blocks, lambda _, value: dtensor.local(value)), self.replicas)
        return map_leaves(mean, lambda keys, value: dtensor.from_local(value, own.get(keys)))

    def add_to(self, checkpoint: State, path: str) -> None:
        """Puts the averaged model and every replica in the checkpoint of rank 0. All ranks call this.

        The other ranks' tensors wait in a temporary file beside ``path``.
        """
        if self._final is None:
            own, state = self._replica(), checkpoint["state_dict"]
            with self.chain.exchange.averaged_model():
                for name, live in self._held_weights().items():
                    # A callback may have put other weights in the checkpoint.
                    if torch.is_tensor(live) and _shares_memory(state.get(name), live):
                        state[name] = _cpu_copy(live)
        else:
            own, final_digest = self._final
            if not self.world.all_reduce_numbers([final_digest == self._digest()], "min")[0]:
                # The weights have changed since the fit, so its replicas no longer belong to them.
                return
        resumable = "optimizer_states" in checkpoint
        replica = (
            {**own, "optimizers": self._optimizers(checkpoint)} if resumable else {"blocks": own["blocks"]}
        )
        if self.sharded:
            checkpoint["chain"]["blocks"] = self._mean_blocks(own["blocks"])
            if resumable:
                checkpoint["chain"]["ranks"][0]["replica"] = replica
            return
        replicas = gather_for_checkpoint(replica, self.world, path)
        if replicas:
            checkpoint["chain"]["blocks"] = mean_of([replica["blocks"] for replica in replicas])
            if resumable:
                checkpoint["chain"]["replicas"] = replicas

    def _optimizers(self, checkpoint: State) -> list[State]:
        """This rank's optimizer states, in the parameter order of rank 0, which the checkpoint lists."""
        own_order: list[Groups] = checkpoint["chain"].get("members", [])
        saved_order = self.world.broadcast_object(own_order)
        if self.replicas.rank == 0:
            # They are the checkpoint's optimizer_states.
            return []
        states = _cpu_copy(checkpoint["optimizer_states"])
        for number, (own, saved) in enumerate(zip(own_order, saved_order, strict=True)):
            if own != saved and same_members(own, saved) and "param_groups" in states[number]:
                states[number] = reorder(states[number], own, saved)
        return states

    def load(self, checkpoint: State) -> None:
        """Restores this rank's replica, and puts its optimizer states in ``checkpoint``, to load next."""
        saved = checkpoint.get("chain", {})
        replicas = saved.get("replicas")
        if not replicas:
            return
        same_split = same_replica_layout(saved.get("mesh", {}), self.chain.site.mesh.shape)
        if len(replicas) != self.world.size or not same_split:
            self.chain.site.say(CONTINUES_FROM_AVERAGE)
            return
        own = copy_to_memory(replicas[self.world.rank])
        self.chain.load_weights(by_name(own["weights"], self.chain.site))
        self._load_blocks(by_name(own["blocks"], self.chain.site))
        if own["optimizers"]:
            self._add_state_of_peers(own["optimizers"], replicas)
            # An exact resume may have rewound the hyperparameters, in the groups of rank 0.
            checkpoint["optimizer_states"] = [
                {**state, "param_groups": shared["param_groups"]} if "param_groups" in shared else state
                for state, shared in zip(own["optimizers"], checkpoint["optimizer_states"], strict=True)
            ]

    def _add_state_of_peers(self, states: list[State], replicas: list[State]) -> None:
        """Adds the optimizer state that other ranks of this replica kept, which this one may keep now."""
        size = self.world.size // self.replicas.size
        first = self.replicas.rank * size
        for peer in replicas[first : first + size]:
            for state, other in zip(states, peer["optimizers"], strict=False):
                for index, value in other.get("state", {}).items():
                    state["state"].setdefault(index, value)

    def _load_blocks(self, states: State) -> None:
        for name, runtime in self.chain.runtimes.items():
            if name in states:
                runtime.load_state_dict(states[name])

    def finish(self) -> None:
        """Leaves every rank with the averaged model. All ranks call this at the end of the fit."""
        own = self._replica()
        with self.chain.exchange.averaged_model():
            averaged = _cpu_copy(self.module.state_dict())
        self.chain.load_weights(averaged)
        # Evaluation has no use for the exchange's own state, which may be as large as the model.
        others = {name: state for name, state in own["blocks"].items() if name != self.chain.exchange_name}
        self._load_blocks(self._mean_blocks(others))
        self._final = own, self._digest()

    def _digest(self) -> str:
        return digest(list(self.chain.site.weights.values()))


def _shares_memory(value: Any, live: Tensor) -> bool:
    if not torch.is_tensor(value) or live.layout != torch.strided:
        return False
    return dtensor.local(value).data_ptr() == dtensor.local(live).data_ptr()


def _cpu_copy(value: Any) -> Any:
    return apply_to_collection(
        value, Tensor, lambda tensor: tensor if tensor.is_meta else tensor.detach().to("cpu", copy=True)
    )
