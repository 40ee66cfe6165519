"""The sources of ``data=documents``: their settings, names and files, and where their tokens are split."""

import re
from collections import Counter
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from ..corpus import Corpus
from ..records import record_files

_TEXT_SUFFIXES = (".txt", ".text", ".md")
_FILE_SUFFIXES = re.compile(r"(\.[A-Za-z][A-Za-z0-9]{1,6}){1,2}$")
_SEARCHED_AT_ONCE = 1 << 16


class Source(BaseModel):
    """One entry of ``data.sources``.

    Attributes:
        path: A file, a folder, a glob, or a Hugging Face data set as ``owner/name[:config][@split]``.
        weight: Its share of the training tokens, on any scale. With 0 it is only evaluated.
        name: What the log and the metrics call it. None takes the last part of ``path``.
        text_column: Takes the place of ``data.text_column``.
        val_path: Takes the place of ``data.val_fraction`` for this source.
    """

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True)

    path: Path
    weight: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    name: Annotated[str, Field(pattern=r"^\w[\w.-]*$")] | None = None
    text_column: str | None = None
    val_path: Path | None = None


def check_weights(sources: list[Source]) -> None:
    """Raises ValueError unless the sources have no weights, or weights that can be made into shares."""
    missing = [str(source.path) for source in sources if source.weight is None]
    if 0 < len(missing) < len(sources):
        raise ValueError(
            f"data.sources: {missing[0]} has no weight, but another source has. Give each one a weight, or "
            "none to mix them by their sizes."
        )
    if not missing and not any(source.weight for source in sources):
        raise ValueError("data.sources: every weight is 0, which leaves nothing to train on. Raise one.")


def default_name(path: Path, parts: int = 1) -> str:
    """Returns the last ``parts`` of ``path`` that come before any wildcard, without a file's suffixes."""
    fixed = re.split(r"[*?[]", path.as_posix())[0]
    words = [re.sub(r"[^\w.-]+", "_", part).strip("._-") for part in _FILE_SUFFIXES.sub("", fixed).split("/")]
    return "_".join([word for word in words if word][-parts:]) or "documents"


def source_names(sources: list[Source]) -> list[str]:
    """Returns a different name for each source. Paths that end alike are told apart by their folders."""
    names = [source.name or default_name(source.path) for source in sources]
    for parts in range(2, max(len(source.path.parts) for source in sources) + 1):
        counts = Counter(names)
        names = [
            source.name or default_name(source.path, parts) if counts[name] > 1 else name
            for source, name in zip(sources, names, strict=True)
        ]
    given = Counter(source.name for source in sources if source.name)
    if repeated := [name for name, count in given.items() if count > 1]:
        raise ValueError(f"data.sources: two sources have the name {repeated[0]}. Rename one.")
    counts = Counter(names)
    return [f"{name}_{number}" if counts[name] > 1 else name for number, name in enumerate(names)]


def document_files(key: str, path: Path) -> list[Path]:
    """Returns the record files and text files that ``path``, the value of ``key``, stands for."""
    return record_files(key, path, _TEXT_SUFFIXES)


def start_of_document(corpus: Corpus, position: int, end_token: int) -> int:
    """Returns where the document at ``position`` starts, so that a split there leaves it in one piece.

    If that would cost half of the tokens before ``position`` or more, this returns ``position`` itself.
    """
    lowest = position // 2
    for stop in range(position, lowest, -_SEARCHED_AT_ONCE):
        start = max(lowest, stop - _SEARCHED_AT_ONCE)
        if len(ends := np.flatnonzero(corpus.read(start, stop) == end_token)):
            return start + int(ends[-1]) + 1
    return position
