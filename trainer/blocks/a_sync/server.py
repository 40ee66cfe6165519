"""One rank's share of the weights, in host memory, with the optimizer and the after-update blocks for it."""

import copy
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from trainer.blocks._common.ownership import assign_owners
from trainer.blocks._common.sparse import usable
from trainer.chain import Block, Refused, Runtime, Site, Step
from trainer.chain.distributed.group import Ranks
from trainer.chain.optimizers import Group
from trainer.chain.runtime import State

_CPU = torch.device("cpu")


class Rows(NamedTuple):
    """Some rows of a table."""

    indices: Tensor
    values: Tensor


Values = dict[str, Tensor | Rows]


def spread(weights: Mapping[str, Tensor], servers: int) -> dict[str, int]:
    """Returns each weight's server. Trainable and frozen weights are balanced separately."""
    trainable = {name: weight for name, weight in weights.items() if weight.requires_grad}
    frozen = {name: weight for name, weight in weights.items() if not weight.requires_grad}
    return assign_owners(trainable, servers) | assign_owners(frozen, servers)


class Server:
    """Any thread may call ``answer``."""

    def __init__(
        self,
        site: Site,
        names: Collection[str],
        optimizer: Optimizer | None,
        followers: Sequence[tuple[Block, Runtime]],
        updates: int,
    ) -> None:
        """``optimizer`` is the worker's, whose state for ``names`` is taken over. Geo-SGD has none here."""
        # Other servers' tensors are empty here, so that blocks and optimizers find every name.
        self.all = {
            name: nn.Parameter(
                weight.detach().to(_CPU, copy=True) if name in names else torch.empty(0, dtype=weight.dtype),
                weight.requires_grad,
            )
            for name, weight in site.weights.items()
        }
        self.weights = {name: weight for name, weight in self.all.items() if name in names}
        if optimizer is None:
            self.optimizer: Optimizer = torch.optim.SGD(self.all.values(), lr=0.0)
        else:
            self.optimizer = _twin(optimizer, site, self.all, names)
        self.followers: dict[str, Runtime] = {}
        for block, original in followers:
            runtime = self.followers[block.name] = block.start(
                replace(site, device=_CPU, ranks=Ranks(site.ranks.rank), weights=self.all)
            )
            runtime.attach([self.optimizer])
            runtime.load_state_dict(_only(original.state_dict(), self.all.keys() - set(names)))
        self.updates, self.version = updates, 0
        self.changed_at: dict[str, int] = {}
        """For each tensor that has changed as a whole, the version that did it last."""
        self.rows_changed_at: dict[str, Tensor] = {}
        self.pulled_at: dict[int, int] = defaultdict(int)
        self.lock = threading.Lock()

    def answer(self, worker: int, request: Mapping[str, Any]) -> dict[str, Any]:
        """Does all that ``request`` has keys for, with no other request in between."""
        reply: dict[str, Any] = {}
        with self.lock, torch.no_grad():
            if "gradients" in request or "changes" in request:
                reply["staleness"] = self.version - self.pulled_at[worker]
                self.version += 1
            if "gradients" in request:
                self._descend(request["gradients"])
            if "changes" in request:
                self._add(request["changes"], request["steps"])
            if "pull_except" in request:
                reply["weights"] = self._since(self.pulled_at[worker], request["pull_except"])
                self.pulled_at[worker] = self.version
            if "pull_all" in request:
                moved = self.changed_at.keys() | self.rows_changed_at.keys()
                reply["weights"] = {name: self.weights[name].clone() for name in moved}
                self.pulled_at[worker] = self.version
            if "rows" in request:
                reply["weights"] = {n: Rows(at, self.weights[n][at]) for n, at in request["rows"].items()}
        return reply

    def _descend(self, groups: list[tuple[Group, Values]]) -> None:
        """Each group comes with its options, so the rate is that of the step that the worker made."""
        optimizer = self.optimizer
        optimizer.param_groups = [
            {**options, "params": [self.weights[name] for name in grads]} for options, grads in groups
        ]
        for group, (_, grads) in zip(optimizer.param_groups, groups, strict=True):
            for weight, grad in zip(group["params"], grads.values(), strict=True):
                if isinstance(grad, Rows):
                    grad = torch.sparse_coo_tensor(
                        grad.indices[None],
                        grad.values,
                        weight.shape,
                        is_coalesced=True,
                        check_invariants=False,
                    )
                elif grad.stride() != weight.stride():
                    grad = torch.empty_like(weight).copy_(grad)
                weight.grad = usable(grad, optimizer, group)
        step = self._before_update()
        optimizer.step()
        for group, (options, grads) in zip(optimizer.param_groups, groups, strict=True):
            if moved := [
                key for key, value in options.items() if group[key] is not value and group[key] != value
            ]:
                raise Refused(
                    f"a_sync cannot spread {type(optimizer).__name__} over servers, because it keeps "
                    f"{moved[0]} for all tensors together. Set strategy.a_sync.k_steps to 1 or more."
                )
            self.changed_at.update(dict.fromkeys(grads, self.version))
        self._after_update(step)
        for weight in self.weights.values():
            weight.grad = None

    def _add(self, changes: Values, steps: int) -> None:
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
        # Blocks such as ema count in steps, however many a push stands for.
        for number in range(steps):
            self._after_update(self._before_update() if number else step)

    def _before_update(self) -> Step:
        moving = {
            name: weight
            for name, weight in self.weights.items()
            if weight.requires_grad or name in self.changed_at
        }
        step = Step(self.optimizer, self.updates, moving)
        for runtime in reversed(self.followers.values()):
            runtime.before_update(step)
        return step

    def _after_update(self, step: Step) -> None:
        for runtime in self.followers.values():
            runtime.after_update(step)
        self.updates += 1

    def _since(self, version: int, left_out: Collection[str]) -> Values:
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
        state = self.optimizer.state
        return {name: state[weight] for name, weight in self.weights.items() if state.get(weight)}

    def close(self) -> None:
        for runtime in self.followers.values():
            runtime.close()


