"""Runs a module that holds split projections: a layer, an attention or MLP module, or a single projection."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from trainer.blocks._common.wrapping import ForwardWrapper
from trainer.blocks.tensor_parallel.experts import run_own_experts
from trainer.blocks.tensor_parallel.layouts import Layout
from trainer.blocks.tensor_parallel.pairs import Pair
from trainer.blocks.tensor_parallel.projections import input_key
from trainer.blocks.tensor_parallel.state import TOKENS, Change, PassState, Slot, changed, slots_of
from trainer.chain.trees import Keys, flatten, map_leaves

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Mode:
    """How a region runs. By default every projection takes and gives whole activations."""

    layouts: dict[Pair, Layout] = field(default_factory=dict)
    """The pairs whose activations stay split."""
    sequence: Literal["scatter", "slice"] | None = None
    """Splits the tokens. They are divided again by each row-wise projection, or after its module."""
    for_few_tokens: "Mode | None" = None
    """With ``sequence``, the mode for a call with fewer tokens than ranks."""
    is_provisional: bool = False
    """Whether the call that was checked had too few tokens to try ``sequence``."""
    gathers_weights: bool = False
    """Runs the module as it was written, on all-gathered weights."""
    splits_experts: bool = False
    """Each rank runs the experts that it holds."""
    summed_weights: tuple[Slot, ...] = ()
    """Whole weights that act on split activations, so that each rank has part of their gradient."""
    summed_inputs: tuple[Keys, ...] = ()
    """The same for arguments."""
    dropped_outputs: tuple[Keys, ...] = ()
    """Attention probabilities, of which each rank has only its own heads'. They are returned as None."""


