"""Text to tokens and back: by byte, or with a Hugging Face tokenizer."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..extras import pretrained_source, require
from .cache import digest

# Where to cut, best first: some tokens take in a line end, but none a space after a word.
_CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S(?= )", r".*\n(?=\S)", r".*")]
_LEAD = 64
_PIECES_AT_ONCE = 4


class Vocabulary:
    """The 256 bytes of UTF-8."""

    name = identity = rules = "bytes"
    size, pad = 256, 0
    dtype: np.dtype = np.dtype(np.uint8)
    tokenizer: Any = None

    def encode(self, text: str) -> list[int]:
        return list(text.encode())

    def decode(self, tokens: Sequence[int]) -> str:
        return bytes(tokens).decode(errors="replace")

    def stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """The tokens of a text that comes in pieces."""
        return (np.frombuffer(piece.encode(), np.uint8) for piece in pieces)

    def separator(self, last_token: int) -> list[int]:
        """What goes between two files."""
        return [] if [last_token] == (newline := self.encode("\n")) else newline

    def rows(self, texts: list[str], most: int) -> list[list[int]]:
        """Each text as a classifier takes it, cut to ``most`` tokens."""
        return [list(text.encode()[:most]) for text in texts]

    def state(self) -> dict[str, Any]:
        return {"tokenizer": self.name, "vocabulary": self.identity, "vocab_size": self.size}

    def check(self, state: dict[str, Any]) -> None:
        if state.get("vocabulary", self.identity) != self.identity:
            raise ValueError(
                f"data.tokenizer: the run was trained with {state['tokenizer']}, and {self.name} now gives "
                "the tokens other meanings. Use the run's own tokenizer, or start a new run."
            )


class Pretrained(Vocabulary):
    def __init__(self, name: str) -> None:
        transformers = require("transformers", "data.tokenizer")
        with pretrained_source("data.tokenizer", name) as source:
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        vocabulary = tokenizer.get_vocab()
        # Given only a model's config, transformers makes up a tokenizer that knows no word.
        if not set(vocabulary) - set(tokenizer.all_special_tokens):
            raise ValueError(f"data.tokenizer: {name} holds no tokenizer. Name the one that the model uses.")
        if tokenizer.pad_token is None:
            tokenizer.pad_token = tokenizer.eos_token or tokenizer.unk_token
        self.name, self.tokenizer = name, tokenizer
        self.size, self.pad = max(vocabulary.values()) + 1, tokenizer.pad_token_id or 0
        self.dtype = np.dtype("<u2" if self.size <= 1 << 16 else "<u4")
        self.identity = digest(sorted(vocabulary.items()))
        backend = getattr(tokenizer, "backend_tokenizer", None)
        self.rules = digest(self.identity, backend.to_str() if backend else name, tokenizer.eos_token_id)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        encoded = self.tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)
        return encoded["input_ids"]

    def encode(self, text: str) -> list[int]:
        return self._encode([text])[0]

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(list(tokens))

    def stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        parts = _cut_between_words(pieces)
        while group := list(islice(parts, _PIECES_AT_ONCE)):
            leads = self._encode([lead for lead, _ in group])
            joined = self._encode([lead + text for lead, text in group])
            for (_, text), lead, tokens in zip(group, leads, joined, strict=True):
                own = tokens[len(lead) :] if tokens[: len(lead)] == lead else self.encode(text)
                yield np.array(own, self.dtype)

    def separator(self, last_token: int) -> list[int]:
        end = self.tokenizer.eos_token_id
        return super().separator(last_token) if end is None else [end]

    def rows(self, texts: list[str], most: int) -> list[list[int]]:
        return self.tokenizer(texts, truncation=True, max_length=most)["input_ids"]


def _cut_between_words(pieces: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each part, with the text just before it: some tokenizers treat the start of a text specially."""
    lead = rest = ""
    for piece in pieces:
        if rest:
            cut = next(found.end() for pattern in _CUTS if (found := pattern.match(rest, len(rest) // 2)))
            yield lead, rest[:cut]
            lead, rest = rest[:cut][-_LEAD:], rest[cut:]
        rest += piece
    if rest:
        yield lead, rest


def load_vocabulary(name: str | None) -> Vocabulary:
    return Vocabulary() if name is None or name.casefold() in ("byte", "bytes") else Pretrained(name)


class Tokenized:
    """What a datamodule of text tells models and commands about its vocabulary."""

    vocabulary: Vocabulary

    @property
    def tokenizer(self) -> Any:
        return self.vocabulary.tokenizer

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def pad_token_id(self) -> int:
        return self.vocabulary.pad

    def encode(self, text: str) -> list[int]:
        return self.vocabulary.encode(text)

    def decode(self, tokens: Sequence[int]) -> str:
        return self.vocabulary.decode(tokens)
