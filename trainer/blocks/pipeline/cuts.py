"""Finds the layers, measures them on a batch, and decides which stage takes which."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import nn

from trainer.blocks._common.repeated_layers import repeated_layers
from trainer.blocks._common.wrapping import callable_layers
from trainer.blocks.pipeline import Pipeline, micro_batches
from trainer.blocks.pipeline.balance import balance, run_costs
from trainer.blocks.pipeline.fetching import one_layer_at_a_time
from trainer.blocks.pipeline.survey import Survey, Surveyor
from trainer.chain import Refused, Site
from trainer.chain.distributed import dtensor
from trainer.chain.errors import Problems
from trainer.chain.patterns import select_modules
from trainer.chain.site import SampleStep

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# A split that avoids skip connections is used if its slowest stage is at most this much slower.
_DETOUR = 1.25


@dataclass(frozen=True)
class Cuts:
    """Which layers run where."""

    layers: list[str]
    """In the order of their calls."""
    bounds: list[int]
    """The first layer of each run of consecutive layers, and then the number of layers."""

    @property
    def runs(self) -> list[range]:
        return [range(start, stop) for start, stop in pairwise(self.bounds)]

    def stage_of(self, position: int, stages: int) -> int:
        """Returns the stage of the layer at ``position``. What precedes the layers, at -1, is the first's."""
        return sum(position >= bound for bound in self.bounds[1:-1]) % stages


def find_layers(settings: Pipeline, module: nn.Module) -> dict[str, nn.Module]:
    """Returns the layers to divide among the stages, by name."""
    key = settings.key("layers")
    named = select_modules(module, settings.layers, key) if settings.layers else repeated_layers(module)
    layers = callable_layers(named)
    for name, layer in layers.items():
        if isinstance(layer, torch.jit.ScriptModule):
            raise Refused(f"pipeline cannot wrap {name}, a TorchScript module. Name others in {key}.")
        if getattr(layer, "gradient_checkpointing", False):
            raise Refused(
                f"{name} does its own activation checkpointing, which would run it again without the input "
                "that its stage received. Switch that off, and use the recompute block."
            )
    _refuse_too_few(settings, list(layers))
    return layers


def _refuse_too_few(settings: Pipeline, names: list[str]) -> None:
    if len(names) < settings.parts:
        raise Refused(
            f"pipeline needs at least {settings.parts} layers for {settings.stages} stages under the "
            f"{settings.schedule} schedule, but found {', '.join(names) or 'none'}. Name the layers in "
            f"{settings.key('layers')}, or lower {settings.key('stages')}."
        )


def refuse_layer_drop(module: nn.Module) -> None:
    """Refuses a transformers model that skips layers at random, which a first batch need not show."""
    for name, part in module.named_modules():
        rate = getattr(part, "layerdrop", None) or getattr(getattr(part, "config", None), "layerdrop", None)
        if isinstance(rate, float) and rate:
            raise Refused(
                f"{name} skips layers at random (layerdrop={rate}), but pipeline needs every micro-batch to "
                "pass each layer. Set layerdrop to 0 in the model's config, or remove pipeline."
            )


def private_weights(module: nn.Module, layers: Mapping[str, nn.Module]) -> dict[str, str]:
    """Returns, for the name of each weight that a single layer holds, that layer's name."""
    holders: dict[int, set[str]] = {}
    for name, param in module.named_parameters(remove_duplicate=False):
        prefixes = (name[:end] for end, character in enumerate(name) if character == ".")
        holders.setdefault(id(param), set()).add(next((each for each in prefixes if each in layers), ""))
    only = {name: holders[id(param)] for name, param in module.named_parameters()}
    return {name: min(found) for name, found in only.items() if len(found) == 1 and "" not in found}


def batch_norms(module: nn.Module) -> list[str]:
    """Returns the names of the layers that normalize with the statistics of a batch."""
    return [name for name, part in module.named_modules() if isinstance(part, BATCH_NORMS) and part.training]


def micro_batch_rows(
    settings: Pipeline, module: nn.Module, batch: object, fewest: int = 1
) -> tuple[int, int]:
    """Returns the rows of ``batch``, and into how many micro-batches of ``fewest`` or more it can be cut."""
    if settings.micro_batches == 1:
        return 1, 1
    rows = micro_batches.count_rows(batch, settings.key("micro_batches"))
    # Batch norm cannot normalize a single row.
    return rows, settings.micro_batch_count(rows, 2 if batch_norms(module) else fewest)


