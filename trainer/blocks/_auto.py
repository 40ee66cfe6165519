"""The settings of ``auto``. It never starts: the command line replaces it with the blocks it chooses."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainValidator

from trainer.blocks._common.sizes import parse_bytes
from trainer.chain import Block, Phase, Refused, Runtime, Site
from trainer.chain.block import one_or_many

Allowed = Literal["amp", "dgc", "fp16_allreduce", "localsgd", "gradient_merge"]


def _size(value: Any) -> Any:
    is_bytes = type(value) in (int, float) and 1024 <= value < float("inf")
    if value is None or is_bytes or (isinstance(value, str) and parse_bytes(value)):
        return value
    raise ValueError("it should be a size such as 16GiB")


class Auto(Block):
    """Automatic selection: chooses blocks for this model and machine, and saves them as ordinary config.

    It is available only from the command line. ``command=plan +strategy=auto`` shows its choice.
    """

    claims = (Phase.MODULE,)

    memory: Annotated[str | int | float | None, PlainValidator(_size)] = None
    """The memory that each rank's tensors may take, such as ``16GiB``. By default, what is free."""
    allow: Annotated[tuple[Allowed, ...], BeforeValidator(one_or_many)] = ()
    """Blocks that it may choose although they change the numerical results."""

    @property
    def memory_bytes(self) -> int | None:
        """``memory`` in bytes, or None if it is not set."""
        if isinstance(self.memory, str):
            return parse_bytes(self.memory)
        return None if self.memory is None else int(self.memory)

    def start(self, site: Site) -> Runtime:
        raise Refused(
            "auto changes the batch size and the config, so only the command line can run it. Name the "
            "blocks, such as Recompute(budget=...); `command=plan +strategy=auto` shows what it would choose."
        )
