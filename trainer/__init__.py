"""A declarative trainer. Importing this package does not import torch."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer import compat
from trainer.chain.audience import reword_notices
from trainer.registration import register_with_lightning

if TYPE_CHECKING:
    from trainer.chain import Refused
    from trainer.engine.export import export
    from trainer.engine.strategy import ChainStrategy

__all__ = ["ChainStrategy", "Refused", "export"]

# The module that defines each public name. It is imported when the name is first used.
_MODULES = {
    "ChainStrategy": "engine.strategy",
    "Refused": "chain",
    "export": "engine.export",
}

# A wheel holds conf/ and tasks/ inside this package; a checkout holds them beside it.
if not (Path(__file__).parent / "conf").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

compat.install_earlier_modules()
register_with_lightning()
reword_notices()


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
