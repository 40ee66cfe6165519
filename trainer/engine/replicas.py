"""Keeps the ranks' copies of the model equal where DDP does not."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from trainer.chain.ranks import Ranks


class BufferSync:
    """Gives every rank the first one's buffers, as DDP does, but never sends those that stay constant."""

    def __init__(self, module: nn.Module, ranks: Ranks) -> None:
        self.module, self.ranks = module, ranks
        self.constant = {name: buffer.clone() for name, buffer in module.named_buffers()}

    def __call__(self) -> None:
        buffers = dict(self.module.named_buffers())
        if self.constant:
            moved = [
                not (name in buffers and buffers[name].equal(old)) for name, old in self.constant.items()
            ]
            for name, anywhere in zip(list(self.constant), self.ranks.combine(moved, "max"), strict=True):
                if anywhere:
                    del self.constant[name]
        self.ranks.copy_from_first_([buffer for name, buffer in buffers.items() if name not in self.constant])


@contextmanager
def first_ranks_buffers(module: nn.Module, ranks: Ranks, give_back: bool) -> Iterator[None]:
    """Every rank evaluates the same model. With ``give_back``, training then goes on with its own buffers."""
    own = {name: buffer.clone() for name, buffer in module.named_buffers() if give_back and ranks.rank}
    copy_from_first(module.named_buffers(), module, ranks)
    own = {name: value for name, value in own.items() if not value.equal(module.get_buffer(name))}
    try:
        yield
    finally:
        for name, value in own.items():
            module.get_buffer(name).detach().copy_(value)


def ignored_by_ddp(module: nn.Module) -> set[str]:
    return set(getattr(module, "_ddp_params_and_buffers_to_ignore", ()))


def copy_from_first(named: Iterable[tuple[str, Tensor]], module: nn.Module, ranks: Ranks) -> None:
    ignored = ignored_by_ddp(module)
    with torch.no_grad():
        ranks.copy_from_first_([tensor for name, tensor in named if name not in ignored and tensor.numel()])
