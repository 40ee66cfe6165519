"""What Lightning's own callbacks change or decide but do not save, and how a resumed run gets it back."""

from collections.abc import Iterator
from typing import Any, TypeVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import (
    EarlyStopping,
    LearningRateFinder,
    ModelPruning,
    SpikeDetection,
    StochasticWeightAveraging,
    WeightAveraging,
)
from pytorch_lightning.callbacks.early_stopping import EarlyStoppingReason
from torch import Tensor, nn
from torch.nn.utils import prune

from trainer.chain import Refused
from trainer.chain.runtime import State

C = TypeVar("C")

_STOPPING_RULES = ("patience", "min_delta", "check_finite", "stopping_threshold", "divergence_threshold")
_RULE_BEHIND = {
    EarlyStoppingReason.PATIENCE_EXHAUSTED: "min_delta",
    EarlyStoppingReason.NON_FINITE_METRIC: "check_finite",
    EarlyStoppingReason.STOPPING_THRESHOLD: "stopping_threshold",
    EarlyStoppingReason.DIVERGENCE_THRESHOLD: "divergence_threshold",
}


def callbacks_of(trainer: pl.Trainer, kind: type[C]) -> list[C]:
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def in_batch_norm_epoch(trainer: pl.Trainer) -> bool:
    """Whether the run has reached the epoch without backward passes that SWA adds for batch norm."""
    return any(
        trainer.current_epoch > swa.swa_end and swa.pl_module_contains_batch_norm(trainer.lightning_module)
        for swa in callbacks_of(trainer, StochasticWeightAveraging)
    )


