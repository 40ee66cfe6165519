"""The blocks' state: in checkpoints, and between one Trainer call and the next."""

import io
from collections.abc import Sequence
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn

from trainer.chain import Phase, Refused
from trainer.chain.chain import Chain
from trainer.chain.distributed import dtensor
from trainer.chain.errors import Problems
from trainer.chain.runtime import Runtime, State
from trainer.engine.checkpoint.io import read_in
from trainer.engine.checkpoint.sharded.load import by_name
from trainer.engine.data.fingerprint import digest


def shared_state(chain: Chain) -> State:
    return {
        "settings": {block.name: block.model_dump(mode="json", fallback=str) for block in chain.plan.blocks},
        "rule": _rule(chain),
        "updates": list(chain.updates),
        "blocks": {name: runtime.state_dict() for name, runtime in chain.runtimes.items()},
    }


def own_state(chain: Chain) -> State:
    return {name: runtime.rank_state_dict() for name, runtime in chain.runtimes.items()}


def _rule(chain: Chain) -> str | None:
    return next((block.name for block in chain.plan.holders(Phase.UPDATE)), None)


def load_shared_state(chain: Chain, saved: State) -> None:
    if len(saved["updates"]) == len(chain.updates):
        chain.updates = list(saved["updates"])
    for name, runtime in chain.runtimes.items():
        if name in saved["blocks"]:
            runtime.load_state_dict(by_name(saved["blocks"][name], chain.site))


def load_own_state(chain: Chain, states: Sequence[State]) -> None:
    """Takes this rank's entry of ``states``, or their mean if the number of ranks has changed."""
    ranks = chain.site.world
    for name, runtime in chain.runtimes.items():
        if name in states[0]:
            shares = [state[name] for state in states]
            runtime.load_rank_state_dict(
                read_in(shares[ranks.rank]) if len(shares) == ranks.size else _mean(shares)
            )


def _mean(values: list[Any]) -> Any:
    first = values[0]
    if isinstance(first, dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _mean([value[key] for value in values if key in value]) for key in keys}
    if isinstance(first, Tensor) and first.is_floating_point():
        total = torch.zeros_like(first)
        for value in values:
            total += read_in(value)
        return total.div_(len(values))
    return read_in(first)


def check_changes(chain: Chain, saved: State) -> None:
    """Refuses the changes to the blocks that the saved state cannot follow, and reports lost state."""
    problems, changes = Problems(), []
    if saved["rule"] != _rule(chain):
        name = _rule(chain) or saved["rule"]
        problems.append(
            f"strategy.{name} cannot be {'added' if _rule(chain) else 'removed'} on resume: the optimizer's "
            "saved state belongs to another update rule. Keep the blocks as they were, or start a new run."
        )
    for block in chain.plan.blocks:
        before, now = saved["settings"].get(block.name), block.model_dump(mode="json", fallback=str)
        for key in (key for key in now if before and key in before and before[key] != now[key]):
            changes.append(f"{block.key(key)} changes from {before[key]} to {now[key]}.")
            if key in block.fixed_on_resume:
                problems.append(
                    f"{block.key(key)} cannot change on resume, from {before[key]} to {now[key]}: the saved "
                    "state depends on it. Keep it, or start a new run."
                )
    if problems:
        raise Refused(*problems)
    for change in changes:
        chain.site.say(change)
    for name in sorted(saved["settings"].keys() - chain.runtimes.keys()):
        chain.site.say(f"{name} is no longer in the chain, so any state that it saved is dropped.")
    for name in sorted(chain.runtimes.keys() - saved["settings"].keys()):
        chain.site.say(f"{name} is new to this run, and starts from its initial state.")


def no_state(updates: list[int]) -> State:
    """Stands for the chain of a checkpoint that plain Lightning wrote."""
    return {"settings": {}, "rule": None, "updates": updates, "blocks": {}}


def say_what_evaluation_lacks(chain: Chain, saved: State | None) -> None:
    for name, runtime in chain.runtimes.items():
        if type(runtime).evaluating is not Runtime.evaluating and name not in (saved or {}).get("blocks", ()):
            chain.site.say(f"{name} has no state for these weights, so they are evaluated as they are.")


class RetainedState:
    """What a fit leaves for the next call, such as the average for ``trainer.test``.

    It applies only to the weights that the fit ended with.
    """

    def __init__(self) -> None:
        self.state: State | None = None

    def keep(self, shared: State, shares: list[State], module: nn.Module) -> None:
        state = {"shared": dtensor.gathered(shared), "shares": shares, "weights": _digest(module)}
        self.state = move_data_to_device(state, torch.device("cpu"))

    def fits(self, module: nn.Module) -> bool:
        return self.state is not None and self.state["weights"] == _digest(module)

    def to_bytes(self) -> bytes:
        buffer = io.BytesIO()
        torch.save(self.state, buffer)
        return buffer.getvalue()

    def load_bytes(self, data: bytes) -> None:
        self.state = torch.load(io.BytesIO(data), weights_only=False)


def _digest(module: nn.Module) -> str:
    return digest([param for param in module.parameters() if not nn.parameter.is_lazy(param)])
