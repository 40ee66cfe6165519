"""Imports optional dependencies, and explains failures to load from Hugging Face."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

_EXTRAS = {
    "transformers": ("huggingface", "transformers"),
    "PIL": ("images", "pillow"),
    "kornia": ("images", "kornia"),
    "timm": ("timm", "timm"),
    "pyarrow": ("datasets", "pyarrow"),
    "datasets": ("datasets", "datasets"),
}


def require(module: str, key: str) -> Any:
    """Imports an optional dependency.

    Args:
        module: The module's full name.
        key: The config key that needs it, for the error message.

    Returns:
        The module. If it cannot be imported, an ImportError gives the install command.
    """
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
    """Surrounds a call of ``from_pretrained``, and turns its failure into an error that names the fix.

    Args:
        key: The config key that holds ``name``, for error messages.
        name: A name on the Hugging Face hub, or a folder.

    Yields:
        The first argument for ``from_pretrained``.
    """
    path = Path(name).expanduser()
    if path.is_file():
        raise ValueError(f"{key}: {name} is a file. Name the folder that save_pretrained wrote.")
    if not path.is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise FileNotFoundError(
            f"{key}: the folder {path} does not exist. Relative paths start from {Path.cwd()}."
        )
    try:
        yield str(path) if path.is_dir() else name
    except (OSError, ValueError) as error:
        cause = str(error).strip().partition("\n")[0][:300].rstrip(".")
        fix = "Name a model on the Hugging Face hub, or a folder that save_pretrained wrote."
        if "for this kind of AutoModel" in cause:
            cause = "transformers has no head of this kind for it"
            fix = "Name another model, or change the task."
        raise ValueError(f"{key}: {name} could not be loaded: {cause}. {fix}") from error
