"""DiLoCo's runtime: sends each fragment's change when it is due, and takes the outer step when it arrives."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.averaging import averaged, differing
from trainer.blocks._common.derived import Derived
from trainer.blocks._common.sparse import make_usable
from trainer.blocks._common.tensors import Statistics, as_real, is_inexact, refuse_lazy
from trainer.blocks.diloco import DiLoCo
from trainer.blocks.diloco.transfer import Mean, start_exact, start_quantized
from trainer.chain import Runtime, Site, Step
from trainer.chain.distributed.dtensor import from_local, is_split, local
from trainer.chain.runtime import State


@dataclass
class _Transfer:
    """Changes that are in transit."""

    names: list[str]
    due: int
    """The number of updates at which the outer step is taken."""
    mean: Mean
    sent: list[Tensor]
    """This rank's weights when they left. Empty if the island does not train in the meantime."""


def assign_fragments(weights: Mapping[str, Tensor], count: int) -> dict[str, int]:
    """Divides the weights, in the model's order, into runs with about the same number of trained values."""
    sizes = {name: weight.numel() * weight.requires_grad for name, weight in weights.items()}
    total, before, fragments = max(1, sum(sizes.values())), 0, {}
    for name, size in sizes.items():
        fragments[name] = min(count - 1, (2 * before + size) * count // (2 * total))
        before += size
    return fragments


class DiLoCoRuntime(Runtime):
    """Keeps the shared weights θ, the outer momentum and the quantization residuals, sharded as the model is.

    With several optimizers, it counts the first one's updates.
    """

    def __init__(self, settings: DiLoCo, site: Site) -> None:
        refuse_lazy(settings.name, site.weights.items())
        self.settings, self.site = settings, site
        self.statistics = Statistics(settings.name, site.module)
        self.derived = Derived(site, self.statistics)
        self.fragments = assign_fragments(site.weights, settings.fragments)
        self.link = site.ranks
        self.optimizers: Sequence[Optimizer] = ()
        self.shared: dict[str, Tensor] = {}
        self.momenta: dict[str, Tensor] = {}
        self.residuals: dict[str, Tensor] = {}
        self.trained: set[str] = set()
        """The weights that have had a gradient on this island since they were last sent."""
        self.transfers: list[_Transfer] = []
        self.outer_steps = 0

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        self.optimizers = optimizers
        if optimizers and self.settings.overlap:
            # On a common process group, the next step's collectives would wait behind the transfer.
            self.link = self.site.ranks.with_own_group(self.settings.name)

    def exchange(self, step: Step) -> None:
        make_usable(step.optimizer)
        self.trained.update(name for name, param in step.params.items() if param.grad is not None)
        new = [name for name in step.params if name in self.fragments and name not in self.shared]
        for name in new:
            weight = local(step.params[name])
            self.shared[name] = weight.to(torch.promote_types(weight.dtype, torch.float32), copy=True)
            self.momenta[name] = torch.zeros_like(self.shared[name])
        # The islands differ already if they have trained apart under another block.
        self.site.ranks.average_(differing([self.shared[name] for name in new], self.site.ranks))

    def after_update(self, step: Step) -> None:
        if step.optimizer is not self.optimizers[0]:
            return
        settings, done = self.settings, step.index + 1
        self._receive(done)
        for fragment in range(settings.fragments):
            if (done - (fragment + 1) * settings.k_steps // settings.fragments) % settings.k_steps == 0:
                self._send(fragment, done + settings.overlap)
                self.outer_steps += fragment == settings.fragments - 1
        self._receive(done)

    def _send(self, fragment: int, due: int) -> None:
        busy = {name for transfer in self.transfers for name in transfer.names}
        names = [
            n for n, own in self.fragments.items() if own == fragment and n in self.shared and n not in busy
        ]
        if not names:
            return
        # A weight that no island has trained is left alone, and costs no traffic.
        flags = self.site.ranks.all_reduce_numbers([name in self.trained for name in names], "max")
        names = [name for name, flag in zip(names, flags, strict=True) if flag]
        self.trained.difference_update(names)
        # An all-reduce rounds a value by its place in the message, and the weights that several ranks of an
        # island hold must stay equal. So those have a message of their own.
        own = {name for name in names if is_split(self.site.weights[name]) or name in self.site.layout.staged}
        for part in ([name for name in names if name in own], [name for name in names if name not in own]):
            if part:
                self.transfers.append(self._start(part, due))

    def _start(self, names: list[str], due: int) -> _Transfer:
        weights, bits = self._weights(names), self.settings.bits
        changes = [as_real(self.shared[n] - weight).float() for n, weight in zip(names, weights, strict=True)]
        if bits == 32:
            mean = start_exact(changes, self.link)
        else:
            for name in names:
                if name not in self.residuals:
                    self.residuals[name] = torch.zeros_like(self.shared[name])
            mean = start_quantized(
                changes, [as_real(self.residuals[name]) for name in names], bits, self.link
            )
        sent = [weight.clone() for weight in weights] if self.settings.overlap else []
        return _Transfer(names, due, cache(partial(self._typed, names, mean)), sent)

    def _typed(self, names: list[str], mean: Mean) -> list[Tensor]:
        """Waits for the mean changes, and gives them the types of the shared weights."""
        changes = [torch.empty_like(self.shared[name]) for name in names]
        torch._foreach_copy_(list(map(as_real, changes)), mean())
        return changes

    def _receive(self, done: int) -> None:
        arrived = [transfer for transfer in self.transfers if transfer.due <= done]
        self.transfers = [transfer for transfer in self.transfers if transfer.due > done]
        lr, momentum = self.settings.outer_lr, self.settings.outer_momentum
        for transfer in arrived:
            changes, weights = transfer.mean(), self._weights(transfer.names)
            shared, momenta = (
                [held[name] for name in transfer.names] for held in (self.shared, self.momenta)
            )
            torch._foreach_mul_(momenta, momentum)
            torch._foreach_add_(momenta, changes)
            torch._foreach_add_(changes, momenta, alpha=momentum)
            torch._foreach_add_(shared, changes, alpha=-lr)
            if transfer.sent:
                # The island keeps the updates that it has made in the meantime.
                shared = list(torch._foreach_add(shared, torch._foreach_sub(weights, transfer.sent)))
            torch._foreach_copy_(weights, shared)

    def _weights(self, names: Sequence[str]) -> list[Tensor]:
        return [local(self.site.weights[name]) for name in names]

    def averaged_model(self) -> AbstractContextManager[Any]:
        tensors = [*self.site.weights.values(), *self.statistics.tensors()]
        return averaged(
            [t for t in tensors if not t.is_meta and is_inexact(t)], self.derived, self.site.ranks
        )

    def describe(self) -> str:
        return self.settings.summary(self.site.ranks.size)

    def metrics(self) -> Mapping[str, float | Tensor]:
        return {"diloco_outer_steps": self.outer_steps}

    def state_dict(self) -> State:
        """Waits for the transfers, so that a resumed run finds them arrived."""
        tensors = {"shared": self.shared, "momenta": self.momenta, "residuals": self.residuals}
        tensors |= {"arrived": {}, "sent": {}}
        for transfer in self.transfers:
            tensors["arrived"].update(zip(transfer.names, transfer.mean(), strict=True))
            tensors["sent"].update(zip(transfer.names, transfer.sent, strict=False))
        weights = self.site.weights
        return {
            **{key: {n: from_local(t, weights[n]) for n, t in held.items()} for key, held in tensors.items()},
            "due": {name: transfer.due for transfer in self.transfers for name in transfer.names},
            "trained": {name: True for name in weights if name in self.trained},
            "outer_steps": self.outer_steps,
        }

    def load_state_dict(self, state: State) -> None:
        if not self.optimizers:
            return
        self.shared, self.momenta, self.residuals, arrived, sent = (
            {name: local(tensor).to(self.site.device, copy=True) for name, tensor in state[key].items()}
            for key in ("shared", "momenta", "residuals", "arrived", "sent")
        )
        self.transfers = [
            _Transfer([name], state["due"][name], [change].copy, [sent[name]])
            for name, change in arrived.items()
        ]
        self.trained, self.outer_steps = set(state["trained"]), state["outer_steps"]
