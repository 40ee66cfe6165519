"""Compiling the model, the loss and the update with ``torch.compile``."""

from collections.abc import Mapping

from trainer.chain import Block, Order, Phase, Runtime, Site, Trait


class Compile(Block):
    """Graph compilation: runs the model, the loss and the update through torch.compile.

    Modules that another block has wrapped or sharded are compiled one by one, inside that block's code.
    """

    claims = (Phase.MODULE,)
    # It must see which modules the other blocks have wrapped.
    order = Order.LAST

    backend: str = "inductor"
    """The ``backend`` of ``torch.compile``."""
    mode: str | None = None
    """One of inductor's modes: ``default``, ``reduce-overhead``, ``max-autotune`` and so on."""
    dynamic: bool = False
    """Compile one graph for all batch shapes, instead of one for each shape. A resumed run then matches
    only up to rounding."""

    def excludes(self) -> Mapping[str, str]:
        return {
            Trait.DISPATCH_MODE: "with these settings {other} runs under a dispatch mode, in which torch "
            "compiles nothing"
        }

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.compile.runtime import CompileRuntime

        return CompileRuntime(self, site)
