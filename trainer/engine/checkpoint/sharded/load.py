"""Setting up and loading a run whose blocks split weights or state, so that a rank takes only its part."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainer.chain import Refused, Site
from trainer.chain.distributed.group import Ranks
from trainer.chain.runtime import State
from trainer.chain.trees import map_leaves
from trainer.engine.checkpoint import optimizer_state
from trainer.engine.checkpoint.io import peek
from trainer.engine.checkpoint.sharded.lazy_tensor import Keys, LazyTensor, Reading, read_like, read_whole


@contextmanager
def parameters_hidden(module: nn.Module) -> Iterator[None]:
    """Lets everything else move to a device on which the whole weights might not fit."""
    tables = {part: vars(part)["_parameters"] for part in module.modules()}
    for part in tables:
        vars(part)["_parameters"] = {}
    try:
        yield
    finally:
        for part, table in tables.items():
            vars(part)["_parameters"] = table


def open_folder(
    folder: Path, ranks: Ranks, weights_only: bool, module: nn.Module, splits_weights: bool
) -> State:
    """The checkpoint, without the tensors whose layout is only known once the chain has started."""
    from trainer.engine.checkpoint.sharded.folder_format import find_damage

    for damage in filter(None, ranks.all_gather_object(find_damage(folder, ranks.rank, ranks.size))):
        raise Refused(f"{folder} is damaged: {damage}. Resume from an earlier checkpoint.")
    later = {name for name, _ in module.named_parameters(remove_duplicate=False) if splits_weights}

    def is_needed_now(keys: Keys) -> bool:
        if keys[0] == "state_dict":
            return keys[1] not in later
        return keys[0] != "optimizer_states" and keys[:2] != ("chain", "blocks")

    return read_whole(peek(folder, weights_only), is_needed_now)


def with_stand_ins(checkpoint: Mapping[str, Any], module: nn.Module) -> Mapping[str, Any]:
    """Offers the module its own weights for those that are read later, so that it still checks the names."""
    state = checkpoint["state_dict"]
    if not any(isinstance(value, LazyTensor) for value in state.values()):
        return checkpoint
    params = dict(module.named_parameters(remove_duplicate=False))

    def stand_in(keys: Keys, value: Any) -> Any:
        fits = isinstance(value, LazyTensor) and keys[0] in params and params[keys[0]].shape == value.shape
        return params[keys[0]].detach() if fits else value

    return {**checkpoint, "state_dict": read_whole(map_leaves(state, stand_in))}


def load_weights(state: Mapping[str, Any], site: Site) -> None:
    """Reads the weights that ``with_stand_ins`` left out, straight into their shards."""
    reading = Reading()
    for name, weight in site.weights.items():
        if isinstance(source := state.get(name), LazyTensor):
            reading.fill(weight.detach(), source)
    reading.finish()


def by_name(state: Any, site: Site) -> Any:
    """A tensor that is kept under a weight's name is laid out as that weight."""
    return read_like(
        state, site.weights, lambda keys: next((k for k in keys[::-1] if k in site.weights), None)
    )


def for_optimizers(
    states: list[State], optimizers: Sequence[Optimizer], saved: State, site: Site
) -> list[State]:
    """This rank's part of the optimizers' saved state."""
    members = saved.get("members") or optimizer_state.members(optimizers, site.weights)
    elsewhere = {name for name, owner in site.layout.owners.items() if owner != site.ranks.rank}
    result = []
    for state, groups in zip(states, members, strict=False):
        places = [place for group in state.get("param_groups", ()) for place in group["params"]]
        names = dict(zip(places, (name for group in groups for name in group), strict=False))
        if elsewhere and "state" in state:
            own = {
                place: value for place, value in state["state"].items() if names.get(place) not in elsewhere
            }
            state = {**state, "state": own}

        def name_of(keys: Keys, names: dict[Any, str] = names) -> str | None:
            # The step count has the shape of a scalar weight, and is still a plain tensor.
            return names.get(keys[1]) if keys[0] == "state" and keys[-1] != "step" else None

        result.append(read_like(state, site.weights, name_of))
    return result + states[len(result) :]
