"""Builds the optimizer and its learning rate schedule from the config."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import pytorch_lightning as pl
import torch
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from trainer.app.config import targets
from trainer.app.config.schema import Config, Settings
from trainer.chain import Refused
from trainer.chain.optimizers import Group
from trainer.engine.callbacks.progress import total_steps
from trainer.engine.layer_decay import layer_depths, split_by_depth
from trainer.engine.param_groups import apply_lr_scales, build_groups
from trainer.engine.schedules import Constant

# Keys under ``scheduler`` that tell Lightning when to step it, and are not its arguments.
_LIGHTNING_KEYS = ("interval", "frequency", "monitor")
_LR_ARGUMENTS = ("max_lr", "base_lr", "min_lr")
# A frequency at which Lightning never steps a scheduler, which leaves it to PlateauStepper.
_BY_VALIDATION = sys.maxsize


def optimizer_section(settings: Settings) -> Config:
    """Returns the optimizer's target and arguments, without those that are null.

    The built-in files' ``amsgrad: false`` is left out too if another ``_target_`` does not take it.
    """
    section = {key: value for key, value in settings.optimizer.items() if value is not None}
    if "amsgrad" not in targets.parameters(targets.locate("optimizer", section["_target_"])):
        return {key: value for key, value in section.items() if (key, value) != ("amsgrad", False)}
    return section


def scheduler_section(settings: Settings) -> Config | None:
    """Returns the scheduler's target and arguments, or None if there is no scheduler.

    The built-in files' ``warmup_steps: null`` is left out, because another ``_target_`` may not take it.
    """
    return settings.scheduler and {
        key: value
        for key, value in settings.scheduler.items()
        if key not in _LIGHTNING_KEYS and (key, value) != ("warmup_steps", None)
    }


def install_optimizers(task: pl.LightningModule, settings: Settings) -> None:
    """Gives ``task`` a ``configure_optimizers`` that follows the config."""
    own = task.configure_optimizers if settings.own_optimizer else None
    # The layers are found before any block wraps them, so that every chain has the same learning rates.
    depths = layer_depths(task) if settings.layer_decay != 1 else {}
    task.configure_optimizers = functools.partial(_configure, task, settings, own, depths)  # type: ignore[method-assign]


def _configure(
    task: pl.LightningModule, settings: Settings, own: Callable[[], Any] | None, depths: dict[str, int]
) -> Any:
    """The task's ``configure_optimizers``. ``own`` is its original one, under ``optimizer=own``."""
    section = scheduler_section(settings)
    constant = not section or (
        targets.locate("scheduler", section["_target_"]) is Constant and not section.get("warmup_steps")
    )
    if own is None:
        optimizer, scales = build_optimizer(task, settings, depths)
    elif constant:
        return own()
    else:
        optimizer, scales = own(), []
        if not isinstance(optimizer, Optimizer):
            raise Refused(
                "scheduler would have no effect: under optimizer=own, configure_optimizers returns more than "
                "one optimizer or a schedule of its own. Remove one of the two."
            )
    if not task.automatic_optimization and not constant:
        raise Refused(
            "scheduler would never be stepped, because the task optimizes manually. Set scheduler=constant, "
            "or use optimizer=own and step the task's own."
        )
    if not section or not task.automatic_optimization:
        return optimizer
    return {
        "optimizer": optimizer,
        "lr_scheduler": _schedule(task.trainer, optimizer, scales, section, settings),
    }


def build_optimizer(
    task: pl.LightningModule, settings: Settings, depths: dict[str, int] | None = None
) -> tuple[Optimizer, list[float]]:
    """Returns the optimizer, and the factor on the learning rate of each of its parameter groups."""
    section = optimizer_section(settings)
    groups = build_groups(task, settings.param_groups)
    if settings.layer_decay != 1:
        groups = split_by_depth(task, groups, settings.layer_decay, depths or layer_depths(task))
    target = targets.locate("optimizer", section["_target_"])
    has_kernel_choice = section.keys() & {"fused", "foreach", "differentiable"}
    if target in (torch.optim.Adam, torch.optim.AdamW) and not has_kernel_choice and _fusable(groups):
        section["fused"] = True
    if isinstance(section.get("betas"), list):
        section["betas"] = [float(beta) if type(beta) is int else beta for beta in section["betas"]]
    optimizer = targets.build("optimizer", section, groups)
    if not isinstance(optimizer, Optimizer):
        raise Refused(
            f"optimizer._target_ gave a {type(optimizer).__name__}, which is not a torch optimizer."
        )
    if "weight_decay" not in optimizer.defaults and any("weight_decay" in group for group in groups):
        raise Refused(
            f"param_groups: {type(optimizer).__name__} has no weight_decay. Remove it from the groups."
        )
    return optimizer, apply_lr_scales(optimizer.param_groups)


def _fusable(groups: list[Group]) -> bool:
    params = (param for group in groups for param in group["params"])
    return all(not is_lazy(param) and param.is_floating_point() and param.is_contiguous() for param in params)


def _schedule(
    trainer: pl.Trainer, optimizer: Optimizer, scales: list[float], section: Config, settings: Settings
) -> dict[str, Any]:
    """Builds the scheduler, and returns it in the form of Lightning's ``lr_scheduler`` config."""
    section = dict(section)
    arguments = targets.parameters(targets.locate("scheduler", section["_target_"]))
    if "total_steps" in arguments and not section.keys() & {"total_steps", "epochs"}:
        section["total_steps"] = total_steps(trainer)
        if section["total_steps"] is None:
            raise Refused(
                "scheduler needs the length of the run, which is not known. Set trainer.max_steps, or "
                "use scheduler=constant."
            )
    if any(scale != 1 for scale in scales):
        # A single number here would give every group the same learning rate.
        for key in _LR_ARGUMENTS:
            if isinstance(section.get(key), int | float):
                section[key] = [section[key] * scale for scale in scales]
    scheduler = targets.build("scheduler", section, optimizer)
    timing: Config = {"interval": "step"}
    if isinstance(scheduler, ReduceLROnPlateau):
        timing = {"interval": "epoch", "frequency": _BY_VALIDATION, "monitor": settings.checkpoint.monitor}
    given = {key: value for key, value in (settings.scheduler or {}).items() if key in _LIGHTNING_KEYS}
    if "interval" in given:
        timing["frequency"] = 1
    return {"scheduler": scheduler, **timing, **given}


class PlateauStepper(pl.Callback):
    """Steps a configured ReduceLROnPlateau after each validation. Lightning only knows epochs and batches."""

    def on_validation_end(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        if trainer.sanity_checking:
            return
        for config in trainer.lr_scheduler_configs:
            if config.frequency == _BY_VALIDATION:
                if config.monitor not in trainer.callback_metrics:
                    raise Refused(
                        f"scheduler.monitor: the task has not logged {config.monitor}. Name what it logs."
                    )
                config.scheduler.step(trainer.callback_metrics[config.monitor])  # type: ignore[arg-type]
