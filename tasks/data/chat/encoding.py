"""Tokenizes chat files into the cache, in constant memory, and reports the rows that need attention."""

import hashlib
import json
import logging
import re
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, NamedTuple

import numpy as np

from ..cache import MappedFile, Metadata, cached
from ..records import BrokenRecord, TextOptions, read_records
from .conversations import COLUMNS, BadConversation, Conversation, conversation_of
from .template import Formatted
from .tokenizer import ChatVocabulary

log = logging.getLogger(__name__)

TOKEN = np.dtype("<i4")
"""A stored token. One that does not count in the loss is stored as its complement, which is negative."""
ENTRY = np.dtype([("start", "<i8"), ("length", "<i8"), ("hash", "<u8")])
"""Where an example's tokens are, and a hash of its conversation."""

# Increase this whenever the same row starts to give other tokens.
_VERSION = 2
_CHARACTERS_PER_CALL = 1 << 17
_LISTED_ROWS = 20
_WARNINGS = {
    "broken": "skipped {count} broken row(s):",
    "skip": "skipped {count} example(s) of more than {limit} tokens:",
    "cut": "cut {count} example(s) to {limit} tokens:",
    "cut away": "skipped {count} example(s) whose first {limit} tokens hold no answer:",
    "shortened": (
        "in {count} row(s) the chat template leaves out part of an answer, such as an earlier turn's "
        "reasoning. To train on that part, end a row with that turn, or set data.template:"
    ),
    "tools": "{count} row(s) have tools, which the chat template does not write. data.template=chatml does:",
    "special": "{count} row(s) have a special token in their text, and it is encoded as that token:",
}


@dataclass(frozen=True)
class Options:
    """The arguments of ``Chat`` that decide a file's tokens. ``limit_key`` is the key that sets ``limit``."""

    limit: int
    limit_key: str
    train_on: str
    too_long: str
    skip_broken: bool
    text: TextOptions


class Encoded(NamedTuple):
    """A cache entry: all ``TOKEN``s, and after them an ``ENTRY`` for each example.

    Attributes:
        file: The entry.
        first_entry: The position of the first ``ENTRY``, in units of its size.
        size: The number of examples.
        digest: A hash of the tokens, of which ones count, and of where each example ends.
    """

    file: MappedFile
    first_entry: int
    size: int
    digest: str


@contextmanager
def appended(output: IO[bytes]) -> Iterator[IO[bytes]]:
    """Yields a temporary file beside ``output``, whose contents are appended to it afterwards."""
    with TemporaryFile(dir=Path(output.name).parent) as second:
        yield second
        second.seek(0)
        shutil.copyfileobj(second, output)


def encode_files(
    key: str,
    source: Path,
    files: list[Path],
    vocabulary: ChatVocabulary,
    options: Options,
    cache: Path | None,
) -> Encoded:
    """Tokenizes record files, or takes their tokens from the cache. Either way, it logs what was left out.

    Args:
        key: The config key that names the files, for messages.
        source: That key's value.
        files: The files, in order.
        vocabulary: The tokenizer and its template.
        options: How to read them.
        cache: The cache's folder, or None for the default.

    Returns:
        One example or more.
    """
    identity = (
        "chat",
        _VERSION,
        key,
        source.resolve(),
        vocabulary.rules,
        vocabulary.template_digest,
        options,
    )
    file, metadata = cached(
        cache, identity, files, lambda output: _Encoder(key, vocabulary, options).write(source, files, output)
    )
    for warning in metadata["warnings"]:
        log.warning(warning)
    return Encoded(file, metadata["first_entry"], metadata["size"], metadata["digest"])


class _Row(NamedTuple):
    place: str
    formatted: Formatted
    hash: int


