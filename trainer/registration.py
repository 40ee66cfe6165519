"""Makes ``strategy="chain"`` known to each of Lightning's packages, once the user has imported it."""

from types import ModuleType
from typing import Any

from wrapt import register_post_import_hook


def register_with_lightning() -> None:
    """Imports nothing itself, so that the command line can check a config before it imports torch."""
    for package in ("pytorch_lightning", "lightning.pytorch"):
        register_post_import_hook(_register, f"{package}.strategies")


def _register(strategies: ModuleType) -> None:
    strategies.StrategyRegistry.register("chain", _strategy, description="ChainStrategy", override=True)


def _strategy(**arguments: Any) -> Any:
    from trainer.engine.strategy import ChainStrategy

    return ChainStrategy(**arguments)
