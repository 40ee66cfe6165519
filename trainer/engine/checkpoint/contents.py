"""What the chain adds to a Lightning checkpoint, takes from one, and keeps between Trainer calls."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from pytorch_lightning.strategies import Strategy
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn

from trainer.chain import Pace, Refused
from trainer.chain.asynchronous.exchange import AsyncChain
from trainer.chain.chain import Chain
from trainer.chain.conversion import converted_by, fixed_settings
from trainer.chain.distributed import dtensor
from trainer.chain.errors import Problems
from trainer.chain.optimizer_modes import STATE_KEY
from trainer.chain.runtime import State
from trainer.chain.trees import map_leaves
from trainer.engine.checkpoint import block_state
from trainer.engine.checkpoint.base_reference import BaseReference
from trainer.engine.checkpoint.optimizers import optimizer_state
from trainer.engine.checkpoint.optimizers.parameter_names import members
from trainer.engine.checkpoint.ranks.gather import gather_for_checkpoint
from trainer.engine.checkpoint.ranks.replicas import CONTINUES_FROM_AVERAGE, ReplicaStates
from trainer.engine.checkpoint.ranks.restore import load_rank_state
from trainer.engine.checkpoint.sharded.load import by_name, for_optimizers, load_weights
from trainer.engine.checkpoint.versions import FORMAT_VERSION


@dataclass
class _Fit:
    """The latest fit. A checkpoint that is saved after it can still continue it."""

    chain: Chain
    settings: State
    """The optimizers' and schedulers' settings at its start."""
    replicas: ReplicaStates | None


class ChainCheckpoints:
    """The chain's state across the Trainer calls of one strategy.

    Args:
        strategy: Gives the module, the optimizers and the schedulers.
        sharded: Whether checkpoints are folders, to which each rank writes its own state.
    """

    def __init__(self, strategy: Strategy, sharded: bool) -> None:
        self.strategy = strategy
        self.sharded = sharded
        self.retained = block_state.RetainedState()
        self.pending: Any = None
        """A checkpoint whose weights are loaded, and whose blocks' state waits for the chain to start."""
        self.fit: _Fit | None = None
        self.base = BaseReference()
        self._chain: Chain | None = None
        self._uses_retained = False

    def __getstate__(self) -> dict[str, Any]:
        """A copy is like the main process after a spawned fit: it has the retained state, and no chain."""
        return {**vars(self), "fit": None, "_chain": None}

    @property
    def _module(self) -> nn.Module:
        assert self.strategy.lightning_module is not None
        return self.strategy.lightning_module

    # Between Trainer calls

    def before_start(self) -> None:
        """Notes whether the last fit's state still applies. Call it before any block shards the weights."""
        self._uses_retained = self.pending is None and self.retained.fits(self._module)

    def start(self, chain: Chain, fitting: bool) -> None:
        """Gives a chain that has just started its state, from a checkpoint or from the last fit."""
        self._chain = chain
        loaded, self.pending = self.pending, None
        retained = self.retained.state
        if loaded is not None:
            load_weights(loaded["state_dict"], chain.site)
            # The model has its weights. Freeing the file's makes room for the blocks to copy their state.
            loaded["state_dict"] = {}
            load_blocks(chain, loaded, fitting)
        elif retained is not None and self._uses_retained:
            block_state.load_shared_state(chain, retained["shared"])
            if fitting and retained["ranks"]:
                load_rank_state(chain, retained["ranks"], chain.site.mesh.shape)
        elif retained is not None and any(retained["shared"]["blocks"].values()):
            chain.site.say("The weights have changed since the last fit, so its blocks' state is not used.")
        elif not fitting:
            block_state.warn_of_missing_state(chain, {})
        self.base.watch(self._module, chain.site.weights)
        if fitting:
            self.retained.state = None
            settings = optimizer_state.initial_settings(
                self.strategy.optimizers, self.strategy.lr_scheduler_configs, chain.site.weights
            )
            replicas = ReplicaStates(chain, self.sharded) if chain.pace is Pace.APART else None
            self.fit = _Fit(chain, settings, replicas)

    @contextmanager
    def retaining(self, chain: Chain, on_rank_zero: bool) -> Iterator[None]:
        """Keeps the state of a fit's chain, which closes inside, for the next Trainer call.

        With ``on_rank_zero``, rank 0 takes every rank's state, because the other processes are about to end.
        """
        world = chain.site.world
        own = map_leaves(block_state.rank_state(chain), lambda _, value: dtensor.local(value))
        own = move_data_to_device(own, torch.device("cpu"))
        rank_states = world.gather_object(own) if on_rank_zero else [own] * world.size
        yield
        self.retained.keep(block_state.shared_state(chain), rank_states, chain.site)

    # Saving

    @contextmanager
    def added_to(self, checkpoint: State, path: str, resume: State | None, seed: int) -> Iterator[None]:
        """Adds the chain's state to ``checkpoint``, which must be written or copied inside.

        Args:
            checkpoint: As Lightning made it.
            path: Where it goes. Other ranks' tensors wait in a temporary file beside it.
            resume: This rank's state for exact resume, if there is any.
            seed: The run's seed.
        """
        shared, own = self._blocks_state()
        checkpoint["format_version"] = FORMAT_VERSION
        checkpoint["chain"] = {**shared, "converted_by": list(converted_by(self._module))}
        self.base.leave_out(checkpoint, self._module, self.strategy.world)  # type: ignore[attr-defined]
        fit = self.fit
        training_weights = fit.chain.modes.training_weights() if fit and fit.chain is self._chain else {}
        if fit is not None and own is not None and "optimizer_states" in checkpoint:
            if training_weights:
                # Replicas that train apart each have their own train-mode weights.
                holder = own if fit.replicas else shared["blocks"]
                holder[STATE_KEY] = training_weights
            self._add_training_state(checkpoint["chain"], fit, path, own, resume)
            if resume is not None:
                checkpoint["chain"]["seed"] = seed
        with ExitStack() as stack:
            if fit is not None and training_weights:
                stack.enter_context(fit.chain.in_eval_mode(training_weights))
                self.refresh_weights(checkpoint)
                self._refresh_optimizers(checkpoint)
            if fit is not None and fit.replicas is not None:
                fit.replicas.add_to(checkpoint, path)
            yield

    def _add_training_state(
        self, saved: State, fit: _Fit, path: str, own: State, resume: State | None
    ) -> None:
        site = fit.chain.site
        saved["built"] = fit.settings
        saved["mesh"] = dict(site.mesh.shape)
        saved["members"] = members(self.strategy.optimizers, site.weights)
        rank_state = {"blocks": own} if resume is None else {"blocks": own, "continuation": resume}
        if self.sharded:
            saved["ranks"] = [rank_state]
        elif own or resume is not None:
            saved["ranks"] = gather_for_checkpoint(rank_state, site.world, path)

    def synchronize_workers(self, checkpoint: State) -> None:
        """Under asynchronous training, brings the servers' state into the module and ``checkpoint``."""
        if self.fit is not None and isinstance(self.fit.chain, AsyncChain):
            # The checkpoint's weights share memory with the module's, and so follow them.
            self.fit.chain.synchronize(saving=True)
            self._refresh_optimizers(checkpoint)

    def refresh_weights(self, checkpoint: State) -> None:
        """Replaces the checkpoint's weights by those that the module holds now."""
        # Lightning's WeightAveraging keeps its average in state_dict, and the live weights beside it.
        state = checkpoint["current_model_state" if "current_model_state" in checkpoint else "state_dict"]
        state.update({name: value for name, value in self._module.state_dict().items() if name in state})

    def _refresh_optimizers(self, checkpoint: State) -> None:
        if "optimizer_states" in checkpoint:
            checkpoint["optimizer_states"] = [*map(self.strategy.optimizer_state, self.strategy.optimizers)]

    def _blocks_state(self) -> tuple[State, State | None]:
        """Returns the blocks' shared state, and this rank's own state if there is a fit to continue."""
        chain, retained = self._chain, self.retained.state
        if self.fit is not None and self.fit.chain is chain:
            return block_state.shared_state(chain), block_state.rank_state(chain)
        applies = self._uses_retained if chain else self.retained.fits(self._module)
        if retained is not None and applies:
            own = retained["ranks"][self.fit.chain.site.world.rank] if self.fit else None
            return retained["shared"], own
        return block_state.shared_state(chain) if chain else block_state.empty_state([]), None

    # Loading

    def load_optimizers(self, checkpoint: State, stock: bool) -> None:
        """Loads the optimizers and each rank's own state.

        Args:
            checkpoint: Its optimizer and scheduler states are adjusted to this run.
            stock: Take the learning rate and the other options from the checkpoint, as plain Lightning does.

        Raises:
            Refused: If the saved state does not fit this run's optimizers or mesh.
        """
        assert self.fit is not None
        chain, settings = self.fit.chain, self.fit.settings
        saved = checkpoint.get("chain", {})
        optimizers, schedulers = self.strategy.optimizers, self.strategy.lr_scheduler_configs
        if not stock and len(checkpoint["optimizer_states"]) < len(optimizers):
            raise Refused(
                "This checkpoint lacks an optimizer's state, so the run cannot continue from it. "
                "Load its weights into the module, and start a new run."
            )
        if self.fit.replicas is not None:
            self.fit.replicas.load(checkpoint)
        elif saved.get("replicas"):
            chain.site.say(CONTINUES_FROM_AVERAGE)
        if "built" in saved:
            optimizer_state.match_parameters(optimizers, checkpoint, settings, chain.site.weights)
        checkpoint["optimizer_states"] = for_optimizers(
            checkpoint["optimizer_states"], optimizers, chain.site
        )
        if "built" in saved and not stock:
            if changes := optimizer_state.restore(optimizers, schedulers, checkpoint, settings):
                chain.site.say(f"The optimizer continues with new settings: {'; '.join(changes)}.")
        else:
            for optimizer, state in zip(optimizers, checkpoint["optimizer_states"], strict=False):
                optimizer.load_state_dict(state)
            if "built" not in saved or not optimizer_state.same_settings(saved["built"], settings):
                chain.site.say(
                    "As in plain Lightning, the learning rate, schedule and options come from the checkpoint."
                )
        if "ranks" in saved:
            rank_states = [entry["blocks"] for entry in saved["ranks"]]
            load_rank_state(chain, rank_states, saved.get("mesh", {}))
        if chain.modes.optimizers:
            chain.modes.train(_training_weights(chain, saved))
            chain.weights_changed()