class _Encoder:
    """One pass over the files. It reads them to the end, so that one error lists every kind of bad row."""

    def __init__(self, key: str, vocabulary: ChatVocabulary, options: Options) -> None:
        self.key, self.vocabulary, self.options = key, vocabulary, options
        self.counts: Counter[str] = Counter()
        self.listed: dict[str, list[str]] = defaultdict(list)
        self.longest = 0
        added = vocabulary.tokenizer.added_tokens_decoder.values()
        special = {*vocabulary.template.stops, *(str(token) for token in added if token.special)}
        self.special = re.compile("|".join(map(re.escape, special)))

    def write(self, source: Path, files: list[Path], output: IO[bytes]) -> Metadata:
        hasher, start, size = hashlib.sha256(), 0, 0
        with appended(output) as entries:
            for tokens, row_hash in self._examples(files):
                entry = np.array((start, len(tokens), row_hash), ENTRY)
                output.write(tokens.tobytes())
                entries.write(entry.tobytes())
                hasher.update(tokens.tobytes() + len(tokens).to_bytes(8, "little"))
                start, size = start + len(tokens), size + 1
            output.write(bytes(-output.tell() % ENTRY.itemsize))
            first_entry = output.tell() // ENTRY.itemsize
        self._refuse_bad_rows()
        warnings = [self._report(kind, heading) for kind, heading in _WARNINGS.items() if self.counts[kind]]
        if not size:
            raise ValueError("\n".join([f"{self.key}: {source} has no rows to use. Add some.", *warnings]))
        return {"first_entry": first_entry, "size": size, "digest": hasher.hexdigest(), "warnings": warnings}

    def _examples(self, files: list[Path]) -> Iterator[tuple[np.ndarray, int]]:
        for rows in self._groups_of_rows(files):
            encoded = self.vocabulary.encode_answers([row.formatted for row in rows])
            for row, (tokens, counted) in zip(rows, encoded, strict=True):
                counted |= self.options.train_on == "all"
                if len(tokens) <= self.options.limit or self._keeps_start(row.place, counted):
                    yield np.where(counted, tokens, ~tokens)[: self.options.limit].astype(TOKEN), row.hash

    def _keeps_start(self, place: str, counted: np.ndarray) -> bool:
        """Notes an example that is too long, and returns whether to use its first tokens."""
        kind = self.options.too_long
        if kind == "cut" and not counted[1 : self.options.limit].any():
            kind = "cut away"
        self.longest = max(self.longest, len(counted))
        self._note(kind, f"{place}, has {len(counted)} tokens.")
        return kind == "cut"

    def _groups_of_rows(self, files: list[Path]) -> Iterator[list[_Row]]:
        """The tokenizer works on a group's rows in parallel."""
        rows, characters = [], 0
        for file in files:
            for record in read_records(self.key, file, COLUMNS, self.options.text, self._note_broken):
                try:
                    rows.append(self._row(record.place, conversation_of(record)))
                except BadConversation as problem:
                    self._note_broken(record.error(str(problem)))
                    continue
                characters += len(rows[-1].formatted.text)
                if characters >= _CHARACTERS_PER_CALL:
                    yield rows
                    rows, characters = [], 0
        if rows:
            yield rows

    def _row(self, place: str, conversation: Conversation) -> _Row:
        template = self.vocabulary.template
        try:
            contents = json.dumps(conversation, sort_keys=True, ensure_ascii=False, default=str)
            raw = contents.encode()
        except UnicodeEncodeError:
            raise BadConversation("has half of a \\u surrogate pair. Complete or remove it.") from None
        formatted = template.format(conversation)
        if not formatted.answers and self.options.train_on != "all":
            raise BadConversation("has no assistant message to train on. Add one, or remove the row.")
        if formatted.shortened:
            self._note("shortened", place)
        if conversation.tools and not template.writes_tools:
            self._note("tools", place)
        if found := self.special.search(contents):
            self._note("special", f"{place}, has {found[0]}")
        return _Row(place, formatted, int.from_bytes(hashlib.sha256(raw).digest()[:8], "little"))

    # Reporting

    def _note(self, kind: str, line: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= _LISTED_ROWS:
            self.listed[kind].append(line)

    def _note_broken(self, error: BrokenRecord) -> None:
        self._note("broken", str(error).removeprefix(f"{self.key}: "))

    def _report(self, kind: str, heading: str) -> str:
        count, lines = self.counts[kind], self.listed[kind]
        if count > len(lines):
            lines = [*lines, f"and {count - len(lines)} more."]
        return "\n  ".join([f"{self.key}: {heading.format(count=count, limit=self.options.limit)}", *lines])

    def _refuse_bad_rows(self) -> None:
        problems = []
        if self.counts["broken"] and not self.options.skip_broken:
            heading = (
                "{count} row(s) are broken. Correct them, or set data.skip_broken=true to leave them out:"
            )
            problems.append(self._report("broken", heading))
        if self.counts["refuse"]:
            key = self.options.limit_key
            heading = (
                f"{{count}} example(s) are longer than {key}={{limit}}. Raise it to {self.longest}, or set "
                "data.too_long=cut or data.too_long=skip:"
            )
            problems.append(self._report("refuse", heading))
        if problems:
            raise ValueError("\n".join(problems))
