"""The blocks' state: in checkpoints, and between one Trainer call and the next."""

import io

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import nn

from trainer.chain import Block, Phase, Site, deferred
from trainer.chain.chain import Chain
from trainer.chain.distributed import dtensor, stages
from trainer.chain.errors import Problems
from trainer.chain.runtime import State, overrides
from trainer.chain.trees import merge_into
from trainer.engine.checkpoint.sharded.load import by_name, held_part
from trainer.engine.data.fingerprint import digest


def shared_state(chain: Chain) -> State:
    """Returns the blocks' settings, and their state that is the same on all ranks."""
    return {
        "settings": {block.name: _settings(block) for block in chain.plan.blocks},
        "rule": _update_rule(chain),
        "updates": list(chain.updates),
        "blocks": {name: runtime.state_dict() for name, runtime in chain.runtimes.items()},
    }


def rank_state(chain: Chain) -> State:
    """Returns each block's state that differs between ranks."""
    return {name: runtime.rank_state_dict() for name, runtime in chain.runtimes.items()}


def empty_state(updates: list[int]) -> State:
    """Returns the ``shared_state`` of a run without blocks, such as one of plain Lightning."""
    return {"settings": {}, "rule": None, "updates": updates, "blocks": {}}


def _settings(block: Block) -> State:
    return block.model_dump(mode="json", fallback=str)


def _update_rule(chain: Chain) -> str | None:
    """The name of the block that replaces the optimizer, if any does."""
    return next((block.name for block in chain.plan.holders(Phase.UPDATE)), None)


def load_shared_state(chain: Chain, saved: State) -> None:
    """Restores what ``shared_state`` returned, sharded as this run's weights are."""
    if len(saved["updates"]) == len(chain.updates):
        chain.updates = list(saved["updates"])
    for name, runtime in chain.runtimes.items():
        if name in saved["blocks"]:
            runtime.load_state_dict(by_name(held_part(saved["blocks"][name], chain.site), chain.site))


def check_changes(chain: Chain, saved: State) -> None:
    """Refuses changes to the blocks that the ``saved`` shared state cannot follow, and reports the others."""
    problems = Problems()
    changes = []
    rule = _update_rule(chain)
    if saved["rule"] != rule:
        problems.append(
            f"strategy.{rule or saved['rule']} cannot be {'added' if rule else 'removed'} on resume: the "
            "optimizer's saved state belongs to another update rule. Keep the blocks as they were, or start "
            "a new run."
        )
    for block in chain.plan.blocks:
        before, now = saved["settings"].get(block.name, {}), _settings(block)
        for key in now:
            if key not in before or before[key] == now[key]:
                continue
            changes.append(f"{block.key(key)} changes from {before[key]} to {now[key]}.")
            if key in block.fixed_on_resume:
                problems.append(
                    f"{block.key(key)} cannot change on resume, from {before[key]} to {now[key]}: the saved "
                    "state depends on it. Keep it, or start a new run."
                )
    problems.refuse()
    for change in changes:
        chain.site.say(change)
    for name in sorted(saved["settings"].keys() - chain.runtimes.keys()):
        chain.site.say(f"{name} is no longer in the chain, so any state that it saved is dropped.")
    for name in sorted(chain.runtimes.keys() - saved["settings"].keys()):
        chain.site.say(f"{name} is new to this run, and starts from its initial state.")


def warn_of_missing_state(chain: Chain, saved_blocks: State) -> None:
    """Names each block that would change the weights for evaluation, as ``ema`` does, but has no state."""
    # What a block does in its export, it also does to weights that were trained without it.
    exporting = {block.name for block in chain.plan.blocks if block.changes_export()}
    for name, runtime in chain.runtimes.items():
        if overrides(runtime, "evaluating") and name not in {*saved_blocks, *exporting}:
            chain.site.say(f"{name} has no state for these weights, so they are evaluated as they are.")


class RetainedState:
    """The blocks' state that a fit leaves for the next Trainer call, such as the average for ``test``.

    It applies only to the weights that the fit ended with.
    """

    def __init__(self) -> None:
        self.state: State | None = None

    def keep(self, shared: State, rank_states: list[State], site: Site) -> None:
        """Keeps the state whole and on the CPU. All ranks call this."""
        if deferred.applies_to(site.module):
            # No rank may hold the whole model, so the next Trainer call reads a checkpoint.
            self.state = None
            return
        shared = move_data_to_device(dtensor.gathered(shared), torch.device("cpu"))
        if any(weight.is_meta for weight in site.weights.values()):
            # The next call may divide the layers among the stages in another way.
            for blocks in stages.ranks_of(site.mesh).all_gather_object(shared["blocks"]):
                merge_into(shared["blocks"], blocks)
        self.state = {"shared": shared, "ranks": rank_states, "weights": _digest(site.module)}

    def fits(self, module: nn.Module) -> bool:
        """Whether there is state, and ``module`` still has the weights that it was kept for."""
        return self.state is not None and self.state["weights"] == _digest(module)

    def to_bytes(self) -> bytes:
        """Returns the state, for a spawned rank to send to the main process."""
        buffer = io.BytesIO()
        torch.save(self.state, buffer)
        return buffer.getvalue()

    def load_bytes(self, data: bytes) -> None:
        """Restores what ``to_bytes`` returned."""
        self.state = torch.load(io.BytesIO(data), weights_only=False)


def _digest(module: nn.Module) -> str:
    return digest([param for param in module.parameters() if not nn.parameter.is_lazy(param)])
