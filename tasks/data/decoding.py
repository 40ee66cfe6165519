"""From a file's bytes to its text. An encoding is taken from the file or from the user, never guessed."""

import codecs
import io
from collections.abc import Iterator
from pathlib import Path

from .files import opened

_CHUNK = 1 << 16
# UTF-32's mark starts with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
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
    """The file is of another kind altogether."""


def check_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except LookupError:
        raise ValueError(
            f"data.encoding: there is no encoding {name}. Common ones are cp1252, latin-1, shift_jis and gbk."
        ) from None
    return name


def read_text(key: str, path: Path, fallback: str | None) -> Iterator[str]:
    """The text in pieces, without a byte-order mark and with every line ending in a line feed."""
    return _decode(key, path, _encoding_of(key, path, fallback))


def _encoding_of(key: str, path: Path, fallback: str | None) -> str:
    with opened(key, path) as file:
        start = file.read(4096)
    for signature, kind in _SIGNATURES.items():
        if start.startswith(signature):
            raise NotText(f"{key}: {path} is {kind}, not plain text. Save its text or table as UTF-8.")
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    if b"\0" in start:
        if fallback and b"\0" in "a".encode(fallback):
            return fallback
        # In UTF-16, ASCII characters have their zero bytes all on one side.
        even, odd = start[::2].count(0), start[1::2].count(0)
        if max(even, odd) > len(start) / 4 and min(even, odd) <= len(start) / 100:
            encoding = "utf-16-le" if odd > even else "utf-16-be"
            if "".join(start.decode(encoding, "ignore").split()).isprintable():
                return encoding
        if start.count(0) > 1 or b"\n" not in start:
            raise NotText(f"{key}: {path} holds zero bytes, so it is not plain text. Save it as UTF-8.")
    if fallback:
        # A folder can mix encodings, and other text is hardly ever valid UTF-8 by chance.
        try:
            for _ in _decode(key, path, "utf-8"):
                pass
        except ValueError:
            return fallback
    return "utf-8"


def _decode(key: str, path: Path, encoding: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(encoding)()
    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    line = 1
    with opened(key, path) as file:
        while True:
            raw, state = file.read(_CHUNK), decoder.getstate()
            try:
                text = newlines.decode(decoder.decode(raw, final=not raw), final=not raw)
            except UnicodeError:
                decoder.setstate(state)
                decoder.errors = "replace"
                before = newlines.decode(decoder.decode(raw, final=True), final=True).partition("\ufffd")[0]
                line += before.count("\n")
                raise ValueError(
                    f"{key}: {path}, line {line}, is not valid {encoding}, after "
                    f"{before.rpartition(chr(10))[2][-30:]!r}. Save the file as UTF-8, or name its encoding: "
                    "data.encoding=cp1252 is what Windows and Excel use for Western languages."
                ) from None
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise ValueError(
                    f"{key}: {path}, line {line}, holds a zero byte, which is not text. Remove it."
                )
            line += text.count("\n")
            if text:
                yield text
            if not raw:
                return
