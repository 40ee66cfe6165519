"""Texts with a label, several labels or a score each, from CSV, TSV, JSON or Parquet files."""

import json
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
from .files import PREDICT_KEY
from .labelled import NUMBERS_AS_TEXT, Labelled
from .labels import Samples, content_digest
from .labels.scores import DecimalMark, describe_scores, shown_decimal_mark, to_scores, warn_of_scores
from .labels.sets import LabelSets, flag_of, warn_of_label_sets
from .splits import KEYS, Fraction
from .tables import PlacedRow, RowReader
from .vocabulary import Tokenized, load_vocabulary

log = logging.getLogger(__name__)

_ROWS_PER_CALL = 1024


class Sequences(Dataset):
    """A dataset of ``(token ids, target)`` pairs: the ``rows`` at ``indices``, and their ``targets``."""

    def __init__(self, rows: list[np.ndarray], indices: Sequence[int], targets: Any) -> None:
        self.rows, self.targets = [rows[index] for index in indices], np.asarray(targets)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[np.ndarray, Any]:
        return self.rows[index], self.targets[index].tolist()


def padded(samples: list[tuple[np.ndarray, Any]], pad: int) -> tuple[dict[str, Tensor], Tensor]:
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
        label_column: The label column's name or position. Under ``multi_label`` it may be a list of columns,
            each of which says whether the label of its name applies.
        tokenizer: A Hugging Face name or folder. None uses the bytes of UTF-8 as tokens.
        context: The maximum sequence length. Longer texts are truncated, with a warning.
        encoding: The encoding of a file that is not Unicode.
        separator: The character between fields. None finds it.
        quoted: Whether double quotes enclose fields. None is yes, unless a TSV file is then invalid.
        skip_broken: Whether to skip rows that have no text or no label, with a warning.
        multi_label: Whether a text has any number of labels. The targets are then multi-hot rows.
        label_separator: What stands between a cell's labels. None finds it.
        regression: Whether the labels are numbers to predict. ``task=regression`` sets this.
        decimal: The decimal mark of the scores under ``task=regression``, "point" or "comma". None finds it
            in each file. A file that does not show it has that of the training data.

    The other arguments are described in ``Splits`` and ``Labelled``.
    """

    @validate_call(config=NUMBERS_AS_TEXT)
    def __init__(
        self,
        path: Path,
        text_column: PositiveInt | str = "text",
        label_column: PositiveInt | str | list[str] = "label",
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
        multi_label: bool = False,
        label_separator: str | None = None,
        regression: bool = False,
        decimal: DecimalMark | None = None,
    ) -> None:
        paths, fractions = (path, val_path, test_path), (val_fraction, test_fraction)
        super().__init__(paths, fractions, batch_size, num_workers, labels, split_seed, case_sensitive)
        if regression and (multi_label or labels is not None):
            key = "data.multi_label" if multi_label else "data.labels"
            raise ValueError(f"{key} is for classes, and regression has none. Remove it.")
        self.regression, self.multi_label = regression, multi_label
        self.context, self.decimal, self.label_separator = context, decimal, label_separator
        self._training_decimal: str | None = None
        self.flag_columns = label_column if isinstance(label_column, list) else []
        label_columns = self._label_columns(label_column)
        if str(text_column).casefold() in (str(column).casefold() for column in label_columns.values()):
            raise ValueError(f"data.label_column: {text_column} is data.text_column too. Name another.")
        self.columns = {"data.text_column": text_column, **label_columns}
        list_keys = label_columns.keys() if multi_label else ()
        self.reader = RowReader(self.paths, encoding, separator, quoted, skip_broken, tuple(list_keys))
        self.vocabulary = load_vocabulary(tokenizer)
        self.collate = partial(padded, pad=self.vocabulary.pad)

    def _label_columns(self, label_column: int | str | list[str]) -> dict[str, int | str]:
        """The columns by config key. A column for each label also gives the labels their names."""
        if not isinstance(label_column, list):
            return {"data.label_column": label_column}
        if not self.multi_label or len(label_column) != len({*label_column}) or len(label_column) < 2:
            raise ValueError(
                "data.label_column: a list needs task.multi_label=true, and two or more different columns."
            )
        self.labels = self.labels or list(label_column)
        positions = {column.casefold(): index for index, column in enumerate(label_column)}
        for index, label in enumerate(self.labels[: len(label_column)]):
            if label != label_column[index] and positions.get(label.casefold(), index) != index:
                raise ValueError(
                    f"data.labels: it names the columns in order, so the column {label_column[index]} would "
                    f"be called {label}. Put data.label_column in the same order, or remove data.labels."
                )
        return {f"data.label_column[{index}]": column for index, column in enumerate(label_column)}

    def _flags(self, key: str, row: PlacedRow) -> str:
        """A row's label columns as one multi-hot vector, in JSON."""
        place, (_, *cells) = row
        flags = [flag_of(cell) for cell in cells]
        if None in flags:
            at = flags.index(None)
            raise ValueError(
                f"{key}: {place}, has {cells[at][:40]!r} for {self.flag_columns[at]}. Write 1 or 0."
            )
        return json.dumps(flags)

    def _tokens(self, key: str, path: Path, rows: list[PlacedRow]) -> list[np.ndarray]:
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
        rows = self.reader.read(key, path, self.columns)
        tokens = self._tokens(key, path, rows)
        labels = [self._flags(key, row) if self.flag_columns else row[1][1] for row in rows]
        if (
            isinstance(self.columns.get("data.label_column"), int)
            and not (self.regression or self.multi_label)
            and labels.count(labels[0]) == 1
            and self.labels is None
        ):
            raise ValueError(
                f"{key}: {rows[0][0]}, looks like a header: no other row has the label "
                f"{labels[0]!r}. Give data.text_column and data.label_column as names, or list data.labels."
            )
        digests = [content_digest(row) for row in tokens]
        return Samples(key, tokens, labels, digests, lambda index: rows[index][0])

    def find_labels(self, samples: Samples) -> list[str]:
        if self.regression:
            return ["score"]
        if self.multi_label:
            return LabelSets(samples, self.label_separator, None).find_names(self.case_sensitive)
        names = super().find_labels(samples)
        warn_of_scores(samples.key, names)
        warn_of_label_sets(samples.key, names)
        return names

    def targets(self, samples: Samples) -> list[Any]:
        if self.regression:
            if samples.key == KEYS["train"]:
                self._training_decimal = shown_decimal_mark(samples)
            return to_scores(samples, self.decimal, self._training_decimal)
        if self.multi_label:
            sets = LabelSets(samples, self.label_separator, self.labels)
            return sets.targets(self.labels or (), self.case_sensitive)
        return super().targets(samples)

    def describe(self, targets: list[Any]) -> str:
        if self.regression:
            return describe_scores(KEYS["train"], targets)
        if self.multi_label:
            mean, none = np.mean([len(own) for own in targets]), targets.count([])
            return f"{super().describe(targets)} A text has {mean:.2f} on average, and {none:,} have none."
        return super().describe(targets)

    def dataset(self, inputs: Any, indices: Sequence[int], targets: Sequence[Any], training: bool) -> Dataset:
        if not self.multi_label:
            return Sequences(inputs, indices, targets)
        multi_hot = np.zeros((len(targets), len(self.labels or ())), np.float32)
        for row, own in zip(multi_hot, targets, strict=True):
            row[own] = 1
        return Sequences(inputs, indices, multi_hot)

    def predict_files(self, path: Path) -> tuple[list[str], DataLoader]:
        """Returns the texts of a table, or the lines of a plain text file, and a loader of them."""
        rows = self.reader.read(PREDICT_KEY, path, {"data.text_column": self.columns["data.text_column"]})
        dataset = Sequences(self._tokens(PREDICT_KEY, path, rows), range(len(rows)), [IGNORED] * len(rows))
        return [values[0] for _, values in rows], self.loader(dataset)

    def state_dict(self) -> dict[str, Any]:
        # An evaluation on val_path or test_path does not read the training data.
        decimal = {"decimal": self._training_decimal} if self._training_decimal else {}
        return {**super().state_dict(), **self.vocabulary.state(), **decimal}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.vocabulary.check(state_dict)
        super().load_state_dict(state_dict)
        self._training_decimal = self._training_decimal or state_dict.get("decimal")
