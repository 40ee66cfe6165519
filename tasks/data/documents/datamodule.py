"""A datamodule for pretraining: documents from any number of shards and sources, in fixed-length windows."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ConfigDict, NonNegativeInt, PositiveInt, validate_call
from torch.utils.data import ConcatDataset, DataLoader

from ..cache import digest
from ..corpus import Corpus
from ..records import TextOptions, without_held_out
from ..splits import KEYS, Fraction, Splits
from ..text import Windows
from ..vocabulary import Tokenized, load_vocabulary
from .mixture import Mixture, windows_per_epoch
from .parallel_tokenizer import end_token
from .reader import DocumentReader
from .sources import (
    Source,
    check_weights,
    default_name,
    document_files,
    source_names,
    start_of_document,
)

log = logging.getLogger(__name__)


class SourceWindows(Windows):
    """The windows of one split of one source. ``LanguageModel`` logs a loss under its ``source_name``."""

    def __init__(self, source_name: str, corpus: Corpus, start: int, stop: int, context: int) -> None:
        super().__init__(corpus, start, stop, context)
        self.source_name = source_name
        self.tokens = stop - start - 1


class Documents(Tokenized, Splits):
    """A datamodule of documents. A batch is ``(inputs, targets)``, each of shape (batch, context).

    A document is a row of a JSON Lines, JSON, CSV or Parquet file, or a whole text file. Each source's
    documents lie end to end, with an end token after each. Its last ones are held out, and every source has
    a validation loader of its own.

    Args:
        path: A file, a folder, a glob, or a Hugging Face data set as ``owner/name[:config][@split]``.
        sources: A list of sources, in place of ``path``. Each has a ``path``, and may have a ``weight`` (its
            share of the tokens), a ``name``, and its own ``text_column`` and ``val_path``.
        text_column: The column that holds the text.
        tokenizer: A Hugging Face name or folder. None uses the bytes of UTF-8 as tokens.
        context: The sequence length.
        max_held_out_tokens: Limits what a fraction holds out of each source, before it is extended to the
            start of a document.
        encoding: The encoding of files that are not Unicode.
        separator: The character between a CSV file's fields. None finds it in the header.
        quoted: Whether double quotes enclose a CSV file's fields.
        skip_broken: Whether to skip rows that cannot be read, with a warning.
        cache_dir: Where the tokens are cached. None is ``chain-trainer`` in the user's cache folder.

    The other arguments are described in ``Splits``.
    """

    @validate_call(config=ConfigDict(coerce_numbers_to_str=True))
    def __init__(
        self,
        path: Path | None = None,
        sources: list[Source] | None = None,
        text_column: str = "text",
        tokenizer: str | None = None,
        context: PositiveInt = 64,
        batch_size: PositiveInt = 12,
        val_fraction: Fraction = 0.01,
        test_fraction: Fraction = 0.0,
        max_held_out_tokens: PositiveInt | None = None,
        val_path: Path | None = None,
        test_path: Path | None = None,
        encoding: str | None = None,
        separator: str | None = None,
        quoted: bool = True,
        skip_broken: bool = False,
        cache_dir: Path | None = None,
        num_workers: NonNegativeInt | None = None,
    ) -> None:
        super().__init__((path, val_path, test_path), (val_fraction, test_fraction), batch_size, num_workers)
        if path is not None and sources:
            raise ValueError("data.path and data.sources both name the training data. Keep one.")
        if path is None and not sources:
            raise ValueError(
                "data.path is missing. Name a file, a folder or a glob, or list several in data.sources."
            )
        self.sources = sources or [Source.model_validate({"path": path})]
        check_weights(self.sources)
        self.names = source_names(self.sources)
        self.context, self.max_held_out_tokens = context, max_held_out_tokens
        self.vocabulary = load_vocabulary(tokenizer)
        self.eos_token_id = end_token(self.vocabulary)
        self.stop_token_ids = (self.eos_token_id,)
        options = TextOptions(encoding, separator, quoted)
        self._reader = DocumentReader(self.vocabulary, text_column, options, skip_broken, cache_dir)
        self._windows_per_epoch: list[int] = []

    def setup(self, stage: str) -> None:
        if (wanted := self.part_to_read(stage)) is None:
            return
        parts: dict[str, list[SourceWindows]] = {part: [] for part in KEYS}
        held_out: set[Path] = set()
        has_own_val = wanted == "val" and any(source.val_path for source in self.sources)
        # Evaluating on a split that has its own path needs no training data.
        needs_sources = wanted == "train" or wanted not in self.paths or has_own_val
        for part, path in self.paths.items():
            if part != "train" and (part == wanted or needs_sources):
                name = default_name(path)
                name = f"{name}_{part}" if name in self.names else name
                parts[part].append(self._read_whole(KEYS[part], path, name, self._reader, held_out))
        if needs_sources:
            self._read_sources(parts, held_out)
        self.parts |= {part: windows for part, windows in parts.items() if windows}

    def _read_whole(
        self, key: str, path: Path, name: str, reader: DocumentReader, held_out: set[Path]
    ) -> SourceWindows:
        """Returns the windows of a held-out path, and adds its files to ``held_out``."""
        files = document_files(key, path)
        held_out.update(file.resolve() for file in files)
        corpus, _ = reader.read(key, str(path), files, (path.resolve(), files[0].resolve()))
        return SourceWindows(name, corpus, 0, corpus.length, self.context)

    def _read_sources(self, parts: dict[str, list[SourceWindows]], held_out: set[Path]) -> None:
        readers = [
            replace(self._reader, text_column=source.text_column or self._reader.text_column)
            for source in self.sources
        ]
        entries = list(enumerate(zip(self.sources, self.names, readers, strict=True)))
        for number, (source, name, reader) in entries:
            if source.val_path is not None:
                key = f"data.sources.{number}.val_path"
                parts["val"].append(self._read_whole(key, source.val_path, name, reader, held_out))
        documents = []
        for number, (source, name, reader) in entries:
            key = "data.path" if "train" in self.paths else f"data.sources.{number}.path"
            files = without_held_out(key, source.path, document_files(key, source.path), held_out)
            corpus, count = reader.read(
                key, str(source.path), files, (source.path.resolve(), sorted(held_out))
            )
            documents.append(count)
            for part, (start, stop) in self._split(key, corpus, source).items():
                parts[part].append(SourceWindows(name, corpus, start, stop, self.context))
        train = parts["train"]
        shares = [
            own.tokens if each.weight is None else each.weight
            for each, own in zip(self.sources, train, strict=True)
        ]
        self._windows_per_epoch = windows_per_epoch(
            list(map(len, train)), [own.tokens for own in train], shares
        )
        for own, count, share, windows in zip(train, documents, shares, self._windows_per_epoch, strict=True):
            mix = (
                f", {share / sum(shares):.1%} of the mixture, read {windows / len(own):.3g} time(s) an epoch"
            )
            log.info(
                f"Source {own.source_name}: {count:,} documents, {own.corpus.length:,} tokens, "
                f"{own.corpus.length - own.stop:,} held out{mix if len(train) > 1 else ''}."
            )

    def _split(self, key: str, corpus: Corpus, source: Source) -> dict[str, tuple[int, int]]:
        """Returns the range of each split's tokens."""
        ranges, stop = {}, corpus.length
        for part in ("test", "val"):
            has_path = part in self.paths or (part == "val" and source.val_path is not None)
            if self.fractions[part] and not has_path:
                size = min(round(corpus.length * self.fractions[part]), self.max_held_out_tokens or stop)
                start = start_of_document(corpus, stop - max(2, size), self.eos_token_id)
                ranges[part], stop = (start, stop), start
        if stop < 2:
            raise ValueError(
                f"{key}: {corpus.name} has {corpus.length} tokens, too few to hold some out and to train. "
                "Use more text, or set data.val_fraction=0."
            )
        return {**ranges, "train": (0, stop)}

    def train_dataloader(self) -> DataLoader:
        sources = self.parts["train"]
        sampler = Mixture([len(source) for source in sources], self._windows_per_epoch)
        return self.loader(ConcatDataset(sources), sampler=sampler)

    def val_dataloader(self) -> list[DataLoader]:
        return [self.loader(source) for source in self.parts.get("val", ())]

    def test_dataloader(self) -> list[DataLoader]:
        return [self.loader(source) for source in self.parts.get("test", ())]

    def tokens_per_batch(self) -> float:
        """Returns the input tokens in a full training batch of one replica."""
        assert self.batch_size is not None
        return self.batch_size * self.context

    def tokens_per_epoch(self) -> int:
        """Returns the input tokens in one epoch of the mixture."""
        counts = zip(self.parts["train"], self._windows_per_epoch, strict=True)
        return sum(source.tokens * windows // len(source) for source, windows in counts)

    def fingerprint(self) -> str:
        """Returns a hash of the training tokens and their shares, so that a resume notices changed data."""
        sources = [(source.corpus.digest, source.stop) for source in self.parts["train"]]
        return digest(sources, self._windows_per_epoch, self.context)

    def state_dict(self) -> dict[str, Any]:
        return self.vocabulary.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.vocabulary.check(state_dict)
