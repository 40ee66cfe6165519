"""Exact resume: what each rank saves about its position in the run, and how it returns there."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities import rank_zero_info
from torch.nn.parallel import DistributedDataParallel

from trainer.chain import Phase, Refused
from trainer.chain.chain import Chain
from trainer.chain.runtime import State
from trainer.engine.checkpoint import serialize
from trainer.engine.checkpoint.io import copy_to_memory
from trainer.engine.lightning import results
from trainer.engine.lightning.packages import is_overridden
from trainer.engine.lightning.protocols import loop_strategy
from trainer.engine.lightning.resume_fit_loop import ExactFitLoop
from trainer.engine.resume import hook_state
from trainer.engine.resume.callback_state import CallbackState, in_batch_norm_epoch
from trainer.engine.resume.data_position import DataPosition
from trainer.engine.resume.module_state import ModuleState, copy_of_weights
from trainer.engine.resume.run_end import RunEnd
from trainer.engine.resume.saved_ranks import SavedRank, find_saved_rank

# The values of a saved state's entry "inexact", with what they mean.
_INEXACT = {
    "batch": "This checkpoint was taken in the middle of a batch, which is done again",
    "hooks": "This checkpoint was taken before the last hooks of its step had run",
    "swapped": "This checkpoint was taken in a validation, while WeightAveraging had swapped the weights",
    "weights": "The weights changed after the run that wrote this checkpoint had stopped",
}
_STANDARD_KEYS = {"state_dict", "optimizer_states", "lr_schedulers", "callbacks", "loops", "chain"}
_MAX_NAMES_SHOWN = 8


def copy_for_second_load(checkpoint: State, module: pl.LightningModule) -> State | None:
    """Returns a copy of ``checkpoint`` for a second ``on_load_checkpoint``, or None if none is needed.

    A resumed run repeats ``on_train_epoch_start``, which may change state that the module has just loaded.
    The module's own entries are copied deeply, because it may keep those objects and change them.
    """
    if not (is_overridden("on_load_checkpoint", module) and is_overridden("on_train_epoch_start", module)):
        return None
    return {
        key: copy.copy(value) if key in _STANDARD_KEYS else copy.deepcopy(value)
        for key, value in checkpoint.items()
    }


class ResumeState:
    """Saves and restores what one rank needs, beyond weights and optimizers, to continue a fit exactly.

    A resume has three steps: ``load`` when the checkpoint is read, ``before_fit`` when the loop starts, and
    ``starting_epoch`` around the first hooks of the epoch that the checkpoint interrupted.

    Args:
        trainer: A Trainer whose loops have been through ``make_exact``.
        chain: The started chain.
        callbacks: The callbacks' state, which was built before the checkpoint was read.
    """

    def __init__(self, trainer: pl.Trainer, chain: Chain, callbacks: CallbackState) -> None:
        assert isinstance(trainer.fit_loop, ExactFitLoop)
        self.trainer = trainer
        self.loop = trainer.fit_loop
        self.strategy = loop_strategy(trainer)
        self.chain = chain
        self.world = chain.site.world
        self.callbacks = callbacks
        self.module_state = ModuleState(trainer)
        self.data = DataPosition(self.loop, chain.site)
        self.run_end = RunEnd(self.loop, chain, callbacks)
        self.stopped_early: str | None = None
        """Why the checkpoint's run trains no further, if early stopping had ended it."""
        self._is_resumed = trainer.ckpt_path is not None
        """Whether the fit was given a checkpoint. The tuner also loads one, to undo its search."""
        self._groups_before_epoch: list[int] = []
        """How many parameter groups each optimizer had before the hooks at this epoch's start."""
        self._source = SavedRank(self.world.rank, same_replicas=True, same_mesh=True)
        # These three are held until a resume is complete.
        self._saved: State | None = None
        self._loaded_weights: State = {}
        self._checkpoint_copy: State | None = None
        callbacks.after_loading()

    # Saving

    def state_dict(self, path: str) -> State:
        """Returns this rank's state, for the checkpoint that is about to be written to ``path``."""
        state = self.run_end.state_to_save()
        if state is not None:
            return serialize.encode(state)
        hooks_follow = self.loop.note_save(path)
        # The checkpoint's state_dict has the buffers of rank 0.
        state = self._present_state(all_buffers=self.world.rank > 0 and not self.strategy.buffers_in_step)
        inexact = None
        if self.callbacks.averagers and self.loop.epoch_loop.val_loop.state_at_start is not None:
            inexact = "swapped"
        elif state["position"]["disturbed"]:
            inexact = "batch"
        elif hooks_follow:
            inexact = "hooks"
        return serialize.encode(state | {"inexact": inexact, "rewind": {}})

    def _present_state(self, all_buffers: bool) -> State:
        with_gradients = (
            self.chain.window.count > 0
            # Under manual optimization, only the module knows whether it still needs its gradients.
            or not self.trainer.lightning_module.automatic_optimization
            or self.callbacks.needs_gradients
        )
        return {
            "callbacks": self.callbacks.state_dict(),
            "groups_before_epoch": self._groups_before_epoch,
            "position": self.loop.position(),
            "layouts": [loader.layout() for loader in self.loop.loaders],
            "fingerprint": self.data.fingerprint,
            "window": self.chain.window.state_dict(),
            "batches_per_update": self.chain.batches_per_update,
            "buffers_in_step": self.strategy.buffers_in_step,
            "module": self.module_state.save(self.loop.training_modes(), all_buffers, with_gradients),
        }

    def take_fingerprint(self) -> None:
        """Updates the fingerprint of the training data, if the loaders are new."""
        self.data.take_fingerprint()

    def note_stop(self) -> None:
        """Records that training stops here. Later checkpoints resume from before the hooks that follow."""
        self.run_end.note_stop(self._present_state(all_buffers=True))

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Surrounds the end of training, where callbacks may put in averaged or pruned weights."""
        if not self.run_end.has_stopped and self.callbacks.acts_at_end:
            self.note_stop()
        with self.run_end.end_hooks():
            yield

    @contextmanager
    def finalizing_weights(self) -> Iterator[None]:
        """Surrounds the ranks' move to common final weights. A longer run continues from before it."""
        if not self.run_end.has_stopped:
            self.note_stop()
        with self.run_end.expected_weight_change():
            yield

    # Reading the checkpoint

    def load(self, checkpoint: State, checkpoint_copy: State | None) -> None:
        """Reads this rank's state. It runs before the optimizers are loaded, and may edit their entries.

        Args:
            checkpoint: The checkpoint that the Trainer is loading.
            checkpoint_copy: What ``copy_for_second_load`` returned for it.

        Raises:
            Refused: If it holds accumulated gradients that this run cannot use.
        """
        states = [each.get("continuation") for each in checkpoint.get("chain", {}).get("ranks", [{}])]
        if states[0] is None:
            self.chain.site.say(
                "This checkpoint has no data position, as it was written without exact_resume or outside a "
                "fit. The run goes on with a new epoch."
            )
            self.loop.begin_new_epoch()
            return
        # Older checkpoints have no mesh, and only data-parallel ranks.
        saved_shape = checkpoint["chain"].get("mesh", {"dp_replicate": len(states)})
        self._source = find_saved_rank(saved_shape, self.chain.site.mesh.shape, self.world.rank)
        self._saved = saved = serialize.decode(copy_to_memory(states[self._source.rank]))
        if saved["window"]["count"]:
            self._check_accumulation(saved["batches_per_update"], len(states))
        if saved["inexact"]:
            self.chain.site.say(f"{_INEXACT[saved['inexact']]}, so this resume is not exact.")
        if saved.get("before_end") is not None and self._source.rank != 0:
            saved["before_end"] = serialize.decode(copy_to_memory(states[0]["before_end"]))
        self.run_end.finished_state = None
        if saved.get("ended"):
            self.run_end.finished_state = {**saved, "rewind": copy.deepcopy(saved["rewind"])}
        hook_state.put_into(saved["rewind"], checkpoint)
        self.callbacks.before_loading_optimizers(checkpoint)
        self._checkpoint_copy = checkpoint_copy
        if self._is_resumed:
            self.loop.skip_sanity_check()

    def _check_accumulation(self, saved_batches_per_update: int, saved_world_size: int) -> None:
        """Refuses a change after which the saved gradients of an unfinished update would be wrong."""
        if saved_batches_per_update != self.chain.batches_per_update:
            setting = self._accumulation_setting()
        elif saved_world_size != self.world.size:
            setting = "trainer.devices"
        elif not self._source.same_mesh:
            setting = "The way in which the blocks split the model"
        else:
            return
        raise Refused(
            f"{setting} cannot change, because this checkpoint was taken in the middle of gradient "
            f"accumulation over {saved_batches_per_update} batches. Keep it, or resume from a checkpoint "
            "that follows an update."
        )

    def _accumulation_setting(self) -> str:
        """Returns the config key that sets the number of batches per update, or else a description."""
        holders = self.chain.plan.holders(Phase.ACCUMULATE)
        if not holders:
            return "The number of batches per update"
        block = holders[0]
        for name, value in block:
            if type(value) is int and value == self.chain.batches_per_update:
                return block.key(name)
        return f"The number of batches per update of strategy.{block.name}"

    # Returning to the saved position

    def before_fit(self) -> None:
        """Builds the loaders, and restores the checkpoint's state if there is one."""
        loop, saved = self.loop, self._saved
        self.run_end.reset()
        loop.disable_restart_logic()
        same_loaders = saved is not None and loop.return_to(saved["position"])
        loop.setup_data()
        self.take_fingerprint()
        for caveat in dict.fromkeys(self._caveats()):
            self.chain.site.say(caveat)
        if saved is not None:
            self._restore(saved)
            if same_loaders:
                self.data.restore(saved, self._source.same_replicas)
        if loop.resuming:
            # This does not raise the peak memory: the gradients, which do not exist yet, take as much.
            self._loaded_weights = copy_of_weights(self.trainer.lightning_module)
        else:
            self._forget_checkpoint()

    def _caveats(self) -> Iterator[str]:
        """Yields the reasons why a resume of this run might not be exact."""
        for loader in self.loop.loaders:
            yield from loader.caveats()
        if self.chain.site.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            yield "Some CUDA kernels vary from run to run. For the same bits, set trainer.deterministic=true."
        model = self.strategy.model
        if not isinstance(model, DistributedDataParallel):
            return
        # The order in which two numbers are added makes no difference.
        if self.chain.site.ranks.size > 2 and (model.static_graph or not model.find_unused_parameters):
            yield (
                "Resume will be exact only to rounding: with static_graph, or without "
                "find_unused_parameters, DDP orders its sums anew after each start."
            )

    def _restore(self, saved: State) -> None:
        self.chain.last_step_skipped = saved["position"]["skipped"]
        if isinstance(self.strategy.model, DistributedDataParallel) and self._source.same_mesh:
            self.strategy.model.require_forward_param_sync = saved["buffers_in_step"]
        hook_state.put_back(saved["rewind"], self.trainer)
        results.load_training_results(self.trainer, saved["position"]["results"])
        self._groups_before_epoch = saved.get("groups_before_epoch", [])
        self.callbacks.restart_swa(self.loop.as_in_epoch)
        self._restore_early_stopping(saved.get("callbacks", {}))

        at_end = self.callbacks.acts_at_end and self.loop.done
        if at_end and self.run_end.finished_state is not None:
            # The model is the run's result, and stays so.
            self.callbacks.apply_loaded_masks()
            self.run_end.note_final_weights()
            return
        self.run_end.finished_state = None
        # After its batch norm epoch, StochasticWeightAveraging has nothing left to do.
        self.loop.only_end_hooks_left = at_end and not in_batch_norm_epoch(self.trainer)
        self._restore_model(saved)
        self._restore_accumulation(saved)

    def _restore_early_stopping(self, saved: State) -> None:
        reason = self.callbacks.restore_decisions(saved)
        if self.callbacks.stoppers:
            # If any rank has decided to stop, all do.
            self.stopped_early = next(filter(None, self.world.all_gather_object(reason)), None)
        if self.stopped_early is not None:
            self.trainer.should_stop = True
            rank_zero_info(self.stopped_early)

    def _restore_model(self, saved: State) -> None:
        if before_end := saved.get("before_end"):
            self.chain.load_weights(before_end["weights"])
            self.callbacks.load_averages(before_end["averages"])
        saved_callbacks = saved.get("callbacks", {})
        self.callbacks.restore_model(saved_callbacks)
        for caveat in self.callbacks.caveats(saved_callbacks):
            self.chain.site.say(caveat)
        if changed := self.module_state.load(saved["module"], self.loop.loader_generator_ids):
            names = ", ".join(changed[:_MAX_NAMES_SHOWN])
            if len(changed) > _MAX_NAMES_SHOWN:
                names += ", ..."
            self.chain.site.say(f"Frozen or unfrozen from here on: {names}.")

    def _restore_accumulation(self, saved: State) -> None:
        self.chain.window.load_state_dict(saved["window"])
        gradients = saved["module"].pop("gradients")
        if self._source.same_mesh:
            # DDP knows the weights that the passes compute with, which may be low-precision copies.
            self.chain.precision.begin_compute()
            self.module_state.load_gradients(gradients)
            self.chain.precision.end_compute()

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """Surrounds the hooks at an epoch's start.

        In a resumed epoch they run for the second time, so whatever they change that the checkpoint holds is
        restored after them.
        """
        saved, trainer = self._saved, self.trainer
        if saved is None:
            self._groups_before_epoch = [len(optimizer.param_groups) for optimizer in trainer.optimizers]
            yield
            return
        before = hook_state.take(trainer, "on_train_epoch_start")
        with (
            hook_state.unlogged(trainer),
            hook_state.without_later_groups(trainer, self._groups_before_epoch),
        ):
            yield
        if self._checkpoint_copy is not None:
            trainer.lightning_module.on_load_checkpoint(copy.copy(self._checkpoint_copy))
        self.chain.load_weights(self._loaded_weights)
        hook_state.put_back(hook_state.changed_since(before, trainer, "on_train_epoch_start"), trainer)
        self.module_state.load(saved["module"], self.loop.loader_generator_ids)
        results.load_training_results(trainer, saved["position"]["results"])
        self._forget_checkpoint()

    def _forget_checkpoint(self) -> None:
        self._saved = None
        self._loaded_weights = {}
        self._checkpoint_copy = None
