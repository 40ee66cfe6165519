"""Fails a run whose data-parallel replicas no longer hold the same weights."""

from typing import Any

import torch
from torch import Tensor

from trainer.chain import Site
from trainer.chain.checksums import checksums
from trainer.chain.distributed import dtensor
from trainer.chain.errors import Diverged
from trainer.engine.distributed.buffers import ignored_by_ddp

# The difference that rounding on different hardware may cause, relative to a tensor's largest value.
_ROUNDING = 1e-4


class ReplicasDiffer(Diverged):
    """The ranks' copies of a weight should be equal, and are not."""


def check_replicas(site: Site) -> None:
    """Compares a checksum of each replicated weight across the ranks. All ranks must call this.

    Raises:
        ReplicasDiffer: On every rank, if any weight differs.
    """
    if site.world.size == 1:
        return
    ignored = ignored_by_ddp(site.module)
    weights = {
        name: weight for name, weight in site.weights.items() if name not in ignored and _is_dense(weight)
    }
    sums = checksums([dtensor.local(weight) for weight in weights.values()]).tolist()
    own = {
        (name, _shard_index(weight)): value
        for (name, weight), value in zip(weights.items(), sums, strict=True)
    }
    seen: dict[tuple[str, tuple[int, ...]], set[int]] = {}
    for found in site.world.all_gather_object(own):
        for shard, value in found.items():
            seen.setdefault(shard, set()).add(value)
    names = list(dict.fromkeys(name for (name, _), values in seen.items() if len(values) > 1))
    if not names:
        return
    if not site.layout.staged and _differ_by_rounding([weights[name] for name in names], site):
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


def _is_dense(weight: Tensor) -> bool:
    return not torch.nn.parameter.is_lazy(weight) and weight.layout == torch.strided and not weight.is_meta


def _shard_index(weight: Any) -> tuple[int, ...]:
    """Ranks with the same index hold the same part of the weight."""
    return tuple(weight.device_mesh.get_local_rank(dim) for dim in dtensor.sharded_mesh_dims(weight))


def _differ_by_rounding(weights: list[Tensor], site: Site) -> bool:
    """Equal machines compute equal bits, so on them no difference is put down to rounding."""
    if site.device.type == "cuda":
        hardware = torch.cuda.get_device_name(site.device)
    else:
        hardware = f"{torch.backends.cpu.get_cpu_capability()} x {torch.get_num_threads()}"
    if len(set(site.world.all_gather_object(hardware))) == 1 or any(map(dtensor.is_distributed, weights)):
        return False
    close = True
    for weight in weights:
        reference = weight.detach().clone()
        site.world.broadcast_([reference])
        close &= bool((weight - reference).abs().max() <= _ROUNDING * reference.abs().max())
    return bool(site.world.all_reduce_numbers([close], "min")[0])
