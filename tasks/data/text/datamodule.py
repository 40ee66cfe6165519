"""A datamodule that cuts text into fixed-length sequences for language modelling."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt, validate_call
from torch import Tensor
from torch.utils.data import Dataset

from ...batches import IGNORED
from ..cache import digest
from ..corpus import Corpus, python_manual, read_corpus, text_files
from ..decoding import check_encoding
from ..splits import KEYS, Fraction, Splits
from ..vocabulary import Tokenized, load_vocabulary
from .record_warning import check_not_records


class Windows(Dataset):
    """A dataset of ``(inputs, targets)`` pairs, where the targets are the inputs shifted by one token.

    The windows do not overlap and the last is padded, so every token but the first is a target exactly once.

    Args:
        corpus: The tokens.
        start: The index of the first token to use.
        stop: The index after the last.
        context: The length of a window.
    """

    def __init__(self, corpus: Corpus, start: int, stop: int, context: int) -> None:
        self.corpus, self.start, self.stop, self.context = corpus, start, stop, context

    def __len__(self) -> int:
        return len(range(self.start, self.stop - 1, self.context))

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = self.start + range(len(self))[index] * self.context
        tokens = self.corpus.read(start, min(self.stop, start + self.context + 1))
        inputs, targets = np.zeros(self.context, np.int64), np.full(self.context, IGNORED, np.int64)
        inputs[: len(tokens) - 1], targets[: len(tokens) - 1] = tokens[:-1], tokens[1:]
        return torch.from_numpy(inputs), torch.from_numpy(targets)


class Text(Tokenized, Splits):
    """A datamodule of running text. A batch is ``(inputs, targets)``, each of shape (batch, context).

    Fractions are held out from the end of the text, because windows that were chosen at random would have
    their neighbours in the training data.

    Args:
        path: A text file, or a folder of them. None is the manual that ships with Python.
        context: The sequence length.
        tokenizer: A Hugging Face name or folder. None uses the bytes of UTF-8 as tokens.
        pattern: A glob that chooses among a folder's files.
        encoding: The encoding of files that are not Unicode.
        cache_dir: Where the tokens are cached. None is ``chain-trainer`` in the user's cache folder.
        val_fraction: The share of the training data to hold out for validation. 0 holds out none.
        test_fraction: The share to hold out for ``command=eval``.
        val_path: Validation data, in place of ``val_fraction``.
        test_path: Test data, in place of ``test_fraction``.

    The other arguments are described in ``Splits``.
    """

    @validate_call
    def __init__(
        self,
        path: Path | None = None,
        context: PositiveInt = 64,
        batch_size: PositiveInt = 12,
        val_fraction: Fraction = 0.1,
        num_workers: NonNegativeInt | None = None,
        tokenizer: str | None = None,
        val_path: Path | None = None,
        test_path: Path | None = None,
        test_fraction: Fraction = 0.0,
        pattern: str = "*",
        encoding: str | None = None,
        cache_dir: Path | None = None,
    ) -> None:
        super().__init__((path, val_path, test_path), (val_fraction, test_fraction), batch_size, num_workers)
        self.context, self.pattern, self.cache_dir = context, pattern or "*", cache_dir
        self.encoding = check_encoding(encoding)
        self.vocabulary = load_vocabulary(tokenizer)

    def setup(self, stage: str) -> None:
        if (wanted := self.part_to_read(stage)) is None:
            return
        # Evaluating on a split that has its own path needs no training data.
        only_wanted = wanted != "train" and wanted in self.paths
        files = {
            part: text_files(KEYS[part], path, self.pattern)
            for part, path in self.paths.items()
            if part == wanted or not only_wanted
        }
        parts = {}
        for part in files.keys() - {"train"}:
            corpus = self._read(part, files[part])
            parts[part] = self._windows(corpus, 0, corpus.length, KEYS[part], "Use more text.")
        if not only_wanted:
            parts |= self._split(self._training_corpus(files))
        self.parts |= parts

    def _read(self, part: str, files: list[Path]) -> Corpus:
        check_not_records(KEYS[part], files, self.encoding)
        return read_corpus(
            KEYS[part], self.paths[part], files, self.vocabulary, self.encoding, self.cache_dir
        )

    def _training_corpus(self, files: dict[str, list[Path]]) -> Corpus:
        if "train" not in files:
            return python_manual(self.vocabulary)
        return self._read("train", self.training_files(files))

    def _split(self, corpus: Corpus) -> dict[str, Windows]:
        parts, stop = {}, corpus.length
        for part in ("test", "val"):
            if self.fractions[part] and part not in self.paths:
                start = stop - round(corpus.length * self.fractions[part])
                fix = f"Use more text, or change data.{part}_fraction."
                parts[part] = self._windows(corpus, start, stop, "data.path", fix)
                stop = start
        if stop <= self.context:
            raise ValueError(
                f"data.path: {corpus.name} leaves {max(stop, 0)} tokens to train on, too few for a window of "
                f"{self.context + 1}. Use more text, or lower data.context or data.val_fraction."
            )
        return {**parts, "train": Windows(corpus, 0, stop, self.context)}

    def _windows(self, corpus: Corpus, start: int, stop: int, key: str, fix: str) -> Windows:
        if stop - start < 2:
            raise ValueError(f"{key}: {corpus.name} has {corpus.length} tokens, too few to hold out. {fix}")
        return Windows(corpus, start, stop, self.context)

    def tokens_per_batch(self) -> float:
        """Returns the number of input tokens in a full training batch of one replica."""
        return (self.batch_size or 1) * self.context

    def tokens_per_epoch(self) -> int:
        """Returns the number of input tokens in one pass over the training data."""
        return self.parts["train"].stop - 1

    def fingerprint(self) -> str:
        """Returns a hash of the training tokens, so that a resume notices changed data."""
        train = self.parts["train"]
        return digest(train.corpus.digest, train.stop, self.context)

    def state_dict(self) -> dict[str, Any]:
        return self.vocabulary.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.vocabulary.check(state_dict)