def fewest_rows(
    settings: Pipeline,
    module: nn.Module,
    layers: Mapping[str, nn.Module],
    sample: SampleStep,
    device: torch.device,
) -> int:
    """Returns 1, or 2 if the step gives no loss for a single row, as is common after ``squeeze()``.

    Raises:
        Refused: If it gives one only for the whole batch.
    """
    rows, count = micro_batch_rows(settings, module, sample.batch)
    if rows == 1:
        return 1

    def failure(length: int) -> str | None:
        try:
            with one_layer_at_a_time(module, layers, private_weights(module, layers), device):
                output = sample.forward(micro_batches.take(sample.batch, range(length), rows))
        except (Refused, torch.OutOfMemoryError):
            raise
        except Exception as error:
            return f"fails with {error!r}"
        return "returns None" if output is None else None

    for length in (1, 2):
        if (cause := failure(length)) is None:
            return length
    # A step may also fail because training has not begun, or skip these particular rows.
    usual = max(2, rows // count)
    if (usual > 2 and failure(usual) is None) or failure(rows) is not None:
        return 1
    raise Refused(
        "pipeline cuts a batch along the first dimension of its tensors. training_step works on the whole "
        f"batch, but on 2 rows it {cause}. Have it take the number of rows from the batch, and give each "
        f"tensor one row for each sample, or set {settings.key('micro_batches')}=1."
    )


def saved_cuts(settings: Pipeline, site: Site, layers: Mapping[str, nn.Module]) -> Cuts | None:
    """Returns the cuts of the run that is being resumed, if they suit this one."""
    saved = site.saved_states().get(settings.name, {})
    if len(saved.get("bounds", ())) == settings.parts + 1 and saved["found"] == list(layers):
        return Cuts(saved["layers"], saved["bounds"])
    return None


def measure_ahead(
    settings: Pipeline, site: Site, layers: Mapping[str, nn.Module], sample: SampleStep, fewest: int
) -> Survey | None:
    """Does ``measure`` before training has begun, or says why that is not possible."""
    try:
        return measure(settings, site.module, layers, sample, site.device, fewest)
    except Refused:
        raise
    except Exception as error:
        site.say(
            "pipeline balances the stages by their weights, because training_step cannot run before "
            f"training has begun: {error!r}"
        )
        return None


def measure(
    settings: Pipeline,
    module: nn.Module,
    layers: Mapping[str, nn.Module],
    sample: SampleStep,
    device: torch.device,
    fewest: int = 1,
) -> Survey:
    """Surveys the unsplit model on one micro-batch, with one layer at a time on the device."""
    rows, count = micro_batch_rows(settings, module, sample.batch, fewest)
    batch = micro_batches.take(sample.batch, micro_batches.row_ranges(rows, count)[0], rows)
    private = private_weights(module, layers)
    surveyor = Surveyor(module, layers, private)
    with one_layer_at_a_time(module, layers, private, device, surveyor.paused):
        if any(map(dtensor.is_distributed, module.parameters())):
            # A layer that another block has split checks itself in its first call, which is not its cost.
            with suppress(AttributeError, LookupError):
                sample.forward(batch)
        try:
            with surveyor.watching():
                sample.forward(batch)
        except Refused:
            raise
        except Exception:
            # The end of a step may need what only exists later, such as the optimizer's learning rate.
            if surveyor.survey.outputs.keys() != layers.keys():
                raise
    return surveyor.survey


def cuts_from(
    settings: Pipeline, module: nn.Module, layers: Mapping[str, nn.Module], survey: Survey | None
) -> Cuts:
    """Balances the layers by their measured cost, or without a ``survey`` by the size of their weights.

    Raises:
        Refused: If the model cannot be cut.
    """
    if survey is not None:
        Problems(survey.problems[:1]).refuse()
        _refuse_too_few(settings, survey.order)
    order = list(layers) if survey is None else survey.order
    sizes = [sum(p.numel() * p.element_size() for p in layers[name].parameters()) for name in order]
    costs = [0.0, *sizes, 0.0] if survey is None else survey.costs
    bounds = balance(costs, sizes, settings.parts)
    assert bounds is not None
    if survey is not None and (blocked := [cut for cut in bounds if cut in survey.blocked]):
        detour = balance(costs, sizes, settings.parts, survey.blocked)
        if detour is None or max(run_costs(costs, detour)) > _DETOUR * max(run_costs(costs, bounds)):
            raise Refused(cannot_cut(survey, blocked[0]))
        bounds = detour
    return Cuts(order, bounds)


def cannot_cut(survey: Survey, cut: int) -> str:
    """Returns the message for a cut that the survey has found blocked."""
    layer = survey.order[cut]
    return f"pipeline cannot cut the model before {layer}: {survey.blocked[cut]}, or remove pipeline."
