"""Fails a run whose data-parallel replicas no longer hold the same weights."""

import torch
from torch import Tensor

from trainer.chain import Site
from trainer.chain.checksums import checksums
from trainer.chain.distributed import dtensor
from trainer.engine.callbacks.divergence import Diverged
from trainer.engine.distributed.buffers import ignored_by_ddp

# What different hardware may add up to by rounding differently, relative to a tensor's largest value.
_ROUNDING = 1e-4


class ReplicasDiffer(Diverged):
    """The ranks' copies of a weight should be equal, and are not."""


def check_replicas(site: Site) -> None:
    """Compares a checksum of each replicated weight across the ranks. All ranks must call this.

    Raises:
        ReplicasDiffer: On every rank, if any weight differs.
    """
    if site.ranks.size == 1:
        return
    ignored = ignored_by_ddp(site.module)
    weights = {
        name: dtensor.local(weight).detach()
        for name, weight in site.weights.items()
        if name not in ignored and _is_replicated(weight)
    }
    first, *others = site.ranks.all_gather_object(checksums(list(weights.values())).tolist())
    names = [name for row, name in enumerate(weights) if any(sums[row] != first[row] for sums in others)]
    if not names:
        return
    if _differ_by_rounding([weights[name] for name in names], site):
        site.say(
            f"The ranks' copies of {names[0]} differ by rounding, because their hardware or their number of "
            "threads differs. Checkpoints hold rank 0's weights, so a resume will not be exact."
        )
        return
    more = f" and {len(names) - 1} more weights" if len(names) > 1 else ""
    raise ReplicasDiffer(
        f"The ranks hold different values of {names[0]}{more}, so they no longer train one model. A block, a "
        "hook or the optimizer changes weights or averaged gradients differently on each rank, for example "
        "with random numbers or this rank's batch. Make that change the same on all ranks. If each rank "
        "should have its own value, list the name in the module's _ddp_params_and_buffers_to_ignore. "
        "Earlier checkpoints are unchanged."
    )


def _is_replicated(weight: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(weight) or weight.layout != torch.strided:
        return False
    return not dtensor.is_split(weight)


def _differ_by_rounding(weights: list[Tensor], site: Site) -> bool:
    """Equal machines compute equal bits, so on them no difference is put down to rounding."""
    if site.device.type == "cuda":
        hardware = torch.cuda.get_device_name(site.device)
    else:
        hardware = f"{torch.backends.cpu.get_cpu_capability()} x {torch.get_num_threads()}"
    if len(set(site.ranks.all_gather_object(hardware))) == 1:
        return False
    close = True
    for weight in weights:
        reference = weight.clone()
        site.ranks.broadcast_([reference])
        close &= bool((weight - reference).abs().max() <= _ROUNDING * reference.abs().max())
    return bool(site.ranks.all_reduce_numbers([close], "min")[0])
