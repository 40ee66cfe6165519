"""Texts with one label each, from CSV, TSV, JSON or Parquet files."""

import logging
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt, validate_call
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from ..batches import IGNORED
from .columns import Columns
from .csv_header import check_separator
from .decoding import check_encoding
from .files import PREDICT_KEY, abbreviate
from .labelled import NUMBERS_AS_TEXT, Labelled
from .labels import Samples, content_digest
from .records import record_files, without_held_out
from .splits import KEYS, Fraction
from .tables import has_no_lines, read_table
from .vocabulary import Tokenized, load_vocabulary

log = logging.getLogger(__name__)

_ROWS_PER_CALL = 1024

_Row = tuple[str, list[str]]
"""A row's file and line, for messages, and its values."""


class Sequences(Dataset):
    """A dataset of ``(token ids, target)`` pairs: the ``rows`` at ``indices``, and their ``targets``."""

    def __init__(self, rows: list[np.ndarray], indices: Sequence[int], targets: Sequence[int]) -> None:
        self.rows, self.targets = [rows[index] for index in indices], np.asarray(targets)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        return self.rows[index], int(self.targets[index])


def padded(samples: list[tuple[np.ndarray, int]], pad: int) -> tuple[dict[str, Tensor], Tensor]:
    """Collates samples, padding them on the right. A model that needs left padding moves it itself.

    Args:
        samples: ``(token ids, target)`` pairs.
        pad: The padding token.

    Returns:
        ``input_ids`` and ``attention_mask``, as long as the longest sample, and the targets.
    """
    lengths = torch.tensor([len(row) for row, _ in samples])
    mask = torch.arange(int(lengths.max())) < lengths[:, None]
    tokens = torch.full(mask.shape, pad)
    tokens[mask] = torch.from_numpy(np.concatenate([row for row, _ in samples]).astype(np.int64))
    targets = torch.tensor([target for _, target in samples])
    return {"input_ids": tokens, "attention_mask": mask.long()}, targets


