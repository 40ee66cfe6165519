"""The two kinds of worker: one pushes gradients, and the other the changes of its weights."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from trainer.blocks._common.sparse import make_usable
from trainer.blocks.a_sync import ASync
from trainer.blocks.a_sync.runtime import Worker, put, rows_of
from trainer.blocks.a_sync.server import Request, Rows, Values
from trainer.blocks.a_sync.tables import Tables
from trainer.chain import Block, Runtime, Site, Step
from trainer.chain.checksums import checksums
from trainer.chain.optimizers import Group


class GradientWorker(Worker):
    """Asynchronous SGD: pushes every gradient to the servers, which run the optimizer.

    The worker's own optimizer sees no gradients, and so changes nothing.
    """

    def __init__(self, settings: ASync, site: Site) -> None:
        super().__init__(settings, site)
        self.tables: Tables | None = None
        self.names = {weight: name for name, weight in site.weights.items()}
        self.warned_of_edits = False
        self.pulled: set[str] = set()
        """The weights that have been pulled at least once."""
        self.watched: dict[str, int] = {}
        """Checksums of weights as they were pulled, to notice a hook that changes them."""

    def begin_async(self, step: int, updates: int, followers: Sequence[tuple[Block, Runtime]]) -> None:
        super().begin_async(step, updates, followers)
        self.tables = Tables(self.site, self._fetch)
        self.optimizer.state.clear()

    def _fetch(self, name: str, indices: Tensor) -> None:
        self.write(self.ask({self.server_of[name]: {"rows": {name: indices}}}))

    def pull_weights(self) -> bool:
        assert self.tables is not None
        self.optimizer.state.clear()
        self.tables.fetched = {}
        if not self.must_pull:
            return False
        self.must_pull = False
        self._warn_of_edits()
        self._load_pulled(self.ask_all({"pull_except": list(self.tables.hooks)}))
        return True

    def before_update(self, step: Step) -> None:
        assert self.tables is not None
        self._warn_of_edits()
        requests: dict[int, Request] = {server: {"gradients": []} for server in range(self.ranks.size)}
        for group in step.optimizer.param_groups:
            by_server: dict[int, Values] = {}
            for param in group["params"]:
                if param.grad is None:
                    continue
                name = self.names[param]
                rows = rows_of(param.grad)
                by_server.setdefault(self.server_of[name], {})[name] = rows or param.grad.to_dense().cpu()
                param.grad = None
                if rows is None and name in self.tables.hooks:
                    # A dense gradient shows that something besides the lookup uses this table.
                    self.tables.drop(name)
            options = _server_options(group)
            for server, grads in by_server.items():
                requests[server]["gradients"].append((options, grads))
        # With a staleness bound, the pull must wait until the next step is assigned.
        if self.settings.max_staleness is None:
            for request in requests.values():
                request["pull_except"] = list(self.tables.hooks)
        self.tables.fetched = None
        self._load_pulled(self.ask(requests))

    def _load_pulled(self, values: Values) -> None:
        self.write(values)
        if self.tables is not None and not self.warned_of_edits:
            self.pulled.update(values)
            names = self.pulled.difference(self.tables.hooks)
            self.watched = self._checksums(names)

    def _checksums(self, names: Collection[str]) -> dict[str, int]:
        return dict(zip(names, checksums([self.site.weights[name] for name in names]).tolist(), strict=True))

    def _warn_of_edits(self) -> None:
        edited = [name for name, now in self._checksums(self.watched).items() if now != self.watched[name]]
        self.watched = {}
        if edited:
            self.warned_of_edits = True
            self.site.say(
                f"a_sync: something besides the optimizer changed {edited[0]}, and the servers' weights "
                f"overwrite that. With {self.settings.key('k_steps')}=1 or more, such changes reach them."
            )

    def load_server_weights(self, values: Values) -> None:
        assert self.tables is not None
        self._warn_of_edits()
        self._load_pulled(values)
        self.tables.fetched = None

    def gather_optimizer(self) -> None:
        for states in self.from_each_server(self.server.optimizer_state(), to_all=False):
            for name, state in states.items():
                self.optimizer.state[self.site.weights[name]] = {
                    key: value.clone() if isinstance(value, Tensor) else value for key, value in state.items()
                }

    def _stop(self, failed: bool) -> None:
        if self.tables is not None:
            for name in list(self.tables.hooks):
                self.tables.drop(name)
        super()._stop(failed)


def _server_options(group: Group) -> Group:
    """Returns a parameter group's options for the server's optimizer, which runs on the CPU."""
    options = {key: value for key, value in group.items() if key not in ("params", "param_names")}
    options.update({key: v.item() for key, v in options.items() if isinstance(v, Tensor) and v.numel() == 1})
    if "capturable" in options:
        options["capturable"] = False
    return options


class GeoWorker(Worker):
    """Geo-SGD: runs its own optimizer, and pushes the change of its weights every k steps.

    With w the worker's weights, o their values as last pulled and p the server's, a push sends
    Δ = (w − o)/N, and sets o += Δ and p += Δ. The pull then sets w += p − o and o ← p. So the worker keeps
    the part of its progress that it has not sent.
    """

    def __init__(self, settings: ASync, site: Site) -> None:
        super().__init__(settings, site)
        self.reference: dict[str, Tensor] = {}
        """o: the weights as last pulled."""
        self.touched: dict[str, list[Tensor] | None] = {}
        """For each tensor with a gradient since the last push: its rows that had one, or None for all."""
        self.unsent: dict[str, Tensor] = {}
        """w − o, while the module holds the servers' weights."""

    def begin_async(self, step: int, updates: int, followers: Sequence[tuple[Block, Runtime]]) -> None:
        super().begin_async(step, updates, followers)
        self._track_unfrozen_weights()

    def _track_unfrozen_weights(self) -> None:
        for name, weight in self.site.weights.items():
            if weight.requires_grad:
                self._reference_of(name)

    def _reference_of(self, name: str) -> Tensor:
        """Returns a weight's o, which starts as its present value."""
        if name not in self.reference:
            self.reference[name] = self.site.weights[name].detach().clone()
        return self.reference[name]

    def pull_weights(self) -> bool:
        self._track_unfrozen_weights()
        changed = self.must_pull or bool(self.unsent)
        for name, progress in self.unsent.items():
            self.site.weights[name].add_(progress)
        self.unsent = {}
        if self.must_pull:
            self.must_pull = False
            self._rebase(self.ask_all({"pull_except": []}))
        return changed

    def exchange(self, step: Step) -> None:
        self._track_unfrozen_weights()
        for name, param in step.params.items():
            if param.grad is not None:
                rows = rows_of(param.grad)
                earlier = self.touched.get(name, [])
                self.touched[name] = None if rows is None or earlier is None else [*earlier, rows.indices]
        make_usable(step.optimizer)

    def after_update(self, step: Step) -> None:
        self.steps_since_push += 1
        if self.steps_since_push >= self.settings.k_steps:
            self._rebase(self._push(everything=False))

    def flush(self) -> None:
        if self.steps_since_push:
            self._rebase(self._push(everything=True))

    def _push(self, everything: bool) -> Values:
        """Pushes the weight changes, and returns the servers' weights.

        Args:
            everything: Also push embedding rows that have moved without a gradient, by momentum or decay.
        """
        requests: dict[int, Request] = {
            server: {"changes": {}, "steps": self.steps_since_push, "pull_except": []}
            for server in range(self.ranks.size)
        }
        for name, touched in self.touched.items():
            weight, reference = self.site.weights[name], self.reference[name]
            changes = requests[self.server_of[name]]["changes"]
            if touched is None:
                delta = (weight - reference).div_(self.ranks.size)
                reference.add_(delta)
                changes[name] = delta.cpu()
                continue
            if everything:
                rows = (weight != reference).reshape(len(weight), -1).any(dim=1).nonzero().view(-1)
            else:
                rows = torch.cat(touched).unique().to(weight.device)
            delta = (weight[rows] - reference[rows]).div_(self.ranks.size)
            reference.index_add_(0, rows, delta)
            changes[name] = Rows(rows.cpu(), delta.cpu())
        self.touched = {}
        self.steps_since_push = 0
        return self.ask(requests)

    def _rebase(self, values: Values) -> None:
        """Moves the weights by what the other workers have pushed: w += p − o and o ← p."""
        for name, value in values.items():
            weight, reference = self.site.weights[name], self._reference_of(name)
            if isinstance(value, Rows):
                rows = value.indices.to(weight.device)
                weight.index_add_(0, rows, value.values.to(weight.device) - reference[rows])
            else:
                weight.add_(value.to(weight.device) - reference)
            put(reference, value)

    def load_server_weights(self, values: Values) -> None:
        for name, value in values.items():
            weight, reference = self.site.weights[name], self._reference_of(name)
            if name not in self.unsent:
                self.unsent[name] = weight - reference
            put(reference, value)
        self.write(values)
