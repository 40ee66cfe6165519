"""Text files and folders as one cached run of tokens."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import numpy as np

from .cache import Facts, Mapped, cached
from .decoding import NotText, read_text
from .files import locate, some, walk
from .vocabulary import Vocabulary

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    name: str
    values: Mapped | np.ndarray
    dtype: np.dtype
    length: int
    digest: str

    def read(self, start: int, stop: int) -> np.ndarray:
        if isinstance(self.values, Mapped):
            return self.values.read(self.dtype, start, stop)
        return self.values[start:stop]


def python_manual(vocabulary: Vocabulary) -> Corpus:
    from pydoc_data.topics import topics

    # Several topics share their text, which would leak into the held-out part.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    tokens = np.concatenate(list(vocabulary.stream(["\n\n".join(paragraphs)])))
    digest = hashlib.sha256(tokens.tobytes()).hexdigest()
    return Corpus("the built-in text", tokens, tokens.dtype, len(tokens), digest)


def text_files(key: str, path: Path, pattern: str) -> list[Path]:
    path = locate(key, path)
    files = list(walk(key, path))
    if path.is_dir():
        files = [file for file in files if Path(str(file).casefold()).match(pattern.casefold())]
    if not files:
        raise ValueError(f"{key}: {path} holds no file that matches data.pattern={pattern}. Check both.")
    return files


def read_corpus(
    key: str, path: Path, files: list[Path], vocabulary: Vocabulary, encoding: str | None, cache: Path | None
) -> Corpus:
    path = locate(key, path)

    def write(output: IO[bytes]) -> Facts:
        hasher, skipped, last = hashlib.sha256(), [], None

        def put(tokens: Iterable[int] | np.ndarray) -> None:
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
                    put(vocabulary.separator(last))
                put(tokens)
                last = int(tokens[-1])
        if last is None:
            raise ValueError(f"{key}: {path} is empty, or holds no text. Name a file with text in it.")
        return {"digest": hasher.hexdigest(), "skipped": skipped}

    mapped, facts = cached(cache, ("text", path.resolve(), vocabulary.rules, encoding), files, write)
    if skipped := facts["skipped"]:
        log.warning(f"{key}: skipped {len(skipped)} file(s) in {path} that are not text: {some(skipped)}.")
    if path.is_dir():
        left_out = {path / name for name in skipped}
        kinds = Counter(file.suffix.casefold() or "with no suffix" for file in files if file not in left_out)
        counts = some([f"{count} {kind}" for kind, count in kinds.most_common()])
        log.info(f"{key}: the text files in {path} are {counts}. data.pattern chooses among them.")
    length = mapped.size // vocabulary.dtype.itemsize
    return Corpus(str(path), mapped, vocabulary.dtype, length, facts["digest"])
