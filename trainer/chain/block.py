"""A block: frozen settings, and a declaration of what it claims, needs and conflicts with."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Annotated, Any, ClassVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from trainer.chain.costs import Costs
from trainer.chain.errors import explain
from trainer.chain.runtime import Runtime, Site


class Phase(Enum):
    """The parts of a step, in the order in which a chain lists them."""

    PRECISION = "precision"
    MODULE = "module"
    ACCUMULATE = "accumulate"
    EXCHANGE = "exchange"
    GRADIENT = "gradient"
    UPDATE = "update"
    AFTER_UPDATE = "after update"

    @property
    def has_one_holder(self) -> bool:
        return self not in (Phase.MODULE, Phase.GRADIENT, Phase.AFTER_UPDATE)


class Pace(Enum):
    """How closely the ranks keep together under an exchange."""

    TOGETHER = "together"
    """They make every update jointly, and hold one model."""
    APART = "apart"
    """They count the same steps, but each updates its own model. ``Runtime.averaged_model`` gives the common one."""
    FREE = "free"
    """Each step is made by one of them, whichever ``Runtime.next_step`` says. No hook may use a collective,
    other than ``begin_async``, ``gather`` and ``end_async``."""


class Split(IntEnum):
    """What a block divides among the ranks. Anything but ``NOTHING`` makes checkpoints folders."""

    NOTHING = 0
    STATE = 1
    """The optimizer's state: see ``Layout.owners``."""
    WEIGHTS = 2
    """With several ranks, ``start`` finds the weights where they were built. It moves them to the device,
    makes the ranks agree, and puts DTensors in the module and in ``Site.weights``. Gradients are averaged
    over ranks in every backward pass."""


@dataclass(frozen=True)
class Needs:
    """What a block requires of the run."""

    rules: tuple[str, ...] = ()
    """The update rules it works over: sgd, adam, adamw, or a block's ``rule``. Empty means any."""
    without_options: tuple[str, ...] = ()
    """Optimizer options that it cannot honour, such as ``amsgrad``."""
    automatic: bool = False
    """Lightning's automatic optimization, and so a single optimizer."""
    one_evaluation: bool = False
    """An optimizer that evaluates the loss once a step, which LBFGS does not."""
    min_ranks: int = 1


def _not_a_switch(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def one_or_many(value: Any) -> Any:
    """Lets a single value stand for a list of one."""
    return (value,) if isinstance(value, str | int | float) else value


Integer = Annotated[int, BeforeValidator(_not_a_switch)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_switch)]
Patterns = Annotated[
    tuple[Annotated[str, Field(coerce_numbers_to_str=True)], ...], BeforeValidator(one_or_many)
]


class Block(BaseModel):
    """Subclass this, declare settings as fields, set ``claims``, and return a runtime from ``start``."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    name: ClassVar[str]
    """The key under ``strategy``. By default the class name in snake case."""
    claims: ClassVar[tuple[Phase, ...]] = ()
    needs: ClassVar[Needs] = Needs()
    conflicts: ClassVar[Mapping[str, str]] = {}
    """Other blocks by name, each with the reason. One side declaring it is enough."""
    rule: ClassVar[str | None] = None
    """The update rule that a holder of the update phase puts in place. By default its name."""
    order: ClassVar[int] = 50
    """The place among the holders of a phase: lower first, then by name."""
    pace: ClassVar[Pace] = Pace.TOGETHER
    """For a holder of the exchange phase."""
    fixed_on_resume: ClassVar[tuple[str, ...]] = ()
    """Settings that the saved state depends on, so that a resumed run may not change them."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", cls.__name__).lower()
        claims: Any = cls.claims
        if isinstance(claims, Phase):
            cls.claims = (claims,)

    def __init__(self, /, **settings: Any) -> None:
        try:
            super().__init__(**settings)
        except ValidationError as error:
            raise explain(error, f"strategy.{self.name}", lambda _: type(self).model_fields) from None

    def requirements(self) -> Needs:
        """``needs``, for blocks whose needs follow from their settings."""
        return self.needs

    def phases(self) -> tuple[Phase, ...]:
        """``claims``, for blocks whose claims follow from their settings."""
        return self.claims

    def conflict(self, other: "Block") -> str | None:
        """``conflicts``, for those that follow from either block's settings: the reason, if there is one."""
        return self.conflicts.get(other.name)

    def splits(self) -> Split:
        return Split.NOTHING

    def key(self, setting: str) -> str:
        return f"strategy.{self.name}.{setting}"

    def forecast(self, costs: Costs) -> str | None:
        """Changes ``costs`` to what they will be with this block, for ``command=plan`` and ``auto``.

        May return a few words on what it will do, in place of its runtime's ``describe``.
        """
        return None

    def start(self, site: Site) -> Runtime:
        """Builds the run-time state. May raise ``Refused``."""
        raise NotImplementedError(f"{type(self).__name__} must define start(site) and return a Runtime.")
