"""What ``self.log`` has accumulated: saving it, restoring it, and merging it over ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from pytorch_lightning.utilities import move_data_to_device
from torchmetrics import Metric

from trainer.chain.distributed.group import Ranks

_META = (
    "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph",
    "add_dataloader_idx", "dataloader_idx", "metric_attribute",
)  # fmt: skip
_REDUCTIONS: dict[str, Any] = {"mean": torch.sum, "sum": torch.sum, "max": torch.amax, "min": torch.amin}


class _Revived(_Metadata):
    """Gives way to the arguments of the first ``self.log`` call, which may hold a group or a function."""

    def __ne__(self, other: object) -> bool:
        if isinstance(other, _Metadata) and _reduction(other) == _reduction(self):
            vars(self).update(vars(other))
            self.__class__ = _Metadata  # type: ignore[assignment]
            return False
        return True


class _Unmoved(_ResultMetric):
    """Lightning moves a result to its value's device at each ``self.log``, by a slow walk of all it holds."""

    def to(self, *args: Any, **kwargs: Any) -> Any:
        held = (self.value, getattr(self, "cumulated_batch_size", self.value))
        if not kwargs and all(args == (tensor.device,) for tensor in held):
            return self
        return super().to(*args, **kwargs)


def spare_moves(results: _ResultCollection) -> None:
    for result in results.values():
        if type(result) is _ResultMetric and result.is_tensor:
            result.__class__ = _Unmoved


def _reduction(meta: _Metadata) -> tuple[str, bool]:
    return meta.reduce_fx.__name__, meta.on_epoch


def _describe(result: _ResultMetric) -> dict[str, Any]:
    meta = result.meta
    return {
        "meta": {name: getattr(meta, name) for name in _META} | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "has_reset": result.has_reset,
        "value": result.value.detach().cpu().clone() if result.is_tensor else None,
        "count": result.cumulated_batch_size.cpu().clone()
        if hasattr(result, "cumulated_batch_size")
        else None,
        "latest": result._forward_cache.detach().cpu() if torch.is_tensor(result._forward_cache) else None,
    }


def _revive(described: dict[str, Any], trainer: pl.Trainer) -> _ResultMetric:
    meta = _Revived(**described["meta"])
    meta.sync = _Sync(
        fn=trainer.strategy.reduce, _should=described["sync"], rank_zero_only=described["rank_zero_only"]
    )
    result = _ResultMetric(meta, is_tensor=described["value"] is not None)
    result.value = described["value"]
    if described["count"] is not None:
        result.cumulated_batch_size = described["count"]
    result.to(trainer.strategy.root_device)
    if not result.is_tensor:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute or "")
    result.has_reset, result._forward_cache, result._update_count = (
        described["has_reset"],
        described["latest"],
        1,
    )
    return result


def _metrics(trainer: pl.Trainer) -> dict[str, Metric]:
    modules = dict(trainer.lightning_module.named_modules())
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        for name, value in vars(callback).items():
            if isinstance(value, torch.nn.Module) and not isinstance(value, pl.LightningModule):
                modules.update(value.named_modules(prefix=f"{callback.state_key}:{name}"))
    return {name: module for name, module in modules.items() if isinstance(module, Metric)}


@contextmanager
def metrics_synchronized_over(ranks: Ranks, trainer: pl.Trainer) -> Iterator[None]:
    """torchmetrics would use all ranks, and count a sample once for each rank that shares its model."""
    metrics = [metric for metric in _metrics(trainer).values() if metric.process_group is None]
    group = ranks.new_group()
    for metric in metrics:
        metric.process_group = group
    try:
        yield
    finally:
        for metric in metrics:
            metric.process_group = None


def metric_states(trainer: pl.Trainer) -> dict[str, dict[str, Any]]:
    """torchmetrics leaves its running state out of ``state_dict``."""
    return {
        name: _copied({**metric.metric_state, "_update_count": metric._update_count})
        for name, metric in _metrics(trainer).items()
    }


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """Metrics add to tensors in place, but only append to lists and clear them."""
    return {
        key: value.detach().clone() if torch.is_tensor(value) else copy(value) for key, value in state.items()
    }


