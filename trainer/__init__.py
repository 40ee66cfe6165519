"""A declarative trainer. Importing this package does not import torch."""

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trainer import compat

if TYPE_CHECKING:
    from trainer.chain import Refused
    from trainer.engine.strategy import ChainStrategy

__all__ = ["ChainStrategy", "Refused"]

_HOMES = {"ChainStrategy": "trainer.engine.strategy", "Refused": "trainer.chain"}

# A wheel holds conf/ and tasks/ inside this package; a checkout holds them beside it.
if not (Path(__file__).parent / "conf").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

compat.install_earlier_modules()


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'trainer' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
