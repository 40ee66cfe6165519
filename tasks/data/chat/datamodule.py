"""The datamodule of ``data=chat``."""

import logging
from collections.abc import Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import NonNegativeInt, PositiveInt, validate_call

from ..cache import digest
from ..files import PREDICT_KEY
from ..records import TextOptions, read_records, record_files, without_held_out
from ..splits import KEYS, Fraction, Splits
from ..vocabulary import Tokenized
from .conversations import COLUMNS, BadConversation, Conversation, conversation_of
from .datasets import BUCKETS, Examples, TokenBatches, collate, entries_of, split_buckets, unpack
from .encoding import Encoded, Options, encode_files
from .tokenizer import ChatVocabulary

log = logging.getLogger(__name__)

_SHOWN_CHARACTERS = 600


class Chat(Tokenized, Splits):
    """A datamodule of conversations. A batch is a dict of ``input_ids``, ``attention_mask`` and ``labels``.

    Rows are padded on the right. The labels are not shifted, and are -100 where a token does not count.

    Args:
        path: A JSON Lines, JSON, CSV or Parquet file, a folder or glob of them, or a Hugging Face data set.
        tokenizer: A Hugging Face name or folder. None uses the bytes of UTF-8 as tokens.
        template: "chatml", a Jinja file or text, or the name or folder of a tokenizer that has a template.
            Its tokens and a padding token are added if they are missing. None is the tokenizer's own.
        context: The most tokens that an example may have.
        batch_size: The number of examples in each replica's batch.
        batch_tokens: If given, a batch has as many examples as fit in this many tokens instead.
        train_on: Whether the loss counts the "assistant" turns, or "all" tokens.
        too_long: Whether to "refuse" examples that are too long, "cut" their ends off, or "skip" them.
        packing: Whether the task lays a batch's examples end to end. "auto" does where the model allows it.
        skip_broken: Whether to leave out rows that cannot be used, with a warning, instead of refusing.
        split_seed: Chooses the held-out examples, and which examples share a batch under ``batch_tokens``.
        encoding: The encoding of files that are not Unicode.
        separator: The character between a CSV file's fields. None finds it.
        quoted: Whether double quotes enclose a CSV file's fields.
        cache_dir: Where the tokens are cached. None is ``chain-trainer`` in the user's cache folder.

    The other arguments are described in ``Splits``.
    """

    vocabulary: ChatVocabulary

    @validate_call
    def __init__(
        self,
        path: Path,
        tokenizer: str | None = None,
        template: str | None = None,
        context: PositiveInt = 1024,
        batch_size: PositiveInt | None = 8,
        batch_tokens: PositiveInt | None = None,
        train_on: Literal["assistant", "all"] = "assistant",
        too_long: Literal["refuse", "cut", "skip"] = "refuse",
        packing: bool | Literal["auto"] = "auto",
        skip_broken: bool = False,
        val_fraction: Fraction = 0.05,
        test_fraction: Fraction = 0.0,
        val_path: Path | None = None,
        test_path: Path | None = None,
        split_seed: NonNegativeInt = 0,
        encoding: str | None = None,
        separator: str | None = None,
        quoted: bool = True,
        cache_dir: Path | None = None,
        num_workers: NonNegativeInt | None = None,
    ) -> None:
        if batch_size is None and batch_tokens is None:
            raise ValueError("data.batch_size and data.batch_tokens are both null. Set one.")
        paths, fractions = (path, val_path, test_path), (val_fraction, test_fraction)
        # Under batch_tokens, an item of the dataset is a whole batch.
        super().__init__(paths, fractions, None if batch_tokens else batch_size, num_workers)
        self.context, self.batch_tokens, self.packing = context, batch_tokens, packing
        self.split_seed, self.cache_dir = split_seed, cache_dir
        limit = min(context, batch_tokens or context)
        limit_key = "data.context" if limit == context else "data.batch_tokens"
        text = TextOptions(encoding, separator, quoted)
        self.options = Options(limit, limit_key, train_on, too_long, skip_broken, text)
        self.vocabulary = ChatVocabulary(tokenizer, template)
        self.chat_tokens = self.vocabulary.chat_tokens
        self.collate = partial(collate, pad=self.vocabulary.pad)
        self._fingerprint = ""

    def setup(self, stage: str) -> None:
        if (wanted := self.part_to_read(stage)) is None:
            return
        # Evaluating on a split that has its own path needs no training data.
        own_path = wanted != "train" and wanted in self.paths
        files = {
            part: record_files(KEYS[part], self.paths[part])
            for part in ([wanted] if own_path else self.paths)
        }
        if not own_path:
            held_out = {file.resolve() for part in files.keys() - {"train"} for file in files[part]}
            files["train"] = without_held_out(KEYS["train"], self.paths["train"], files["train"], held_out)
        encoded = {
            part: encode_files(
                KEYS[part], self.paths[part], own, self.vocabulary, self.options, self.cache_dir
            )
            for part, own in files.items()
        }
        examples = {part: self._examples(encoded[part], range(BUCKETS)) for part in files.keys() - {"train"}}
        if not own_path:
            for part in examples:
                _warn_of_shared_rows(part, encoded[part], encoded["train"])
            examples |= self._split(encoded["train"])
            self._describe(examples)
        for part, own in examples.items():
            budget = self.batch_tokens
            self.parts[part] = TokenBatches(own, budget, self.split_seed, self.cache_dir) if budget else own

    def _examples(self, encoded: Encoded, buckets: range) -> Examples:
        return Examples(encoded, buckets, self.split_seed, self.cache_dir)

    def _split(self, encoded: Encoded) -> dict[str, Examples]:
        fractions = {
            part: share for part, share in self.fractions.items() if share and part not in self.paths
        }
        buckets = split_buckets(encoded, fractions, self.split_seed)
        self._fingerprint = digest(encoded.digest, buckets["train"], self.split_seed, self.batch_tokens)
        return {part: self._examples(encoded, own) for part, own in buckets.items()}

    def _describe(self, examples: dict[str, Examples]) -> None:
        sizes = ", ".join(f"{len(examples[part]):,} {part}" for part in KEYS if part in examples)
        log.info(f"Examples: {sizes}. The training examples have {examples['train'].tokens:,} tokens.")
        if added := self.tokenizer.convert_ids_to_tokens(list(self.chat_tokens.added)):
            log.info(f"data.template: added the tokens {' '.join(added)}, whose embeddings are trained.")
        if not self.vocabulary.template.writes_stop:
            log.warning(
                "data.template: the chat template ends an answer with no special token, so "
                f"{self.vocabulary.template.stops[0]} is added after each row's last answer."
            )
        tokens, counted = unpack(examples["train"][0])
        log.info(
            f"The loss counts {counted[1:].sum()} of the first example's {len(tokens)} tokens, those between "
            f"[[ and ]]:\n{self._marked(tokens, counted)}"
        )

    def _marked(self, tokens: np.ndarray, counted: np.ndarray) -> str:
        parts = []
        for counts, run in groupby(zip(tokens.tolist(), counted, strict=True), key=lambda pair: pair[1]):
            text = self.decode([token for token, _ in run])
            if len(text) > _SHOWN_CHARACTERS:
                text = f"{text[: _SHOWN_CHARACTERS // 2]} (...) {text[-_SHOWN_CHARACTERS // 2 :]}"
            parts.append(f"[[{text}]]" if counts else text)
        # Users' text must not move the terminal's cursor.
        return "".join(
            char if char.isprintable() or char in "\n\t" else repr(char)[1:-1] for char in "".join(parts)
        )

    def tokens_per_batch(self) -> float:
        """Returns the mean number of tokens in a full training batch of one replica, without padding."""
        return self.tokens_per_epoch() / len(self.parts["train"]) * (self.batch_size or 1)

    def tokens_per_epoch(self) -> int:
        """Returns the number of tokens in the training examples."""
        return self.parts["train"].tokens

    def fingerprint(self) -> str:
        """Returns a hash of the training tokens and their labels, so that a resume notices changed data."""
        return self._fingerprint

    def state_dict(self) -> dict[str, Any]:
        return self.vocabulary.state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.vocabulary.check(state_dict)

    # Prediction

    @property
    def stop_token_ids(self) -> tuple[int, ...]:
        """The tokens that end an answer."""
        return self.chat_tokens.stop

    def encode_prompt(self, text: str) -> list[int]:
        """Returns the tokens of ``text`` as a user's message, followed by the generation prompt."""
        try:
            return self._prompt_tokens(Conversation([{"role": "user", "content": text}]))
        except BadConversation as problem:
            raise ValueError(f"predict.prompt {problem}") from None

    def prompts_in(self, path: Path) -> Iterator[tuple[str, list[int]]]:
        """Yields the text and the tokens of each row's prompt: its messages, without a final answer."""
        for file in record_files(PREDICT_KEY, path):
            for record in read_records(PREDICT_KEY, file, COLUMNS, self.options.text):
                try:
                    conversation = conversation_of(record, needs_answer=False)
                    if conversation.messages[-1]["role"] == "assistant":
                        conversation = conversation.before(-1)
                    tokens = self._prompt_tokens(conversation)
                except BadConversation as problem:
                    raise record.error(str(problem)) from None
                yield conversation.messages[-1]["content"], tokens

    def _prompt_tokens(self, conversation: Conversation) -> list[int]:
        tokens = self.encode(self.vocabulary.template.render(conversation, generation_prompt=True))
        if len(tokens) > self.context:
            raise BadConversation(
                f"has {len(tokens)} tokens with the chat template, more than data.context={self.context}. "
                "Shorten it, or raise data.context."
            )
        return tokens


def _warn_of_shared_rows(part: str, held_out: Encoded, train: Encoded) -> None:
    hashes = np.concatenate([entries["hash"] for entries in entries_of(held_out)])
    unique, copies = np.unique(hashes, return_counts=True)
    shared = np.zeros(len(unique), bool)
    for entries in entries_of(train):
        nearest = np.searchsorted(unique, entries["hash"]).clip(max=len(unique) - 1)
        shared[nearest[unique[nearest] == entries["hash"]]] = True
    if shared.any():
        log.warning(
            f"{KEYS[part]}: {copies[shared].sum()} of the {held_out.size} {part} examples are in the "
            f"training data too, which lowers {part}_loss."
        )
