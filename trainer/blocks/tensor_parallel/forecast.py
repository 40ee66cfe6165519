"""The memory and traffic of tensor parallelism, for ``command=plan``. They are those of rank 0."""

from collections.abc import Collection
from functools import partial

from torch import nn

from trainer.blocks.tensor_parallel import TensorParallel
from trainer.blocks.tensor_parallel.plan import make_plan
from trainer.blocks.tensor_parallel.simulation import Pass, simulate
from trainer.chain import Refused
from trainer.chain.costs import Costs
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.mesh import TENSOR_PARALLEL


def forecast(block: TensorParallel, costs: Costs) -> str:
    """Changes ``costs`` to those of one rank of a group, and returns a few words on the split."""
    if repr(block) not in costs.memo:
        costs.memo[repr(block)] = _measure(block, costs)
    text, shares, passes = costs.memo[repr(block)]
    costs.hold(shares)
    if passes is None:
        return f"{text}; its traffic is not counted, because the model needs real values"
    whole, split = passes
    costs.send_along(TENSOR_PARALLEL, split.sent * costs.batches_per_step)
    outside = split.sent - sum(call.sent for _, call in split.layers)
    costs.sent_outside_layers[TENSOR_PARALLEL] = outside * costs.batches_per_step
    costs.activation_share *= _activation_share(whole, split, set())
    costs.on_recompute.append(partial(_recompute, costs, whole, split))
    return text


def _measure(block: TensorParallel, costs: Costs) -> tuple[str, dict[str, float], tuple[Pass, Pass] | None]:
    """Returns the description, the share held of each split weight, and the whole and the split pass."""
    root = costs.module
    assert root is not None and costs.forward is not None
    plan = make_plan(root, block)
    lengths = {
        getattr(*slot): getattr(*slot).size(dim)
        for module in plan.styles
        for slot, dim in plan.dims_of(module, block.degree).items()
    }
    shares = {
        name: len(dtensor.chunk(range(lengths[weight]), block.degree, 0)) / lengths[weight]
        for name, weight in root.named_parameters()
        if weight in lengths
    }
    text = block.summary(lengths, root.parameters())
    forward = partial(costs.forward, costs.batch)
    try:
        whole = simulate(root, forward, plan, block.model_copy(update={"degree": 1}))
        return text, shares, (whole, simulate(root, forward, plan, block))
    except Refused:
        raise
    except Exception:
        return text, shares, None


def _recompute(costs: Costs, whole: Pass, split: Pass, modules: Collection[nn.Module]) -> None:
    """A checkpointed layer repeats its collectives, and keeps an input that is whole on every rank."""
    inside = {part for module in modules for part in module.modules()}
    resent = sum(call.resent for layer, call in split.layers if layer in inside)
    costs.send_along(TENSOR_PARALLEL, resent * costs.batches_per_step)
    costs.activation_share *= _activation_share(whole, split, inside) / _activation_share(whole, split, set())


def _activation_share(whole: Pass, split: Pass, checkpointed: set[nn.Module]) -> float:
    def peak(measured: Pass) -> int:
        calls = [call for layer, call in measured.layers if layer in checkpointed]
        largest = max((call.saved for call in calls), default=0)
        return max(1, measured.saved - sum(call.saved - call.inputs for call in calls) + largest)

    return peak(split) / peak(whole)
