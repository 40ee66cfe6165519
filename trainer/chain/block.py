"""A block: frozen settings, and a declaration of what it does, needs and excludes."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, StrEnum
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from trainer.chain.audience import BLOCK_CLASSES
from trainer.chain.costs import Costs, Estimate, TrainingPass
from trainer.chain.distributed.mesh import DATA_PARALLEL
from trainer.chain.errors import explain
from trainer.chain.runtime import Runtime
from trainer.chain.site import Site

if TYPE_CHECKING:
    from torch import nn


class Phase(Enum):
    """The parts of a training step, in the order in which their blocks start."""

    PRECISION = "precision"
    """Autocast and loss scaling."""
    MODULE = "module"
    """Changes to the model: converting, wrapping or sharding its layers."""
    ACCUMULATE = "accumulate"
    """Gradient accumulation."""
    EXCHANGE = "exchange"
    """Gradient synchronization, in place of DDP. Each mesh axis has one holder."""
    GRADIENT = "gradient"
    """Changes to the gradients, such as clipping."""
    UPDATE = "update"
    """The optimizer's update rule."""
    AFTER_UPDATE = "after update"
    """Whatever follows the weights, such as a moving average."""

    @property
    def has_one_holder(self) -> bool:
        """Whether only one block of a chain may claim the phase. That block is the phase's holder."""
        return self not in (Phase.MODULE, Phase.GRADIENT, Phase.AFTER_UPDATE)


class Pace(Enum):
    """How closely the data-parallel replicas are synchronized."""

    TOGETHER = "together"
    """Synchronous training: they make every update jointly, and hold one model."""
    APART = "apart"
    """As in local SGD: they count the same steps, but each updates its own model."""
    FREE = "free"
    """Asynchronous training: each step is made by one of them. The runtime is an ``AsyncExchange``."""


class Split(IntEnum):
    """What a block shards over the ranks. With anything but ``NOTHING``, a checkpoint is a folder."""

    NOTHING = 0
    STATE = 1
    """The optimizer's state: see ``Layout.owners``."""
    WEIGHTS = 2
    """The weights too. With several ranks, ``start`` finds them where they were built, and puts DTensors in
    the module. If the block also synchronizes the data-parallel gradients, it does that in every backward
    pass, and itself moves the weights to the device and makes the replicas equal."""


class Trait(StrEnum):
    """What a block is, for other blocks to exclude. Any other string can be a trait too."""

    AVERAGES_WEIGHTS = "averages weights"
    """It puts an average of the weights in the module for evaluation."""
    PER_RANK_STATE = "keeps state of the weights' size on each rank"
    """It keeps tensors that differ between ranks, such as the residuals of gradient compression."""
    FREEZES_MODEL = "freezes the model"
    """It trains parameters of its own, so the model's weights may stay in their file's 16-bit type."""
    DISPATCH_MODE = "runs under a dispatch mode"
    """It records and replays single operations, by a plan that the ranks agree on at every batch."""
    SYNCHRONIZES_SHARDS = "synchronizes shards"
    """Its exchange works on whatever part of the weights a rank holds. Beside a block that shards within
    ``dp_shard`` groups, it runs across those groups, and its ``site.ranks`` is ``dp_replicate``."""


class Order(IntEnum):
    """Common values of ``Block.order``. Any number between them works too."""

    WRAP = 10
    """Wraps the forward of layers, as activation checkpointing does."""
    SPLIT = 20
    """Splits layers over the ranks."""
    DEFAULT = 50
    LAST = 90


@dataclass(frozen=True)
class Needs:
    """What a block requires of the run."""

    rules: tuple[str, ...] = ()
    """The update rules that it works with: sgd, adam, adamw, or a block's ``rule``. Empty means any."""
    without_options: tuple[str, ...] = ()
    """Optimizer options that it does not support, such as ``amsgrad``."""
    automatic: bool = False
    """Lightning's automatic optimization, and so a single optimizer."""
    one_evaluation: bool = False
    """An optimizer that evaluates the loss once a step, which LBFGS does not."""
    min_ranks: int = 1
    """The fewest data-parallel ranks."""


def _reject_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def one_or_many(value: Any) -> Any:
    """Lets a single value stand for a list of one."""
    return (value,) if isinstance(value, str | int | float) else value


Integer = Annotated[int, BeforeValidator(_reject_bool)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_reject_bool)]
Patterns = Annotated[
    tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...], BeforeValidator(one_or_many)
]


