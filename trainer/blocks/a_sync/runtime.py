"""What both kinds of worker share: starting the servers, getting steps, and collecting the model."""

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
from trainer.blocks.a_sync.server import Request, Rows, Server, Values, merged, spread
from trainer.chain import Block, Refused, Runtime, Site
from trainer.chain.asynchronous.dispatcher import Ask, Dispatcher, Turn
from trainer.chain.asynchronous.exchange import AsyncExchange
from trainer.chain.asynchronous.rpc import Service


class Worker(AsyncExchange):
    """One rank's worker. It also runs that rank's parameter server, and on rank 0 the dispatcher."""

    optimizer: Optimizer
    server: Server

    def __init__(self, settings: ASync, site: Site) -> None:
        refuse_lazy(settings.name, site.weights.items())
        self.settings = settings
        self.site = site
        self.ranks = site.ranks
        # The server updates in its own thread, and torch cannot compile in one while another runs a model.
        site.kernels.compiler = None
        self.statistics = Statistics(settings.name, site.module)
        self.derived = Derived(site, self.statistics)
        self.service: Service | None = None
        self.dispatcher: Dispatcher | None = None
        self.server_of: dict[str, int] = {}
        """The rank that serves each weight."""
        self.followers: Sequence[tuple[Block, Runtime]] = ()
        """The blocks that run after each update, such as ``ema``. The servers run them."""
        self.steps_since_push = 0
        self.must_pull = False
        self.staleness = 0
        self.highest_staleness = 0

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        if optimizers and any(isinstance(m, torch.nn.SyncBatchNorm) for m in self.site.module.modules()):
            raise Refused(
                "SyncBatchNorm needs all ranks in every batch, and a_sync's workers go at their own pace. "
                "Use plain batch norm, without trainer.sync_batchnorm."
            )
        weights = set(self.site.weights.values())
        for optimizer in optimizers:
            self.optimizer = optimizer
            if any(param not in weights for group in optimizer.param_groups for param in group["params"]):
                raise Refused(
                    "a_sync serves the module's parameters, and the optimizer holds a tensor that is not one "
                    "of them. Make it a parameter of the module."
                )

    def begin_async(self, step: int, updates: int, followers: Sequence[tuple[Block, Runtime]]) -> None:
        self.followers = followers
        self.server_of = spread(self.site.weights, self.ranks.size)
        served = [name for name, rank in self.server_of.items() if rank == self.ranks.rank]
        optimizer = None if self.settings.k_steps else self.optimizer
        self.server = Server(self.site, served, optimizer, followers, updates)
        if self.ranks.rank == 0:
            self.dispatcher = Dispatcher(self.ranks.size, step, self.settings.max_staleness)
        self.service = Service(self.ranks, self._answer, self._fail)

    def _answer(self, worker: int, request: Request | tuple[Ask, bool]) -> Any:
        if isinstance(request, dict):
            return self.server.answer(worker, request)
        assert self.dispatcher is not None
        ask, has_unpushed_steps = request
        return self.dispatcher.answer(worker, ask, has_unpushed_steps, self.ranks.timeout.total_seconds())

    def _fail(self, error: BaseException) -> None:
        if self.dispatcher is not None:
            self.dispatcher.fail(error)

    def next_step(self, ask: Ask) -> Turn:
        assert self.service is not None
        turn: Turn = self.service.ask({0: (ask, self.steps_since_push > 0)})[0]
        # The staleness bound counts from the moment a step is assigned, so the weights must be no older.
        outdated = turn.step is None or self.settings.max_staleness is not None
        if outdated and not self.steps_since_push:
            self.must_pull = True
        return turn

    def ask(self, requests: Mapping[int, Request]) -> Values:
        """Sends a request to each of these servers, and returns the weights in their answers."""
        assert self.service is not None
        replies = self.service.ask(requests).values()
        staleness = [reply["staleness"] for reply in replies if "staleness" in reply]
        if staleness:
            self.staleness = max(staleness)
            self.highest_staleness = max(self.highest_staleness, self.staleness)
        return {name: value for reply in replies for name, value in reply.get("weights", {}).items()}

    def ask_all(self, request: Request) -> Values:
        """Sends the same request to every server."""
        return self.ask(dict.fromkeys(range(self.ranks.size), request))

    def write(self, values: Values) -> None:
        """Copies pulled weights into the module."""
        for name, value in values.items():
            put(self.site.weights[name].data, value)

    def synchronize(self, saving: bool) -> None:
        if self.service is None:
            return
        self.flush()
        # This is also a barrier: from here until the one at the end, no server changes.
        self.highest_staleness = int(self.ranks.all_reduce_numbers([self.highest_staleness], "max")[0])
        survey = self.derived.survey()
        values = self.ask_all({"pull_all": True})
        self.load_server_weights(values)
        # What no server has updated, such as a buffer, may differ between the workers.
        rest = [weight for name, weight in self.site.weights.items() if name not in values]
        rest = [tensor for tensor in (*rest, *self.statistics.tensors()) if is_inexact(tensor)]
        self.derived.average_(differing(rest, self.ranks))
        survey.refit()
        for block, runtime in self.followers:
            states = list(self.from_each_server(self.server.followers[block.name].state_dict()))
            runtime.load_state_dict(merged(states, self.server_of))
        if saving:
            self.gather_optimizer()
        self.ranks.all_reduce_numbers([0])

    def from_each_server(self, own: Any, to_all: bool = True) -> Iterator[Any]:
        """Yields each rank's ``own`` value in rank order, on all ranks or only on rank 0.

        A gather would pad every value to the largest, which one big embedding makes as large as the model.
        """
        rank, members, group = self.ranks.rank, self.ranks.members, self.ranks.host_group
        for source in range(self.ranks.size):
            box = [own]
            if to_all:
                dist.broadcast_object_list(box, src=members[source], group=group)
            elif source != 0 and rank == source:
                dist.send_object_list(box, dst=members[0], group=group)
            elif source != 0 and rank == 0:
                dist.recv_object_list(box, src=members[source], group=group)
            if to_all or rank == 0:
                yield box[0]

    def flush(self) -> None:
        """Pushes whatever this worker has not pushed yet."""

    def load_server_weights(self, values: Values) -> None:
        """Puts the servers' weights in the module, to be evaluated or saved."""
        self.write(values)

    def gather_optimizer(self) -> None:
        """Gives the optimizer of rank 0 the state that a checkpoint should hold."""

    def end_async(self) -> None:
        self._stop(failed=False)

    def close(self) -> None:
        # A run that ends normally has stopped the servers in end_async.
        self._stop(failed=True)

    def _stop(self, failed: bool) -> None:
        service = self.service
        if service is not None:
            self.service = None
            service.close(failed)
            self.server.close()
            del self.server

    def describe(self) -> str:
        return self.settings.summary

    def metrics(self) -> Mapping[str, float | Tensor]:
        return {"staleness": self.staleness, "staleness_max": self.highest_staleness}


def put(tensor: Tensor, value: Tensor | Rows) -> None:
    """Overwrites ``tensor``, or some of its rows."""
    if isinstance(value, Rows):
        tensor.index_copy_(0, value.indices.to(tensor.device), value.values.to(tensor.device))
    else:
        tensor.copy_(value)


def rows_of(grad: Tensor) -> Rows | None:
    """Returns the rows of a gradient that is sparse by rows, on the CPU. For any other it returns None."""
    if grad.layout != torch.sparse_coo or grad.sparse_dim() != 1:
        return None
    grad = grad.coalesce()
    return Rows(grad.indices()[0].cpu(), grad.values().cpu())