def _twin(
    optimizer: Optimizer, site: Site, copies: Mapping[str, Tensor], names: Collection[str]
) -> Optimizer:
    """The same optimizer over ``copies``. Its hooks stay with the original, and its state leaves that."""
    memo: dict[int, Any] = {id(weight): copies[name] for name, weight in site.weights.items()}
    memo.update({id(module): module for module in site.module.modules()})
    # Process groups cannot be copied, and a server updates its weights without the other ranks.
    memo[id(site.ranks)] = Ranks(site.ranks.rank)
    twin = object.__new__(type(optimizer))
    for key, value in vars(optimizer).items():
        if key not in ("step", "state"):
            vars(twin)[key] = OrderedDict() if key.endswith("_hooks") else copy.deepcopy(value, memo)
    twin.state = defaultdict(dict)
    for name in names:
        if state := optimizer.state.get(site.weights[name]):
            twin.state[copies[name]] = _only(state, ())
    return twin


def _only(state: Any, foreign: Collection[str]) -> Any:
    """A copy on the CPU, in which the tensors filed under the names in ``foreign`` are empty."""
    if isinstance(state, dict):
        return {
            key: torch.empty(0, dtype=value.dtype)
            if key in foreign and isinstance(value, Tensor)
            else _only(value, foreign)
            for key, value in state.items()
        }
    return state.detach().to(_CPU, copy=True) if isinstance(state, Tensor) else copy.deepcopy(state)


def merged(states: Sequence[Any], homes: Mapping[str, int]) -> Any:
    """A block's whole state, from every server's: what is filed under a tensor's name comes from its home."""
    if not all(isinstance(state, dict) for state in states):
        return next((state for state in states if state is not None), None)
    whole = {}
    for key in dict.fromkeys(key for state in states for key in state):
        if key not in homes:
            whole[key] = merged([state.get(key) for state in states], homes)
        elif key in states[homes[key]]:
            whole[key] = states[homes[key]][key]
    return whole
