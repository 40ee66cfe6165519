"""A checkpoint folder's manifest, which lists its files. Importing this does not import torch.

Object storage cannot rename a folder. There, each save puts its files in a new subfolder, called a version,
and then replaces the manifest, whose names lead into that subfolder.
"""

import json
import re
import uuid
from typing import NamedTuple

from trainer.engine.checkpoint.files.remote import MANIFEST, Location

META_FILE = "meta.pt"
INDEX = ".metadata"
VERSION = re.compile(r"v-[0-9a-f]{16}")
_ENTRY = re.compile(rf"(?:({VERSION.pattern})/)?(\.?\w[\w.-]*)")


class BadManifest(Exception):
    """The manifest does not list the files of a checkpoint."""


def new_version() -> str:
    return f"v-{uuid.uuid4().hex[:16]}"


class Manifest(NamedTuple):
    """The size and the CRC-32 of each file by its name, and the version that holds the files, if any does."""

    files: dict[str, list[int]]
    version: str = ""

    @classmethod
    def read(cls, folder: Location) -> "Manifest":
        """Reads the manifest of ``folder``. Raises ``OSError`` or ``BadManifest`` if it cannot."""
        text = (folder / MANIFEST).read_bytes()
        try:
            listed = json.loads(text)
        except ValueError as error:
            raise BadManifest(folder) from error
        matches = [_ENTRY.fullmatch(name) for name in listed] if isinstance(listed, dict) else []
        files = {match[2]: listed[match[0]] for match in matches if match}
        versions = {match[1] or "" for match in matches if match}
        if not all(matches) or len(versions) != 1 or not {META_FILE, INDEX} <= files.keys():
            raise BadManifest(folder)
        return cls(files, versions.pop())

    def to_text(self) -> str:
        prefix = f"{self.version}/" if self.version else ""
        return json.dumps(
            {prefix + name: entry for name, entry in self.files.items()}, indent=1, sort_keys=True
        )

    def files_in(self, folder: Location) -> Location:
        """Returns where the files of the checkpoint at ``folder`` lie."""
        return folder / self.version if self.version else folder