def load_metric_states(trainer: pl.Trainer, states: dict[str, dict[str, Any]]) -> None:
    for name, metric in _metrics(trainer).items():
        if name in states:
            for key, value in _copied(states[name]).items():
                setattr(metric, key, move_data_to_device(value, metric.device))
            metric._computed = None


def save_training_results(trainer: pl.Trainer) -> dict[str, Any]:
    connector, epoch_loop = trainer._logger_connector, trainer.fit_loop.epoch_loop
    states = metric_states(trainer)
    # Lightning resets what a validation logged only after the hooks that save checkpoints.
    spent = [r.value for r in epoch_loop.val_loop._results.values() if trainer.validating and not r.is_tensor]
    for name, metric in _metrics(trainer).items():
        if any(metric is part for whole in spent for part in whole.modules()):
            states[name] = _copied({**metric._defaults, "_update_count": 0})
    return {
        "logged": {key: _describe(result) for key, result in epoch_loop._results.items()},
        "metrics": states,
        "callback_metrics": {
            name: torch.as_tensor(value).detach().cpu() for name, value in connector._callback_metrics.items()
        },
    }


def load_training_results(trainer: pl.Trainer, saved: dict[str, Any]) -> None:
    trainer._logger_connector._callback_metrics.update(saved["callback_metrics"])
    results = trainer.fit_loop.epoch_loop._results
    results.update({key: _revive(described, trainer) for key, described in saved["logged"].items()})
    load_metric_states(trainer, saved["metrics"])


@contextmanager
def uncounted(results: _ResultCollection, trainer: pl.Trainer) -> Iterator[None]:
    """Takes back whatever is logged or fed to a torchmetrics metric inside."""
    fields = ("value", "cumulated_batch_size")
    before = {
        key: {name: getattr(result, name) for name in fields if hasattr(result, name)}
        for key, result in results.items()
        if result.is_tensor
    }
    metrics = metric_states(trainer)
    yield
    for key, result in results.items():
        if result.is_tensor:
            for name, value in before.get(key, _copied(result._defaults)).items():
                setattr(result, name, value.to(result.value.device))
    for name, after in metric_states(trainer).items():
        state = metrics.setdefault(name, after)
        # A metric that believes it saw nothing warns, though the other ranks' samples will reach it.
        state["_update_count"] = after["_update_count"]
        for key, value in after.items():
            if isinstance(value, list):
                # Gathering needs entries of the same type and number on every rank, so they stay, emptied.
                added = value[len(state[key]) :]
                state[key] += [torch.atleast_1d(entry)[:0] for entry in added if torch.is_tensor(entry)]
    load_metric_states(trainer, metrics)


def merge_over_ranks(results: _ResultCollection, trainer: pl.Trainer, ranks: Ranks, everything: bool) -> None:
    """Settles each epoch-level value from the totals of all ranks, whichever of them logged it.

    Lightning's own way rounds the sample count down, and hangs if a rank lacks a name.
    """
    own = {
        key: _describe(result)
        for key, result in results.valid_items()
        if result.is_tensor
        and result.meta.on_epoch
        and result._computed is None
        and not result.meta.sync.rank_zero_only
        and result.meta.sync.group is None
        and (everything or result.meta.sync.should)
    }
    gathered = ranks.all_gather_object(own)
    for key in dict.fromkeys(key for described in gathered for key in described):
        parts = [described[key] for described in gathered if key in described]
        value = _REDUCTIONS[parts[0]["meta"]["reduce_fx"]](torch.stack([part["value"] for part in parts]), 0)
        if parts[0]["count"] is not None:
            value = value / sum(part["count"] for part in parts)
        if key not in own:
            results[key] = _revive(parts[0], trainer)
        results[key]._computed = value.to(trainer.strategy.root_device)
