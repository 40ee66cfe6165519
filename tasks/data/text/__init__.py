"""``data=text``: language modelling on running text."""

from .datamodule import Text, Windows

__all__ = ["Text", "Windows"]
