"""Saves, restores and merges over ranks what ``self.log`` and torchmetrics have accumulated."""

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
from trainer.engine.lightning.internals import callbacks_of
from trainer.engine.lightning.packages import adapt, class_like, extend, in_either

# The fields of _Metadata that are plain values.
_META = (
    "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph",
    "add_dataloader_idx", "dataloader_idx", "metric_attribute",
)  # fmt: skip
_REDUCTIONS: dict[str, Any] = {"mean": torch.sum, "sum": torch.sum, "max": torch.amax, "min": torch.amin}


class _RestoredMetadata(_Metadata):
    """The metadata of a restored result, until the first ``self.log`` call under its name.

    That call's arguments may hold a process group or a function, which no checkpoint can. Lightning shows
    them to an existing result only in its check that they are unchanged, so they are adopted there.
    """

    def __ne__(self, other: object) -> bool:
        if isinstance(other, in_either(_Metadata)) and _reduction(other) == _reduction(self):
            vars(self).update(vars(other))
            extend(self, _Metadata)
            return False
        return True


class _TensorResult(_ResultMetric):
    """A logged tensor that is moved only when it lies on another device.

    Lightning moves it in each ``self.log`` call, by a walk over its attributes that is most of the call.
    """

    def to(self, *args: Any, **kwargs: Any) -> Any:
        if args == (self.value.device,) and not kwargs:
            return self
        return super().to(*args, **kwargs)


class Results(_ResultCollection):
    """What a loop has logged. Its tensors become ``_TensorResult``."""

    def update_metrics(self, key: str, value: Any, batch_size: int) -> None:
        result = self[key]
        if result.is_tensor and not isinstance(result, _TensorResult):
            extend(result, _TensorResult)
        super().update_metrics(key, value, batch_size)


def _reduction(meta: _Metadata) -> tuple[str, bool]:
    return meta.reduce_fx.__name__, meta.on_epoch


def _serialize(result: _ResultMetric) -> dict[str, Any]:
    """Returns a logged result as plain values and CPU tensors."""
    meta = result.meta
    count = getattr(result, "cumulated_batch_size", None)
    return {
        "meta": {name: getattr(meta, name) for name in _META} | {"reduce_fx": meta.reduce_fx.__name__},
        "sync": meta.sync.should,
        "rank_zero_only": meta.sync.rank_zero_only,
        "has_reset": result.has_reset,
        "value": result.value.detach().cpu().clone() if result.is_tensor else None,
        "count": None if count is None else count.cpu().clone(),
        "latest": result._forward_cache.detach().cpu() if torch.is_tensor(result._forward_cache) else None,
    }


def _restore(saved: dict[str, Any], trainer: pl.Trainer) -> _ResultMetric:
    """Rebuilds a result from what ``_serialize`` returned."""
    meta = adapt(_RestoredMetadata(**saved["meta"]), trainer)
    meta.sync = _Sync(
        fn=trainer.strategy.reduce, _should=saved["sync"], rank_zero_only=saved["rank_zero_only"]
    )
    result = class_like(_ResultMetric, trainer)(meta, is_tensor=saved["value"] is not None)
    result.value = saved["value"]
    if saved["count"] is not None:
        result.cumulated_batch_size = saved["count"]
    result.to(trainer.strategy.root_device)
    if not result.is_tensor:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute or "")
    result.has_reset = saved["has_reset"]
    result._forward_cache = saved["latest"]
    # Otherwise it warns that it is computed before any update.
    result._update_count = 1
    return result


def find_metrics(trainer: pl.Trainer) -> dict[str, Metric]:
    """Returns the torchmetrics metrics of the module and of the callbacks, under stable names."""
    modules = dict(trainer.lightning_module.named_modules())
    for callback in callbacks_of(trainer, pl.Callback):
        for name, value in vars(callback).items():
            if isinstance(value, torch.nn.Module) and not isinstance(value, in_either(pl.LightningModule)):
                modules.update(value.named_modules(prefix=f"{callback.state_key}:{name}"))
    return {name: module for name, module in modules.items() if isinstance(module, Metric)}


@contextmanager
def metrics_synchronized_over(ranks: Ranks, trainer: pl.Trainer) -> Iterator[None]:
    """Makes torchmetrics synchronize over ``ranks`` for the duration.

    By default it uses all ranks, and so counts a sample once for each rank that holds a part of the model.
    """
    metrics = [metric for metric in find_metrics(trainer).values() if metric.process_group is None]
    group = ranks.group_for("metrics")
    for metric in metrics:
        metric.process_group = group
    try:
        yield
    finally:
        for metric in metrics:
            metric.process_group = None


