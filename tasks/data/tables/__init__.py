"""Reads chosen columns of tables into memory, as text. A table need not have a header."""

from .reader import PlacedRow, RowReader

__all__ = ["PlacedRow", "RowReader"]