def _training_weights(chain: Chain, saved: State) -> dict[str, Tensor] | None:
    """Returns the saved train-mode weights of optimizers that have modes, if there are any for this rank."""
    rank_states, world = saved.get("ranks", ()), chain.site.world
    weights = saved.get("blocks", {}).get(STATE_KEY)
    if weights is None and len(rank_states) == world.size:
        weights = rank_states[world.rank]["blocks"].get(STATE_KEY)
    return by_name(weights, chain.site)


def load_blocks(chain: Chain, checkpoint: Mapping[str, Any], fitting: bool) -> None:
    """Loads the state that the blocks share across ranks. For a fit, it first checks what has changed."""
    # Plain Lightning counts the steps of all optimizers together.
    steps = [checkpoint.get("global_step", 0) // len(chain.updates) for _ in chain.updates]
    saved = checkpoint.get("chain") or block_state.empty_state(steps)
    if fitting:
        block_state.check_changes(chain, saved)
    else:
        block_state.warn_of_missing_state(chain, saved.get("blocks", {}))
    block_state.load_shared_state(chain, saved)


def check_conversions(checkpoint: Mapping[str, Any], module: nn.Module) -> None:
    """Refuses a checkpoint whose weights do not fit, because other blocks had converted its model."""
    saved, now = set(checkpoint.get("chain", {}).get("converted_by", ())), set(converted_by(module))
    check_conversion_settings(checkpoint.get("chain", {}).get("settings", {}), module)
    if saved == now or checkpoint["state_dict"].keys() == module.state_dict().keys():
        return
    name = min(saved ^ now)
    raise Refused(
        f"strategy.{name} cannot be {'removed' if name in saved else 'added'} here: it changes the model's "
        f"parameters, and the checkpoint was written {'with' if name in saved else 'without'} it. Keep the "
        "blocks as they were, or start a new run from these weights."
    )


def check_conversion_settings(saved: State, module: nn.Module) -> None:
    """Refuses settings that give the saved weights other shapes or another meaning, also in an export."""
    problems = Problems()
    for name, settings in fixed_settings(module).items():
        for key, now in settings.items():
            if (before := saved.get(name, {}).get(key, now)) != now:
                problems.append(
                    f"strategy.{name}.{key} cannot change on resume or in an export, from {before} to {now}: "
                    "the checkpoint's weights depend on it. Keep it, or start a new run."
                )
    problems.refuse()
