"""Notices record files that were given to ``data=text``, and names the reader that was meant."""

import logging
from contextlib import suppress
from pathlib import Path

from ..chat.conversations import COLUMNS, BadConversation, conversation_of
from ..files import abbreviate
from ..records import TextOptions, file_format, read_records
from ..records.reader import format_by_name

log = logging.getLogger(__name__)

# Telling a format costs a read, which a cached corpus of many files would otherwise not need.
_FILES_OPENED = 200
_FORMATS = {"json": "JSON", "csv": "CSV", "parquet": "Parquet", "arrow": "Arrow"}


def check_not_records(key: str, files: list[Path], encoding: str | None) -> None:
    """Warns if some of ``files`` hold records, and raises ValueError if all are tables that are not text.

    Args:
        key: The config key that names the files.
        files: What ``data=text`` is about to read. In a long list, most are judged by their names alone.
        encoding: The encoding of files that are not Unicode.
    """
    opened = set(files[:: -(-len(files) // _FILES_OPENED)])
    kinds = (_format_of(key, file, encoding) if file in opened else format_by_name(file) for file in files)
    formats = {file: kind for file, kind in zip(files, kinds, strict=True) if kind}
    if not formats:
        return
    first = next(iter(formats))
    found = f"{key}: there are {_FORMATS[formats[first]]} records in {abbreviate(list(formats), 3)}"
    fix = _reader_for(key, first, encoding)
    tables = [kind for kind in formats.values() if kind in ("parquet", "arrow")]
    if len(tables) == len(files):
        raise ValueError(f"{found}, which data=text cannot read. {fix}")
    effect = "skips" if len(tables) == len(formats) else "trains on their raw text, not on the values in"
    log.warning(f"{found}. data=text {effect} them. {fix}")


def _format_of(key: str, file: Path, encoding: str | None) -> str | None:
    # Reading the corpus reports a damaged file.
    with suppress(ValueError):
        return file_format(key, file, encoding)
    return None


def _reader_for(key: str, file: Path, encoding: str | None) -> str:
    with suppress(ValueError, ImportError, StopIteration):
        columns = (*COLUMNS, "text", "label")
        record = next(read_records(key, file, columns, TextOptions(encoding), on_broken=lambda _: None))
        with suppress(BadConversation):
            if len(conversation_of(record, needs_answer=False).messages) > 1:
                return "They are conversations: set data=chat."
        if "label" in record.values:
            return (
                "They have labels: set data=labelled_text to classify them, or data=documents for their text."
            )
        if "text" in record.values:
            return "They are documents: set data=documents."
    return "Set data=documents with data.text_column for a column of text, or data=chat for conversations."
