"""Importing what is not installed by default, and loading from Hugging Face."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

_EXTRAS = {
    "transformers": ("huggingface", "transformers"),
    "PIL": ("images", "pillow"),
    "timm": ("timm", "timm"),
}


def require(module: str, key: str) -> Any:
    extra, package = _EXTRAS[module.partition(".")[0]]
    try:
        return import_module(module)
    except (ImportError, RuntimeError) as error:
        # A torchvision that was built for another torch raises RuntimeError.
        missing = isinstance(error, ModuleNotFoundError) and module.startswith(error.name or "?")
        cause = "is not installed" if missing else f"cannot be imported ({error})"
        raise ImportError(
            f'{key}: this needs {package}, which {cause}. Run pip install ".[{extra}]" in the clone of '
            f"chain-trainer, or pip install {package}."
        ) from error


@contextmanager
def pretrained_source(key: str, name: str) -> Iterator[str]:
    """Yields what ``from_pretrained`` takes for a hub name or a folder, and explains a failure to load it."""
    path = Path(name).expanduser()
    if path.is_file():
        raise ValueError(f"{key}: {name} is a file. Name the folder that save_pretrained wrote.")
    if not path.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise FileNotFoundError(f"{key}: the folder {path} does not exist. Paths start from {Path.cwd()}.")
    try:
        yield str(path) if path.is_dir() else name
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        fix = "Name a model on the Hugging Face hub, or a folder that save_pretrained wrote."
        if "for this kind of AutoModel" in cause:
            cause, fix = (
                "transformers has no head of this kind for it",
                "Name another model, or change the task.",
            )
        raise ValueError(f"{key}: {name} could not be loaded: {cause}. {fix}") from error
