"""Loading a checkpoint into a run that shards weights or state, so that a rank takes only its shards."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainer.chain import Refused, Site
from trainer.chain.distributed.group import Ranks
from trainer.chain.runtime import State
from trainer.chain.trees import Keys, map_leaves
from trainer.engine.checkpoint.files import torch_file
from trainer.engine.checkpoint.files.manifest import META_FILE, BadManifest, Manifest
from trainer.engine.checkpoint.files.remote import Location, RemotePath
from trainer.engine.checkpoint.optimizers.parameter_names import members, names_by_index
from trainer.engine.checkpoint.sharded.lazy_tensor import (
    LazyTensor,
    TensorReader,
    read_like,
    read_unsharded,
    resolve_references,
)


@contextmanager
def parameters_hidden(module: nn.Module) -> Iterator[None]:
    """Hides the parameters, so that the rest can move to a device where they would not fit unsharded."""
    hidden = {submodule: submodule._parameters for submodule in module.modules()}
    for submodule in hidden:
        submodule._parameters = {}
    try:
        yield
    finally:
        for submodule, parameters in hidden.items():
            submodule._parameters = parameters
            if isinstance(submodule, nn.RNNBase):
                # A move makes it list its weights again, and it has found none.
                submodule._init_flat_weights()


def peek_folder(folder: Location, weights_only: bool) -> State:
    """Returns the checkpoint in ``folder``, with a ``LazyTensor`` for each of its large tensors."""
    # It imports torch.distributed.checkpoint, which is slow.
    from trainer.engine.checkpoint.sharded.folder_format import rank_file

    if isinstance(folder, RemotePath) or not (folder / META_FILE).exists():
        try:
            folder = Manifest.read(folder).files_in(folder)
        except (FileNotFoundError, BadManifest) as error:
            raise Refused(f"{folder} is damaged, or is not a checkpoint. Name another one.") from error
    meta = torch_file.copy_to_memory(torch_file.peek(folder / META_FILE, weights_only))
    checkpoint = resolve_references(meta, folder)
    if count := checkpoint["chain"].pop("rank_files"):
        paths = [folder / rank_file(rank) for rank in range(count)]
        states = [resolve_references(torch_file.peek(path, weights_only), folder) for path in paths]
        checkpoint["chain"]["ranks"] = states
        if "replica" in states[0]:
            checkpoint["chain"]["replicas"] = [state.pop("replica") for state in states]
    return checkpoint


def open_folder(
    folder: Location, ranks: Ranks, weights_only: bool, module: nn.Module, splits_weights: bool
) -> State:
    """Verifies and reads a checkpoint folder. All ranks call this.

    Args:
        folder: The checkpoint.
        ranks: All ranks. They share the verifying.
        weights_only: As for ``torch.load``.
        module: The LightningModule, before any block has sharded it.
        splits_weights: Whether a block will shard its parameters.

    Returns:
        The checkpoint. Tensors whose placements are only known once the chain has started stay lazy.
    """
    from trainer.engine.checkpoint.sharded.folder_format import find_damage

    found = ranks.all_gather_object(find_damage(folder, ranks.rank, ranks.size))
    torch_file.refuse_if_damaged(folder, next(filter(None, found), None))
    parameters = dict(module.named_parameters(remove_duplicate=False))

    def is_needed_now(keys: Keys) -> bool:
        if keys[0] == "state_dict":
            return not (splits_weights and keys[1] in parameters)
        return keys[0] not in ("optimizer_states", "chain")

    return read_unsharded(peek_folder(folder, weights_only), is_needed_now)


def with_placeholders(checkpoint: Mapping[str, Any], module: nn.Module) -> Mapping[str, Any]:
    """Returns ``checkpoint`` with the module's own parameters in place of those that are read later.

    ``load_state_dict`` then still checks every name and shape.
    """
    state = checkpoint["state_dict"]
    if not any(isinstance(value, LazyTensor) for value in state.values()):
        return checkpoint
    params = dict(module.named_parameters(remove_duplicate=False))

    def placeholder(keys: Keys, value: Any) -> Any:
        fits = isinstance(value, LazyTensor) and keys[0] in params and params[keys[0]].shape == value.shape
        return params[keys[0]].detach() if fits else value

    return {**checkpoint, "state_dict": read_unsharded(map_leaves(state, placeholder))}


def load_weights(state: Mapping[str, Any], site: Site) -> None:
    """Reads the weights that ``with_placeholders`` left out, straight into their shards."""
    reader = TensorReader()
    for name, weight in site.weights.items():
        source = state.get(name)
        if isinstance(source, LazyTensor) and not weight.is_meta:
            reader.fill(weight.detach(), source)
    reader.finish()


def by_name(state: Any, site: Site) -> Any:
    """Returns ``state`` in memory. A tensor that lies under a weight's name is sharded as that weight is."""
    return read_like(state, site.weights, partial(weight_name, site))


def weight_name(site: Site, keys: Keys) -> str | None:
    """Returns the name of the weight under which the value at ``keys`` lies, or None."""
    return next((key for key in reversed(keys) if key in site.weights), None)


def held_part(state: Any, site: Site) -> Any:
    """Returns a block's ``state`` without what lies under the names of other pipeline stages' weights."""
    absent = {name for name, weight in site.weights.items() if weight.is_meta}
    if not absent:
        return state

    def prune(_: Keys, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: visit(item) for key, item in value.items() if key not in absent}

    visit = partial(map_leaves, function=prune, is_leaf=lambda value: isinstance(value, dict))
    return visit(state)


def for_optimizers(states: list[State], optimizers: Sequence[Optimizer], site: Site) -> list[State]:
    """Returns this rank's shards of the saved ``states``, which are in the order of the parameters."""
    on_other_ranks = {name for name, owner in site.layout.owners.items() if owner != site.ranks.rank}
    on_other_ranks.update(name for name, weight in site.weights.items() if weight.is_meta)
    result = []
    for state, groups in zip(states, members(optimizers, site.weights), strict=False):
        names = names_by_index(state, groups)
        if on_other_ranks and "state" in state:
            kept = [index for index in state["state"] if names.get(index) not in on_other_ranks]
            state = {**state, "state": {index: state["state"][index] for index in kept}}
        on_host = bool(site.layout.state_on_host)
        result.append(read_like(state, site.weights, partial(_weight_of_state, names), on_host))
    return result + states[len(result) :]


def _weight_of_state(names: Mapping[Any, str], keys: Keys) -> str | None:
    # The step count has the shape of a scalar weight, but is a plain tensor even if that is a DTensor.
    return names.get(keys[1]) if keys[0] == "state" and keys[-1] != "step" else None
