"""Config files as people save and type them: the clean reading, or the file, the line and the fix."""

import codecs
import itertools
import re
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.chain import Refused

MOST_BYTES = 1 << 20
MOST_VALUES = 20_000
MOST_DEPTH = 32

WORDS = {
    **dict.fromkeys(("true", "yes", "on"), True),
    **dict.fromkeys(("false", "no", "off"), False),
    **dict.fromkeys(("null", "~", ""), None),
}
_INTEGER = re.compile(r"[-+]?(\d+|\d{1,3}(_\d{3})+|0x[\da-f]+)", re.ASCII | re.IGNORECASE)
_REAL = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|\.?inf|\.nan)", re.ASCII | re.IGNORECASE)
_DOUBTFUL = {
    r"[-+]?\d+,\d+(e[-+]?\d+)?": "write a number with a point and no commas",
    r"\(\s*[-+.\d][-+.\de\s,]*\)": "write a list in square brackets",
    r"([-+.\d][-+.\de]*|true|false|null)#.*": "put a space before a comment",
    r"[−–—][.\d].*|[.\d]+e[−–—]\d+": "write the minus sign as a plain hyphen",
    r"[“”‘’].*[“”‘’]": "use straight quotes",
}
_SCANNER_FIXES = {
    "\\t": "Use spaces in place of tabs.",
    "alias": "Put a value that starts with * in quotes.",
    "double-quoted": "Put text with backslashes in single quotes.",
    "mapping values are not allowed": "Check the indent, and the space after each colon here and above.",
    "could not find expected ':'": "Put a space after the colon.",
}


def plain_scalar(text: str) -> Any:
    """An unquoted value. Unlike in YAML 1.1, 010 is ten and 1:30 is text."""
    text = text.strip(" \u00a0\u200b\u202f")
    if text == "None" or text.lower() in WORDS:
        return WORDS.get(text.lower())
    if _INTEGER.fullmatch(text):
        return int(text, 16 if "x" in text.lower() else 10)
    return float(re.sub(r"\.(?=[iInN])", "", text)) if _REAL.fullmatch(text) else text


def doubt_about(text: str) -> str | None:
    return next((fix for form, fix in _DOUBTFUL.items() if re.fullmatch(form, text)), None)


def read_config(path: Path) -> tuple[str, Any]:
    """The file's text and its contents."""
    text = _decode(path)
    try:
        depth = 0
        for event in yaml.parse(text, yaml.SafeLoader):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MOST_DEPTH:
                raise Refused(f"{path} nests deeper than {MOST_DEPTH} levels. Flatten it.")
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(filter(None, (error.context, error.problem)))
        fix = next((fix for sign, fix in _SCANNER_FIXES.items() if sign in cause), "Fix the YAML there.")
        mark = error.context_mark if "simple key" in cause else error.problem_mark
        raise Refused(f"{path}, line {mark.line + 1 if mark else 1}: {cause}. {fix}") from error
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise Refused(f"{path}, line {line}: it holds a control character. Save it as UTF-8 text.") from error
    reader = _Reader(path)
    value = None if root is None else reader.value(root, 0)
    if root is not None and not isinstance(value, dict | list | None):
        raise reader.refusal(root, "this is not `key: value`. Put a colon and a space after the key")
    return text, {} if value is None else value


def _decode(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise Refused(f"{path} cannot be read: {error.strerror}.") from error
    if len(data) > MOST_BYTES:
        raise Refused(
            f"{path} is larger than {MOST_BYTES >> 20} MiB, the limit for a config. Keep data out of it."
        )
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        text = data.decode(
            "utf-32" if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)) else encoding
        )
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Refused(f"{path}, line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    return re.sub(r"\r\n?", "\n", text)


class _Reader:
    def __init__(self, path: Path) -> None:
        self.path, self.count = path, 0

    def refusal(self, node: yaml.Node, what: str) -> Refused:
        return Refused(f"{self.path}, line {node.start_mark.line + 1}: {what}.")

    def value(self, node: yaml.Node, depth: int) -> Any:
        self.count += 1
        if self.count > MOST_VALUES or depth > MOST_DEPTH:
            raise Refused(
                f"{self.path} holds more than {MOST_VALUES} values or {MOST_DEPTH} levels, with its aliases "
                "written out. Keep data out of it."
            )
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag.replace("python/tuple", ""):
            raise self.refusal(node, "tags are not read. Write a plain value, or use _target_")
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, depth)
        if isinstance(node, yaml.SequenceNode):
            return [self.value(item, depth + 1) for item in node.value]
        assert isinstance(node, yaml.ScalarNode)
        if node.style or self._source(node).startswith("!!str"):
            return node.value
        if fix := doubt_about(node.value):
            raise self.refusal(node, f"{node.value} would be read as text: {fix}, or quote it")
        return plain_scalar(node.value)

    def _source(self, node: yaml.Node) -> str:
        return (node.start_mark.buffer or "")[node.start_mark.pointer : node.end_mark.pointer]

    def _mapping(self, node: yaml.MappingNode, depth: int) -> dict[Any, Any]:
        merged: dict[Any, Any] = {}
        own: dict[Any, Any] = {}
        for key_node, value_node in node.value:
            if not isinstance(key_node, yaml.ScalarNode):
                raise self.refusal(key_node, "a key must be a name. Put an interpolation in quotes")
            key, value = key_node.value, self.value(value_node, depth + 1)
            if not key_node.style and type(plain_scalar(key)) in (int, float):
                key = plain_scalar(key)
            for part in (key_node, value_node):
                # As a value, `name:tag` is ordinary text, unless it stands where a key would.
                placed = part is key_node or part.start_mark.line > key_node.start_mark.line
                if placed and _lacks_space(part):
                    raise self.refusal(part, f"{part.value} needs a plain space after its colon")
            if key_node.tag.endswith(":merge"):
                for base in reversed(value if isinstance(value, list) else [value]):
                    if not isinstance(base, dict):
                        raise self.refusal(key_node, "<< takes a mapping")
                    merged.update(base)
            elif key in own:
                raise self.refusal(key_node, f"{key} is set twice. Keep one")
            elif isinstance(key, str) and key[:1] == "\u00a0":
                raise self.refusal(key_node, "the line is indented with non-breaking spaces. Use plain ones")
            else:
                own[key] = value
        return merged | own


def _lacks_space(node: yaml.Node) -> bool:
    return isinstance(node, yaml.ScalarNode) and not node.style and bool(re.match(r"\w+:(?!//)", node.value))


def _header(text: str, config_path: str) -> str:
    """Hydra would stop looking for ``# @package`` at any other comment, and misplace the file's values."""
    comments = itertools.takewhile(
        lambda line: line.strip()[:1] in ("", "#") or line == "---", text.split("\n")
    )
    lines = [line for line in comments if re.match(r"\s*#\s*@package\s", line)]
    return "\n".join(lines) or ("# @package _global_" if config_path.startswith("experiment/") else "")


class YamlFolder(FileConfigSource):
    """Hydra's folder source, with this reading of YAML, and ``.yml`` too."""

    @staticmethod
    def scheme() -> str:
        return "yaml"

    def _file(self, config_path: str) -> Path | None:
        stem = re.sub(r"\.ya?ml$", "", config_path)
        found = [
            path for suffix in ("yaml", "yml") if (path := Path(self.path, f"{stem}.{suffix}")).is_file()
        ]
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
            config, header = OmegaConf.create(contents), self._get_header_dict(_header(text, config_path))
        except (OmegaConfBaseException, ValueError) as error:
            raise Refused(f"{path}: {' '.join(str(error).split())}. Fix it.") from error
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", config, header)
