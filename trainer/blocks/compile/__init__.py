"""Graph execution, with ``torch.compile``."""

from trainer.chain import Block, Phase, Runtime, Site


class Compile(Block):
    """Runs the model as compiled graphs, with torch.compile."""

    claims = (Phase.MODULE,)
    # After the other blocks, so that it knows what they have put round which modules.
    order = 90

    backend: str = "inductor"
    mode: str | None = None
    """One of inductor's: ``default``, ``reduce-overhead``, ``max-autotune`` and so on."""
    dynamic: bool = False
    """One graph for all batch shapes, in place of one for each. Resume is then exact only to rounding."""

    def conflict(self, other: Block) -> str | None:
        if getattr(other, "is_planned", False):
            return (
                f"{other.name}'s budget and offload run under a dispatch mode, in which torch compiles "
                f"nothing ({other.name} without them works)"
            )
        return None

    def start(self, site: Site) -> Runtime:
        from trainer.blocks.compile.runtime import Compiling

        return Compiling(self, site)
