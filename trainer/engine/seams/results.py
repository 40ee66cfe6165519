"""What ``self.log`` has accumulated: saving it, restoring it, and merging it over ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
    _Sync,
)
from torchmetrics import Metric

from trainer.chain.ranks import Ranks

_META = (
    "fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph",
    "add_dataloader_idx", "dataloader_idx", "metric_attribute",
)  # fmt: skip
_REDUCTIONS = {"mean": torch.sum, "sum": torch.sum, "max": torch.amax, "min": torch.amin}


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
    meta = _Metadata(**described["meta"])
    meta.sync = _Sync(
        fn=trainer.strategy.reduce, _should=described["sync"], rank_zero_only=described["rank_zero_only"]
    )
    result = _ResultMetric(meta, is_tensor=described["value"] is not None)
    result.value = described["value"]
    if described["count"] is not None:
        result.cumulated_batch_size = described["count"]
    result.to(trainer.strategy.root_device)
    if not result.is_tensor:
        result.value = trainer.lightning_module.get_submodule(meta.metric_attribute or "")  # type: ignore[assignment]
    result.has_reset, result._forward_cache, result._update_count = (
        described["has_reset"],
        described["latest"],
        1,
    )
    return result


def _metric_states(module: torch.nn.Module) -> dict[str, dict[str, Any]]:
    """torchmetrics leaves its running state out of ``state_dict``."""
    return {
        name: deepcopy({**metric.metric_state, "_update_count": metric._update_count})
        for name, metric in module.named_modules()
        if isinstance(metric, Metric)
    }


def _load_metric_states(module: torch.nn.Module, states: dict[str, dict[str, Any]]) -> None:
    for name, metric in module.named_modules():
        if isinstance(metric, Metric) and name in states:
            for key, value in states[name].items():
                setattr(metric, key, value)
            metric._computed = None
            metric.to(metric.device)


def save_training_results(trainer: pl.Trainer) -> dict[str, Any]:
    connector = trainer._logger_connector
    return {
        "logged": {key: _describe(result) for key, result in trainer.fit_loop.epoch_loop._results.items()},
        "metrics": _metric_states(trainer.lightning_module),
        "callback_metrics": {
            name: value.detach().cpu() for name, value in connector._callback_metrics.items()
        },
    }


def load_training_results(trainer: pl.Trainer, saved: dict[str, Any], same_ranks: bool) -> None:
    trainer._logger_connector._callback_metrics.update(saved["callback_metrics"])
    if same_ranks:
        results = trainer.fit_loop.epoch_loop._results
        results.update({key: _revive(described, trainer) for key, described in saved["logged"].items()})
        _load_metric_states(trainer.lightning_module, saved["metrics"])


@contextmanager
def uncounted(results: _ResultCollection, module: torch.nn.Module) -> Iterator[None]:
    """Takes back whatever is logged or fed to a torchmetrics metric inside."""
    fields = ("value", "cumulated_batch_size")
    before = {
        key: {name: getattr(result, name) for name in fields if hasattr(result, name)}
        for key, result in results.items()
        if result.is_tensor
    }
    metrics = _metric_states(module)
    yield
    for key, result in results.items():
        if result.is_tensor:
            for name, value in before.get(key, deepcopy(result._defaults)).items():
                setattr(result, name, value.to(result.value.device))
    for name, state in _metric_states(module).items():
        # A metric that believes it saw nothing warns, though the other ranks' samples will reach it.
        metrics.setdefault(name, state)["_update_count"] = state["_update_count"]
    _load_metric_states(module, metrics)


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
    gathered = ranks.collect(own)
    for key in dict.fromkeys(key for described in gathered for key in described):
        parts = [described[key] for described in gathered if key in described]
        value = _REDUCTIONS[parts[0]["meta"]["reduce_fx"]](torch.stack([part["value"] for part in parts]), 0)
        if parts[0]["count"] is not None:
            value = value / sum(part["count"] for part in parts)
        if key not in own:
            results[key] = _revive(parts[0], trainer)
        results[key]._computed = value.to(trainer.strategy.root_device)
