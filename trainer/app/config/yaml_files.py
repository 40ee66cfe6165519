"""Reads YAML config files. An ambiguous value is refused with its file, its line and the fix."""

import itertools
import json
import os
import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.app.config import limits
from trainer.chain import Refused

_TAG = "tag:yaml.org,2002:"
WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", ""), None),
}
_INTEGER = re.compile(r"[-+]?(\d+|\d{1,3}(_\d{3})+|0x[\da-f]+)", re.ASCII | re.IGNORECASE)
_REAL = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|\.?inf|\.nan)", re.ASCII | re.IGNORECASE)
_TYPOS = {
    r"[-+]?\d+,\d+(e[-+]?\d+)?": "write a number with a point and no commas",
    r"\(\s*[-+.\d][-+.\de\s,]*\)": "write a list in square brackets",
    r"([-+.\d][-+.\de]*|true|false|null)#.*": "put a space before a comment",
    r"[−–—][.\d].*|[.\d]+e[−–—]\d+": "write the minus sign as a plain hyphen",
    r"[“”‘’].*[“”‘’]": "use straight quotes",
}
_SYNTAX_ADVICE = (
    "Indent with spaces and not tabs, put a space after each colon, and put text that starts with * or holds "
    "backslashes in single quotes"
)


def plain_scalar(text: str) -> Any:
    """Returns the value of unquoted ``text``. Unlike in YAML 1.1, 010 is ten and 1:30 is text."""
    text = text.strip(" \u00a0\u200b\u202f")
    if text == "None" or text.lower() in WORDS:
        return WORDS.get(text.lower())
    if _INTEGER.fullmatch(text):
        return int(text, 16 if "x" in text.lower() else 10)
    return float(re.sub(r"\.(?=[iInN])", "", text)) if _REAL.fullmatch(text) else text


def fix_for_typo(text: str) -> str | None:
    """Returns advice if unquoted ``text`` looks like a mistyped number, list or quotation, or else None."""
    return next((fix for form, fix in _TYPOS.items() if re.fullmatch(form, text)), None)


def read_text(path: Path, max_bytes: int = limits.MAX_FILE_BYTES) -> str:
    """Returns the text of a YAML or JSON file, and refuses one that is larger than ``max_bytes``."""
    # Opening a named pipe would wait for a writer.
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        data = file.read(max_bytes + 1) or b""
    if len(data) > max_bytes:
        raise Refused(f"{path} is larger than the limit of {max_bytes >> 20} MiB. Keep data out of it.")
    # YAML and JSON tell UTF-8, UTF-16 and UTF-32 apart by the same rule.
    return data.decode(json.detect_encoding(data))


def read_config(path: Path) -> tuple[str, Any]:
    """Returns the text of a config file and its parsed contents. Raises ``Refused`` for a bad file."""
    try:
        text = read_text(path)
        limits.check_yaml(text, path, limits.MAX_FILE_VALUES)
        value = yaml.load(text, _Loader)
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise Refused(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Refused(f"{path}, line {line}: it holds a control character. Save it as UTF-8 text.") from error
    except yaml.MarkedYAMLError as error:
        findings = ((error.context_mark, error.context), (error.problem_mark, error.problem))
        cause = ", ".join(f"line {mark.line + 1}: {what}" for mark, what in findings if mark and what)
        raise Refused(f"{path}, {cause}. {error.note or _SYNTAX_ADVICE}.") from error
    return text, {} if value is None else value


def _error(node: yaml.Node, problem: str, fix: str) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark, note=fix)


class _Loader(yaml.SafeLoader):
    """Reads unquoted values with ``plain_scalar``, in place of YAML 1.1's rules."""

    yaml_constructors = {}  # noqa: RUF012
    # Tells an unquoted value from one that is tagged !!str.
    DEFAULT_SCALAR_TAG = f"{_TAG}plain"  # type: ignore[misc]

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        """Checks the keys as they are written, before ``<<`` adds any."""
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key_node, value_node in node.value:
            key = _key(key_node)
            # As a value, `name:tag` is ordinary text, unless it stands where a key would.
            if value_node.start_mark.line > key_node.start_mark.line:
                _check_space(value_node)
            if key in seen and key != "<<":
                raise _error(key_node, f"{key} is set twice", "Keep one")
            seen.add(key)
        return node

    def construct_document(self, node: yaml.Node) -> Any:
        value = super().construct_document(node)
        if not isinstance(value, dict | list | None):
            raise _error(node, "this is not `key: value`", "Put a colon and a space after the key")
        return value

    def construct_value(self, node: Any) -> Any:
        if not node.tag.startswith(_TAG) or "python/" in node.tag.replace("python/tuple", ""):
            raise _error(node, "tags are not read", "Write a plain value, or use _target_")
        if isinstance(node, yaml.MappingNode):
            self.flatten_mapping(node)
            return {_key(key): self.construct_object(value) for key, value in node.value}
        if isinstance(node, yaml.SequenceNode):
            return self.construct_sequence(node)
        if node.style or node.tag == f"{_TAG}str":
            return node.value
        if fix := fix_for_typo(node.value):
            raise _error(node, f"{node.value} would be read as text", f"Quote it, or {fix}")
        return plain_scalar(node.value)


_Loader.add_constructor(None, _Loader.construct_value)


def _key(node: yaml.Node) -> Any:
    """Returns a key as text or as a number. ``on`` and ``null`` stay text."""
    if not isinstance(node, yaml.ScalarNode):
        raise _error(node, "a key must be a name", "Put an interpolation in quotes")
    _check_space(node)
    if node.value.startswith("\u00a0"):
        raise _error(node, "the line is indented with non-breaking spaces", "Use plain ones")
    number = None if node.style else plain_scalar(node.value)
    return number if type(number) in (int, float) else node.value


def _check_space(node: yaml.Node) -> None:
    if isinstance(node, yaml.ScalarNode) and not node.style and re.match(r"\w+:(?!//)", node.value):
        raise _error(node, f"{node.value} would be read as one word", "Put a plain space after its colon")


def _header(text: str, config_path: str) -> str:
    """Returns the ``# @package`` lines at the top of a file. An experiment is global by default.

    Hydra would stop looking for them at any other comment, and put the file's values under the wrong key.
    """
    comments = itertools.takewhile(
        lambda line: line.strip()[:1] in ("", "#") or line == "---", text.splitlines()
    )
    lines = [line for line in comments if re.match(r"\s*#\s*@package\s", line)]
    return "\n".join(lines) or ("# @package _global_" if config_path.startswith("experiment/") else "")


class YamlFolder(FileConfigSource):
    """A Hydra config source for a folder, which uses ``read_config`` and also finds ``.yml`` files."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def _file(self, config_path: str) -> Path | None:
        stem = re.sub(r"\.ya?ml$", "", config_path)
        candidates = [Path(self.path, f"{stem}.{suffix}") for suffix in ("yaml", "yml")]
        found = [path for path in candidates if path.is_file()]
        if len(found) > 1:
            raise Refused(f"{found[0]} and {found[1].name} have the same name. Remove one.")
        return found[0] if found else None

    def is_config(self, config_path: str) -> bool:
        return self._file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        path = self._file(config_path)
        assert path is not None
        text, contents = read_config(path)
        try:
            config = OmegaConf.create(contents)
            header = self._get_header_dict(_header(text, config_path))
        except (OmegaConfBaseException, ValueError) as error:
            raise Refused(f"{path}: {' '.join(str(error).split())}. Fix it.") from error
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)
