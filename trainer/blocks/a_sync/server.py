"""A parameter server: one rank's part of the weights, with their optimizer and after-update blocks."""

import copy
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypedDict

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.blocks._common.ownership import assign_owners
from trainer.blocks._common.sparse import usable
from trainer.chain import Block, Refused, Runtime, Site, Step
from trainer.chain.distributed.group import Ranks
from trainer.chain.optimizers import Group
from trainer.chain.runtime import State
from trainer.chain.trees import Keys, map_leaves

_CPU = torch.device("cpu")


class Rows(NamedTuple):
    """Some rows of an embedding table."""

    indices: Tensor
    values: Tensor


Values = dict[str, Tensor | Rows]
"""Weights, gradients or weight changes, by parameter name."""


class Request(TypedDict, total=False):
    """What a worker asks of a server: at most one push, followed by at most one pull."""

    gradients: list[tuple[Group, Values]]
    """Pushes gradients, each with the options of its parameter group."""
    changes: Values
    """Pushes values to add to the weights."""
    steps: int
    """How many of the worker's steps ``changes`` stands for."""
    pull_except: list[str]
    """Pulls what has changed since this worker's last pull, apart from these weights."""
    pull_all: bool
    """Pulls every weight that has changed since the server started."""
    rows: dict[str, Tensor]
    """Pulls the rows with these indices."""


def spread(weights: Mapping[str, Tensor], servers: int) -> dict[str, int]:
    """Returns each weight's server. Trainable and frozen weights are balanced separately."""
    trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
    frozen = {name: weight for name, weight in weights.items() if not weight.requires_grad}
    return assign_owners(trainable, servers) | assign_owners(frozen, servers)


class Server:
    """Keeps some weights in host memory, and applies the workers' pushes. Any thread may call ``answer``.

    Args:
        site: Where the worker of the same rank runs.
        names: The weights to serve.
        optimizer: The worker's optimizer, which is copied with its state for ``names``. None for geo-SGD,
            where the workers run the optimizer.
        followers: The after-update blocks. Each is started again, on the server's weights.
        updates: How many updates the run has made.
    """

    def __init__(
        self,
        site: Site,
        names: Collection[str],
        optimizer: Optimizer | None,
        followers: Sequence[tuple[Block, Runtime]],
        updates: int,
    ) -> None:
        # Other servers' weights are empty tensors here, so that blocks and optimizers find every name.
        copies = {
            name: nn.Parameter(
                weight.detach().to(_CPU, copy=True) if name in names else torch.empty(0, dtype=weight.dtype),
                weight.requires_grad,
            )
            for name, weight in site.weights.items()
        }
        self.weights = {name: weight for name, weight in copies.items() if name in names}
        if optimizer is None:
            self.optimizer: Optimizer = torch.optim.SGD(copies.values(), lr=0.0)
        else:
            self.optimizer = _copy_optimizer(optimizer, site, copies, names)
        self.followers: dict[str, Runtime] = {}
        for block, original in followers:
            runtime = block.start(replace(site, device=_CPU, ranks=Ranks(site.ranks.rank), weights=copies))
            runtime.attach([self.optimizer])
            runtime.load_state_dict(_copy_state(original.state_dict(), emptied=copies.keys() - set(names)))
            self.followers[block.name] = runtime
        self.updates = updates
        self.version = 0
        """The number of pushes so far."""
        self.changed_at: dict[str, int] = {}
        """For each weight that a push has changed as a whole, the version of the last such push."""
        self.rows_changed_at: dict[str, Tensor] = {}
        """The same for each row, for weights that are pushed by rows."""
        self.pulled_at: dict[int, int] = defaultdict(int)
        """The version that each worker pulled last."""
        self.lock = threading.Lock()

    def answer(self, worker: int, request: Request) -> dict[str, Any]:
        """Serves a request atomically. The reply has ``staleness`` for a push, and ``weights`` for a pull."""
        reply: dict[str, Any] = {}
        with self.lock, torch.no_grad():
            if "gradients" in request or "changes" in request:
                reply["staleness"] = self.version - self.pulled_at[worker]
                self.version += 1
            if "gradients" in request:
                self._apply_gradients(request["gradients"])
            if "changes" in request:
                self._apply_changes(request["changes"], request["steps"])
            if "pull_except" in request:
                reply["weights"] = self._changed_since(self.pulled_at[worker], request["pull_except"])
                self.pulled_at[worker] = self.version
            if "pull_all" in request:
                changed = self.changed_at.keys() | self.rows_changed_at.keys()
                reply["weights"] = {name: self.weights[name].clone() for name in changed}
                self.pulled_at[worker] = self.version
            if "rows" in request:
                reply["weights"] = {
                    name: Rows(indices, self.weights[name][indices])
                    for name, indices in request["rows"].items()
                }
        return reply

    def _apply_gradients(self, groups: list[tuple[Group, Values]]) -> None:
        """Steps the optimizer with the worker's options, and so with the learning rate of that step."""
        optimizer = self.optimizer
        optimizer.param_groups = [
            {**options, "params": [self.weights[name] for name in grads]} for options, grads in groups
        ]
        for group, (_, grads) in zip(optimizer.param_groups, groups, strict=True):
            for weight, grad in zip(group["params"], grads.values(), strict=True):
                weight.grad = usable(_as_gradient_of(weight, grad), optimizer, group)
        step = self._before_update()
        optimizer.step()
        for group, (options, grads) in zip(optimizer.param_groups, groups, strict=True):
            edited = [
                key for key, value in options.items() if group[key] is not value and group[key] != value
            ]
            if edited:
                raise Refused(
                    f"a_sync cannot spread {type(optimizer).__name__} over servers, because it keeps "
                    f"{edited[0]} for all tensors together. Set strategy.a_sync.k_steps to 1 or more."
                )
            self.changed_at.update(dict.fromkeys(grads, self.version))
        self._after_update(step)
        for weight in self.weights.values():
            weight.grad = None

    def _apply_changes(self, changes: Values, steps: int) -> None:
        step = self._before_update()
        for name, change in changes.items():
            weight = self.weights[name]
            if isinstance(change, Rows):
                weight.index_add_(0, change.indices, change.values)
                if name not in self.rows_changed_at:
                    self.rows_changed_at[name] = torch.zeros(len(weight), dtype=torch.int64)
                self.rows_changed_at[name][change.indices] = self.version
            else:
                weight.add_(change)
                self.changed_at[name] = self.version
        # Blocks such as ema count steps, so they run once for each step that the push stands for.
        for number in range(steps):
            if number > 0:
                step = self._before_update()
            self._after_update(step)

    def _before_update(self) -> Step:
        trained = {
            name: weight
            for name, weight in self.weights.items()
            if weight.requires_grad or name in self.changed_at
        }
        step = Step(self.optimizer, self.updates, trained)
        for runtime in reversed(self.followers.values()):
            runtime.before_update(step)
        return step

    def _after_update(self, step: Step) -> None:
        for runtime in self.followers.values():
            runtime.after_update(step)
        self.updates += 1

    def _changed_since(self, version: int, left_out: Collection[str]) -> Values:
        values: Values = {}
        for name, weight in self.weights.items():
            if name in left_out:
                continue
            if self.changed_at.get(name, 0) > version:
                values[name] = weight.clone()
            elif name in self.rows_changed_at:
                indices = (self.rows_changed_at[name] > version).nonzero().view(-1)
                values[name] = Rows(indices, weight[indices])
        return values

    def optimizer_state(self) -> dict[str, State]:
        """Returns the optimizer's state for the served weights, by name."""
        state = self.optimizer.state
        return {name: state[weight] for name, weight in self.weights.items() if state.get(weight)}

    def close(self) -> None:
        for runtime in self.followers.values():
            runtime.close()


