"""Text as bytes, cut into windows for next-token prediction."""

import codecs
import difflib
import hashlib
from pathlib import Path
from typing import Annotated

import numpy as np
import pytorch_lightning as pl
import torch
from pydantic import Field, NonNegativeInt, PositiveInt, validate_call
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

# UTF-32's mark starts with UTF-16's, so it comes first.
_WIDE_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_MOST_HASHED = 1 << 26


class Windows(Dataset):
    """Consecutive runs of ``context`` tokens, each with the run that lies one token later."""

    def __init__(self, tokens: np.ndarray, context: int) -> None:
        self.tokens, self.context = tokens, context

    def __len__(self) -> int:
        return max(0, len(self.tokens) - 1) // self.context

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = range(len(self))[index] * self.context
        window = torch.from_numpy(self.tokens[start : start + self.context + 1].astype(np.int64))
        return window[:-1], window[1:]


class Text(pl.LightningDataModule):
    """A text file, or else the manual that ships with Python. Its last ``val_fraction`` is held out."""

    vocab_size = 256

    @validate_call
    def __init__(
        self,
        path: Path | None = None,
        context: PositiveInt = 64,
        batch_size: PositiveInt = 12,
        val_fraction: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        num_workers: NonNegativeInt = 0,
    ) -> None:
        super().__init__()
        self.context, self.batch_size, self.num_workers = context, batch_size, num_workers
        tokens = python_manual() if path is None else read_text(path.expanduser())
        split = len(tokens) - round(len(tokens) * val_fraction)
        self.train, self.val = Windows(tokens[:split], context), Windows(tokens[split:], context)
        if not len(self.train) or (val_fraction and not len(self.val)):
            raise ValueError(
                f"data.path: {path or 'the built-in text'} has {len(tokens)} bytes, too few for a window of "
                f"{context + 1} in both the training and the held-out part. Use more text, or change "
                "data.context or data.val_fraction."
            )

    def fingerprint(self) -> str:
        """Changes when the training samples do. A very large text is sampled in 64 pieces."""
        tokens = self.train.tokens
        hasher = hashlib.sha256(f"{len(tokens)} {self.context}".encode())
        for piece in np.array_split(tokens, 64):
            hasher.update(piece[: _MOST_HASHED // 64].tobytes())
        return hasher.hexdigest()

    def train_dataloader(self) -> DataLoader:
        return DataLoader(self.train, self.batch_size, shuffle=True, num_workers=self.num_workers)

    def val_dataloader(self) -> list[DataLoader]:
        return [DataLoader(self.val, self.batch_size, num_workers=self.num_workers)] if len(self.val) else []


def python_manual() -> np.ndarray:
    from pydoc_data.topics import topics

    # Several topics share their text, which would leak into the held-out part.
    paragraphs = dict.fromkeys(part for name in sorted(topics) for part in topics[name].split("\n\n"))
    return np.frombuffer("\n\n".join(paragraphs).encode(), np.uint8)


def read_text(path: Path) -> np.ndarray:
    """The file's bytes, mapped and not loaded. UTF-16 and UTF-32 become UTF-8."""
    if path.is_dir():
        raise ValueError(f"data.path: {path} is a folder. Name one text file.")
    if not path.exists():
        near = difflib.get_close_matches(path.name, [other.name for other in path.parent.glob("*")], n=1)
        hint = f"Did you mean {path.with_name(near[0])}?" if near else f"Paths start from {Path.cwd()}."
        raise FileNotFoundError(f"data.path: {path} does not exist. {hint}")
    with path.open("rb") as file:
        start = file.read(1 << 16)
    for mark, encoding in _WIDE_MARKS.items():
        if start.startswith(mark):
            try:
                return np.frombuffer(path.read_bytes().decode(encoding).encode(), np.uint8)
            except UnicodeError as error:
                raise ValueError(f"data.path: {path} is broken {encoding}. Save it as UTF-8.") from error
    if b"\0" in start:
        raise ValueError(f"data.path: {path} holds zero bytes, so it is not plain text. Save it as UTF-8.")
    if not start:
        raise ValueError(f"data.path: {path} is empty. Name a file with text in it.")
    mapped = np.memmap(path, np.uint8, mode="r")
    return mapped[len(codecs.BOM_UTF8) :] if start.startswith(codecs.BOM_UTF8) else mapped