class Region:
    """A module, its pairs, and the mode that the check has found for each kind of call.

    Args:
        name: The module's dotted name.
        module: The module.
        pairs: The pairs that it calls itself.
        state: Shared by all regions and projections.
        choose: Returns the mode for a first call, or None if that call can show too little.
    """

    # See PassState.
    __slots__ = ("choose", "is_hooked", "latest", "modes", "module", "name", "pairs", "state")

    def __init__(
        self,
        name: str,
        module: nn.Module,
        pairs: list[Pair],
        state: PassState,
        choose: "Callable[[Region, Callable[..., Any], Arguments], Mode | None]",
    ) -> None:
        self.name, self.module, self.pairs, self.state, self.choose = name, module, pairs, state, choose
        self.modes: dict[frozenset[Keys], Mode] = {}
        """By the kind of call."""
        self.latest = Mode()
        self.is_hooked = False
        """Whether a user's hook sees values inside the module."""

    def call(self, forward: Callable[..., Any], arguments: Arguments) -> Any:
        """Calls the module's own ``forward`` on split weights, after checking that if it is new."""
        state = self.state
        if state.tokens:
            return self._on_all_tokens(forward, arguments, state.tokens)
        if self.is_hooked:
            return self.run(Mode(gathers_weights=True), forward, arguments)
        kind = kind_of(arguments)
        if kind not in self.modes and (mode := self.choose(self, forward, arguments)):
            self.latest = mode
            if not mode.is_provisional:
                self.modes[kind] = mode
        return self.run(self.modes.get(kind, self.latest), forward, arguments)

    def run(self, mode: Mode, forward: Callable[..., Any], arguments: Arguments) -> Any:
        """Calls ``forward`` in this ``mode``."""
        state, group = self.state, self.state.group
        hidden = hidden_states(arguments) if mode.sequence else None
        shares = None if hidden is None else token_shares(hidden.size(TOKENS), group.size)
        if mode.for_few_tokens and not shares:
            return self.run(mode.for_few_tokens, forward, arguments)
        if mode.summed_inputs:
            arguments = map_leaves(
                arguments,
                lambda keys, value: group.sum_gradient(value) if keys in mode.summed_inputs else value,
            )
        with ExitStack() as stack:
            stack.enter_context(state.keeping_random_mode())
            stack.enter_context(changed(self._changes(mode)))
            if shares and hidden is not None:
                arguments = replaced(arguments, hidden, group.own_part(hidden, TOKENS, shares))
                scatter = shares if mode.sequence == "scatter" else None
                stack.enter_context(changed([(state, "tokens", shares), (state, "scatter", scatter)]))
                state.draw_own_random_numbers(True)
            if mode.splits_experts:
                forward = partial(run_own_experts, self.module, forward, state)
            output = forward(*arguments[0], **arguments[1])
        if mode.dropped_outputs:
            output = map_leaves(output, lambda keys, value: None if keys in mode.dropped_outputs else value)
        if shares and (result := hidden_states(output)) is not None:
            if result.size(TOKENS) != shares[group.rank]:
                raise ValueError(f"{self.name} does not return one hidden state for each token.")
            output = replaced(output, result, group.all_gather(result, TOKENS, shares))
        return output

    def whole_weights(self, slots: list[Slot]) -> Iterator[Change]:
        """All-gathers the split weights among ``slots``, and lets their modules run as they were written."""
        state, group = self.state, self.state.group
        for slot in slots:
            if slot in state.splits:
                dim, length = state.splits[slot]
                yield *slot, group.all_gather(state.local(slot), dim, group.sizes(length))
        yield state, "whole", True

    def _changes(self, mode: Mode) -> Iterator[Change]:
        state, group = self.state, self.state.group
        if mode.gathers_weights:
            yield from self.whole_weights(slots_of(self.module))
        for slot in mode.summed_weights:
            yield *slot, group.sum_gradient(getattr(*slot))
        for layout in mode.layouts.values():
            yield from layout.sizes
        layouts = {module: mode.layouts.get(pair) for pair in self.pairs for module in pair.modules}
        yield state, "layouts", layouts
        yield state, "inputs", dict(state.inputs)

    def _on_all_tokens(self, forward: Callable[..., Any], arguments: Arguments, shares: list[int]) -> Any:
        """Inside a layer that has split its tokens, runs a module that needs all of them."""
        state, group = self.state, self.state.group
        part = hidden_states(arguments)
        if part is None or part.size(TOKENS) != shares[group.rank]:
            raise ValueError(f"{self.name} does not take one hidden state for each token.")
        whole = group.all_gather(part, TOKENS, shares)
        inputs = {input_key(whole): (whole, group.all_gather_for_parts(part, TOKENS, shares, whole))}
        with state.keeping_random_mode(), changed([(state, "tokens", None), (state, "inputs", inputs)]):
            state.draw_own_random_numbers(False)
            output = self.call(forward, replaced(arguments, part, whole))
        result = hidden_states(output)
        if result is not None and result.size(TOKENS) == sum(shares):
            output = replaced(output, result, group.own_part(result, TOKENS, shares))
        return output


class RegionWrapper(ForwardWrapper):
    """Sends a module's calls through its ``Region``."""

    def __init__(self, region: Region) -> None:
        super().__init__(region.module)
        self.region = region

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.region.state.whole:
            return self.inner(*args, **kwargs)
        return self.region.call(self.inner, (args, kwargs))


def kind_of(arguments: Arguments) -> frozenset[Keys]:
    """Returns the arguments that are tensors or True. With others, a module may take another path."""
    given = flatten(arguments).items()
    return frozenset(keys for keys, value in given if value is True or isinstance(value, Tensor))


def tensors_in(tree: Any) -> dict[Keys, Tensor]:
    """Returns the tensors in nested tuples, lists and dicts, by their keys."""
    return {keys: value for keys, value in flatten(tree).items() if isinstance(value, Tensor)}


def hidden_states(tree: Any) -> Tensor | None:
    """Returns the first floating-point tensor with rows, among a module's arguments or results."""
    return next((t for t in tensors_in(tree).values() if torch.is_floating_point(t) and t.ndim > 1), None)


def replaced(tree: Any, old: Tensor, new: Tensor) -> Any:
    """Returns ``tree`` with ``new`` wherever it has ``old``."""
    return map_leaves(tree, lambda _, value: new if value is old else value)


def token_shares(length: int, ranks: int) -> list[int] | None:
    """Returns how many tokens each rank takes, or None if there are too few for all."""
    return [length // ranks + (rank < length % ranks) for rank in range(ranks)] if length >= ranks else None
