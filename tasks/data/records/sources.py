"""Finds the record files that a path, a glob or the name of a Hugging Face data set stands for."""

import glob
import logging
import os
import re
from collections.abc import Collection
from pathlib import Path

from ...extras import require
from ..files import abbreviate, locate, natural_sort_key, walk
from .reader import format_by_name, suffix_of

log = logging.getLogger(__name__)

_DATA_SET = re.compile(
    r"(?P<name>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(:(?P<config>[\w.-]+))?(@(?P<split>[\w.]+))?", re.ASCII
)
_DEFAULT_SPLITS = {"val_path": "validation", "test_path": "test"}
_HELD_OUT_NAME = re.compile(r"(?<![a-z])(test|val|valid|validation)(?![a-z])")
# What datasets, Spark and people leave beside the data.
_NOT_DATA = re.compile(
    r"(readme|license|licence)(\.(md|txt|rst))?|(dataset_infos?|dataset_dict|state)\.json|cache-\w+\.arrow"
    r"|_success|_(common_)?metadata"
)


def record_files(key: str, source: str | Path, other_suffixes: Collection[str] = ()) -> list[Path]:
    """Lists the files of a source.

    Args:
        key: The config key that names the source, for messages.
        source: A file, a folder, a glob, or a Hugging Face data set as ``owner/name[:config][@split]``, which
            is downloaded. Its split is "train", or "validation" and "test" for the keys of those splits.
        other_suffixes: The suffixes to take from a folder or a glob besides those of record files.

    Returns:
        One file or more, in natural order. Files of other kinds are left out, with a warning.
    """
    path = Path(source)
    if not path.exists():
        path = Path(os.path.expanduser(os.path.expandvars(path)))
    if not path.exists() and re.search(r"[*?[]", str(path)):
        matches = sorted(glob.glob(str(path), recursive=True), key=natural_sort_key)
        if not matches:
            raise FileNotFoundError(f"{key}: no file matches {path}. Relative paths start from {Path.cwd()}.")
        files = list(dict.fromkeys(file for match in matches for file in walk(key, Path(match))))
    elif named := _as_data_set(path, other_suffixes):
        return _download(key, named)
    else:
        files = list(walk(key, locate(key, path)))
        if path.is_file():
            return files
    return _data_among(key, path, files, other_suffixes)


def without_held_out(key: str, path: Path, files: list[Path], held_out: set[Path]) -> list[Path]:
    """Returns those ``files`` of the training source ``path`` whose real paths are not in ``held_out``."""
    own = [file for file in files if file.resolve() not in held_out] if held_out else files
    if not own:
        raise ValueError(
            f"{key}: all of {path} is held out by a val_path or data.test_path. Name other files there, or "
            "use data.val_fraction."
        )
    if len(own) < len(files):
        log.info(f"{key}: {len(files) - len(own)} of its files are held out, and are not trained on.")
    shared = len(os.path.commonpath(own))
    suspects = [file for file in own if _HELD_OUT_NAME.search(str(file)[shared:].casefold())]
    if 0 < len(suspects) < len(own):
        log.warning(
            f"{key}: {suspects[0]} is trained on, although its name suggests held-out data. To leave it out, "
            "name it as val_path or data.test_path, or choose the training files with a glob."
        )
    return own


def _data_among(key: str, path: Path, files: list[Path], other_suffixes: Collection[str]) -> list[Path]:
    files = [file for file in files if not _NOT_DATA.fullmatch(file.name.casefold())]
    if not files:
        raise ValueError(f"{key}: {path} holds no data files. Name a JSON Lines, JSON, CSV or Parquet file.")
    # If no name announces a format, as with the output of split, the contents decide.
    known = [file for file in files if format_by_name(file) or suffix_of(file) in other_suffixes] or files
    if skipped := sorted(set(files) - set(known)):
        log.warning(
            f"{key}: skipped {len(skipped)} file(s) in {path} whose names give no known format: "
            f"{abbreviate(skipped)}. To read them, give a glob that matches only them."
        )
    return known


def _as_data_set(path: Path, other_suffixes: Collection[str]) -> re.Match[str] | None:
    """A mistyped path is not looked up on the hub: it starts with a folder, or ends with a file's suffix."""
    named = _DATA_SET.fullmatch(path.as_posix())
    is_file_name = format_by_name(path) or suffix_of(path) in (".txt", *other_suffixes)
    return None if named is None or is_file_name or Path(named["owner"]).exists() else named


def _download(key: str, named: re.Match[str]) -> list[Path]:
    datasets = require("datasets", f"{key}={named[0]} is no file, so it is taken for a Hugging Face data set")
    split = named["split"] or _DEFAULT_SPLITS.get(key.rpartition(".")[2], "train")
    try:
        dataset = datasets.load_dataset(named["name"], named["config"], split=split)
    except Exception as error:  # datasets, the hub's client and their HTTP library share no base class.
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise ValueError(
            f"{key}: {named[0]} is no file or folder in {Path.cwd()}, and could not be loaded as a Hugging "
            f"Face data set: {cause}. Name a data set as owner/name, or as owner/name:config@split."
        ) from error
    return [Path(file["filename"]) for file in dataset.cache_files]
