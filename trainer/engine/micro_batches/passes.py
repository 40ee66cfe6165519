"""Runs ``training_step`` on micro-batches, and joins their outputs and logs into those of one batch."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torchmetrics import Metric

from trainer.chain import Refused, Split
from trainer.chain.accumulation import loss_of
from trainer.chain.chain import Chain
from trainer.chain.distributed import stages
from trainer.chain.trees import map_leaves
from trainer.engine.lightning import internals
from trainer.engine.lightning.packages import is_overridden
from trainer.engine.micro_batches.attributes import Attributes, Changes, leaving_no_trace

_LOG_SIGNATURE = inspect.signature(pl.LightningModule.log)


@dataclass
class _Part:
    """What one micro-batch has given."""

    output: Any
    has_weight: bool
    factor: float
    """Its ``weight``, or else the factor of its loss in the batch's."""
    logs: dict[str, dict[str, Any]]
    """The arguments of each ``self.log`` call, by name."""


@dataclass
class _Report:
    """What the last stage tells the others."""

    output: Any
    unit: float
    logs: list[dict[str, Any]] = field(default_factory=list)
    changes: dict[str, Changes] = field(default_factory=dict)


class MicroBatches:
    """The ``Passes`` of one training batch.

    Args:
        module: The LightningModule.
        chain: The running blocks.
        step: Runs Lightning's training step on a micro-batch.
        batch_share: The size of this rank's batch, relative to the mean over the ranks.
        weight_of: Returns the weight in what a step returned, or None if it has none that counts.
    """

    def __init__(
        self,
        module: pl.LightningModule,
        chain: Chain,
        step: Callable[[Any], Any],
        batch_share: float,
        weight_of: Callable[[Any], float | None],
    ) -> None:
        self.module, self.chain, self.step, self.batch_share = module, chain, step, batch_share
        self.partners, self.weight_of = chain.partners, weight_of
        self._reduces_in_backward = any(
            block.splits() == Split.WEIGHTS for block in chain.plan.data_exchanges
        )
        self._metrics = {name: part for name, part in module.named_modules() if isinstance(part, Metric)}
        self._snapshots = {name: Attributes(part) for name, part in {"": module, **self._metrics}.items()}
        self._latest_logs: dict[str, dict[str, Any]] = {}
        self._parts: list[_Part] = []

    def forward(self, micro_batch: Any, runs_again: bool = False) -> Any:
        self._latest_logs = {}
        before = [Attributes(part) for part in (self.module, *self._metrics.values())] if runs_again else []
        with internals.method_replaced(self.module, "log", self._note_log):
            output = self.chain.around_step(partial(self.step, micro_batch))
        for snapshot in before:
            snapshot.restore()
        return output

    def dry_forward(self, micro_batch: Any) -> Any:
        with self.leaving_no_trace():
            return self.chain.around_step(partial(self.step, micro_batch))

    def leaving_no_trace(self) -> AbstractContextManager[None]:
        """Inside, ``forward`` is as ``dry_forward``, but a call sees what earlier ones have changed."""
        return leaving_no_trace(self.module, self.chain.site.device)

    def _note_log(self, *args: Any, **kwargs: Any) -> None:
        call = dict(_LOG_SIGNATURE.bind(None, *args, **kwargs).arguments)
        del call["self"]
        if isinstance(metric := call["value"], Metric):
            # The other stages have their own object, and need only its name and the value for this step.
            name = next(name for name, known in self._metrics.items() if known is metric)
            call |= {"metric_attribute": name, "value": internals.latest_value(metric)}
        self._latest_logs[call["name"]] = _detached(call)

    def count(self, output: Any, share: float, factor: float) -> Tensor | None:
        weight, window = self.weight_of(output), self.chain.window
        factor = factor if weight is None else weight
        self._parts.append(_Part(_detached(output), weight is not None, factor, self._latest_logs))
        if output is None:
            return None
        # The total weight is not known yet, so the window corrects the gradients when it closes.
        if weight is None:
            window.choose_unit(self.batch_share)
            own = self.batch_share * factor
        else:
            own = weight if self.batch_share > 0 else 0.0
            window.choose_unit(own / share)
        # A mean over no targets may be NaN, which a factor of zero would not keep out of the gradients.
        if not own and not self._reduces_in_backward and not loss_of(output).isfinite().all():
            return None
        scale = self.chain.precision.loss_scale() / self.module.trainer.accumulate_grad_batches
        return loss_of(output).float() * (window.early_factor(own) * scale)

    def finish(self) -> Any:
        """Gives all stages, which call it together, what the last has seen. Returns the batch's output."""
        ranks, device = stages.ranks_of(self.chain.site.mesh), self.chain.site.device
        is_last = ranks.rank == ranks.size - 1
        report = ranks.all_gather_object(self._report() if is_last else None)[-1]
        assert report is not None
        self.chain.window.unit = report.unit
        if not is_last:
            for name, snapshot in self._snapshots.items():
                snapshot.apply(move_data_to_device(report.changes[name], device))
        for call in move_data_to_device(report.logs, device):
            if (metric := self._metrics.get(call.get("metric_attribute"))) is not None:
                internals.set_latest_value(metric, call["value"])
                call["value"] = metric
            self.module.log(**call)
        output = move_data_to_device(report.output, device)
        if output is not None:
            loss_of(output).requires_grad_()
        return output

    def _report(self) -> _Report:
        names = dict.fromkeys(name for part in self._parts for name in part.logs)
        logs = [_join_logs(name, [part for part in self._parts if name in part.logs]) for name in names]
        changes = {name: snapshot.changes() for name, snapshot in self._snapshots.items()}
        output = _join_outputs([part for part in self._parts if part.output is not None])
        host = torch.device("cpu")
        return _Report(*move_data_to_device(_detached((output, self.chain.window.unit, logs, changes)), host))


