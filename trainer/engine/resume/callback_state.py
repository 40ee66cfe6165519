"""Saves and restores what Lightning's own callbacks change or decide, but do not save themselves."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import (
    BaseFinetuning,
    BatchSizeFinder,
    EarlyStopping,
    LearningRateFinder,
    ModelPruning,
    SpikeDetection,
    StochasticWeightAveraging,
    WeightAveraging,
)
from torch import Tensor

from trainer.chain import Refused
from trainer.chain.runtime import State
from trainer.engine.lightning.internals import callbacks_of
from trainer.engine.resume import hook_state, pruning
from trainer.engine.resume.module_state import on_host

_STOPPING_RULES = ("patience", "min_delta", "check_finite", "stopping_threshold", "divergence_threshold")
# The setting that each of EarlyStopping's decisions depends on.
_RULE_BEHIND = {
    "PATIENCE_EXHAUSTED": "min_delta",
    "NON_FINITE_METRIC": "check_finite",
    "STOPPING_THRESHOLD": "stopping_threshold",
    "DIVERGENCE_THRESHOLD": "divergence_threshold",
}


def in_batch_norm_epoch(trainer: pl.Trainer) -> bool:
    """Whether the run has reached the epoch without backward passes that SWA adds for batch norm."""
    return any(
        trainer.current_epoch > swa.swa_end and swa.pl_module_contains_batch_norm(trainer.lightning_module)
        for swa in callbacks_of(trainer, StochasticWeightAveraging)
    )


class CallbackState:
    """The callbacks' part of the resume state of one fit.

    It must be built before the checkpoint is read, because that overwrites some of the callbacks' settings.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer = trainer
        self.module = trainer.lightning_module
        self.stoppers = callbacks_of(trainer, EarlyStopping)
        self.spike_detectors = callbacks_of(trainer, SpikeDetection)
        self.averagers = callbacks_of(trainer, WeightAveraging)
        self.pruners = callbacks_of(trainer, ModelPruning)
        self.stopping_rules = {
            stopper.state_key: {name: getattr(stopper, name) for name in _STOPPING_RULES}
            for stopper in self.stoppers
        }
        for detector in self.spike_detectors:
            # Its load_state_dict asks for the running mean by this wrong name.
            vars(detector).setdefault("running", detector.running_mean)
        self._loaded_masks = pruning.MaskMerger()
        self._mask_hook = None
        if self.pruners:
            self._mask_hook = self.module.register_load_state_dict_pre_hook(self._loaded_masks)
        self._built_groups: list[list[State]] = []
        self._swa_epochs: list[int | None] = []

    def after_loading(self) -> None:
        """Runs once the weights and the callbacks are loaded, and the optimizers are built."""
        if self._mask_hook is not None:
            self._mask_hook.remove()
        self._built_groups = [optimizer.param_groups for optimizer in self.trainer.optimizers]
        for finder, result in ((LearningRateFinder, "learning rate"), (BatchSizeFinder, "batch size")):
            if callbacks_of(self.trainer, finder) and self.trainer.ckpt_path is not None:
                raise Refused(
                    f"{finder.__name__} cannot run in a resumed fit: it would search again and discard the "
                    f"checkpoint's optimizer and position. Remove it, and set the {result} that it found."
                )

    def before_loading_optimizers(self, checkpoint: State) -> None:
        """Undoes what fine-tuning callbacks did to the optimizers, and notes how far SWA had come."""
        if callbacks_of(self.trainer, BaseFinetuning):
            # It has put in groups with the first run's settings. Loading rebuilds them from their members.
            for optimizer, groups in zip(self.trainer.optimizers, self._built_groups, strict=False):
                optimizer.param_groups = groups
        states = [checkpoint.get("callbacks", {}).get(swa.state_key, {}) for swa in self.swas]
        self._swa_epochs = [
            state["latest_update_epoch"] if state.get("scheduler_state") else None for state in states
        ]

    def restart_swa(self, as_in_epoch: Callable[[int], AbstractContextManager[None]]) -> None:
        """Has SWA build its scheduler, which it does only at the start of an epoch that it averages."""
        for swa, epoch in zip(self.swas, self._swa_epochs, strict=False):
            if epoch is not None:
                groups = hook_state.take(self.trainer, "on_train_epoch_start")["groups"]
                with as_in_epoch(epoch):
                    swa.on_train_epoch_start(self.trainer, self.module)
                hook_state.put_back({"groups": groups}, self.trainer)

    @property
    def swas(self) -> list[StochasticWeightAveraging]:
        """The StochasticWeightAveraging (SWA) callbacks that know their epochs."""
        # They learn them in on_fit_start, and a learning rate finder saves a checkpoint before that.
        return [
            swa for swa in callbacks_of(self.trainer, StochasticWeightAveraging) if hasattr(swa, "swa_end")
        ]

    @property
    def acts_at_end(self) -> bool:
        """Whether a callback replaces the weights in ``on_train_end``."""
        return bool(self.averagers or self.swas or self.pruners)

    @property
    def needs_gradients(self) -> bool:
        """Whether to save the gradients. SWA's batch norm epoch steps on those of the epoch before it."""
        return any(self.trainer.current_epoch >= swa.swa_end for swa in self.swas)

    def averages(self) -> list[dict[str, Tensor]]:
        """Returns the tensors that each WeightAveraging callback holds, without copying them."""
        found = []
        for averager in self.averagers:
            checkpoint: State = {"state_dict": {}}
            averager.on_save_checkpoint(self.trainer, self.module, checkpoint)
            held = checkpoint["state_dict"] | checkpoint.get("averaging_state", {})
            found.append({name: value for name, value in held.items() if torch.is_tensor(value)})
        return found

    def load_averages(self, saved: list[dict[str, Tensor]]) -> None:
        """Copies saved values into the tensors of ``averages``."""
        for held, values in zip(self.averages(), saved, strict=False):
            for name in held.keys() & values.keys():
                held[name].copy_(values[name])

    def state_dict(self) -> State:
        """Returns this rank's part. Lightning saves only rank 0's callbacks, and not all of their state."""
        own_buffers = dict(self.module.named_buffers()) if self.trainer.global_rank else {}
        return {
            "stopping_rules": self.stopping_rules,
            "stoppers": {stopper.state_key: stopper.state_dict() for stopper in self.stoppers},
            "spikes": [_recent_losses(detector) for detector in self.spike_detectors],
            "averaged_buffers": [
                {name: on_host(held[name]) for name in held.keys() & own_buffers.keys()}
                for held in self.averages()
            ],
            "swa_epochs": [[swa.swa_start, swa.swa_end] for swa in self.swas],
            "pruned": pruning.pruned_tensors(self.module) if self.pruners else {},
        }

    def restore_decisions(self, saved: State) -> str | None:
        """Restores the state of spike detection and early stopping.

        Returns:
            Why early stopping has ended the run, if it has and its present settings still say so.
        """
        for detector, losses in zip(self.spike_detectors, saved.get("spikes", ()), strict=False):
            detector.last_val = losses["last"]
            vars(detector.running_mean).update(losses["window"])
            detector.running_mean.to(self.module.device)
        reason = None
        for stopper in self.stoppers:
            key = stopper.state_key
            if key in saved.get("stoppers", {}):
                stopper.load_state_dict(saved["stoppers"][key])
            rules = self.stopping_rules[key]
            if _still_stops(stopper, rules, saved.get("stopping_rules", {}).get(key)):
                cause = (stopper.stopping_reason_message or "").removesuffix("Signaling Trainer to stop.")
                reason = (
                    f"EarlyStopping has ended this run. {cause}To go on, raise its patience, change its "
                    "threshold, or remove it."
                )
        return reason

    def restore_model(self, saved: State) -> None:
        """Restores this rank's averaged buffers, and the pruning masks."""
        self.load_averages(saved.get("averaged_buffers", []))
        if self.pruners:
            pruning.apply_masks(self.module, saved.get("pruned") or self._loaded_masks.found)

    def apply_loaded_masks(self) -> None:
        """Prunes the module with the masks that were in the checkpoint's ``state_dict``, if any."""
        pruning.apply_masks(self.module, self._loaded_masks.found)

    def caveats(self, saved: State) -> Iterator[str]:
        """Yields the reasons why the callbacks make this resume inexact."""
        epoch = self.trainer.current_epoch
        for swa, (start, end) in zip(self.swas, saved.get("swa_epochs", ()), strict=False):
            has_batch_norm = swa.pl_module_contains_batch_norm(self.module)
            moved_start = start != swa.swa_start and epoch >= min(start, swa.swa_start)
            if moved_start or (end != swa.swa_end and epoch > end and has_batch_norm):
                yield (
                    "StochasticWeightAveraging's first or last epoch has moved, with max_epochs or "
                    "swa_epoch_start, after the run had passed it. So this resume is not exact."
                )
        was_pruned = saved.get("pruned") or self._loaded_masks.found
        if self.pruners and "pruned" not in saved and not was_pruned:
            yield "This checkpoint lacks ModelPruning's masks, so this resume is not exact."
        elif self.pruners and was_pruned:
            yield (
                "ModelPruning does not save the weights that use_lottery_ticket_hypothesis goes back to. "
                "Unless that is False, this resume is not exact."
            )


