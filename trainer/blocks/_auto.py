"""``auto`` is no link in a chain: the command line replaces it with the blocks that it chooses."""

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
    """Chooses blocks for this model and machine, and saves them as ordinary config."""

    claims = (Phase.MODULE,)

    memory: Annotated[str | int | float | None, PlainValidator(_size)] = None
    """What each rank's tensors may take. By default, what the device has free."""
    allow: Annotated[tuple[Allowed, ...], BeforeValidator(one_or_many)] = ()
    """Blocks that change the arithmetic, and may be chosen all the same."""

    @property
    def memory_bytes(self) -> int | None:
        return parse_bytes(self.memory) if isinstance(self.memory, str) else self.memory and int(self.memory)  # type: ignore

    def start(self, site: Site) -> Runtime:
        raise Refused(
            "auto changes the batch size and the config, so only the command line can run it. Name the "
            "blocks, such as Recompute(budget=...); `command=plan +strategy=auto` shows what it would choose."
        )
