"""Tokenizes a stream of documents on several cores, in order and in constant memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from copy import deepcopy
from itertools import chain

import numpy as np

from ..vocabulary import Vocabulary

# A tokenizer holds a few hundred bytes for each character, so a thread gets about this many at a time.
_CHUNK = 1 << 16
_MAX_THREADS = 32

Document = str | Iterator[str]
"""A text, or the pieces of a long one."""


def end_token(vocabulary: Vocabulary) -> int:
    """Returns the token that follows each document. Among bytes it is 0, which no text file holds."""
    if vocabulary.tokenizer is None:
        return 0
    for token in (vocabulary.tokenizer.eos_token_id, vocabulary.tokenizer.sep_token_id):
        if token is not None:
            return token
    raise ValueError(
        f"data.tokenizer: {vocabulary.name} has no end token to put after each document. Name a tokenizer "
        "that has an eos_token."
    )


def tokenize(documents: Iterable[Document], vocabulary: Vocabulary) -> Iterator[np.ndarray]:
    """Yields the tokens of ``documents`` in arrays of any length, with the end token after each document.

    Threads are enough, because the tokenizers library releases Python's lock.
    """
    end = np.array([end_token(vocabulary)], vocabulary.dtype)
    encode = _chunk_encoder(vocabulary, int(end[0]))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = min(cores, _MAX_THREADS)
    pending: deque[Future[np.ndarray]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for chunk in _chunks(documents):
            if isinstance(chunk, list):
                pending.append(pool.submit(encode, chunk))
            else:
                while pending:
                    yield pending.popleft().result()
                yield from chain(vocabulary.stream(chunk), [end])
            if len(pending) > 2 * threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _chunks(documents: Iterable[Document]) -> Iterator[list[str] | Iterator[str]]:
    """Yields short documents in lists, and the pieces of each long one."""
    texts: list[str] = []
    size = 0
    for document in documents:
        is_short = isinstance(document, str) and len(document) <= 4 * _CHUNK
        if texts and (size >= _CHUNK or not is_short):
            yield texts
            texts, size = [], 0
        if not isinstance(document, str):
            yield document
        elif is_short:
            texts.append(document)
            size += len(document)
        else:
            yield _in_pieces(document)
    if texts:
        yield texts


def _in_pieces(text: str) -> Iterator[str]:
    return (text[start : start + _CHUNK] for start in range(0, len(text), _CHUNK))


def _chunk_encoder(vocabulary: Vocabulary, end: int) -> Callable[[list[str]], np.ndarray]:
    """Returns a function from texts to their tokens that several threads may call at once."""
    if vocabulary.tokenizer is None:
        return lambda texts: np.frombuffer("".join(f"{text}{chr(end)}" for text in texts).encode(), np.uint8)
    # transformers changes its backend's settings in each call, so the threads share a copy that is constant.
    backend = deepcopy(getattr(vocabulary.tokenizer, "backend_tokenizer", None))
    if backend is not None:
        backend.no_truncation()
        backend.no_padding()

    def encode(texts: list[str]) -> np.ndarray:
        if backend is None:
            rows = [vocabulary.encode(text) for text in texts]
        else:
            rows = [each.ids for each in backend.encode_batch_fast(texts, add_special_tokens=False)]
        return np.array([token for row in rows for token in (*row, end)], vocabulary.dtype)

    return encode
