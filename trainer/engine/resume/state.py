"""Exact resume: what each rank saves about its place in the run, and how it returns there."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import BaseFinetuning
from pytorch_lightning.utilities import rank_zero_info
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch.nn.parallel import DistributedDataParallel

from trainer.chain import Pace, Refused
from trainer.chain.chain import Chain
from trainer.chain.distributed.mesh import DATA_AXES
from trainer.chain.runtime import State
from trainer.engine.checkpoint import serialize
from trainer.engine.checkpoint.io import read_in
from trainer.engine.data.base import ALLOW_CHANGED_DATA, ResumableLoader
from trainer.engine.data.fingerprint import digest
from trainer.engine.lightning import results
from trainer.engine.lightning.host import host_of
from trainer.engine.lightning.resume_fit_loop import ExactFitLoop
from trainer.engine.resume import hook_state
from trainer.engine.resume.callback_state import CallbackState, callbacks_of, in_batch_norm_epoch, on_host
from trainer.engine.resume.module_state import ModuleState

_INEXACT = {
    "batch": "This checkpoint was taken in the middle of a batch, which is done again",
    "hooks": "This checkpoint was taken before the last hooks of its step had run",
    "swapped": "This checkpoint was taken in a validation, while WeightAveraging had swapped the weights",
    "weights": "The weights changed after the run that wrote this checkpoint had stopped",
}


_STANDARD_KEYS = {"state_dict", "optimizer_states", "lr_schedulers", "callbacks", "loops", "chain"}


def copy_for_second_load(checkpoint: State, module: pl.LightningModule) -> State | None:
    """A copy for ``on_load_checkpoint``, if the module keeps state there that an epoch's start may change."""
    if not (is_overridden("on_load_checkpoint", module) and is_overridden("on_train_epoch_start", module)):
        return None
    return {
        key: copy.copy(value) if key in _STANDARD_KEYS else copy.deepcopy(value)
        for key, value in checkpoint.items()
    }


