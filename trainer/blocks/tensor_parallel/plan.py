"""Decides how each module's weights are split: by the user's patterns, the model's own plan, or a search."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from torch import nn

from trainer.blocks._common.repeated_layers import is_composite, repeated_layers
from trainer.blocks._common.wrapping import callable_layers
from trainer.blocks.tensor_parallel import TensorParallel
from trainer.blocks.tensor_parallel.experts import has_stacked_experts
from trainer.blocks.tensor_parallel.linear import Linear, as_linear, is_plain_embedding
from trainer.blocks.tensor_parallel.pairs import COLUMNS, ROWS, Pair, find_pairs
from trainer.blocks.tensor_parallel.state import Slot, slots_of
from trainer.chain import Refused
from trainer.chain.distributed import dtensor
from trainer.chain.errors import Problems
from trainer.chain.patterns import compile_glob, select_modules

_LINEAR_STYLES = (*COLUMNS, *ROWS)


@dataclass
class SplitPlan:
    """How a model is split."""

    layers: dict[str, nn.Module]
    """The repeated layers."""
    linears: dict[nn.Module, Linear]
    styles: dict[nn.Module, str] = field(default_factory=dict)
    """The style of each module that is split."""
    pairs: dict[nn.Module, list[Pair]] = field(default_factory=dict)
    """The pairs of projections, under the innermost module that holds and calls them."""
    heads: set[nn.Module] = field(default_factory=set)
    """The linear layers whose outputs are a vocabulary."""
    chosen: set[nn.Module] = field(default_factory=set)
    """The modules whose style the user has set."""

    def dims_of(self, module: nn.Module, degree: int) -> dict[Slot, int]:
        """Returns the weights of ``module`` that its style splits, each with the dimension."""
        style = self.styles[module]
        if style in _LINEAR_STYLES:
            return self.linears[module].by_outputs if style in COLUMNS else self.linears[module].by_inputs
        if style == "embedding_rowwise":
            return {(module, "weight"): 0}
        large = [slot for slot in slots_of(module) if getattr(*slot).ndim > 1]
        dims = {slot: int(not _can_split(getattr(*slot).size(0), degree)) for slot in large}
        return {slot: dim for slot, dim in dims.items() if getattr(*slot).is_floating_point()}


def make_plan(root: nn.Module, settings: TensorParallel) -> SplitPlan:
    """Returns the plan for ``root``, the LightningModule, which is left as it is.

    Raises:
        Refused: If the user's patterns do not fit the model, or nothing can be split.
    """
    key = settings.key("plan")
    layers = callable_layers({name: m for name, m in repeated_layers(root).items() if is_composite(m)})
    plan = SplitPlan(layers, dict(_linears("", root)))
    plan.heads = _heads(root, plan)
    asked = {"": "auto"} if isinstance(settings.plan, str) else settings.plan
    styles: dict[nn.Module, str] = {}
    problems = Problems()
    for pattern, style in sorted(asked.items(), key=lambda item: item[1] != "auto"):
        with problems.collect():
            matches = select_modules(root, [pattern], key) if pattern else {"": root}
            if style == "auto":
                inside = {part for module in matches.values() for part in module.modules()}
                styles |= {m: found for m, found in _automatic_styles(root, plan).items() if m in inside}
            else:
                _apply_style(style, matches, styles, plan, key)
    problems.refuse()
    stored = {part for m, style in styles.items() if style == "gather_weights" for part in m.modules()}
    styles = {m: style for m, style in styles.items() if m not in stored or style == "gather_weights"}
    plan.pairs = find_pairs(root, plan.linears, styles, layers.values())
    plan.styles = {module: style for module, style in styles.items() if style != "replicate"}
    for module, style in plan.styles.items():
        if style in ROWS and not plan.linears[module].can_split_inputs(settings.degree):
            plan.styles[module] = "colwise_gather_output"
    _keep_ties(root, plan, styles, settings)
    plan.pairs = _intact_pairs(plan)
    if not plan.styles:
        raise Refused(
            "tensor_parallel found no linear layer that it can split. Name modules in "
            f"{key}, as in {{blocks.*: gather_weights}}, or use sharding in its place."
        )
    return plan


def _linears(name: str, module: nn.Module) -> Iterator[tuple[nn.Module, Linear]]:
    if name and (linear := as_linear(name, module)):
        yield module, linear
    elif not hasattr(module, "lora_A") and not _uses_weights_itself(module):
        for child_name, child in module.named_children():
            yield from _linears(f"{name}.{child_name}".lstrip("."), child)


def _uses_weights_itself(module: nn.Module) -> bool:
    """Whether ``module`` holds large matrices that no linear layer's forward applies."""
    return has_stacked_experts(module) or isinstance(module, nn.MultiheadAttention)


