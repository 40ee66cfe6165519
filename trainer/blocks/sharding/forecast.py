"""The memory and traffic of stages 2 and 3, for ``command=plan``."""

from collections.abc import Collection
from typing import NamedTuple

from torch import nn

from trainer.blocks.sharding import Sharding
from trainer.blocks.sharding.layers import choose_layers
from trainer.chain.costs import Costs
from trainer.chain.distributed.stages import PIPELINE

_NARROW_BYTES = 2
# The layer that is running, and the one whose all-gather or reduce-scatter overlaps with it.
_LAYERS_AT_ONCE = 2


class _Unit(NamedTuple):
    """The bytes of one unit's unsharded weights, and of the gradients that a pass gives them."""

    weights: float
    gradients: float


def forecast(settings: Sharding, costs: Costs, size: int) -> None:
    """Changes ``costs``, except the optimizer's state, to those of one of ``size`` ranks in a replica."""
    root, layers = _units(settings, costs)
    weights = sum(layer.weights for layer in layers)
    passes, starts = costs.passes_per_batch, costs.pass_starts_per_batch
    gathers = 2 * passes if settings.stage == 3 else min(starts, 2 * passes)
    reduced = passes * sum(unit.gradients for unit in (root, *layers))
    per_batch = gathers * weights + starts * root.weights + reduced
    if costs.skipped_layers:
        # Calling a layer gathers it, and at stage 3 the backward pass prefetches the last one so called.
        prefetched = max((layer.weights for layer in layers), default=0) if settings.stage == 3 else 0
        per_batch += passes * (costs.skipped_layers * weights + prefetched)
    costs.send_along("dp_shard", costs.batches_per_step * per_batch * (size - 1) / size)
    if costs.sent_for_shared_gradients:
        costs.send_along(PIPELINE, costs.sent_for_shared_gradients * (1 / size - 1))

    # Stage 2 holds all unsharded weights from a batch's forward pass into its backward pass.
    held = weights if settings.stage == 2 else _held_at_once([layer.weights for layer in layers])
    unreduced = _held_at_once([layer.gradients for layer in layers])
    costs.buffers = sum(root) + held + unreduced if size > 1 else 0
    costs.weights /= size
    costs.gradients /= size
    costs.block_state /= size
    costs.shards = size
    costs.sent_between_replicas = costs.all_reduce(costs.gradients)


def _held_at_once(sizes: list[float]) -> float:
    """Returns the most bytes that layers of these sizes hold unsharded at one time."""
    return sum(sorted(sizes)[-_LAYERS_AT_ONCE:])


def _units(settings: Sharding, costs: Costs) -> tuple[_Unit, list[_Unit]]:
    """Returns the unit of the weights outside the layers, and those of the layers."""
    if costs.module is None:
        return _Unit(0, 0), [_Unit(costs.weights, costs.gradients)]
    names = {param: name for name, param in costs.module.named_parameters()}

    def unit(params: Collection[nn.Parameter]) -> _Unit:
        weights = gradients = 0.0
        for param in params:
            numel = param.numel() * costs.held.get(names[param], 1.0)
            is_narrow = costs.narrow_weights and param.requires_grad
            weights += numel * (_NARROW_BYTES if is_narrow else param.element_size())
            if param.requires_grad and names[param] not in costs.unused:
                gradients += numel * param.element_size()
        return _Unit(weights, gradients)

    layers = choose_layers(costs.module, settings.layers, settings.key("layers"))
    inside = [set(layer.parameters()) for layer in layers.values()]
    return unit(set(names).difference(*inside)), list(map(unit, inside))
