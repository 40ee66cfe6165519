"""Relative paths of a saved run that is used from another folder.

Which values are paths cannot be known: a key may be the user's own, and a name may be a folder or a model on
a hub. So the saved values stay as they are and the job works in the run's working folder. Only the paths
that the user gives now are made absolute.
"""

import glob
import os
import re
from collections.abc import Sequence
from typing import Any

from omegaconf import DictConfig, OmegaConf

from trainer.app.config.overrides import escaped, expanded, key_of
from trainer.app.config.saved import strings_in, value_at
from trainer.app.config.schema import Config

_ALWAYS_PATHS = ("resume", "run", "init_from", "predict.input", "predict.output")
_SECTIONS_WITH_PATHS = ("data.", "model.", "task.", "logger.", "callbacks.", "trainer.profiler.")


def first_with_files(config: Config, folders: Sequence[str]) -> str | None:
    """Returns the first of ``folders`` in which a relative path of the data, model or task exists."""
    inputs = [config.get(section) for section in ("data", "model", "task")]
    # Names such as . and * exist in every folder.
    names = {text for _, text in strings_in(inputs) if text.strip("./*") and not os.path.isabs(text)}
    return next((folder for folder in folders if any(_exists(name, folder) for name in names)), None)


def make_new_paths_absolute(
    composed: DictConfig, saved: Config, overrides: Sequence[str], folder: str
) -> None:
    """Makes the relative paths in ``composed`` absolute, except those that came from ``saved``.

    Those start from ``folder``, in which the job will work.
    """
    overridden = tuple(f"{key_of(line)}." for line in overrides)
    for path, text in strings_in(OmegaConf.to_container(composed)):
        key = ".".join(map(str, path))
        before = value_at(saved, path)
        if text == before and not f"{key}.".startswith(overridden):
            continue
        # A reference to another key follows that key.
        if "${" in text and not text.startswith("${oc.env:"):
            continue
        value = value_at(composed, path)
        if not isinstance(value, str) or not value or "://" in value or os.path.isabs(expanded(value)):
            continue
        if _is_path(key, value, before, folder):
            # A glob must not take characters in the folder's name for its own.
            is_glob = not os.path.lexists(value) and _exists(value, ".")
            here = glob.escape(os.getcwd()) if is_glob else os.getcwd()
            value_at(composed, path[:-1])[path[-1]] = escaped(os.path.join(here, value))


def _is_path(key: str, value: str, before: Any, folder: str) -> bool:
    """Guesses whether the new ``value`` of ``key`` is a path. ``before`` is the key's saved value."""
    if key in _ALWAYS_PATHS:
        return (key, value) != ("resume", "auto")
    name = key.rpartition(".")[2]
    # A pattern selects among the files of another key's folder, and from_data is filled in later.
    if name in ("_target_", "pattern") or value.startswith("from_data"):
        return False
    # What is written need not exist yet. A key that ends in path may also take a name on a hub.
    if re.search(r"(^|_)(dir|dirpath|file|folder|root)$", name):
        return True
    if name.endswith("path"):
        is_file_name = "." in value and name != "name_or_path"
        return is_file_name or _exists(value, ".") or _exists(value, folder)
    if not key.startswith(_SECTIONS_WITH_PATHS):
        return False
    was_path = isinstance(before, str) and _exists(before, folder)
    if value.isidentifier() and not was_path:
        # In data.split=test, a word stays a word although a folder has the same name.
        return _exists(value, ".") and not (isinstance(before, str) and before.isidentifier())
    return _exists(value, ".") or _exists(value, folder)


def _exists(name: str, folder: str) -> bool:
    if "\0" in name or len(name) > 4096:
        return False
    return os.path.lexists(os.path.join(folder, name)) or any(glob.iglob(name, root_dir=folder))