def _matrix(module: nn.Module) -> nn.Parameter | None:
    """The stored weight. Reading a quantized or parametrized one would compute it."""
    return module._parameters.get("weight")


def _heads(root: nn.Module, plan: SplitPlan) -> set[nn.Module]:
    in_layers = {part for layer in plan.layers.values() for part in layer.modules()}
    tables = [m for m in root.modules() if isinstance(m, nn.Embedding) and m not in in_layers]
    # Positions have a table too, but one that is usually shorter and is never tied.
    longest = max((table.num_embeddings for table in tables), default=0)
    declared = {
        head
        for module in root.modules()
        if hasattr(module, "tp_plan") and (head := getattr(module, "lm_head", None)) is not None
    }
    return {
        module
        for module, linear in plan.linears.items()
        if module not in in_layers
        and (
            module in declared
            or linear.outputs == longest != linear.inputs
            or any(_matrix(linear.base) is _matrix(table) is not None for table in tables)
        )
    }


def _automatic_styles(root: nn.Module, plan: SplitPlan) -> dict[nn.Module, str]:
    """Returns styles for the repeated layers and the vocabulary. ``auto`` leaves one to ``find_pairs``."""
    scope = {part for layer in plan.layers.values() or [root] for part in layer.modules()}
    # A router is small, and returns its choices beside its product.
    styles = {m: "auto" for m in plan.linears if m in scope and not type(m).__name__.endswith("Router")}
    styles |= {m: "gather_weights" for m in root.modules() if m in scope and _uses_weights_itself(m)}
    styles |= _own_styles(root, plan)
    styles |= dict.fromkeys(plan.heads, "colwise_gather_output")
    vocabularies = {plan.linears[head].outputs for head in plan.heads}
    for module in root.modules():
        if is_plain_embedding(module) and module.num_embeddings in vocabularies:
            styles[module] = "embedding_rowwise"
    return styles


def _own_styles(root: nn.Module, plan: SplitPlan) -> dict[nn.Module, str]:
    """Reads the ``tp_plan`` of each Hugging Face model in ``root``.

    Only the direction of each split is taken. Where that plan gathers the output of a fused projection, the
    check may find a way to keep it split. Other styles need no action, or are found by the search.
    """
    styles: dict[nn.Module, str] = {}
    for model in root.modules():
        own = getattr(model, "tp_plan", None)
        for pattern, style in own.items() if isinstance(own, Mapping) else ():
            direction = next((word for word in ("colwise", "rowwise") if word in str(style)), None)
            glob = compile_glob(pattern)
            for name, module in model.named_modules():
                if direction and module in plan.linears and glob.fullmatch(name):
                    styles[module] = direction
    return styles