class CallbackState:
    """Belongs to one fit. It is built before the checkpoint is read, which overwrites callbacks' settings."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self.trainer, self.module = trainer, trainer.lightning_module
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
        self.loaded_masks = _MaskMerger()
        self._merging = self.pruners and self.module.register_load_state_dict_pre_hook(self.loaded_masks)

    def after_loading(self) -> None:
        if self._merging:
            self._merging.remove()
        if callbacks_of(self.trainer, LearningRateFinder) and self.trainer.ckpt_path is not None:
            raise Refused(
                "LearningRateFinder cannot run in a resumed fit: it would search again and discard the "
                "checkpoint's optimizer and position. Remove it, and set the learning rate that it found."
            )

    @property
    def swas(self) -> list[StochasticWeightAveraging]:
        # One learns its epochs in on_fit_start, and a learning rate finder saves a checkpoint before that.
        return [
            swa for swa in callbacks_of(self.trainer, StochasticWeightAveraging) if hasattr(swa, "swa_end")
        ]

    @property
    def acts_at_end(self) -> bool:
        """Whether a callback replaces the weights in ``on_train_end``."""
        return bool(self.averagers or self.swas or self.pruners)

    @property
    def needs_gradients(self) -> bool:
        """The batch norm epoch ends with an optimizer step, on the gradients of the epoch before it."""
        return any(self.trainer.current_epoch >= swa.swa_end for swa in self.swas)

    def averages(self) -> list[dict[str, Tensor]]:
        """The tensors that each WeightAveraging holds: themselves, not copies."""
        found = []
        for averager in self.averagers:
            checkpoint: State = {"state_dict": {}}
            averager.on_save_checkpoint(self.trainer, self.module, checkpoint)
            held = checkpoint["state_dict"] | checkpoint.get("averaging_state", {})
            found.append({name: value for name, value in held.items() if torch.is_tensor(value)})
        return found

    def load_averages(self, saved: list[dict[str, Tensor]]) -> None:
        for held, values in zip(self.averages(), saved, strict=False):
            for name in held.keys() & values.keys():
                held[name].copy_(values[name])

    def state_dict(self) -> State:
        """This rank's part. Lightning saves only rank 0's callbacks, and not all of their state."""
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
            "pruned": _pruned_tensors(self.module) if self.pruners else {},
        }

    def restore_decisions(self, saved: State) -> str | None:
        """Returns why early stopping has ended the run, if it has and its settings still say so."""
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
        self.load_averages(saved.get("averaged_buffers", []))
        if self.pruners:
            self.apply_masks(saved.get("pruned") or self.loaded_masks.found)

    def apply_masks(self, pruned: dict[str, State]) -> None:
        for name, tensors in pruned.items():
            path, _, attribute = name.rpartition(".")
            owner = self.module.get_submodule(path)
            weight = getattr(owner, attribute)
            weight.detach().copy_(tensors["orig"])
            prune.custom_from_mask(owner, attribute, tensors["mask"].to(weight.device))
            if "masked" in tensors:
                # The next pruning ranks the weights as the latest forward pass saw them.
                setattr(owner, attribute, tensors["masked"].to(weight.device))

    def caveats(self, saved: State) -> Iterator[str]:
        epoch = self.trainer.current_epoch
        for swa, (start, end) in zip(self.swas, saved.get("swa_epochs", ()), strict=False):
            has_batch_norm = swa.pl_module_contains_batch_norm(self.module)
            moved_start = start != swa.swa_start and epoch >= min(start, swa.swa_start)
            if moved_start or (end != swa.swa_end and epoch > end and has_batch_norm):
                yield (
                    "StochasticWeightAveraging's first or last epoch has moved, with max_epochs or "
                    "swa_epoch_start, after the run had passed it. So this resume is not exact."
                )
        was_pruned = saved.get("pruned") or self.loaded_masks.found
        if self.pruners and "pruned" not in saved and not was_pruned:
            yield "This checkpoint lacks ModelPruning's masks, so this resume is not exact."
        elif self.pruners and was_pruned:
            yield (
                "ModelPruning does not save the weights that use_lottery_ticket_hypothesis goes back to. "
                "Unless that is False, this resume is not exact."
            )


def on_host(value: Any) -> Any:
    return value.detach().to("cpu", copy=True) if torch.is_tensor(value) else value


def _still_stops(stopper: EarlyStopping, rules: State, saved_rules: State | None) -> bool:
    """Applies the user's present patience, and clears a decision that the present rules would not make."""
    if saved_rules is None or saved_rules["patience"] != rules["patience"]:
        stopper.patience = rules["patience"]
    reason = stopper.stopping_reason
    if reason is EarlyStoppingReason.NOT_STOPPED:
        return False
    rule = _RULE_BEHIND[reason]
    stands = saved_rules is None or saved_rules[rule] == rules[rule]
    if reason is EarlyStoppingReason.PATIENCE_EXHAUSTED and saved_rules != rules:
        stands = stands and stopper.wait_count >= stopper.patience
    if not stands:
        stopper.stopping_reason, stopper.stopping_reason_message = EarlyStoppingReason.NOT_STOPPED, None
        stopper.stopped_epoch = 0
    return stands


def _recent_losses(detector: SpikeDetection) -> State:
    """Its ``state_dict`` leaves out the window of losses that the running mean covers."""
    held = vars(detector.running_mean).items()
    window = {name: on_host(value) for name, value in held if isinstance(value, Tensor) or type(value) is int}
    window.pop("window", None)
    return {"last": float(detector.last_val), "window": window}


def _pruned_tensors(module: nn.Module) -> dict[str, State]:
    """By default ModelPruning saves only the product of each weight and its mask."""
    found = {}
    for path, owner in module.named_modules():
        for name, mask in owner.named_buffers(recurse=False):
            attribute = name.removesuffix("_mask")
            if attribute != name and hasattr(owner, f"{attribute}_orig"):
                found[f"{path}.{attribute}".lstrip(".")] = {
                    "orig": on_host(getattr(owner, f"{attribute}_orig")),
                    "mask": on_host(mask),
                    "masked": on_host(getattr(owner, attribute)),
                }
    return found


class _MaskMerger:
    """Lets a model that is not pruned yet load a state that keeps weights and masks apart."""

    def __init__(self) -> None:
        self.found: dict[str, State] = {}

    def __call__(self, module: nn.Module, state: State, *_: Any) -> None:
        for name, _param in module.named_parameters():
            if f"{name}_orig" in state and f"{name}_mask" in state:
                self.found[name] = {"orig": state.pop(f"{name}_orig"), "mask": state.pop(f"{name}_mask")}
                state[name] = self.found[name]["orig"] * self.found[name]["mask"]
