"""Tokenizes the documents of one source into a cached sequence, with an end token after each."""

import hashlib
import logging
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from ..cache import Metadata, cached
from ..corpus import Corpus
from ..decoding import read_text
from ..files import abbreviate
from ..records import BrokenRecord, Record, TextOptions, file_format, read_records
from ..records.columns import normalize_name
from ..vocabulary import Vocabulary
from .parallel_tokenizer import Document, tokenize

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30


@dataclass
class _LeftOut:
    """How many rows of one kind were left out, and the first of them."""

    count: int = 0
    first: str = ""

    def add(self, description: object) -> None:
        self.count += 1
        self.first = self.first or str(description)


@dataclass
class _Counts:
    """What has been read from a source so far."""

    documents: int = 0
    empty: _LeftOut = field(default_factory=_LeftOut)
    broken: _LeftOut = field(default_factory=_LeftOut)


@dataclass
class DocumentReader:
    """Turns files of documents into tokens. The attributes are arguments of ``Documents``."""

    vocabulary: Vocabulary
    text_column: str
    options: TextOptions
    skip_broken: bool
    cache_dir: Path | None

    def read(self, key: str, name: str, files: list[Path], identity: Any) -> tuple[Corpus, int]:
        """Tokenizes a source, or takes its tokens from the cache.

        Args:
            key: The config key that names the source, for messages.
            name: What the user wrote there.
            files: Its files, in order.
            identity: JSON values that tell this source from others in the cache.

        Returns:
            The tokens, and the number of documents.
        """
        rules = (self.vocabulary.rules, self.text_column, vars(self.options), self.skip_broken)
        mapped, facts = cached(
            self.cache_dir,
            ("documents", identity, rules),
            files,
            lambda output: self._write(key, name, files, output),
        )
        if (empty := _LeftOut(**facts["empty"])).count:
            log.warning(
                f"{key}: skipped {empty.count:,} document(s) with no text. The first is {empty.first}."
            )
        if (broken := _LeftOut(**facts["broken"])).count:
            log.warning(f"{key}: skipped {broken.count:,} broken row(s). The first: {broken.first}")
        dtype = self.vocabulary.dtype
        return Corpus(name, mapped, dtype, mapped.size // dtype.itemsize, facts["digest"]), facts["documents"]

    def _write(self, key: str, name: str, files: list[Path], output: IO[bytes]) -> Metadata:
        hasher, counts, last_line = hashlib.sha256(), _Counts(), time.monotonic()
        documents = chain.from_iterable(self._documents(key, file, counts) for file in files)
        try:
            for tokens in tokenize(documents, self.vocabulary):
                hasher.update(tokens.data)
                output.write(tokens.data)
                if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
                    log.info(f"{key}: tokenized {counts.documents:,} documents of {name} so far.")
                    last_line = time.monotonic()
        except BrokenRecord as error:
            raise ValueError(f"{error} data.skip_broken=true leaves such rows out.") from None
        if not counts.documents:
            cause = counts.broken.first or "Name files with text in them."
            raise ValueError(f"{key}: {name} holds no document. {cause}")
        left_out = {"empty": vars(counts.empty), "broken": vars(counts.broken)}
        return {"digest": hasher.hexdigest(), "documents": counts.documents, **left_out}

    def _documents(self, key: str, file: Path, counts: _Counts) -> Iterator[Document]:
        texts: Iterable[tuple[Document, Record | Path]]
        if file_format(key, file, self.options.encoding) is None:
            pieces = read_text(key, file, self.options.encoding)
            start = list(islice(pieces, 2))
            texts = [(chain(start, pieces) if len(start) == 2 else "".join(start), file)]
        else:
            texts = self._rows(key, file, counts)
        for text, origin in texts:
            if isinstance(text, str) and not text.strip():
                counts.empty.add(origin.place if isinstance(origin, Record) else origin)
            else:
                counts.documents += 1
                yield text

    def _rows(self, key: str, file: Path, counts: _Counts) -> Iterator[tuple[str, Record]]:
        column = self.text_column
        on_broken = counts.broken.add if self.skip_broken else None
        for record in read_records(key, file, [column], self.options, on_broken):
            text = record.values.get(column)
            if text is None and normalize_name(column) in map(normalize_name, record.names):
                text = ""
            if isinstance(text, str):
                yield text, record
            elif on_broken is not None:
                on_broken(_explain(record, column))
            else:
                raise _explain(record, column)


def _explain(record: Record, column: str) -> BrokenRecord:
    if column in record.values:
        kind = type(record.values[column]).__name__
        return record.error(
            f"has a value of type {kind} for {column}, and not a text. Check data.text_column."
        )
    is_chat = {"messages", "conversations", "completion", "instruction"} & set(record.names)
    fix = "Conversations are read by data=chat." if is_chat else "Set data.text_column to one of those."
    return record.error(f"has no key {column}, only {abbreviate(record.names, 12)}. {fix}")