def _apply_style(
    style: str, matches: Mapping[str, nn.Module], styles: dict[nn.Module, str], plan: SplitPlan, key: str
) -> None:
    inside_linears = {part for m in plan.linears for part in m.modules() if part is not m}
    for name, module in matches.items():
        if module in inside_linears:
            continue
        # torch's own plans call an embedding's split by vocabulary row-wise.
        own = "embedding_rowwise" if style == "rowwise" and isinstance(module, nn.Embedding) else style
        if own in _LINEAR_STYLES and module not in plan.linears:
            raise Refused(
                f"{key}: {name} ({type(module).__name__}) is not a linear layer that the model calls, with "
                f"an ordinary matrix, so it cannot be {own}. Name the linear layers, or use gather_weights."
            )
        if own == "embedding_rowwise" and not is_plain_embedding(module):
            raise Refused(
                f"{key}: {name} cannot be embedding_rowwise, which needs an nn.Embedding without sparse, "
                "max_norm or scale_grad_by_freq. Leave it out."
            )
        if own == "gather_weights" and type(module).forward is nn.Module.forward:
            raise Refused(f"{key}: {name} has no forward, around which to gather weights. Name {name}.*.")
        if module in plan.chosen and styles[module] not in (own, "replicate"):
            raise Refused(f"{key} makes {name} both {styles[module]} and {own}. Narrow one of the patterns.")
        for part in module.modules() if own == "replicate" else [module]:
            if styles.get(part) != "replicate":
                styles[part] = own
            plan.chosen.add(part)


def _can_split(length: int, degree: int) -> bool:
    """Whether the last rank's shard would hold anything."""
    return bool(dtensor.chunk(range(length), degree, degree - 1))


def _keep_ties(
    root: nn.Module, plan: SplitPlan, asked: Mapping[nn.Module, str], block: TensorParallel
) -> None:
    """Makes all modules that share a weight split it alike, and leaves whole what cannot be split."""
    names = {module: name for name, module in root.named_modules()}
    holders: dict[nn.Parameter, list[Slot]] = defaultdict(list)
    for slot in slots_of(root):
        holders[getattr(*slot)].append(slot)

    def all_dims() -> dict[Slot, int]:
        return {slot: dim for m in plan.styles for slot, dim in plan.dims_of(m, block.degree).items()}

    # A plan that names only one of a tied embedding and head splits both.
    by_rows = {getattr(*slot) for slot, dim in all_dims().items() if dim == 0}
    for module in (m for m in root.modules() if m not in asked):
        if module in plan.heads and _matrix(plan.linears[module].base) in by_rows:
            plan.styles[module] = "colwise_gather_output"
        elif is_plain_embedding(module) and module.weight in by_rows:
            plan.styles[module] = "embedding_rowwise"

    def obstacle(module: nn.Module, dims: Mapping[Slot, int]) -> str | None:
        for slot, dim in plan.dims_of(module, block.degree).items():
            name, weight = f"{names[slot[0]]}.{slot[1]}", getattr(*slot)
            if not _can_split(weight.size(dim), block.degree):
                return f"{name} is too small for {block.degree} ranks, with its shape {tuple(weight.shape)}"
            for owner, attribute in holders[weight]:
                if dims.get((owner, attribute)) != dim:
                    return (
                        f"{name} is tied to {names[owner]}.{attribute}, which the plan splits differently "
                        "or not at all, so the tie would be cut"
                    )
        return None

    while True:
        dims = all_dims()
        stuck = {module: reason for module in plan.styles if (reason := obstacle(module, dims))}
        for module, reason in stuck.items():
            if module in plan.chosen:
                raise Refused(f"{block.key('plan')}: {reason}. Change the style of {names[module]}.")
            del plan.styles[module]
        if not stuck:
            break


def _intact_pairs(plan: SplitPlan) -> dict[nn.Module, list[Pair]]:
    """Leaves out the pairs of which a projection has stayed whole, or is split another way."""

    def is_intact(pair: Pair) -> bool:
        columns = all(plan.styles.get(linear.module) in COLUMNS for linear in pair.columns)
        return columns and all(plan.styles.get(linear.module) in ROWS for linear in pair.rows)

    return {owner: kept for owner, pairs in plan.pairs.items() if (kept := list(filter(is_intact, pairs)))}
