"""Pairs of a source text and a target text, for encoder-decoders."""

import logging
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from pydantic import NonNegativeInt, PositiveInt, validate_call
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..batches import IGNORED
from .cache import digest
from .files import PREDICT_KEY, abbreviate
from .labelled import NUMBERS_AS_TEXT
from .labels import content_digest, split
from .splits import KEYS, Fraction, Splits
from .tables import RowReader
from .vocabulary import Pretrained, Tokenized, names_bytes

log = logging.getLogger(__name__)

_ROWS_PER_CALL = 1024
_LIMIT_KEYS = {"source": "data.context", "target": "data.target_context"}


class Pair(NamedTuple):
    """The token ids of a source and of its target."""

    source: np.ndarray
    target: np.ndarray


def collate(pairs: list[Pair], pad: int) -> dict[str, Tensor]:
    """Returns ``input_ids``, ``attention_mask`` and ``labels``, each padded on the right."""
    sources = [torch.from_numpy(pair.source).long() for pair in pairs]
    targets = [torch.from_numpy(pair.target).long() for pair in pairs]
    return {
        "input_ids": pad_sequence(sources, batch_first=True, padding_value=pad),
        "attention_mask": pad_sequence([torch.ones_like(source) for source in sources], batch_first=True),
        "labels": pad_sequence(targets, batch_first=True, padding_value=IGNORED),
    }