def _still_stops(stopper: EarlyStopping, rules: State, saved_rules: State | None) -> bool:
    """Whether ``stopper`` had ended the run, and would have under the present ``rules`` too.

    If it would not have, its decision is cleared. It also gets back the present patience, which the
    checkpoint has overwritten.
    """
    if saved_rules is None or saved_rules["patience"] != rules["patience"]:
        stopper.patience = rules["patience"]
    reason = stopper.stopping_reason
    if reason.name == "NOT_STOPPED":
        return False
    rule = _RULE_BEHIND[reason.name]
    still_valid = saved_rules is None or saved_rules[rule] == rules[rule]
    if reason.name == "PATIENCE_EXHAUSTED" and saved_rules != rules:
        still_valid = still_valid and stopper.wait_count >= stopper.patience
    if not still_valid:
        stopper.stopping_reason = type(reason).NOT_STOPPED
        stopper.stopping_reason_message = None
        stopper.stopped_epoch = 0
    return still_valid


def _recent_losses(detector: SpikeDetection) -> State:
    """Returns the window of losses behind the detector's running mean, which its ``state_dict`` omits."""
    held = vars(detector.running_mean).items()
    window = {name: on_host(value) for name, value in held if isinstance(value, Tensor) or type(value) is int}
    window.pop("window", None)
    return {"last": float(detector.last_val), "window": window}
