"""Tensor parallelism: each large matrix is split over a group of ranks, which compute every layer together.

``plan`` decides how each weight is split, and ``linear`` recognizes the modules that can be. ``projections``
and ``regions`` run them, with the help of ``collectives``, ``logits`` and ``state``. ``layouts`` lists the
ways in which activations may stay split between two projections, and ``check`` finds one that is right,
by a ``trial`` of each. ``hooks`` finds the modules that must run whole for a user's hooks. ``forecast``
counts a ``simulation`` of the same code.
"""

from collections.abc import Collection, Iterable, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PlainValidator

from trainer.chain import Block, Order, Phase, Runtime, Site, Split, Trait
from trainer.chain.block import Integer
from trainer.chain.costs import Costs
from trainer.chain.distributed.mesh import TENSOR_PARALLEL
from trainer.chain.errors import suggest

Style = Literal[
    "colwise",
    "rowwise",
    "colwise_gather_output",
    "rowwise_split_input",
    "embedding_rowwise",
    "gather_weights",
    "replicate",
]


def _check_plan(plan: Any) -> Any:
    if plan == "auto":
        return plan
    if not isinstance(plan, Mapping) or not plan:
        raise ValueError("it should be auto, or map patterns to styles, as in {up: colwise, down: rowwise}")
    for pattern, style in plan.items():
        if style not in (*get_args(Style), "auto"):
            hint = suggest(str(style), get_args(Style), "Styles")
            raise ValueError(f"{pattern} has the unknown style {style}. {hint.rstrip('.')}")
    return {str(pattern): style for pattern, style in plan.items()}


class TensorParallel(Block):
    """Tensor parallelism: splits each layer's matrices, and their work, over a group of ranks.

    Before a layer is first used, its split form is checked against its whole form.

    References: Shoeybi et al. 2019, Megatron-LM, arXiv:1909.08053. For ``sequence``, Korthikanti et al.
    2022, arXiv:2205.05198.
    """

    claims = (Phase.MODULE, Phase.GRADIENT)
    # Activation checkpointing must wrap the split layers, because it runs them again.
    order = Order.WRAP - 5

    degree: Integer = Field(default=2, ge=1)
    """The number of ranks that share each matrix."""
    plan: Annotated[str | dict[str, str], PlainValidator(_check_plan)] = "auto"
    """Maps patterns of modules to styles, such as ``colwise`` and ``rowwise``. ``auto`` takes a Hugging Face
    model's own plan, or finds attention and MLP pairs."""
    sequence: bool = False
    """Sequence parallelism: each rank computes the layers' norms and dropout for its share of the tokens."""

    def mesh_axes(self) -> Mapping[str, int]:
        return {TENSOR_PARALLEL: self.degree}

    def splits(self) -> Split:
        return Split.WEIGHTS if self.degree > 1 else Split.NOTHING

    def excludes(self) -> Mapping[str, str]:
        if self.degree == 1:
            return {}
        return {
            Trait.DISPATCH_MODE: "with these settings {other} replays single operations, and cannot replay "
            "the collectives inside a split layer (checkpoints of whole layers work)"
        }

    def summary(self, split: Collection[Any], weights: Iterable[Any]) -> str:
        """Says, for plans and logs, that the block has split these among a model's ``weights``."""
        if not split:
            return "degree 1, so the model stays whole"
        share = sum(weight.numel() for weight in split) / sum(weight.numel() for weight in weights)
        tokens = ", and the tokens between them" if self.sequence else ""
        return f"splits {len(split)} tensors ({share:.0%} of the weights) over {self.degree} ranks{tokens}"

    def forecast(self, costs: Costs) -> str:
        from trainer.blocks.tensor_parallel.forecast import forecast

        return forecast(self, costs) if self.degree > 1 else self.summary((), ())

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.tensor_parallel.runtime import TensorParallelRuntime

        return TensorParallelRuntime(self, site)
