"""Every config key with its type, default and description, read from the code and the config files."""

import inspect
import typing
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from docstring_parser import DocstringStyle, parse, parse_from_object
from hydra.core.config_loader import ConfigLoader
from hydra.types import RunMode
from omegaconf import OmegaConf
from pydantic import BaseModel, PydanticUserError, TypeAdapter

from trainer.app.config import targets
from trainer.app.config.compose import UNLISTED_KEYS
from trainer.app.config.schema import Config
from trainer.chain import Refused

TARGET_GROUPS = ("task", "model", "data", "optimizer", "scheduler")
"""The config groups whose files name a ``_target_`` and its arguments."""


@dataclass(frozen=True)
class Key:
    """One key. ``schema`` is the JSON Schema of its value, and ``listed`` says whether it has a default."""

    schema: Config
    description: str = ""
    default: Any = None
    listed: bool = True


@dataclass(frozen=True)
class Choice:
    """One file of a config group. With ``is_open``, its target may take other keys too."""

    target: str
    summary: str
    keys: dict[str, Key]
    is_open: bool


def summary_of(documented: Any) -> str:
    """Returns the first line of a docstring."""
    return (inspect.getdoc(documented) or "").partition("\n")[0]


def fields_of(model: type[BaseModel], defaults: Config | None = None) -> dict[str, Key]:
    """Returns the keys of a section or a block. ``defaults`` replace those of the class."""
    schema = model.model_json_schema()
    descriptions = _descriptions(model)
    return {
        name: Key(
            _inlined(own, schema.get("$defs", {})),
            descriptions.get(name, ""),
            (defaults or {}).get(name, own.get("default")),
        )
        for name, own in schema["properties"].items()
    }


def choices_of(loader: ConfigLoader, root: str, group: str) -> dict[str, Choice]:
    """Returns the choices of one of ``TARGET_GROUPS`` that name a target, a user's among them.

    Args:
        loader: Finds the config files.
        root: The name of the primary config.
        group: The group.
    """
    choices = {}
    for name in loader.get_group_options(group):
        config: Any = OmegaConf.to_container(
            loader.load_configuration(root, [f"{group}={name}"], RunMode.RUN)
        )
        if isinstance(section := config.get(group), dict) and "_target_" in section:
            choices[name] = _choice(group, section)
    # A docstring may leave a common key to that of another class.
    known = {name: key for each in choices.values() for name, key in each.keys.items() if key.description}
    for choice in choices.values():
        for name, key in choice.keys.items():
            if not key.description and name in known and choice.target.startswith("trainer."):
                choice.keys[name] = replace(key, description=known[name].description)
    return choices


def _choice(group: str, section: Config) -> Choice:
    values = {name: value for name, value in section.items() if not name.startswith("_")}
    try:
        target = targets.locate(group, section["_target_"])
    except Refused:
        return Choice(section["_target_"], "", {name: Key({}, "", values[name]) for name in values}, True)
    for name in UNLISTED_KEYS.get(section["_target_"], ()):
        values.setdefault(name, targets.parameters(target)[name].default)
    descriptions, hints = _descriptions(target), _annotations(target)
    named = [
        name
        for name, each in targets.parameters(target).items()
        if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)
    ]
    keys = {
        name: Key(
            _schema_of(hints.get(name, Any)), descriptions.get(name, ""), values.get(name), name in values
        )
        for name in (*values, *named)
    }
    return Choice(section["_target_"], summary_of(target), keys, targets.takes_any_keyword(target))


def _annotations(target: Callable[..., Any]) -> dict[str, Any]:
    function = target.__init__ if isinstance(target, type) else target  # type: ignore[misc]
    # An annotation may name what is imported only for type checkers.
    with suppress(NameError, TypeError):
        return typing.get_type_hints(function, include_extras=True)
    return {}


def _schema_of(annotation: Any) -> Config:
    """The JSON Schema of a type, or the one that takes anything for a type that JSON lacks."""
    with suppress(PydanticUserError):
        schema = TypeAdapter(annotation).json_schema()
        return _inlined(schema, schema.get("$defs", {}))
    return {}


def _inlined(schema: Any, definitions: Config, inside: Iterable[str] = ()) -> Any:
    """``schema`` with its references written out, so that it can stand anywhere."""
    if isinstance(schema, list):
        return [_inlined(item, definitions, inside) for item in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(reference := schema.get("$ref"), str):
        name = reference.rpartition("/")[2]
        return {} if name in inside else _inlined(definitions[name], definitions, [*inside, name])
    return {key: _inlined(value, definitions, inside) for key, value in schema.items() if key != "$defs"}


def _descriptions(documented: Any) -> dict[str, str]:
    """What the docstrings of a function, or of a class and its bases, say of each argument or attribute."""
    found: dict[str, str] = {}
    for each in reversed(getattr(documented, "__mro__", [documented])):
        # Lightning's and pydantic's base classes document no key of a config.
        if each is not documented and not each.__module__.startswith(("trainer.", documented.__module__)):
            continue
        try:
            docstring = parse_from_object(each, DocstringStyle.GOOGLE)
        except Exception:  # A user's class may have no source file, or a docstring of another style.
            docstring = parse(None)
        found |= {arg.arg_name: " ".join((arg.description or "").split()) for arg in docstring.params}
    return found
