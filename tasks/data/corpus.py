"""Tokenizes text files into one cached sequence of tokens."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from .cache import MappedFile, Metadata, cached
from .decoding import NotText, read_text
from .files import abbreviate, locate, walk
from .vocabulary import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    """A sequence of tokens.

    Attributes:
        name: What messages call it.
        values: The tokens, on disk or in memory.
        dtype: The type of a token.
        length: The number of tokens.
        digest: A hash of the tokens.
    """

    name: str
    values: MappedFile | np.ndarray
    dtype: np.dtype
    length: int
    digest: str

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns the tokens from index ``start`` to ``stop``."""
        if isinstance(self.values, MappedFile):
            return self.values.read(self.dtype, start, stop)
        return self.values[start:stop]


def python_manual(vocabulary: Vocabulary) -> Corpus:
    """Returns the language reference that ships with Python, tokenized with ``vocabulary``."""
    from pydoc_data.topics import topics

    # Several topics share their text, which would leak into the held-out split.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    tokens = np.concatenate(list(vocabulary.stream(["\n\n".join(paragraphs)])))
    digest = hashlib.sha256(tokens.tobytes()).hexdigest()
    return Corpus("the built-in text", tokens, tokens.dtype, len(tokens), digest)


def text_files(key: str, path: Path, pattern: str) -> list[Path]:
    """Returns ``path`` if it is a file, or else the files below it that match the glob ``pattern``."""
    path = locate(key, path)
    files = list(walk(key, path))
    if path.is_dir():
        files = [file for file in files if Path(str(file).casefold()).match(pattern.casefold())]
        # A folder that also has other files is likely to hold these archives' contents already.
        archives = {file for file in files if file.suffix.casefold() in (".bz2", ".xz", ".zst")}
        if 0 < len(archives) < len(files):
            files = [file for file in files if file not in archives]
            log.warning(
                f"{key}: skipped {len(archives)} archive(s) in {path}: {abbreviate(sorted(archives))}. "
                "To read them, give a data.pattern that matches only them."
            )
    if not files:
        raise ValueError(f"{key}: {path} holds no file that matches data.pattern={pattern}. Check both.")
    return files


def read_corpus(
    key: str, path: Path, files: list[Path], vocabulary: Vocabulary, encoding: str | None, cache: Path | None
) -> Corpus:
    """Tokenizes files, or takes their tokens from the cache.

    Args:
        key: The config key that names ``path``, for messages.
        path: The file or folder that the user named.
        files: The files to read, in order. In a folder, those that are not text are skipped with a warning.
        vocabulary: The tokenizer.
        encoding: The encoding of files that are not Unicode.
        cache: The cache's folder, or None for the default.

    Returns:
        The tokens of all files, with the vocabulary's separator between files.
    """
    path = locate(key, path)

    def write(output: IO[bytes]) -> Metadata:
        hasher, skipped, last = hashlib.sha256(), [], None

        def append(tokens: Iterable[int] | np.ndarray) -> None:
            raw = np.asarray(tokens, vocabulary.dtype).tobytes()
            hasher.update(raw)
            output.write(raw)

        for file in files:
            try:
                pieces = read_text(key, file, encoding)
            except NotText:
                if file == path or file.suffix.casefold() == ".txt":
                    raise
                skipped.append(str(file.relative_to(path)))
                continue
            for number, tokens in enumerate(filter(len, vocabulary.stream(pieces))):
                if number == 0 and last is not None:
                    append(vocabulary.separator(last))
                append(tokens)
                last = int(tokens[-1])
        if last is None:
            raise ValueError(f"{key}: {path} is empty, or holds no text. Name a file with text in it.")
        return {"digest": hasher.hexdigest(), "skipped": skipped}

    mapped, metadata = cached(cache, ("text", path.resolve(), vocabulary.rules, encoding), files, write)
    if skipped := metadata["skipped"]:
        log.warning(
            f"{key}: skipped {len(skipped)} file(s) in {path} that are not text: {abbreviate(skipped)}."
        )
    if path.is_dir():
        left_out = {path / name for name in skipped}
        kinds = Counter(file.suffix.casefold() or "with no suffix" for file in files if file not in left_out)
        counts = abbreviate([f"{count} {kind}" for kind, count in kinds.most_common()])
        log.info(f"{key}: the text files in {path} are {counts}. data.pattern chooses among them.")
    length = mapped.size // vocabulary.dtype.itemsize
    return Corpus(str(path), mapped, vocabulary.dtype, length, metadata["digest"])
