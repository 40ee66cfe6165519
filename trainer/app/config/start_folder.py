"""The folder that the user typed the command in, while a saved run works in its own."""

import os
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager
from pathlib import Path

_start: Path | None = None


def start_folder() -> Path:
    """Returns the folder that the command was started in, also inside ``working_in``."""
    return _start or Path.cwd()


@contextmanager
def working_in(folder: str | None) -> Iterator[None]:
    """Makes ``folder`` the current directory, without letting Python import from it. None stays here."""
    global _start
    if folder is None:
        yield
        return
    # Entries that are not folders are left alone: import hooks go by their exact text.
    sys.path[:] = [os.path.abspath(entry) if os.path.isdir(entry or ".") else entry for entry in sys.path]
    # Otherwise the Python processes that libraries start would look for modules there first.
    os.environ["PYTHONSAFEPATH"] = "1"
    _start = Path.cwd()
    try:
        with chdir(folder):
            yield
    finally:
        _start = None