def check_hooks(module: pl.LightningModule, chain: Chain) -> None:
    """Refuses or warns of the hooks that would take this stage's weights or gradients for the model's."""
    for kind in (StochasticWeightAveraging, WeightAveraging):
        if chain.site.layout.staged and internals.callbacks_of(module.trainer, kind):
            raise Refused(
                f"{kind.__name__} averages a copy of the whole model, but a pipeline stage holds only its "
                "own layers. Use the ema block instead."
            )
    for hook in ("on_after_backward", "on_before_optimizer_step", "configure_gradient_clipping"):
        if is_overridden(hook, module):
            chain.site.say(
                f"{hook} sees only the gradients of its own pipeline stage, so a norm over them is not the "
                "whole model's. The clip block clips by the whole norm, and logs it as grad_norm."
            )


def _detached(tree: Any) -> Any:
    return map_leaves(tree, lambda _, value: value.detach() if isinstance(value, Tensor) else value)


def _weighted_sum(values: Sequence[Any], factors: Sequence[float]) -> Tensor:
    """A value with the factor zero may be NaN, as a mean over no targets is."""
    terms = [torch.as_tensor(value) * 1.0 for value in values]
    kept = [term.float() * factor for term, factor in zip(terms, factors, strict=True) if factor]
    return sum(kept, torch.zeros_like(terms[0], dtype=torch.float32))


def _normalized(factors: Sequence[float]) -> list[float]:
    return [factor / sum(factors) if factor else 0.0 for factor in factors]


def _loss_factors(parts: Sequence[_Part]) -> list[float]:
    factors = [part.factor for part in parts]
    return _normalized(factors) if parts[0].has_weight else factors


def _join_outputs(parts: Sequence[_Part]) -> Any:
    if not parts:
        return None
    loss = _weighted_sum([loss_of(part.output) for part in parts], _loss_factors(parts))
    if not isinstance(parts[0].output, Mapping):
        return loss
    joined = _join([part.output for part in parts], _normalized([part.factor for part in parts]))
    if parts[-1].has_weight:
        joined["weight"] = sum(part.output["weight"] for part in parts)
    return {**joined, "loss": loss}


def _join(values: Sequence[Any], factors: Sequence[float]) -> Any:
    """Concatenates rows, averages real numbers and adds up counts. Of anything else it returns the last."""
    last = values[-1]
    if isinstance(last, Mapping) and all(isinstance(each, Mapping) for each in values):
        return {key: _join([each.get(key) for each in values], factors) for key in last}
    if all(isinstance(each, Tensor | np.ndarray) and each.ndim for each in values):
        if any(each.shape[1:] != last.shape[1:] for each in values):
            return last
        return torch.cat(list(values)) if isinstance(last, Tensor) else np.concatenate(values)
    if all(isinstance(each, list) for each in values):
        return [item for each in values for item in each]
    if all(type(each) is tuple for each in values) and len(set(map(len, values))) == 1:
        return tuple(_join(members, factors) for members in zip(*values, strict=True))
    if all(isinstance(each, int | float | Tensor) and not getattr(each, "ndim", 0) for each in values):
        types = {torch.as_tensor(each).dtype for each in values}
        if any(dtype.is_floating_point for dtype in types):
            return _weighted_sum(values, factors)
        if torch.bool not in types:
            return sum(values)
    return last


def _join_logs(name: str, parts: Sequence[_Part]) -> dict[str, Any]:
    """Returns the arguments of one ``self.log`` call that stands for those of all ``parts``."""
    calls = [part.logs[name] for part in parts]
    values, joined = [call["value"] for call in calls], dict(calls[-1])
    sizes: list[Any] = [call.get("batch_size") for call in calls]
    if None not in sizes:
        joined["batch_size"] = sum(sizes)
    reduction = joined.get("reduce_fx", "mean")
    reduction = getattr(reduction, "__name__", reduction)
    if not all(isinstance(value, Tensor | int | float) for value in values):
        return joined
    if reduction in ("sum", "max", "min"):
        joined["value"] = getattr(torch.stack([torch.as_tensor(value) for value in values]), reduction)()
    elif all(_is_loss(value, part) for value, part in zip(values, parts, strict=True)):
        joined["value"] = _weighted_sum(values, _loss_factors(parts))
    elif isinstance(values[0], Tensor) or len(set(values)) > 1:
        joined["value"] = _weighted_sum(
            values, _normalized([p.factor for p in parts] if None in sizes else sizes)
        )
    return joined


def _is_loss(value: Any, part: _Part) -> bool:
    if part.output is None:
        return False
    loss = loss_of(part.output)
    if isinstance(value, Tensor):
        return value.is_set_to(loss)
    # Many tasks log loss.item(), which is NaN for a micro-batch without targets.
    return value == float(loss) or (math.isnan(value) and math.isnan(loss))
