"""Runs rank 0's forward pass in one process, to count what it would send and keep for backward.

The collectives only give results of the right shape, so the weights may be fake tensors.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import unset_fake_temporarily

from trainer.blocks._common.arguments import rebuild
from trainer.blocks._common.wrapping import ForwardWrapper
from trainer.blocks.tensor_parallel import TensorParallel
from trainer.blocks.tensor_parallel.check import Check
from trainer.blocks.tensor_parallel.collectives import Move, TensorGroup
from trainer.blocks.tensor_parallel.experts import has_stacked_experts
from trainer.blocks.tensor_parallel.logits import gathered_logits
from trainer.blocks.tensor_parallel.plan import SplitPlan
from trainer.blocks.tensor_parallel.regions import Arguments, Mode, Region, hidden_states, tensors_in
from trainer.blocks.tensor_parallel.runtime import wrap
from trainer.blocks.tensor_parallel.state import PassState, Slot
from trainer.chain.distributed.group import Ranks


@dataclass(frozen=True)
class LayerCall:
    """The bytes of one call of a repeated layer."""

    sent: float
    resent: float
    """What activation checkpointing would send again. It stops at the last tensor that backward needs."""
    saved: int
    inputs: int


@dataclass
class Pass:
    """The bytes of one forward and backward pass."""

    sent: float = 0.0
    saved: int = 0
    """The activations that are kept for backward."""
    layers: list[tuple[nn.Module, LayerCall]] = field(default_factory=list)


def simulate(root: nn.Module, forward: Callable[[], Any], plan: SplitPlan, block: TensorParallel) -> Pass:
    """Calls ``forward``, which gives the loss of ``root``, as if split by ``plan``. Degree 1 is unsplit."""
    group = _CountingGroup(block.degree)
    meter = _Meter(root, group)
    with ExitStack() as stack:
        for experts in filter(has_stacked_experts, root.modules()):
            stack.callback(_SkippedExperts(experts).install().remove)
        if block.degree > 1:
            state = _WholeWeights(group, None)
            check = Check(block, plan, torch.device("cpu"), lambda message: None, _ShapeTrial)
            for wrapper in wrap(root, plan, state, check):
                stack.callback(wrapper.remove)
            for head in plan.heads & plan.styles.keys():
                stack.callback(_MeteredHead(head, group).install().remove)
        for layer in plan.layers.values():
            stack.callback(_MeteredLayer(layer, meter).install().remove)
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(meter.save, lambda _: _):
            gathered_logits(forward())
    meter.total.sent += group.ranks.bytes_sent
    return meter.total


class _CountingRanks(Ranks):
    def all_reduce_(self, tensor: Tensor) -> Tensor:
        self.count_all_reduce(tensor.nbytes)
        return tensor

    def all_gather(self, tensor: Tensor) -> Tensor:
        self.bytes_sent += tensor.nbytes * (self.size - 1)
        return tensor.expand(self.size, *tensor.shape)

    def start_all_to_all(self, rows: Tensor) -> Callable[[], Tensor]:
        self.bytes_sent += rows[0].nbytes * (self.size - 1)
        return lambda: rows


class _CountingGroup(TensorGroup):
    """Counts the traffic of the backward pass during the forward pass, so that none has to run."""

    def __init__(self, degree: int) -> None:
        super().__init__(_CountingRanks(0, degree), None)
        self.sent_in_backward = 0.0

    def count_own(self, is_own: Tensor) -> int:
        return len(is_own) // self.size

    def making_real_tensors(self) -> AbstractContextManager[Any]:
        return unset_fake_temporarily()

    def _transfer(self, tensor: Tensor, move: Move, back: Move, known: Tensor | None = None) -> Tensor:
        result = super()._transfer(tensor, move, back, known)
        if result.requires_grad:
            before = self.ranks.bytes_sent
            back(result.detach())
            self.sent_in_backward += self.ranks.bytes_sent - before
        return result

    def _send_rows(self, result: Tensor, rows: Tensor, sent: list[int], received: list[int]) -> None:
        result.zero_()


class _WholeWeights(PassState):
    """The model keeps its whole weights, and a shard is a view of one."""

    def local(self, slot: Slot) -> Tensor:
        dim, length = self.splits[slot]
        return getattr(*slot).narrow(dim, 0, self.group.sizes(length)[0])


class _ShapeTrial:
    """Stands in for ``Trial``, and accepts any mode in which the shapes fit."""

    def __init__(self, region: Region, forward: Callable[..., Any], arguments: Arguments, _: Any) -> None:
        self.region, self.forward, self.arguments = region, forward, arguments

    def run_whole(self) -> None:
        pass

    @torch.no_grad()
    def compare(self, mode: Mode) -> Mode:
        self.region.run(mode, self.forward, rebuild(self.arguments, Tensor, Tensor.clone, []))
        return mode


class _SkippedExperts(ForwardWrapper):
    """Experts need the router's values, and send nothing themselves."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        hidden = hidden_states((args, kwargs))
        return self.inner(*args, **kwargs) if hidden is None else hidden.clone()


