"""MkDocs hooks that turn the repository's pages into a site."""

import re
from pathlib import Path
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

README = Path(__file__).parent.parent / "README.md"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Makes the README the home page."""

    def from_docs(link: re.Match[str]) -> str:
        return f"]({link[2]})" if link[1] else f"](../{link[2]})"

    text = re.sub(r"\]\((?!\w+:|#)(docs/)?([^)]+)\)", from_docs, README.read_text(encoding="utf-8"))
    files.append(File.generated(config, "index.md", content=text))
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Leaves only the text of a link to a file outside docs/, which the site does not have."""
    return re.sub(r"\[([^]]+)\]\(\.\./[^)]*\)", r"\1", markdown.replace("](../README.md", "](index.md"))


def on_page_content(html: str, **_: Any) -> str:
    """Removes the backslash before a bar in a table's code, which GitHub needs and Python-Markdown keeps."""
    return re.sub(r"<td>.*?</td>", lambda cell: cell[0].replace(r"\|", "|"), html)
