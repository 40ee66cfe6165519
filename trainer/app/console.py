"""Logging: messages go to the console at once, and to train.log once the run is accepted."""

import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType

from tqdm import tqdm
from wrapt import register_post_import_hook

log = logging.getLogger("trainer")

# transformers styles some warnings even for a file.
_TERMINAL_STYLE = re.compile(r"\x1b\[[\d;]*m")

# Advice that does not apply here, and a deprecation between the libraries.
_IGNORED_WARNINGS = (
    ".*does not have many workers",
    ".*is smaller than the logging interval",
    ".*LeafSpec",
    ".*predict returned None",
    ".*Total length of `list` across ranks is zero",
    ".*It is recommended to use `self.log.*sync_dist",
    ".*You're resuming from a checkpoint that ended before the epoch ended",
    ".*is not supported by the model summary",
    ".*you defined a `validation_step` but have no `val_dataloader`",
    ".*Consider setting `persistent_workers=True`",
    ".*is an instance of `nn.Module` and is already saved",
    ".*The `srun` command is available",
)


def _show_only_warnings(*names: str) -> None:
    for name in names:
        library = logging.getLogger(name)
        library.handlers.clear()
        library.setLevel(logging.WARNING)
        library.propagate = True


def _log_through_root(transformers_logging: ModuleType) -> None:
    """Its own handler would print each warning on every rank, and none to train.log."""
    transformers_logging.disable_default_handler()
    transformers_logging.enable_propagation()


def _is_error(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.ERROR


class _ConsoleHandler(logging.Handler):
    """Prints records without breaking the progress bar, and holds them until there is a log file."""

    def __init__(self) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(message)s"))
        self.pending: list[str] = []
        self.file: Path | None = None

    def emit(self, record: logging.LogRecord) -> None:
        text = _TERMINAL_STYLE.sub("", self.format(record)).rstrip()
        stream = sys.stdout if record.levelno < logging.WARNING else sys.stderr
        # A closed pipe or a full disk must not end the run here.
        with suppress(OSError):
            tqdm.write(text, file=stream, nolock=True)
            stream.flush()
        self.pending.append(f"[{logging.Formatter().formatTime(record, '%Y-%m-%d %H:%M:%S')}] {text}\n")
        self.flush()

    def flush(self) -> None:
        if self.file is not None and self.pending:
            lines, self.pending = self.pending, []
            with suppress(OSError), self.file.open("a", encoding="utf-8", errors="replace") as file:
                file.writelines(lines)


_handler = _ConsoleHandler()


def start_logging(rank: int = 0) -> None:
    """Sends all logging and warnings to the console, users' loggers included.

    Ranks other than 0 show only errors.
    """
    root = logging.getLogger()
    root.addHandler(_handler)
    root.setLevel(logging.INFO)
    _handler.setLevel(logging.ERROR if rank else logging.INFO)
    _show_only_warnings(
        "pytorch_lightning", "lightning_fabric", "hydra", "httpx", "httpx2", "huggingface_hub"
    )
    _show_only_warnings("aiobotocore", "botocore")
    # transformers and peft import torchao and bitsandbytes wherever they are installed, and on import those
    # report on inference kernels that training does not use.
    for name in ("torchao", "torchao.kernel.intmm", "torch.utils._pytree", "bitsandbytes.backends.cpu.ops"):
        logging.getLogger(name).addFilter(_is_error)
    # It sets up its loggers when the user's code imports it.
    register_post_import_hook(
        lambda _: _show_only_warnings("lightning", "lightning.pytorch", "lightning.fabric"), "lightning"
    )
    register_post_import_hook(_log_through_root, "transformers.utils.logging")
    logging.captureWarnings(True)
    for message in _IGNORED_WARNINGS:
        warnings.filterwarnings("ignore", message)


@contextmanager
def without_load_reports() -> Iterator[None]:
    """Hides the reports on how a pretrained model's files fit it, for when a checkpoint will be loaded."""
    loaders = [
        logging.getLogger(name)
        for name in ("transformers.modeling_utils", "trainer.tasks.models.huggingface")
    ]
    for loader in loaders:
        loader.addFilter(_is_error)
    try:
        yield
    finally:
        for loader in loaders:
            loader.removeFilter(_is_error)


def program_name() -> str:
    """Returns the words that start this program, as the user typed them."""
    return "chain-trainer" if Path(sys.argv[0]).name == "chain-trainer" else "python -m trainer"


def format_table(rows: list[list[str]]) -> str:
    """Returns the rows as text, in left-aligned columns."""
    # Users' text must not move the terminal's cursor.
    rows = [["".join(char if char.isprintable() else " " for char in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def log_to(path: Path | None) -> None:
    """Appends the messages held so far to ``path``, and all that follow.

    With None, they are dropped, and later ones are held until there is a path again.
    """
    _handler.file = path
    _handler.flush()
    _handler.pending = []
