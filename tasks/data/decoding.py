"""Reads a text file in pieces. chardet recognizes Unicode, and the user names any other encoding."""

import codecs
import io
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

import chardet

from .files import read_blocks

_CHUNK = 1 << 16
_SAMPLE_BLOCK = 1 << 16
_SAMPLE_BLOCKS = 8
# Legacy encodings cannot be told apart reliably, and a wrong guess would silently change the text.
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_UNKNOWN_FORMAT = (None, "text/plain", "application/octet-stream")
# Several of these formats can be valid UTF-8.
_SIGNATURES = {
    b"PK\x03\x04": "a zip archive, a spreadsheet or a Word document",
    b"\xd0\xcf\x11\xe0": "an Excel or Word document",
    b"%PDF-": "a PDF document",
    b"{\\rtf": "an RTF document",
    b"\x89PNG": "an image",
    b"\xff\xd8\xff": "an image",
    b"PAR1\x15": "a Parquet file",
    b"version https://git-lfs": "a Git LFS pointer (git lfs pull fetches its contents)",
}


class NotText(ValueError):
    """The file is not a text file at all."""


def check_encoding(name: str | None) -> str | None:
    """Returns ``name``, or raises ValueError if Python has no text encoding of that name."""
    try:
        "a".encode(name or "utf-8")
    except LookupError:
        raise ValueError(
            f"data.encoding: there is no encoding {name}. Common ones are cp1252, latin-1, shift_jis and gbk."
        ) from None
    return name


def read_text(key: str, path: Path, fallback: str | None) -> Iterator[str]:
    """Reads a text file, which may be compressed, in constant memory.

    Args:
        key: The config key that names the file, for error messages.
        path: The file.
        fallback: The encoding of a file that is not Unicode, from ``data.encoding``.

    Returns:
        The text in pieces, without a byte-order mark, and with a line feed for every line ending.

    Raises:
        NotText: At once, for a file of another kind.
        ValueError: While iterating, at a line that cannot be decoded.
    """
    blocks = read_blocks(key, path, _SAMPLE_BLOCK)
    sample = next(blocks, b"")
    if fallback:
        # ASCII fits both encodings, and the first other character may come late in a large file.
        sample += b"".join(islice((block for block in blocks if not block.isascii()), _SAMPLE_BLOCKS - 1))
    # A short file is repeated, because chardet needs ten bytes and takes a bad last byte for a truncation.
    size = _SAMPLE_BLOCK * _SAMPLE_BLOCKS
    found = chardet.detect(sample * 5, max_bytes=size, include_encodings=_UNICODE, no_match_encoding=None)
    # chardet does not examine a text that starts like another format, as with "GIF89a". It may be UTF-8.
    named = fallback if fallback and found["mime_type"] in _UNKNOWN_FORMAT else "utf-8"
    encoding = (found["encoding"] or named).lower()
    _check_is_text(key, path, sample[:4096], encoding, fallback)
    return _decode(key, path, encoding)


def _check_is_text(key: str, path: Path, start: bytes, encoding: str, fallback: str | None) -> None:
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise NotText(f"{key}: {path} is {kind}, not plain text. Save its text or table as UTF-8.")
    text = start.decode(encoding, "ignore")
    # One zero byte among lines of text is damage, which is reported with its line.
    is_binary = text.count("\0") > 1 or ("\0" in text and "\n" not in text)
    if encoding in ("utf-16-le", "utf-16-be") and encoding != codecs.lookup(fallback or "utf-8").name:
        # An array of 16-bit numbers, such as token ids, is valid UTF-16 too, but not printable Latin text.
        is_binary = not "".join(text.split()).isprintable() or start.count(0) <= len(start) / 4
    if is_binary:
        raise NotText(f"{key}: {path} holds zero bytes, so it is not plain text. Save it as UTF-8.")


def _decode(key: str, path: Path, encoding: str) -> Iterator[str]:
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line = 1
    for block in chain(read_blocks(key, path, _CHUNK), [b""]):
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeError as error:
            valid = ""
            if isinstance(error, UnicodeDecodeError):
                valid = error.object[: error.start].decode(error.encoding, "replace")
            lines = re.split(r"\r\n?|\n", valid)
            raise ValueError(
                f"{key}: {path}, line {line + len(lines) - 1}, is not valid {encoding}, after "
                f"{lines[-1][-30:]!r}. Save the file as UTF-8, or name its encoding: "
                "data.encoding=cp1252 is what Windows and Excel use for Western languages."
            ) from None
        line += text.partition("\0")[0].count("\n")
        if "\0" in text:
            raise ValueError(f"{key}: {path}, line {line}, holds a zero byte, which is not text. Remove it.")
        if text:
            yield text