def _as_gradient_of(weight: Tensor, pushed: Tensor | Rows) -> Tensor:
    """Returns a pushed gradient as a sparse tensor, or as a dense one with the weight's strides."""
    if isinstance(pushed, Rows):
        return torch.sparse_coo_tensor(
            pushed.indices[None], pushed.values, weight.shape, is_coalesced=True, check_invariants=False
        )
    if pushed.stride() != weight.stride():
        return torch.empty_like(weight).copy_(pushed)
    return pushed


def _copy_optimizer(
    optimizer: Optimizer, site: Site, copies: Mapping[str, Tensor], names: Collection[str]
) -> Optimizer:
    """Returns the same optimizer over ``copies``, with its state for ``names`` and without its hooks."""
    memo: dict[int, Any] = {id(weight): copies[name] for name, weight in site.weights.items()}
    memo.update({id(module): module for module in site.module.modules()})
    # Process groups cannot be copied, and a server updates its weights without the other ranks.
    memo[id(site.ranks)] = Ranks(site.ranks.rank)
    if isinstance(own := getattr(optimizer, "site", None), Site):
        # A site leads to the whole Trainer.
        memo[id(own)] = Site(site.module, site.device, memo[id(site.ranks)], copies)
    result = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if key not in ("step", "state"):
            vars(result)[key] = OrderedDict() if key.endswith("_hooks") else copy.deepcopy(value, memo)
    result.state = defaultdict(dict)
    for name in names:
        state = optimizer.state.get(site.weights[name])
        if state:
            result.state[copies[name]] = _copy_state(state)
    return result


def _copy_state(state: State, emptied: Collection[str] = ()) -> State:
    """Returns a copy of ``state`` on the CPU, in which the tensors under the ``emptied`` keys are empty."""

    def copy_leaf(keys: Keys, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return copy.deepcopy(value)
        if keys[-1] in emptied:
            return torch.empty(0, dtype=value.dtype)
        return value.detach().to(_CPU, copy=True)

    return map_leaves(state, copy_leaf)


def merged(states: Sequence[Any], homes: Mapping[str, int]) -> Any:
    """Merges a block's states from all servers into one.

    Args:
        states: The block's state on each server.
        homes: Each weight's server. A value under a weight's name is taken from there, and any other from
            the first server that has it.
    """
    if not all(isinstance(state, dict) for state in states):
        return next((state for state in states if state is not None), None)
    result = {}
    for key in dict.fromkeys(key for state in states for key in state):
        if key not in homes:
            result[key] = merged([state.get(key) for state in states], homes)
        elif key in states[homes[key]]:
            result[key] = states[homes[key]][key]
    return result
