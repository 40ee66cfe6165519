"""Tokenizers: the bytes of UTF-8, or one from Hugging Face."""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any

import numpy as np

from ..extras import pretrained_source, require
from .cache import digest

# Where to cut a long text without changing its tokens, best first. Some tokens span a line ending, but
# none spans the space after a word.
_CUTS = [re.compile(pattern, re.DOTALL) for pattern in (r".*\S(?= )", r".*\n(?=\S)", r".*")]
_PREFIX_LENGTH = 64
_PIECES_PER_CALL = 4


class Vocabulary:
    """The byte-level tokenizer, whose 256 tokens are the bytes of UTF-8, and the base of the others.

    Attributes:
        name: What messages call it.
        identity: Changes if a token id gets another meaning.
        rules: Changes if a text would be tokenized differently.
        size: The vocabulary size.
        pad: The padding token.
        dtype: The smallest type that holds a token id.
        tokenizer: The Hugging Face tokenizer, if there is one.
    """

    name = identity = rules = "bytes"
    size, pad = 256, 0
    dtype: np.dtype = np.dtype(np.uint8)
    tokenizer: Any = None

    def encode(self, text: str) -> list[int]:
        """Returns the token ids of ``text``, without special tokens."""
        return list(text.encode())

    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the text of ``tokens``."""
        return bytes(tokens).decode(errors="replace")

    def stream(self, pieces: Iterable[str]) -> Iterator[np.ndarray]:
        """Yields the token ids of one text that arrives in ``pieces``."""
        return (np.frombuffer(piece.encode(), np.uint8) for piece in pieces)

    def separator(self, last_token: int) -> list[int]:
        """Returns the tokens to put between a file that ends with ``last_token`` and the next file."""
        newline = self.encode("\n")
        return [] if [last_token] == newline else newline

    def rows(self, texts: list[str], most: int) -> list[list[int]]:
        """Returns the token ids of each text, with any special tokens, truncated to ``most`` tokens."""
        return [list(text.encode()[:most]) for text in texts]

    def state(self) -> dict[str, Any]:
        """Returns what a checkpoint records of the tokenizer."""
        return {"tokenizer": self.name, "vocabulary": self.identity, "vocab_size": self.size}

    def check(self, state: dict[str, Any]) -> None:
        """Raises ValueError if a checkpoint's ``state`` was written with another vocabulary."""
        if state.get("vocabulary", self.identity) != self.identity:
            raise ValueError(
                f"data.tokenizer: the run was trained with {state['tokenizer']}, and {self.name} now gives "
                "the tokens other meanings. Use the run's own tokenizer, or start a new run."
            )


class Pretrained(Vocabulary):
    """The Hugging Face tokenizer that ``name`` gives as a hub name or a folder."""

    def __init__(self, name: str) -> None:
        self.use(name, load_tokenizer("data.tokenizer", name))

    def use(self, name: str, tokenizer: Any) -> None:
        """Sets the attributes from a loaded ``tokenizer``, which messages call ``name``."""
        vocabulary = tokenizer.get_vocab()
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
        while group := list(islice(parts, _PIECES_PER_CALL)):
            prefixes = self._encode([prefix for prefix, _ in group])
            joined = self._encode([prefix + text for prefix, text in group])
            for (_, text), prefix, tokens in zip(group, prefixes, joined, strict=True):
                own = tokens[len(prefix) :] if tokens[: len(prefix)] == prefix else self.encode(text)
                yield np.array(own, self.dtype)

    def separator(self, last_token: int) -> list[int]:
        end = self.tokenizer.eos_token_id
        return super().separator(last_token) if end is None else [end]

    def rows(self, texts: list[str], most: int) -> list[list[int]]:
        return self.tokenizer(texts, truncation=True, max_length=most)["input_ids"]


def load_tokenizer(key: str, name: str) -> Any:
    """Returns the Hugging Face tokenizer of a hub name or a folder, which the config key ``key`` holds."""
    transformers = require("transformers", key)
    with pretrained_source(key, name) as source:
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
    # Given only a model's config, transformers returns a tokenizer that has only special tokens.
    if not set(tokenizer.get_vocab()) - set(tokenizer.all_special_tokens):
        raise ValueError(f"{key}: {name} holds no tokenizer. Name the one that the model uses.")
    return tokenizer


def _cut_between_words(pieces: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yields each part after its preceding text, because some tokenizers mark the start of a text."""
    prefix = rest = ""
    for piece in pieces:
        if rest:
            cut = next(found.end() for pattern in _CUTS if (found := pattern.match(rest, len(rest) // 2)))
            yield prefix, rest[:cut]
            prefix, rest = rest[:cut][-_PREFIX_LENGTH:], rest[cut:]
        rest += piece
    if rest:
        yield prefix, rest


def names_bytes(name: str) -> bool:
    """Whether a value of ``data.tokenizer`` asks for the byte-level tokenizer."""
    return name.casefold() in ("byte", "bytes")


def load_vocabulary(name: str | None) -> Vocabulary:
    """Returns the tokenizer that ``data.tokenizer`` names. None and "bytes" name the byte-level one."""
    return Vocabulary() if name is None or names_bytes(name) else Pretrained(name)


class Tokenized:
    """A mixin that gives models and commands access to a text datamodule's ``vocabulary``."""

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
