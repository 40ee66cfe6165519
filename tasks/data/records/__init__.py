"""Streams the rows of JSON Lines, JSON, CSV, Parquet and Arrow files, each with its file and line.

``record_files`` turns what a user names into files, and ``read_records`` reads one of them.
"""

from .reader import file_format, read_records
from .record import BrokenRecord, Record, TextOptions
from .sources import record_files, without_held_out

__all__ = [
    "BrokenRecord",
    "Record",
    "TextOptions",
    "file_format",
    "read_records",
    "record_files",
    "without_held_out",
]
