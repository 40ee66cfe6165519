"""The two kinds of worker: one pushes gradients, and the other what its own optimizer has changed."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from trainer.blocks._common.sparse import make_usable
from trainer.blocks.a_sync import ASync
from trainer.blocks.a_sync.runtime import Worker, put, rows_of
from trainer.blocks.a_sync.server import Rows, Values
from trainer.blocks.a_sync.tables import Tables
from trainer.chain import Block, Runtime, Site, Step
from trainer.chain.checksums import checksums
from trainer.chain.optimizers import Group


class GradientWorker(Worker):
    """The servers hold the optimizer. This worker's own sees no gradient, and so moves nothing."""

    def __init__(self, settings: ASync, site: Site) -> None:
        super().__init__(settings, site)
        self.tables: Tables | None = None
        self.names = {weight: name for name, weight in site.weights.items()}
        self.told_of_edits = False
        self.served: set[str] = set()
        self.watched: dict[str, int] = {}
        """Checksums of weights as they were pulled, to notice a hook that changes them."""

    def begin_async(self, step: int, updates: int, followers: Sequence[tuple[Block, Runtime]]) -> None:
        super().begin_async(step, updates, followers)
        self.tables = Tables(self.site, self._fetch)
        self.optimizer.state.clear()

    def _fetch(self, name: str, indices: Tensor) -> None:
        self.write(self.ask({self.homes[name]: {"rows": {name: indices}}}))

    def pull_weights(self) -> bool:
        assert self.tables is not None
        self.optimizer.state.clear()
        self.tables.fetched = {}
        pulls, self.must_pull = self.must_pull, False
        if pulls:
            self._notice_edits()
            self._take_pulled(self.ask_all(pull_except=list(self.tables.hooks)))
        return pulls

    def before_update(self, step: Step) -> None:
        assert self.tables is not None
        self._notice_edits()
        requests: dict[int, dict[str, Any]] = {home: {"gradients": []} for home in range(self.ranks.size)}
        for group in step.optimizer.param_groups:
            options, shares = _options(group), [Values() for _ in requests]
            for param in group["params"]:
                if param.grad is not None:
                    name, rows = self.names[param], rows_of(param.grad)
                    shares[self.homes[name]][name] = rows or param.grad.to_dense().cpu()
                    param.grad = None
                    if rows is None and name in self.tables.hooks:
                        # Something besides the look-up uses this table.
                        self.tables.drop(name)
            for request, share in zip(requests.values(), shares, strict=True):
                request["gradients"] += [(options, share)] * bool(share)
        for request in requests.values() if self.settings.max_staleness is None else ():
            request["pull_except"] = list(self.tables.hooks)
        self.tables.fetched = None
        self._take_pulled(self.ask(requests))

    def _take_pulled(self, values: Values) -> None:
        self.write(values)
        if self.tables is not None and not self.told_of_edits:
            self.served.update(values)
            names = self.served.difference(self.tables.hooks)
            self.watched = self._checksums(names)

    def _checksums(self, names: Collection[str]) -> dict[str, int]:
        return dict(zip(names, checksums([self.site.weights[name] for name in names]).tolist(), strict=True))

    def _notice_edits(self) -> None:
        watched, self.watched = self.watched, {}
        if edited := [name for name, mark in self._checksums(watched).items() if mark != watched[name]]:
            self.told_of_edits = True
            self.site.say(
                f"a_sync: something besides the optimizer changed {edited[0]}, and the servers' weights "
                f"overwrite that. With {self.settings.key('k_steps')}=1 or more, such changes reach them."
            )

    def take(self, values: Values) -> None:
        assert self.tables is not None
        self._notice_edits()
        self._take_pulled(values)
        self.tables.fetched = None

    def gather_optimizer(self) -> None:
        for states in self.from_each_server(self.server.optimizer_state(), to_all=False):
            for name, state in states.items():
                self.optimizer.state[self.site.weights[name]] = {
                    key: value.clone() if isinstance(value, Tensor) else value for key, value in state.items()
                }

    def _stop(self, failed: bool) -> None:
        for name in list(self.tables.hooks) if self.tables else ():
            self.tables.drop(name)  # type: ignore[union-attr]
        super()._stop(failed)