class LabelledText(Tokenized, Labelled):
    """A datamodule of labelled texts. A batch is ``({"input_ids": ..., "attention_mask": ...}, targets)``.

    Args:
        path: A CSV, TSV, JSON Lines, JSON or Parquet file, a folder or a glob of them, or a Hugging Face data
            set as ``owner/name[:config][@split]``. It is held in memory.
        text_column: The text column's name, or its position from 1 in a table without a header.
        label_column: The same for the label column.
        tokenizer: A Hugging Face name or folder. None uses the bytes of UTF-8 as tokens.
        context: The maximum sequence length. Longer texts are truncated, with a warning.
        encoding: The encoding of a file that is not Unicode.
        separator: The character between fields. None finds it.
        quoted: Whether double quotes enclose fields. None is yes, unless a TSV file is then invalid.
        skip_broken: Whether to skip rows that have no text or no label, with a warning.

    The other arguments are described in ``Splits`` and ``Labelled``.
    """

    @validate_call(config=NUMBERS_AS_TEXT)
    def __init__(
        self,
        path: Path,
        text_column: PositiveInt | str = "text",
        label_column: PositiveInt | str = "label",
        tokenizer: str | None = None,
        context: PositiveInt = 128,
        batch_size: PositiveInt = 16,
        val_fraction: Fraction = 0.1,
        test_fraction: Fraction = 0.0,
        val_path: Path | None = None,
        test_path: Path | None = None,
        split_seed: int = 0,
        labels: list[str] | None = None,
        case_sensitive: bool = False,
        encoding: str | None = None,
        separator: str | None = None,
        quoted: bool | None = None,
        skip_broken: bool = False,
        num_workers: NonNegativeInt | None = None,
    ) -> None:
        paths, fractions = (path, val_path, test_path), (val_fraction, test_fraction)
        super().__init__(paths, fractions, batch_size, num_workers, labels, split_seed, case_sensitive)
        if str(text_column).casefold() == str(label_column).casefold():
            raise ValueError(f"data.label_column: {label_column} is data.text_column too. Name another.")
        self.columns = {"data.text_column": text_column, "data.label_column": label_column}
        self.encoding, self.separator = check_encoding(encoding), check_separator(separator)
        self.context, self.quoted, self.skip_broken = context, quoted, skip_broken
        self.vocabulary = load_vocabulary(tokenizer)
        self.collate = partial(padded, pad=self.vocabulary.pad)

    def _rows(self, key: str, path: Path, columns: dict[str, str | int]) -> list[_Row]:
        """The complete rows of all files that ``path`` stands for."""
        files = record_files(key, path)
        if key == KEYS["train"] and len(files) > 1:
            others = {KEYS[part]: other for part, other in self.paths.items() if part != "train"}
            held_out = {file.resolve() for item in others.items() for file in record_files(*item)}
            files = without_held_out(key, path, files, held_out)
        rows = [row for file in files for row in self._rows_of_file(key, file, columns)]
        if not rows:
            raise ValueError(f"{key}: {path} has no rows. Add some.")
        return rows

    def _rows_of_file(self, key: str, path: Path, columns: dict[str, str | int]) -> list[_Row]:
        rows = read_table(Columns(key, path, columns), self.encoding, self.separator, self.quoted)
        unit = "row" if has_no_lines(key, path, self.encoding) else "line"
        complete = [(f"{path}, {unit} {line}", values) for line, values in rows if all(values)]
        if broken := [row for row in rows if not all(row[1])]:
            lines = abbreviate([line for line, _ in broken])
            if not self.skip_broken or not complete:
                line, values = broken[0]
                missing = "label" if values[0] else "text"
                others = f" ({len(broken)} rows are incomplete: {unit}s {lines})" if len(broken) > 1 else ""
                raise ValueError(
                    f"{key}: {path}, {unit} {line}, has no {missing}{others}. "
                    "Fill it in, or set data.skip_broken=true to leave such rows out."
                )
            log.warning(
                f"{key}: skipped {len(broken)} row(s) of {path} without a text or a label: {unit} {lines}."
            )
        return complete

    def _tokens(self, key: str, path: Path, rows: list[_Row]) -> list[np.ndarray]:
        tokens, truncated = [], 0
        for start in range(0, len(rows), _ROWS_PER_CALL):
            texts = [values[0] for _, values in rows[start : start + _ROWS_PER_CALL]]
            for text, own in zip(texts, self.vocabulary.rows(texts, self.context + 1), strict=True):
                if len(own) > self.context:
                    own = self.vocabulary.rows([text], self.context)[0]
                    truncated += 1
                # A tokenizer can drop every character of a text, and a model needs one token at least.
                tokens.append(np.array(own or [self.vocabulary.pad], self.vocabulary.dtype))
        if truncated:
            log.warning(
                f"{key}: {truncated} of the {len(rows)} texts in {path} are truncated to {self.context} "
                "tokens. data.context sets the length."
            )
        return tokens

    def _key_and_path(self, part: str) -> tuple[str, Path]:
        # A glob or a data set's name need not exist as a path.
        return KEYS[part], self.paths[part]

    def read(self, key: str, path: Path) -> Samples:
        rows = self._rows(key, path, self.columns)
        tokens, labels = self._tokens(key, path, rows), [values[1] for _, values in rows]
        if (
            isinstance(self.columns["data.label_column"], int)
            and labels.count(labels[0]) == 1
            and self.labels is None
        ):
            raise ValueError(
                f"{key}: {rows[0][0]}, looks like a header: no other row has the label "
                f"{labels[0]!r}. Give data.text_column and data.label_column as names, or list data.labels."
            )
        digests = [content_digest(row) for row in tokens]
        return Samples(key, tokens, labels, digests, lambda index: rows[index][0])

    def dataset(self, inputs: Any, indices: Sequence[int], targets: Sequence[int], training: bool) -> Dataset:
        return Sequences(inputs, indices, targets)

    def predict_files(self, path: Path) -> tuple[list[str], DataLoader]:
        """Returns the texts of a table, or the lines of a plain text file, and a loader of them."""
        rows = self._rows(PREDICT_KEY, path, {"data.text_column": self.columns["data.text_column"]})
        dataset = Sequences(self._tokens(PREDICT_KEY, path, rows), range(len(rows)), [IGNORED] * len(rows))
        return [values[0] for _, values in rows], self.loader(dataset)

    def state_dict(self) -> dict[str, Any]:
        return {**super().state_dict(), **self.vocabulary.state()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.vocabulary.check(state_dict)
        super().load_state_dict(state_dict)