class _Meter:
    """Adds up a pass."""

    def __init__(self, root: nn.Module, group: _CountingGroup) -> None:
        self.group, self.total = group, Pass()
        self.weights = {param.untyped_storage() for param in root.parameters()}
        self.storages: set[torch.UntypedStorage] = set()
        self.sent_at_last_save = 0.0
        self.calls: dict[Any, tuple[Any, LayerCall]] = {}
        """The result and the bytes of each kind of call of a layer."""

    @property
    def sent_in_forward(self) -> float:
        return self.group.ranks.bytes_sent - self.group.sent_in_backward

    def save(self, tensor: Tensor) -> None:
        self.sent_at_last_save = self.sent_in_forward
        storage = tensor.untyped_storage()
        if storage not in self.weights and storage not in self.storages:
            self.storages.add(storage)
            self.total.saved += storage.nbytes()


class _MeteredLayer(ForwardWrapper):
    """Runs only the first of several layers of one kind, which keeps a plan for a deep model quick."""

    def __init__(self, module: nn.Module, meter: _Meter) -> None:
        super().__init__(module)
        self.meter = meter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        meter, total, ranks = self.meter, self.meter.total, self.meter.group.ranks
        tensors = [*self.module.parameters(), *tensors_in((args, kwargs)).values()]
        kind = type(self.module), tuple(_described(tensors))
        if kind in meter.calls:
            output, call = meter.calls[kind]
            total.sent += call.sent
            total.saved += call.saved
        else:
            sent, sent_in_forward, saved = ranks.bytes_sent, meter.sent_in_forward, total.saved
            output, hidden = self.inner(*args, **kwargs), hidden_states((args, kwargs))
            resent = max(0.0, meter.sent_at_last_save - sent_in_forward)
            inputs = 0 if hidden is None else hidden.nbytes
            call = LayerCall(ranks.bytes_sent - sent, resent, total.saved - saved, inputs)
            meter.calls[kind] = output, call
        total.layers.append((self.module, call))
        return output


def _described(tensors: Sequence[Tensor]) -> Iterator[Hashable]:
    return ((tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in tensors)


class _MeteredHead(ForwardWrapper):
    """A chunked loss applies a whole matrix itself, where it would call a split head.

    So the all-reduce of the input's gradient is counted in a hook, which runs in either case.
    """

    def __init__(self, module: nn.Module, group: TensorGroup) -> None:
        super().__init__(module)
        self.group = group
        self.hook = module.register_forward_hook(self._count)
        self.was_called = False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.was_called = torch.is_grad_enabled()
        return self.inner(*args, **kwargs)

    def _count(self, module: nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if args and not self.was_called:
            self.group.sum_gradient(args[0])

    def remove(self) -> None:
        self.hook.remove()
        super().remove()