def _options(group: Group) -> Group:
    """What the server's optimizer needs of a group, on the CPU."""
    options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    options.update({key: v.item() for key, v in options.items() if isinstance(v, Tensor) and v.numel() == 1})
    return options | ({"capturable": False} if "capturable" in options else {})


class GeoWorker(Worker):
    """With o the weights as last pulled, every k steps: Δ = (w − o)/N; o += Δ, and the server's p += Δ;
    then w += p − o and o ← p. So the worker keeps the share of its progress that it has not sent.
    """

    def __init__(self, settings: ASync, site: Site) -> None:
        super().__init__(settings, site)
        self.reference: dict[str, Tensor] = {}
        self.touched: dict[str, list[Tensor] | None] = {}
        """For each tensor with a gradient in this stint: its rows that had one, or None for all."""
        self.unsent: dict[str, Tensor] = {}
        """w − o, while the module holds the servers' weights."""

    def begin_async(self, step: int, updates: int, followers: Sequence[tuple[Block, Runtime]]) -> None:
        super().begin_async(step, updates, followers)
        self._follow_thawing()

    def _follow_thawing(self) -> None:
        for name, weight in self.site.weights.items():
            if weight.requires_grad and name not in self.reference:
                self.reference[name] = weight.detach().clone()

    def pull_weights(self) -> bool:
        self._follow_thawing()
        changes, unsent, self.unsent = self.must_pull or bool(self.unsent), self.unsent, {}
        for name, progress in unsent.items():
            self.site.weights[name].add_(progress)
        if self.must_pull:
            self.must_pull = False
            self._rebase(self.ask_all(pull_except=[]))
        return changes

    def exchange(self, step: Step) -> None:
        self._follow_thawing()
        for name, param in step.params.items():
            if param.grad is not None:
                rows, earlier = rows_of(param.grad), self.touched.get(name, [])
                self.touched[name] = None if rows is None or earlier is None else [*earlier, rows.indices]
        make_usable(step.optimizer)

    def after_update(self, step: Step) -> None:
        self.steps_in_stint += 1
        if self.steps_in_stint >= self.settings.k_steps:
            self._rebase(self._push(everything=False))

    def flush(self) -> None:
        if self.steps_in_stint:
            self._rebase(self._push(everything=True))

    def _push(self, everything: bool) -> Values:
        """``everything`` includes the rows that have moved without a gradient, by momentum or decay."""
        requests: dict[int, dict[str, Any]] = {
            home: {"changes": {}, "steps": self.steps_in_stint} for home in range(self.ranks.size)
        }
        for name, touched in self.touched.items():
            weight, reference = self.site.weights[name], self.reference[name]
            change: Tensor | Rows
            if touched is None:
                reference.add_(share := (weight - reference).div_(self.ranks.size))
                change = share.cpu()
            else:
                rows = torch.cat(touched).unique().to(weight.device)
                if everything:
                    rows = (weight != reference).reshape(len(weight), -1).any(dim=1).nonzero().view(-1)
                reference.index_add_(0, rows, share := (weight[rows] - reference[rows]).div_(self.ranks.size))
                change = Rows(rows.cpu(), share.cpu())
            requests[self.homes[name]]["changes"][name] = change
        for request in requests.values():
            request["pull_except"] = []
        self.touched, self.steps_in_stint = {}, 0
        return self.ask(requests)

    def _rebase(self, values: Values) -> None:
        for name, value in values.items():
            weight = self.site.weights[name]
            if name not in self.reference:
                self.reference[name] = weight.detach().clone()
            reference = self.reference[name]
            if isinstance(value, Rows):
                rows = value.indices.to(weight.device)
                weight.index_add_(0, rows, value.values.to(weight.device) - reference[rows])
            else:
                weight.add_(value.to(weight.device) - reference)
            put(reference, value)

    def take(self, values: Values) -> None:
        for name, value in values.items():
            weight = self.site.weights[name]
            reference = self.reference.setdefault(name, weight.detach().clone())
            if name not in self.unsent:
                self.unsent[name] = weight - reference
            put(reference, value)
        self.write(values)
