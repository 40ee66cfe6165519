"""Keeps the ranks' buffers and initial weights equal where DDP does not."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.chain.distributed.group import Ranks

# On a GPU, sending this much costs less than waiting for the result of a comparison.
_ALWAYS_SENT_BYTES = 1 << 20


class BufferSync:
    """Gives every rank the buffers of rank 0, as DDP does, but leaves out those that stay constant."""

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self.module, self.ranks = module, ranks
        buffers = dict(module.named_buffers())
        on_device = not all(buffer.is_cpu for buffer in buffers.values())
        if on_device and sum(buffer.nbytes for buffer in buffers.values()) <= _ALWAYS_SENT_BYTES:
            buffers = {}
        self.constant = {name: buffer.clone() for name, buffer in buffers.items()}

    def __call__(self) -> None:
        buffers = dict(self.module.named_buffers())
        if self.constant:
            changed = self.ranks.all_reduce_numbers(self._changed(buffers), "max")
            self.constant = {
                name: old
                for (name, old), moved in zip(self.constant.items(), changed, strict=True)
                if not moved
            }
        self.ranks.broadcast_([buffer for name, buffer in buffers.items() if name not in self.constant])

    def _changed(self, buffers: dict[str, Tensor]) -> list[bool]:
        """For each buffer that was constant so far, whether it has changed. Reads the device once."""
        flags = []
        for name, old in self.constant.items():
            now = buffers.get(name)
            if now is not None and (now.shape, now.device) == (old.shape, old.device):
                flags.append((now != old).any())
            else:
                flags.append(old.new_ones((), dtype=torch.bool))
        return torch.stack([flag.to(flags[0].device) for flag in flags]).tolist()


@contextmanager
def rank_zero_buffers(module: nn.Module, ranks: Ranks, restore: bool) -> Iterator[None]:
    """Inside, every rank has the buffers of rank 0. With ``restore``, each gets its own back afterwards."""
    own = {name: buffer.clone() for name, buffer in module.named_buffers() if restore and ranks.rank}
    broadcast_named(module.named_buffers(), module, ranks)
    own = {name: value for name, value in own.items() if not value.equal(module.get_buffer(name))}
    try:
        yield
    finally:
        for name, value in own.items():
            module.get_buffer(name).detach().copy_(value)


def ignored_by_ddp(module: nn.Module) -> set[str]:
    """The names of the parameters and buffers that the module declares to be each rank's own."""
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def broadcast_named(named: Iterable[tuple[str, Tensor]], module: nn.Module, ranks: Ranks) -> None:
    """Broadcasts the named tensors of ``module`` from rank 0, apart from those that DDP would ignore."""
    ignored = ignored_by_ddp(module)
    with torch.no_grad():
        ranks.broadcast_([tensor for name, tensor in named if name not in ignored and tensor.numel()])
