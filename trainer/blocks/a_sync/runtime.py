"""What both kinds of worker share: starting the servers, taking turns, and gathering the model."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.averaging import differing
from trainer.blocks._common.derived import Derived
from trainer.blocks._common.tensors import Statistics, is_inexact, refuse_lazy
from trainer.blocks.a_sync import ASync
from trainer.blocks.a_sync.server import Rows, Server, Values, merged, spread
from trainer.chain import Block, Refused, Runtime, Site
from trainer.chain.asynchronous.dispatcher import Ask, Dispatcher, Turn
from trainer.chain.asynchronous.exchange import AsyncExchange
from trainer.chain.asynchronous.rpc import Service


class Worker(AsyncExchange):
    optimizer: Optimizer
    server: Server

    def __init__(self, settings: ASync, site: Site) -> None:
        refuse_lazy(settings.name, site.weights.items())
        self.settings, self.site, self.ranks = settings, site, site.ranks
        self.statistics = Statistics(settings.name, site.module)
        self.derived = Derived(site, self.statistics)
        self.service: Service | None = None
        self.dispatcher: Dispatcher | None = None
        self.homes: dict[str, int] = {}
        self.followers: Sequence[tuple[Block, Runtime]] = ()
        self.steps_in_stint = 0
        """The steps since the latest push."""
        self.must_pull = False
        self.staleness = self.most_staleness = 0

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        if optimizers and any(isinstance(m, torch.nn.SyncBatchNorm) for m in self.site.module.modules()):
            raise Refused(
                "SyncBatchNorm needs all ranks in every batch, and a_sync's workers go at their own pace. "
                "Use plain batch norm, without trainer.sync_batchnorm."
            )
        own = set(self.site.weights.values())
        for optimizer in optimizers:
            self.optimizer = optimizer
            if any(param not in own for group in optimizer.param_groups for param in group["params"]):
                raise Refused(
                    "a_sync serves the module's parameters, and the optimizer holds a tensor that is not one "
                    "of them. Make it a parameter of the module."
                )

    def begin_async(self, step: int, updates: int, followers: Sequence[tuple[Block, Runtime]]) -> None:
        self.followers = followers
        self.homes = spread(self.site.weights, self.ranks.size)
        names = [name for name, home in self.homes.items() if home == self.ranks.rank]
        self.server = Server(
            self.site, names, None if self.settings.k_steps else self.optimizer, followers, updates
        )
        if self.ranks.rank == 0:
            self.dispatcher = Dispatcher(self.ranks.size, step, self.settings.max_staleness)
        self.service = Service(self.ranks, self._answer, self._fail)

    def _answer(self, worker: int, request: Any) -> Any:
        if isinstance(request, dict):
            return self.server.answer(worker, request)
        assert self.dispatcher is not None
        patience = self.ranks.timeout.total_seconds()
        return tuple(self.dispatcher.answer(worker, Ask(*request[0]), request[1], patience))

    def _fail(self, error: BaseException) -> None:
        if self.dispatcher is not None:
            self.dispatcher.fail(error)

    def next_step(self, ask: Ask) -> Turn:
        assert self.service is not None
        turn = Turn(*self.service.ask({0: (tuple(ask), self.steps_in_stint > 0)})[0])
        # A bound counts from the turn, so the weights must be no older than that.
        waits = turn.step is None or self.settings.max_staleness is not None
        self.must_pull |= waits and not self.steps_in_stint
        return turn

    def ask(self, requests: Mapping[int, dict[str, Any]]) -> Values:
        """The weights in the servers' answers."""
        assert self.service is not None
        replies = self.service.ask(requests).values()
        if lags := [reply["staleness"] for reply in replies if "staleness" in reply]:
            self.staleness = max(lags)
            self.most_staleness = max(self.most_staleness, self.staleness)
        return {name: value for reply in replies for name, value in reply.get("weights", {}).items()}

    def ask_all(self, **request: Any) -> Values:
        return self.ask(dict.fromkeys(range(self.ranks.size), request))

    def write(self, values: Values) -> None:
        for name, value in values.items():
            put(self.site.weights[name].data, value)

    def synchronize(self, saving: bool) -> None:
        if self.service is None:
            return
        self.flush()
        # From here until the next collective, no server changes.
        self.most_staleness = int(self.ranks.all_reduce_numbers([self.most_staleness], "max")[0])
        survey = self.derived.survey()
        self.take(values := self.ask_all(pull_all=True))
        rest = [
            *(w for name, w in self.site.weights.items() if name not in values),
            *self.statistics.tensors(),
        ]
        self.derived.average_(differing([t for t in rest if is_inexact(t)], self.ranks))
        survey.refit()
        for block, runtime in self.followers:
            states = list(self.from_each_server(self.server.followers[block.name].state_dict()))
            runtime.load_state_dict(merged(states, self.homes))
        if saving:
            self.gather_optimizer()
        self.ranks.all_reduce_numbers([0])

    def from_each_server(self, own: Any, to_all: bool = True) -> Iterator[Any]:
        """Each rank's value in turn, on all ranks or only on rank 0.

        A gather would pad every share to the largest, which one big table makes as large as the model.
        """
        rank, group = self.ranks.rank, self.ranks.host_group
        for source in range(self.ranks.size):
            box = [own]
            if to_all:
                dist.broadcast_object_list(box, src=source, group=group)
            elif source != 0 and rank == source:
                dist.send_object_list(box, dst=0, group=group)
            elif source != 0 and rank == 0:
                dist.recv_object_list(box, src=source, group=group)
            if to_all or rank == 0:
                yield box[0]

    def flush(self) -> None:
        """Pushes what is left to push."""

    def take(self, values: Values) -> None:
        """Puts the servers' weights in the module, to be evaluated or saved."""
        self.write(values)

    def gather_optimizer(self) -> None:
        """Gives the first rank's optimizer the state that a checkpoint should hold."""

    def end_async(self) -> None:
        self._stop(failed=False)

    def close(self) -> None:
        self._stop(failed=True)

    def _stop(self, failed: bool) -> None:
        service, self.service = self.service, None
        if service is not None:
            service.close(failed)
            self.server.close()
            del self.server

    def describe(self) -> str:
        return self.settings.summary

    def metrics(self) -> Mapping[str, float | Tensor]:
        return {"staleness": self.staleness, "staleness_max": self.most_staleness}


def put(tensor: Tensor, value: Tensor | Rows) -> None:
    if isinstance(value, Rows):
        tensor.index_copy_(0, value.indices.to(tensor.device), value.values.to(tensor.device))
    else:
        tensor.copy_(value)


def rows_of(grad: Tensor) -> Rows | None:
    if grad.layout != torch.sparse_coo or grad.sparse_dim() != 1:
        return None
    grad = grad.coalesce()
    return Rows(grad.indices()[0].cpu(), grad.values().cpu())
