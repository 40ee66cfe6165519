"""Answers a missing optional package with its install command."""

from importlib.util import find_spec

from trainer.chain import Refused


def require(package: str, extra: str, key: str) -> None:
    """Refuses the config key ``key`` with the install command, unless ``package`` is installed."""
    if find_spec(package) is None:
        raise Refused(
            f'{key}: this needs {package}, which is not installed. Run pip install ".[{extra}]" in the clone '
            f"of chain-trainer, or pip install {package}."
        )
