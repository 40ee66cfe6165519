"""The blocks' state: in checkpoints, and between one Trainer call and the next."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn

from trainer.chain import Block, Phase, Refused
from trainer.chain.chain import Chain
from trainer.chain.distributed import dtensor
from trainer.chain.distributed.mesh import DATA_AXES
from trainer.chain.errors import Problems
from trainer.chain.runtime import State, overrides
from trainer.chain.trees import flatten
from trainer.engine.checkpoint.sharded.load import by_name
from trainer.engine.checkpoint.torch_file import copy_to_memory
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
            runtime.load_state_dict(by_name(saved["blocks"][name], chain.site))


def model_axes(mesh_shape: Mapping[str, int]) -> list[tuple[str, int]]:
    """Returns the axes along which a mesh splits the model, with their sizes, outermost first."""
    return [(axis, size) for axis, size in mesh_shape.items() if axis not in DATA_AXES and size > 1]


def load_rank_state(chain: Chain, states: Sequence[State], saved_mesh: Mapping[str, int]) -> None:
    """Gives each block this rank's saved state.

    If the data-parallel size has changed, that is the mean over the old ranks that held this rank's part of
    the model.

    Args:
        chain: The started chain.
        states: What ``rank_state`` returned, by global rank.
        saved_mesh: The size of each mesh axis when they were saved.

    Raises:
        Refused: If a block has such state, and the model is now split in another way.
    """
    world = chain.site.world
    before, now = model_axes(saved_mesh), model_axes(chain.site.mesh.shape)
    # The model's axes are the innermost, so ranks that hold the same part of it lie this far apart.
    stride = math.prod(size for _, size in now)
    for name, runtime in chain.runtimes.items():
        if name not in states[0]:
            continue
        saved = [state[name] for state in states]
        if before != now:
            if flatten(saved):
                raise Refused(
                    f"The model's split cannot change on resume, from {_describe(before)} to "
                    f"{_describe(now)}: strategy.{name} saved state for each rank, which belongs to that "
                    f"rank's part of the model. Keep the split, or resume without {name} to drop that state."
                )
        elif len(saved) == world.size:
            runtime.load_rank_state_dict(copy_to_memory(saved[world.rank]))
        else:
            runtime.load_rank_state_dict(_mean(saved[world.rank % stride :: stride]))


def _describe(axes: list[tuple[str, int]]) -> str:
    return " and ".join(f"{axis}={size}" for axis, size in axes) or "no model axis"


def _mean(values: list[Any]) -> Any:
    """Averages floating-point tensors over the ranks that have them. Other values are the lowest rank's."""
    first = values[0]
    if isinstance(first, dict):
        keys = dict.fromkeys(key for value in values for key in value)
        return {key: _mean([value[key] for value in values if key in value]) for key in keys}
    if isinstance(first, Tensor) and first.is_floating_point():
        total = torch.zeros_like(first)
        for value in values:
            total += copy_to_memory(value)
        return total.div_(len(values))
    return copy_to_memory(first)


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
    for name, runtime in chain.runtimes.items():
        if overrides(runtime, "evaluating") and name not in saved_blocks:
            chain.site.say(f"{name} has no state for these weights, so they are evaluated as they are.")


class RetainedState:
    """The blocks' state that a fit leaves for the next Trainer call, such as the average for ``test``.

    It applies only to the weights that the fit ended with.
    """

    def __init__(self) -> None:
        self.state: State | None = None

    def keep(self, shared: State, rank_states: list[State], module: nn.Module) -> None:
        """Keeps the state unsharded and on the CPU. All ranks call this."""
        state = {"shared": dtensor.gathered(shared), "ranks": rank_states, "weights": _digest(module)}
        self.state = move_data_to_device(state, torch.device("cpu"))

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
