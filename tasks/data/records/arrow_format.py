"""Streams the rows of Parquet and Arrow files, through pyarrow."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from tempfile import TemporaryFile
from typing import IO, Any

from ...extras import require
from ..files import read_blocks
from .record import Record, Request

_ROWS_PER_BATCH = 256
_BLOCK = 1 << 20


def parquet_records(request: Request) -> Iterator[Record]:
    """Yields a record for each row of a Parquet file. Only the requested columns are read."""
    parquet = require("pyarrow.parquet", request.key)
    with _opened(request, "Parquet") as file:
        # With a buffer, pyarrow reads page by page. Without one it holds a row group, which may be the file.
        table = parquet.ParquetFile(file, buffer_size=_BLOCK, pre_buffer=False)
        names = table.schema_arrow.names
        wanted = [names[index] for index in request.find_in(names, 1).values()]
        batches = table.iter_batches(_ROWS_PER_BATCH, columns=wanted, use_threads=False)
        yield from _records(request, names, batches)


def arrow_records(request: Request) -> Iterator[Record]:
    """Yields a record for each row of an Arrow stream, which is how datasets stores a data set."""
    ipc = require("pyarrow.ipc", request.key)
    with _opened(request, "Arrow") as file:
        stream = ipc.open_stream(file)
        yield from _records(request, stream.schema.names, stream)


@contextmanager
def _opened(request: Request, kind: str) -> Iterator[IO[bytes]]:
    pyarrow = require("pyarrow", request.key)
    with ExitStack() as stack:
        file: IO[bytes] = stack.enter_context(request.path.open("rb"))
        if file.read(4) != next(read_blocks(request.key, request.path, 4), b""):
            # The whole file is compressed, and pyarrow needs to seek in it.
            file = stack.enter_context(TemporaryFile())
            file.writelines(read_blocks(request.key, request.path, _BLOCK))
        file.seek(0)
        is_pointer = file.read(23) == b"version https://git-lfs"
        file.seek(0)
        try:
            yield file
        except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
            fix = "It is a Git LFS pointer: run git lfs pull." if is_pointer else "Copy or write it again."
            raise ValueError(
                f"{request.key}: {request.path} is not a readable {kind} file ({str(error).strip()}). {fix}"
            ) from error


def _records(request: Request, names: list[str], batches: Iterable[Any]) -> Iterator[Record]:
    indices = request.find_in(names, 1)
    if not indices:
        raise request.missing_columns(names)
    number = 0
    for batch in batches:
        arrays = [batch.column(names[index]) for index in indices.values()]
        columns = [[_as_json(value, array.type) for value in array.to_pylist()] for array in arrays]
        for row in zip(*columns, strict=True):
            number += 1
            values = {column: value for column, value in zip(indices, row, strict=True) if value is not None}
            yield Record(values, names, request.key, request.path, number, "row")


def _as_json(value: Any, kind: Any) -> Any:
    """Returns a value of the Arrow type ``kind`` as the same row in a JSON file would give it."""
    if isinstance(value, bytes):
        # Some writers store text without marking it as such.
        return value.decode()
    if isinstance(value, str):
        return json.loads(value) if getattr(kind, "extension_name", None) == "arrow.json" else value
    if isinstance(value, dict):
        # A struct has the fields of all rows, and those that this row lacked are null.
        return {name: _as_json(own, kind.field(name).type) for name, own in value.items() if own is not None}
    if isinstance(value, list) and hasattr(kind, "item_type"):
        return {name: _as_json(own, kind.item_type) for name, own in value}
    if isinstance(value, list):
        return [_as_json(own, kind.value_type) for own in value]
    return value
