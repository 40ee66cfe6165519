"""Runs a linear layer or an embedding on this rank's shard of its weights."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks._common.wrapping import ForwardWrapper
from trainer.blocks.tensor_parallel.linear import Linear
from trainer.blocks.tensor_parallel.logits import SplitLogits
from trainer.blocks.tensor_parallel.state import TOKENS, Change, PassState, changed, slots_of


class _OnShard(ForwardWrapper):
    """Calls the module's own forward with local tensors in place of its weights."""

    hides_from_compiler = True

    def __init__(self, module: nn.Module, state: PassState) -> None:
        super().__init__(module)
        self.state = state

    @torch.compiler.disable
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.state.whole:
            return self.inner(*args, **kwargs)
        if not args:
            args = (kwargs.pop(next(iter(kwargs))),)
        return self.run(*args, **kwargs)

    def run(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        raise NotImplementedError

    def local_weights(self, without: Any = None) -> Iterator[Change]:
        """A weight that is not split, such as one of an adapter's two, gets part of its gradient here."""
        for slot in slots_of(self.module):
            if slot in self.state.splits:
                yield *slot, self.state.local(slot)
            elif slot != without:
                yield *slot, self.state.group.sum_gradient(getattr(*slot))


class ColumnWise(_OnShard):
    """Each rank computes its share of the outputs. Unless a pair's layout keeps them split, all get all."""

    def __init__(self, linear: Linear, state: PassState, is_head: bool) -> None:
        super().__init__(linear.module, state)
        self.base, self.outputs, self.is_head = linear.base, linear.outputs, is_head

    def run(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        state, group = self.state, self.state.group
        sizes, layout = group.sizes(self.outputs), state.layouts.get(self.module)
        in_pair = self.module in state.layouts
        if in_pair:
            state.draw_own_random_numbers(layout is not None)
        # Conv1D reshapes its result to nf.
        width = [(self.base, "nf", sizes[group.rank])] if hasattr(self.base, "nf") else []
        with changed([*self.local_weights(), *width]):
            part = self.inner(self._input(x), *args, **kwargs)
        if layout is not None:
            wanted = layout.wanted.get(self.module)
            return part if wanted is None else group.exchange(part, self.outputs, wanted)
        if self.is_head and torch.is_grad_enabled() and not state.checking:
            return SplitLogits.of(part, sizes, group)
        whole = group.all_gather(part, -1, sizes)
        return group.own_part(whole, TOKENS, state.tokens) if state.tokens and not in_pair else whole

    def _input(self, x: Tensor) -> Tensor:
        """Projections that take the same input, as for queries, keys and values, share one collective."""
        state, key = self.state, input_key(x)
        if key in state.inputs:
            return state.inputs[key][1]
        if state.tokens:
            result = state.group.all_gather_for_parts(x, TOKENS, state.tokens)
        else:
            result = state.group.sum_gradient(x)
        if self.module in state.layouts and torch.is_grad_enabled():
            state.inputs[key] = x, result
        return result


def input_key(x: Tensor) -> tuple[int, int]:
    """Returns the key of ``x`` in ``PassState.inputs``."""
    return id(x), 0 if x.is_inference() else x._version


class RowWise(_OnShard):
    """Each rank multiplies its share of the inputs, and the results are summed."""

    def __init__(self, linear: Linear, state: PassState) -> None:
        super().__init__(linear.module, state)
        self.base, self.inputs = linear.base, linear.inputs

    def run(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        state, group = self.state, self.state.group
        in_pair = self.module in state.layouts
        if state.tokens and not in_pair:
            x = group.all_gather(x, TOKENS, state.tokens)
        if state.layouts.get(self.module) is None:
            x = group.own_part(x, -1, group.sizes(self.inputs))
        # The bias is added once, after the sum.
        bias = self.base._parameters.get("bias")
        no_bias = [] if bias is None else [(self.base, "bias", torch.zeros_like(bias))]
        with state.keeping_random_mode(), changed([*self.local_weights((self.base, "bias")), *no_bias]):
            state.draw_own_random_numbers(True)
            part = self.inner(x, *args, **kwargs)
        shares = state.tokens or (state.scatter if in_pair else None)
        total = group.reduce_scatter(part, TOKENS, shares) if shares else group.all_reduce(part)
        if in_pair:
            state.draw_own_random_numbers(bool(shares))
        return total if bias is None else total + bias.to(total.dtype)


class VocabularyWise(_OnShard):
    """Each rank looks up the tokens whose rows it holds, and the results are summed."""

    def run(self, x: Tensor, /, *args: Any, **kwargs: Any) -> Tensor:
        group, table = self.state.group, self.module
        rows = group.shards(self.state.splits[table, "weight"][1])[group.rank]
        # The first and the last rank also take ids that are out of range, so that those still fail.
        is_other = torch.zeros_like(x, dtype=torch.bool)
        if group.rank > 0:
            is_other |= x < rows.start
        if group.rank < group.size - 1:
            is_other |= x >= rows.stop
        padding: Any = table.padding_idx
        padding = padding - rows.start if padding is not None and padding in rows else None
        with changed([*self.local_weights(), (table, "padding_idx", padding)]):
            part = self.inner((x - rows.start).masked_fill(is_other, 0), *args, **kwargs)
        return group.all_reduce(part.masked_fill(is_other[..., None], 0))