def metric_states(trainer: pl.Trainer) -> dict[str, dict[str, Any]]:
    """Returns a copy of each metric's running state, which torchmetrics leaves out of ``state_dict``."""
    return {
        name: _copied({**metric.metric_state, "_update_count": metric._update_count})
        for name, metric in find_metrics(trainer).items()
    }


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    # Metrics add to tensors in place, but only append to lists and clear them.
    return {
        key: value.detach().clone() if torch.is_tensor(value) else copy(value) for key, value in state.items()
    }


def load_metric_states(trainer: pl.Trainer, states: dict[str, dict[str, Any]]) -> None:
    """Restores what ``metric_states`` returned."""
    for name, metric in find_metrics(trainer).items():
        if name in states:
            for key, value in _copied(states[name]).items():
                setattr(metric, key, move_data_to_device(value, metric.device))
            metric._computed = None


def save_training_results(trainer: pl.Trainer) -> dict[str, Any]:
    """Returns what training has logged in this epoch, the metrics' states, and ``callback_metrics``."""
    connector, epoch_loop = trainer._logger_connector, trainer.fit_loop.epoch_loop
    states = metric_states(trainer)
    if trainer.validating:
        # Lightning resets the metrics that a validation logged only after the hooks that save checkpoints.
        logged = [result.value for result in epoch_loop.val_loop._results.values() if not result.is_tensor]
        due_for_reset = {id(part) for metric in logged for part in metric.modules()}
        for name, metric in find_metrics(trainer).items():
            if id(metric) in due_for_reset:
                states[name] = _copied({**metric._defaults, "_update_count": 0})
    return {
        "logged": {key: _serialize(result) for key, result in epoch_loop._results.items()},
        "metrics": states,
        "callback_metrics": {
            name: torch.as_tensor(value).detach().cpu() for name, value in connector._callback_metrics.items()
        },
    }


def load_training_results(trainer: pl.Trainer, saved: dict[str, Any]) -> None:
    """Restores what ``save_training_results`` returned."""
    trainer._logger_connector._callback_metrics.update(saved["callback_metrics"])
    results = trainer.fit_loop.epoch_loop._results
    results.update({key: _restore(result, trainer) for key, result in saved["logged"].items()})
    load_metric_states(trainer, saved["metrics"])


@contextmanager
def uncounted(results: _ResultCollection, trainer: pl.Trainer) -> Iterator[None]:
    """Discards, on exit, whatever was logged or fed to a torchmetrics metric meanwhile."""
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
        # A metric without updates warns when it is computed, although the other ranks have had samples.
        state["_update_count"] = after["_update_count"]
        for key, value in after.items():
            if isinstance(value, list):
                # The all-gather needs as many entries, of one type, on every rank. So they stay, but empty.
                added = value[len(state[key]) :]
                state[key] += [torch.atleast_1d(entry)[:0] for entry in added if torch.is_tensor(entry)]
    load_metric_states(trainer, metrics)


def merge_over_ranks(results: _ResultCollection, trainer: pl.Trainer, ranks: Ranks, everything: bool) -> None:
    """Computes each epoch-level value from the totals of all ``ranks``, whichever of them logged it.

    Lightning's own reduction rounds the sample count down, and hangs if a rank lacks a name.

    Args:
        results: What an evaluation has logged.
        trainer: The Trainer that runs it.
        ranks: The data-parallel group.
        everything: Whether to merge the values that were logged without ``sync_dist`` too.
    """
    own = {
        key: _serialize(result)
        for key, result in results.valid_items()
        if result.is_tensor
        and result.meta.on_epoch
        and result._computed is None
        and not result.meta.sync.rank_zero_only
        and result.meta.sync.group is None
        and (everything or result.meta.sync.should)
    }
    gathered = ranks.all_gather_object(own)
    for key in dict.fromkeys(key for saved in gathered for key in saved):
        parts = [saved[key] for saved in gathered if key in saved]
        value = _REDUCTIONS[parts[0]["meta"]["reduce_fx"]](torch.stack([part["value"] for part in parts]), 0)
        if parts[0]["count"] is not None:
            value = value / sum(part["count"] for part in parts)
        if key not in own:
            results[key] = _restore(parts[0], trainer)
        results[key]._computed = value.to(trainer.strategy.root_device)