class Pairs(Tokenized, Splits):
    """A datamodule for ``task=seq2seq``. A batch has ``input_ids``, ``attention_mask`` and ``labels``.

    Args:
        path: A CSV, TSV, JSON Lines, JSON or Parquet file, a folder or a glob of them, or a Hugging Face data
            set as ``owner/name[:config][@split]``. It is held in memory.
        tokenizer: A Hugging Face name or folder.
        source_column: The source column's name, or its position from 1 in a table without a header.
        target_column: The target column's name or position.
        prefix: Goes before each source, also in prediction.
        context: The most tokens that a source may have.
        target_context: The most tokens that a target may have.
        too_long: Whether to "refuse" texts that are too long, "cut" their ends off, or "skip" their rows.
        split_seed: Chooses the held-out pairs. Pairs with the same source stay in one split.
        source_language: The sources' language, for a tokenizer that marks it with a token, as NLLB's does
            with ``eng_Latn``. None is the one that the tokenizer was saved with.
        target_language: The targets' language, such as ``deu_Latn``.
        skip_broken: Whether to skip rows that have no source or no target, with a warning.

    The other arguments are described in ``Splits`` and ``RowReader``.
    """

    @validate_call(config=NUMBERS_AS_TEXT)
    def __init__(
        self,
        path: Path,
        tokenizer: str | None,
        source_column: PositiveInt | str = "source",
        target_column: PositiveInt | str = "target",
        prefix: str = "",
        context: PositiveInt = 512,
        target_context: PositiveInt = 128,
        too_long: Literal["refuse", "cut", "skip"] = "refuse",
        batch_size: PositiveInt = 8,
        val_fraction: Fraction = 0.1,
        test_fraction: Fraction = 0.0,
        val_path: Path | None = None,
        test_path: Path | None = None,
        split_seed: int = 0,
        encoding: str | None = None,
        separator: str | None = None,
        quoted: bool | None = None,
        skip_broken: bool = False,
        num_workers: NonNegativeInt | None = None,
        source_language: str | None = None,
        target_language: str | None = None,
    ) -> None:
        super().__init__((path, val_path, test_path), (val_fraction, test_fraction), batch_size, num_workers)
        if tokenizer is None or names_bytes(tokenizer):
            raise ValueError(
                "data.tokenizer: data=pairs needs a Hugging Face tokenizer. Set task=seq2seq, "
                "model=hf_seq2seq and model.name_or_path, which it follows."
            )
        if str(source_column).casefold() == str(target_column).casefold():
            raise ValueError(f"data.target_column: {target_column} is data.source_column too. Name another.")
        self.columns = {"data.source_column": source_column, "data.target_column": target_column}
        self.reader = RowReader(self.paths, encoding, separator, quoted, skip_broken)
        self.prefix, self.too_long, self.split_seed = prefix, too_long, split_seed
        self.context, self.longest = context, max(context, target_context)
        self.limits = {"source": context, "target": target_context}
        self.vocabulary = Pretrained(tokenizer)
        self._set_languages(source_language, target_language)
        self.collate = partial(collate, pad=self.vocabulary.pad)
        self._fingerprint = ""

    def _set_languages(self, source: str | None, target: str | None) -> None:
        tokenizer, name = self.tokenizer, self.vocabulary.name
        marks_languages = self._marks_languages = hasattr(tokenizer, "set_tgt_lang_special_tokens")
        for key, attribute, code in (
            ("data.source_language", "src_lang", source),
            ("data.target_language", "tgt_lang", target),
        ):
            if code is None:
                continue
            if not marks_languages:
                raise ValueError(f"{key}: {name} has no tokens for languages. Remove it, or use data.prefix.")
            # M2M100 spells a language's token as __en__.
            if code not in tokenizer.all_special_tokens and f"__{code}__" not in tokenizer.get_vocab():
                raise ValueError(f"{key}: {name} has no language {code}. Its model card lists the codes.")
            setattr(tokenizer, attribute, code)
        # The tokenizer would mark the targets as being in the sources' language.
        if marks_languages and tokenizer.tgt_lang is None:
            raise ValueError(
                f"data.target_language: {name} marks each text with its language. Set data.source_language "
                "and data.target_language to codes from its model card."
            )

    def setup(self, stage: str) -> None:
        if (wanted := self.part_to_read(stage)) is None:
            return
        # Evaluating on a split that has its own path needs no training data.
        if wanted != "train" and wanted in self.paths:
            self.parts[wanted] = self._read(wanted)
            return
        parts = {part: self._read(part) for part in self.paths}
        train = parts.pop("train")
        sources = [content_digest(pair.source) for pair in train]
        known = set(sources)
        for part, pairs in parts.items():
            if shared := sum(content_digest(pair.source) in known for pair in pairs):
                log.warning(
                    f"{KEYS[part]}: {shared} of the {len(pairs)} {part} sources are in the training data "
                    "too, which inflates the metrics."
                )
        fractions = {part: share for part, share in self.fractions.items() if share and part not in parts}
        for part, indices in split(sources, [0] * len(train), fractions, self.split_seed).items():
            if not indices:
                raise ValueError(
                    f"data.{part}_fraction: {fractions[part]} of the {len(known)} different source(s) in "
                    f"{self.paths['train']} leaves none to hold out. Raise the fraction, or set it to 0."
                )
            parts[part] = [train[index] for index in indices]
        self.parts |= parts
        self._fingerprint = digest(
            content_digest(b"".join(content_digest(text) for pair in parts["train"] for text in pair)).hex()
        )
        log.info(f"Pairs: {', '.join(f'{len(parts[part]):,} {part}' for part in KEYS if part in parts)}.")

    def _read(self, part: str) -> list[Pair]:
        key = KEYS[part]
        rows = self.reader.read(key, self.paths[part], self.columns)
        sources, targets = (
            self._tokens(key, side, [(place, values[index]) for place, values in rows], self.too_long)
            for index, side in enumerate(_LIMIT_KEYS)
        )
        pairs = [
            Pair(source, target)
            for source, target in zip(sources, targets, strict=True)
            if len(source) <= self.limits["source"] and len(target) <= self.limits["target"]
        ]
        if not pairs:
            raise ValueError(f"{key}: every pair in {self.paths[part]} is too long. Raise the limits above.")
        if part == "train" and (stop := self.stop_token_ids) and stop[0] not in pairs[0].target:
            log.warning(
                f"data.tokenizer: {self.vocabulary.name} adds no end token to a target, so the model will "
                "not learn where to stop. Use a tokenizer that adds one, or end each target with "
                f"{self.tokenizer.decode(list(stop))}."
            )
        return pairs

    def _encode(self, side: str, texts: list[str], **options: Any) -> list[list[int]]:
        # Translation models tokenize targets differently, for example with another language's token.
        given = (
            {"text": [self.prefix + text for text in texts]} if side == "source" else {"text_target": texts}
        )
        return self.tokenizer(**given, return_attention_mask=False, verbose=False, **options)["input_ids"]

    def _tokens(self, key: str, side: str, texts: list[tuple[str, str]], too_long: str) -> list[np.ndarray]:
        """The token ids of each of ``texts``, which come with their places. It reports what is lost."""
        limit, unknown_token = self.limits[side], self.tokenizer.unk_token_id
        # Some tokenizers use their end-of-text token for this, and never need it.
        can_be_unknown = unknown_token != self.tokenizer.eos_token_id
        tokens, long, unknown, longest = [], [], [], 0
        for start in range(0, len(texts), _ROWS_PER_CALL):
            group = texts[start : start + _ROWS_PER_CALL]
            for (place, text), own in zip(
                group, self._encode(side, [text for _, text in group]), strict=True
            ):
                longest = max(longest, len(own))
                if len(own) > limit:
                    long.append(f"{place} ({len(own)} tokens)")
                    if too_long == "cut":
                        [own] = self._encode(side, [text], truncation=True, max_length=limit)
                if can_be_unknown and unknown_token in own:
                    unknown.append(place)
                tokens.append(np.array(own or [self.vocabulary.pad], np.int32))
        if long:
            problem = f"{key}: {len(long)} {side}(s) are longer than {_LIMIT_KEYS[side]}={limit}"
            if too_long == "refuse":
                raise ValueError(
                    f"{problem}: {abbreviate(long, 3)}. Raise it to {longest}, or set data.too_long=cut or "
                    "data.too_long=skip."
                )
            log.warning(
                f"{problem}, and are {'cut' if too_long == 'cut' else 'skipped'}: {abbreviate(long, 3)}."
            )
        if unknown:
            log.warning(
                f"{key}: {len(unknown)} {side}(s) have characters that {self.vocabulary.name} lacks, and "
                f"that become {self.tokenizer.unk_token}: {abbreviate(unknown, 3)}."
            )
        return tokens

    def fingerprint(self) -> str:
        """Returns a hash of the training pairs, so that a resume notices changed data."""
        return self._fingerprint

    def state_dict(self) -> dict[str, Any]:
        return {**self.vocabulary.state(), "prefix": self.prefix}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.vocabulary.check(state_dict)

    # Prediction

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """The token that ends a target."""
        end = self.tokenizer.eos_token_id
        end = self.tokenizer.sep_token_id if end is None else end
        return () if end is None else (end,)

    @property
    def empty_target(self) -> list[int]:
        """The tokens that mark every target with its language, and its end token. Empty without languages."""
        return self._encode("target", [""])[0] if self._marks_languages else []

    def decode(self, tokens: Any) -> str:
        return self.tokenizer.decode(list(tokens), skip_special_tokens=True)

    def encode_prompt(self, text: str) -> list[int]:
        """Returns the tokens of ``text`` as a source."""
        return self._prompts("predict.prompt", [("the prompt", text)])[0]

    def prompts_in(self, path: Path) -> Iterator[tuple[str, list[int]]]:
        """Yields the text and the tokens of each source in a table, or of each line of a plain text file."""
        rows = self.reader.read(PREDICT_KEY, path, {"data.source_column": self.columns["data.source_column"]})
        texts = [(place, text) for place, (text,) in rows]
        return zip((text for _, text in texts), self._prompts(PREDICT_KEY, texts), strict=True)

    def _prompts(self, key: str, texts: list[tuple[str, str]]) -> list[list[int]]:
        # Every input gets a prediction, so none is skipped.
        too_long = "refuse" if self.too_long == "refuse" else "cut"
        return [tokens.tolist() for tokens in self._tokens(key, "source", texts, too_long)]