class ResumeState:
    def __init__(self, trainer: pl.Trainer, chain: Chain, callbacks: CallbackState) -> None:
        assert isinstance(trainer.fit_loop, ExactFitLoop)
        self.trainer, self.chain, self.loop = trainer, chain, trainer.fit_loop
        self.strategy = host_of(trainer)
        self.ranks, self.say = chain.site.world, chain.site.say
        self.module_state = ModuleState(trainer)
        self.fingerprint = ""
        self._fingerprinted: list[ResumableLoader] | None = None
        self.saved: State | None = None
        self.same_ranks = True
        self._weights: State = {}
        self._as_read: State | None = None
        self._cut: tuple[State, State, str] | None = None
        self.callbacks = callbacks
        self.callbacks.after_loading()
        self.stopped_early: str | None = None
        """Why the checkpoint's run trains no further, if early stopping had ended it."""
        self._built_groups = [optimizer.param_groups for optimizer in trainer.optimizers]
        self._groups_before_epoch: list[int] = []
        self._swa_epochs: list[int | None] = []
        self._before_end: State | None = None
        """The weights and averages from before the run's last hooks, if callbacks replace them there."""
        self._ended = False
        self._final_weights: str | None = None
        self._unchanged: State | None = None
        """This rank's saved state, if the run that wrote it had ended and this one trains nothing."""

    # Saving

    def state_dict(self, path: str) -> State:
        if self._cut is None and self._unchanged is None:
            early = self.loop.note_save(path)
            state = self._state(all_buffers=self.ranks.rank > 0 and not self.strategy.buffers_in_step)
            inexact = "batch" if state["position"]["disturbed"] else "hooks" if early else None
            if self.callbacks.averagers and self.loop.epoch_loop.val_loop.before is not None:
                inexact = "swapped"
            return serialize.encode(state | {"inexact": inexact, "rewind": {}})
        now = digest(self.chain.site.weights)
        if self._cut is None:
            assert self._unchanged is not None
            state, changed = self._unchanged, now != self._final_weights
        else:
            state, before_hooks, weights = self._cut
            rewind = hook_state.changed_since(before_hooks, self.trainer, "on_train_epoch_end")
            state = state | {"rewind": rewind, "inexact": None, "ended": self._ended, "before_end": None}
            changed = now != weights
            if self._before_end is not None:
                changed = self._final_weights not in (None, now)
                # The ranks hold the same weights, and their own buffers are in the state already.
                state["before_end"] = self._before_end if self.ranks.rank == 0 else {}
        return serialize.encode(state | {"inexact": "weights", "before_end": None} if changed else state)

    def note_cut(self) -> None:
        """A stop has cut the epoch short. Later checkpoints go back to here, before its closing hooks."""
        before_hooks = hook_state.take(self.trainer, "on_train_epoch_end")
        self._cut = self._state(all_buffers=True), before_hooks, digest(self.chain.site.weights)
        replicated = self.chain.pace is Pace.TOGETHER and not self.strategy.splits_weights
        if self.callbacks.acts_at_end and replicated:
            self._before_end = self._weights_and_averages() if self.ranks.rank == 0 else {}

    def _weights_and_averages(self) -> State:
        # Only the hooks at the end of a cut epoch can still update an average.
        averages = self.callbacks.averages() if self.loop.owed != "epoch" else []
        return {
            "weights": self._copy_of_weights(),
            "averages": [{name: on_host(value) for name, value in held.items()} for held in averages],
        }

    def _copy_of_weights(self) -> State:
        weights = self.trainer.lightning_module.state_dict()
        for name, value in weights.items():
            weights[name] = on_host(value) if torch.is_tensor(value) else copy.deepcopy(value)
        return weights

    @contextmanager
    def ending(self) -> Iterator[None]:
        """Inside, callbacks may put averaged or pruned weights in place of those that a longer run needs."""
        if self._cut is None and self.callbacks.acts_at_end:
            self.note_cut()
        self._ended = True
        yield
        if self._before_end is not None:
            self._final_weights = digest(self.chain.site.weights)

    @contextmanager
    def settling(self) -> Iterator[None]:
        """Inside, the ranks end the run on common weights. A longer run goes on from before that."""
        if self._cut is None:
            self.note_cut()
        assert self._cut is not None
        state, before_hooks, weights = self._cut
        unchanged = weights == digest(self.chain.site.weights)
        yield
        if unchanged:
            self._cut = state, before_hooks, digest(self.chain.site.weights)

    def _state(self, all_buffers: bool) -> State:
        # Under manual optimization, only the module knows whether its gradients are spent.
        gradients = self.chain.window.count > 0 or not self.trainer.lightning_module.automatic_optimization
        gradients = gradients or self.callbacks.needs_gradients
        return {
            "callbacks": self.callbacks.state_dict(),
            "groups_before_epoch": self._groups_before_epoch,
            "position": self.loop.position(),
            "layouts": [loader.layout() for loader in self.loop.loaders],
            "fingerprint": self.fingerprint,
            "window": self.chain.window.state_dict(),
            "batches_per_update": self.chain.batches_per_update,
            "buffers_in_step": self.strategy.buffers_in_step,
            "module": self.module_state.save(self.loop.training_modes(), all_buffers, gradients),
        }

    # Loading

    def load(self, checkpoint: State, as_read: State | None) -> None:
        """Comes before the optimizers are loaded from ``checkpoint``."""
        shares = [share.get("continuation") for share in checkpoint.get("chain", {}).get("ranks", [{}])]
        if shares[0] is None:
            self.say(
                "This checkpoint has no data position, as it was written without exact_resume or outside a "
                "fit. The run goes on with a new epoch."
            )
            self.loop.begin_new_epoch()
            return
        shape = checkpoint["chain"].get("mesh", {"dp_replicate": len(shares)})
        replicas = math.prod(shape.get(axis, 1) for axis in DATA_AXES)
        self.same_ranks = (len(shares), replicas) == (self.ranks.size, self.chain.site.ranks.size)
        self.saved = saved = serialize.decode(read_in(shares[self.ranks.rank % len(shares)]))
        same_window = saved["batches_per_update"] == self.chain.batches_per_update
        if saved["window"]["count"] and not (self.same_ranks and same_window):
            raise Refused(
                f"{'trainer.devices' if same_window else 'strategy.gradient_merge.k_steps'} cannot change, "
                "because this checkpoint was taken between merged batches. Keep it, or resume from one that "
                "follows an update."
            )
        if saved["inexact"]:
            self.say(f"{_INEXACT[saved['inexact']]}, so this resume is not exact.")
        if saved.get("before_end") is not None and self.ranks.rank % len(shares):
            saved["before_end"] = serialize.decode(read_in(shares[0]["before_end"]))
        self._unchanged = {**saved, "rewind": copy.deepcopy(saved["rewind"])} if saved.get("ended") else None
        hook_state.put_into(saved["rewind"], checkpoint)
        if callbacks_of(self.trainer, BaseFinetuning):
            # It has put in groups with the settings of the first run. The saved members rebuild them.
            for optimizer, groups in zip(self.trainer.optimizers, self._built_groups, strict=False):
                optimizer.param_groups = groups
        states = [checkpoint.get("callbacks", {}).get(swa.state_key, {}) for swa in self.callbacks.swas]
        self._swa_epochs = [
            state["latest_update_epoch"] if state.get("scheduler_state") else None for state in states
        ]
        self._as_read = as_read
        self.loop.skip_sanity_check()

    def before_fit(self) -> None:
        loop, saved = self.loop, self.saved
        self._cut, self._before_end, self._ended, self._final_weights = None, None, False, None
        loop.forget_restart()
        same_loaders = saved is not None and loop.return_to(saved["position"])
        loop.setup_data()
        self.take_fingerprint()
        for caveat in dict.fromkeys(self._caveats()):
            self.say(caveat)
        if saved is not None:
            self._restore(saved)
            if same_loaders:
                self._place_loaders(saved)
        if not loop.resuming:
            self._forget_checkpoint()
            return
        # The gradients, which do not exist yet, will take as much memory as this copy.
        self._weights = self._copy_of_weights()

    def _forget_checkpoint(self) -> None:
        self.saved, self._weights, self._as_read = None, {}, None

    def take_fingerprint(self) -> None:
        if self._fingerprinted != self.loop.loaders:
            self._fingerprinted = list(self.loop.loaders)
            own = getattr(self.trainer.datamodule, "fingerprint", None)  # type: ignore[attr-defined]
            prints = [loader.take_fingerprint() for loader in self.loop.loaders]
            self.fingerprint = digest(own() if callable(own) else prints)

    def _caveats(self) -> Iterator[str]:
        for loader in self.loop.loaders:
            yield from loader.caveats()
        if self.chain.site.device.type == "cuda" and not torch.are_deterministic_algorithms_enabled():
            yield "Some CUDA kernels vary from run to run. For the same bits, set trainer.deterministic=true."
        model = self.strategy.model
        if not isinstance(model, DistributedDataParallel):
            return
        if self.ranks.size > 2 and (model.static_graph or not model.find_unused_parameters):
            yield (
                "Resume will be exact only to rounding: with static_graph, or without "
                "find_unused_parameters, DDP orders its sums anew after each start."
            )

    def _restore(self, saved: State) -> None:
        self.strategy.chain.last_step_skipped = saved["position"]["skipped"]
        if isinstance(self.strategy.model, DistributedDataParallel) and self.same_ranks:
            self.strategy.model.require_forward_param_sync = saved["buffers_in_step"]
        hook_state.put_back(saved["rewind"], self.trainer)
        results.load_training_results(self.trainer, saved["position"]["results"])
        self._groups_before_epoch = saved.get("groups_before_epoch", [])
        self._restore_callbacks(saved)
        if self._unchanged is not None:
            return
        if asked := self.module_state.load(saved["module"], self.loop.loaders_generators):
            self.say(f"Frozen or thawed from here on: {', '.join(asked[:8])}{', ...' * (len(asked) > 8)}.")
        self.chain.window.load_state_dict(saved["window"])
        gradients = saved["module"].pop("gradients")
        if self.same_ranks:
            # DDP knows the weights that the passes compute with, which may be 16-bit copies.
            self.chain.precision.begin_compute()
            self.module_state.load_gradients(gradients)
            self.chain.precision.end_compute()

    def _restore_callbacks(self, saved: State) -> None:
        callbacks, own = self.callbacks, saved.get("callbacks", {})
        self._start_swa_again()
        reason = callbacks.restore_decisions(own)
        if callbacks.stoppers:
            self.stopped_early = next(filter(None, self.ranks.all_gather_object(reason)), None)
        if self.stopped_early is not None:
            self.trainer.should_stop = True
            rank_zero_info(self.stopped_early)
        idle = callbacks.acts_at_end and self.loop.done
        if idle and self._unchanged is not None:
            # The model is the run's result, and stays so.
            callbacks.apply_masks(callbacks.loaded_masks.found)
            self._final_weights = digest(self.chain.site.weights)
            return
        self._unchanged = None
        # After its batch norm epoch, StochasticWeightAveraging has nothing left to do.
        self.loop.owes_end = idle and not in_batch_norm_epoch(self.trainer)
        if before_end := saved.get("before_end"):
            self.chain.load_weights(before_end["weights"])
            callbacks.load_averages(before_end["averages"])
        callbacks.restore_model(own)
        for caveat in callbacks.caveats(own):
            self.say(caveat)

    def _start_swa_again(self) -> None:
        """StochasticWeightAveraging builds its scheduler only at the start of an epoch that it averages."""
        for swa, epoch in zip(self.callbacks.swas, self._swa_epochs, strict=False):
            if epoch is not None:
                groups = hook_state.take(self.trainer, "on_train_epoch_start")["groups"]
                with self.loop.as_in_epoch(epoch):
                    swa.on_train_epoch_start(self.trainer, self.trainer.lightning_module)
                hook_state.put_back({"groups": groups}, self.trainer)

    def _place_loaders(self, saved: State) -> None:
        loop, positions = self.loop, saved["position"]["loaders"]
        if not positions:
            return
        # With another number of ranks, only the first is sure to see what it saw before.
        differs = saved["fingerprint"] != self.fingerprint and (self.same_ranks or self.ranks.rank == 0)
        if self.ranks.all_reduce_numbers([differs], "max")[0] or len(positions) != len(loop.loaders):
            if not self.strategy.allow_changed_data:
                raise Refused(
                    f"The training data has changed since the checkpoint was written. {ALLOW_CHANGED_DATA}"
                )
            self.say("The training data has changed, so the run goes on with a new epoch.")
            loop.end_epoch_here()
            return
        left, any_moved = [], False
        for loader, position, layout in zip(loop.loaders, positions, saved["layouts"], strict=True):
            any_moved |= (moved := layout != loader.layout())
            if moved and not position["over"]:
                left.append(loader.batches_left(position))
            if not moved or loader.can_take_over(position, layout):
                loader.load(position)
            elif position["over"]:
                self.say(
                    "Under the new settings, what the sampler or stream kept from earlier epochs is not "
                    "restored."
                )
        if left and saved["window"]["count"]:
            self.say("The update under way mixes batches of the old and the new size.")
        if left:
            # Shorter loaders start again, so the longest one says when the epoch ends.
            loader, position = max(
                zip(loop.loaders, positions, strict=True), key=lambda pair: pair[0].length or 0
            )
            loop.move_in_epoch(count := loader.batches_left(position))
            self.say(
                f"The epoch goes on from the samples consumed, with {count} batches of the new size left."
            )
        elif any_moved and loop.resuming and saved["position"]["fetched"] and loop.loaders[0].length:
            loop.move_in_epoch(0)

    @contextmanager
    def starting_epoch(self) -> Iterator[None]:
        """The hooks at a resumed epoch's start run a second time: this takes back what they do twice."""
        saved, trainer = self.saved, self.trainer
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
        if self._as_read is not None:
            trainer.lightning_module.on_load_checkpoint(copy.copy(self._as_read))
        self.chain.load_weights(self._weights)
        hook_state.put_back(hook_state.changed_since(before, trainer, "on_train_epoch_start"), trainer)
        self.module_state.load(saved["module"], self.loop.loaders_generators)
        results.load_training_results(trainer, saved["position"]["results"])
        self._forget_checkpoint()
