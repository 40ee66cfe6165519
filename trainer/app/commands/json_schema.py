"""``command=schema``: writes a JSON Schema of the config, with which editors check YAML files."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from hydra.core.config_loader import ConfigLoader

from trainer.app.config.keys import TARGET_GROUPS, Choice, Key, choices_of, fields_of, summary_of
from trainer.app.config.overrides import key_of
from trainer.app.config.schema import COMMANDS, SECTIONS, Config, Settings
from trainer.blocks import CHOICES
from trainer.chain import Refused
from trainer.engine.checkpoint.files import atomic
from trainer.engine.param_groups import ParamGroup

log = logging.getLogger("trainer")

FILE = "chain-trainer.schema.json"

# Any value may be an interpolation, be left to the command line, or come from the data.
_DEFERRED = {"type": "string", "pattern": r"\$\{|^\?\?\?$|^from_data(\.|$)"}
_NULL = {"type": "null"}
_HAS_TARGET = {"type": "object", "required": ["_target_"]}
# After a validator of the project's, pydantic writes bounds under its own names.
_BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
_SCHEDULER_TIMING = {
    "interval": Key({"enum": ["step", "epoch"]}, "When Lightning steps it.", listed=False),
    "frequency": Key({"type": "integer"}, "How many of those pass between its steps.", listed=False),
    "monitor": Key({"type": "string"}, "The metric that it follows.", listed=False),
}


def write_schema(loader: ConfigLoader, root: str, defaults: Config, overrides: Sequence[str]) -> int:
    """Writes the schema into the current folder, and says how to use it. Returns exit code 0."""
    for line in overrides:
        if key_of(line) != "command":
            raise Refused(f"{key_of(line)} would have no effect on command=schema. Leave it out.")
    text = json.dumps(json_schema(loader, root, defaults), indent=1, ensure_ascii=False, default=str)
    try:
        atomic.write_text(Path(FILE), f"{text}\n")
    except OSError as error:
        raise Refused(f"{FILE} cannot be written: {error.strerror}. Run this in another folder.") from error
    log.info(
        f"The schema is {FILE}. Start a file in conf/experiment with this line:\n"
        f"  # yaml-language-server: $schema=../../{FILE}\n"
        "For a file of another group, such as conf/data, add #/definitions/data to it."
    )
    return 0


def json_schema(loader: ConfigLoader, root: str, defaults: Config) -> Config:
    """Returns the schema of a whole config, of which a file may hold any part.

    Args:
        loader: Finds the config groups, with a user's files in them.
        root: The name of the primary config.
        defaults: Its values, as they are written.
    """
    definitions = {"defaults": _defaults_list(loader), "strategy": _strategy()}
    for name, section in SECTIONS.items():
        definitions[name] = _object(fields_of(section, defaults.get(name)))
    definitions["trainer"]["properties"]["max_steps"]["anyOf"].append({"const": "auto"})
    conditions = []
    for group in TARGET_GROUPS:
        choices = choices_of(loader, root, group)
        definitions[group] = _group(group, choices)
        for name, choice in choices.items():
            definitions[f"{group}.{name}"] = _arguments(group, choice)
            conditions.append(_if_chosen(group, name))
    for name in ("strategy", "cluster", *TARGET_GROUPS):
        definitions[name]["properties"]["defaults"] = {"type": "array"}
    keys = fields_of(Settings, defaults)
    schemas = {name: _reference(name) for name in keys.keys() & definitions.keys()} | {
        "command": {"enum": list(COMMANDS)},
        "param_groups": {"type": "array", "items": _object(fields_of(ParamGroup)) | {"required": ["match"]}},
    }
    whole = _object(keys)
    for name, schema in schemas.items():
        whole["properties"][name] = {"description": keys[name].description, "anyOf": [schema, _DEFERRED]}
    whole["properties"] |= {"defaults": _reference("defaults"), "hydra": {"type": "object"}}
    header = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "chain-trainer config"}
    return header | whole | {"type": ["object", "null"], "allOf": conditions, "definitions": definitions}


def _reference(name: str) -> Config:
    return {"$ref": f"#/definitions/{name}"}


def _object(keys: Mapping[str, Key], also: Sequence[Config] = ()) -> Config:
    """A mapping with no other keys than ``keys``, whose values may also match one of ``also``."""
    properties = {
        name: {"description": key.description, "anyOf": [_as_files_are_read(key.schema), _DEFERRED, *also]}
        | ({"default": key.default} if key.listed else {})
        for name, key in keys.items()
    }
    return {"type": "object", "properties": properties, "additionalProperties": False}


def _as_files_are_read(schema: Config) -> Config:
    """Widens pydantic's schema of a value to what a config may hold in its place, in draft 7's words."""
    dropped = ("title", "default", "description", "format", "prefixItems")
    schema = {_BOUNDS.get(key, key): value for key, value in schema.items() if key not in dropped}
    if "anyOf" in schema:
        schema["anyOf"] = [_as_files_are_read(each) for each in schema["anyOf"]]
    if "properties" in schema:
        schema["properties"] = {
            name: {"anyOf": [_as_files_are_read(each), _DEFERRED]}
            for name, each in schema["properties"].items()
        }
    if isinstance(schema.get("items"), dict):
        is_text = schema["items"].get("type") == "string"
        schema["items"] = {"anyOf": [_as_files_are_read(schema["items"]), _DEFERRED]}
        if is_text:
            # One pattern needs no list around it.
            schema["type"] = ["array", "string"]
    if schema == {"type": "string"}:
        # Names such as labels may look like numbers.
        schema["type"] = ["string", "number"]
    return schema


def _arguments(group: str, choice: Choice) -> Config:
    keys = choice.keys | (_SCHEDULER_TIMING if group == "scheduler" else {})
    schema = _object(keys, also=[_HAS_TARGET, *([_NULL] if group == "optimizer" else [])])
    return schema | {"patternProperties": {"^_|^defaults$": {}}, "additionalProperties": choice.is_open}


def _group(group: str, choices: dict[str, Choice]) -> Config:
    """A section that offers the keys of all its choices, and checks those of the ``_target_`` it names."""
    properties: Config = {
        name: {"description": key.description}
        for choice in choices.values()
        for name, key in choice.keys.items()
        if key.listed
    }
    by_target = {choice.target: name for name, choice in choices.items()}
    properties["_target_"] = {"type": "string", "examples": list(by_target)}
    conditions = [
        {
            "if": _HAS_TARGET | {"properties": {"_target_": {"const": target}}},
            "then": _reference(f"{group}.{name}"),
        }
        for target, name in by_target.items()
    ]
    return {"type": ["object", "null"], "properties": properties, "allOf": conditions}


def _if_chosen(group: str, name: str) -> Config:
    """Checks a section against the choice that the file's defaults list makes for it."""
    entry = {"type": "object", "minProperties": 1, "additionalProperties": False}
    entry["patternProperties"] = {f"^(override )?/?{group}$": {"const": name}}
    return {
        "if": {"required": ["defaults"], "properties": {"defaults": {"type": "array", "contains": entry}}},
        "then": {"properties": {group: {"if": _HAS_TARGET, "else": _reference(f"{group}.{name}")}}},
    }


def _defaults_list(loader: ConfigLoader) -> Config:
    # The names are offered and not required, because a file may be newer than the schema.
    choices = {
        f"{prefix}{group}": {"examples": options}
        for group in loader.list_groups("")
        if group != "hydra" and (options := loader.get_group_options(group))
        for prefix in ("override /", "/", "")
    }
    return {"type": "array", "items": {"type": ["string", "object"], "properties": choices}}


def _strategy() -> Config:
    blocks: dict[str, Any] = {
        name: {
            "description": summary_of(block),
            "if": _HAS_TARGET,
            "else": _object(fields_of(block)) | {"type": ["object", "null", "boolean"]},
        }
        for name, block in CHOICES.items()
    }
    return {"type": "object", "properties": blocks, "additionalProperties": _HAS_TARGET}