class Block(BaseModel):
    """Subclass this, declare settings as fields, set ``claims``, and return a runtime from ``start``."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: ClassVar[str]
    """The key under ``strategy``. By default the class name in snake case."""
    claims: ClassVar[tuple[Phase, ...]] = ()
    """The phases that the block acts in. Read it through ``phases()``."""
    needs: ClassVar[Needs] = Needs()
    """Read it through ``requirements()``."""
    conflicts: ClassVar[Mapping[str, str]] = {}
    """Other blocks by name, each with the reason. One side declaring it is enough."""
    rule: ClassVar[str | None] = None
    """The update rule that a holder of the update phase puts in place. By default its name."""
    order: ClassVar[int] = Order.DEFAULT
    """The position among the blocks that claim a phase: lower first, then by name."""
    pace: ClassVar[Pace] = Pace.TOGETHER
    """How closely the replicas are synchronized, if the block holds the exchange phase."""
    fixed_on_resume: ClassVar[tuple[str, ...]] = ()
    """Settings that the saved state depends on, so that a resumed run may not change them."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        BLOCK_CLASSES[cls.name] = cls.__name__
        claims: Any = cls.claims
        if isinstance(claims, Phase):
            cls.claims = (claims,)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise explain(error, f"strategy.{self.name}", lambda _: type(self).model_fields) from None

    def key(self, setting: str) -> str:
        """Returns the config key of one of this block's settings, for messages."""
        return f"strategy.{self.name}.{setting}"

    # Declarations

    def requirements(self) -> Needs:
        """Returns ``needs``. Override it if they depend on the settings."""
        return self.needs

    def phases(self) -> tuple[Phase, ...]:
        """Returns ``claims``. Override it if they depend on the settings."""
        return self.claims

    def traits(self) -> Collection[str]:
        """Returns what this block is, such as ``{Trait.AVERAGES_WEIGHTS}``."""
        return ()

    def excludes(self) -> Mapping[str, str]:
        """Returns the traits that no other block may have, each with the reason.

        ``{other}`` in a reason stands for the other block's name.
        """
        return {}

    def conflict(self, other: Block) -> str | None:
        """Returns why this block cannot run beside ``other``, or None if it can."""
        for trait, reason in self.excludes().items():
            if trait in other.traits():
                return reason.replace("{other}", other.name)
        return self.conflicts.get(other.name)

    def splits(self) -> Split:
        """Returns what the block shards over the ranks."""
        return Split.NOTHING

    def mesh_axes(self) -> Mapping[str, int]:
        """Returns the sizes of the mesh axes that the block needs, such as ``{"tp": 2}``.

        ``dp_shard`` divides the data-parallel ranks into groups of that size. Along an axis of any other
        name, ranks split the model and see the same batches.
        """
        return {}

    def on_mesh(self, axes: Mapping[str, int]) -> Block:
        """Returns the block as it runs in a chain whose blocks declare ``axes``.

        Override it to fill in a setting that was left open from an axis that another block has declared.
        """
        return self

    def exchange_axis(self) -> str:
        """Returns the mesh axis along which a holder of the exchange phase synchronizes gradients.

        ``dp`` is all data-parallel ranks. DDP takes whichever of ``dp_shard`` and ``dp_replicate`` is left.
        """
        return DATA_PARALLEL

    def optimizer_overrides(self) -> Mapping[str, Any]:
        """Returns the optimizer options, such as ``weight_decay``, that the block's own settings replace."""
        return {}

    def forecast(self, costs: Costs) -> str | None:
        """Changes ``costs`` to what they will be with this block, for ``command=plan`` and ``auto``.

        Returns:
            A few words on what the block will do, or None to use its runtime's ``describe``.
        """
        return None

    def estimate_pass(self, training_pass: TrainingPass) -> Estimate:
        """Returns the memory and compute of a forward and backward pass with this block, for planning.

        Define it only in a block that changes what a pass keeps for backward. The first such block of a chain
        is asked, and without one the plain pass is traced. The module must be left as it was.

        Raises:
            Refused: If a run would be refused on this pass.
        """
        raise NotImplementedError

    @classmethod
    def estimates_pass(cls) -> bool:
        """Whether the block defines ``estimate_pass``."""
        return cls.estimate_pass is not Block.estimate_pass

    # The life of the model: convert, start, export

    def convert(self, module: nn.Module) -> None:
        """Adds or replaces layers and parameters of ``module``, the LightningModule, in place and for good.

        It runs once for each module: after pretrained weights are loaded, and before a checkpoint is loaded,
        the optimizer is built or any block starts. Random numbers are the same on all ranks here.
        """

    @classmethod
    def converts(cls) -> bool:
        """Whether the block defines ``convert``."""
        return cls.convert is not Block.convert

    def start(self, site: Site) -> Runtime:
        """Builds the block's state for one fit or evaluation. A block that only converts needs none.

        Raises:
            Refused: If the block cannot run on this model or these ranks.
        """
        if self.converts():
            return Runtime()
        raise NotImplementedError(f"{type(self).__name__} must define start(site) and return a Runtime.")

    def before_export(self, module: nn.Module) -> None:
        """Runs before any block's ``export``, for a block that must see the model as it was trained."""

    def export(self, module: nn.Module) -> None:
        """Turns ``module`` into the model to ship, in place, for example by merging adapters into weights.

        It runs in one process and without autograd. No block is running, and the module holds the whole
        weights that were chosen for export.
        """

    @classmethod
    def changes_export(cls) -> bool:
        """Whether the block defines ``export``."""
        return cls.export is not Block.export
