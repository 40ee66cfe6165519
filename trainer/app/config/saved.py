"""A run's config in the form that is saved in its folder and its checkpoints."""

import copy
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf, grammar_parser
from omegaconf.errors import GrammarParseError, InterpolationKeyError, OmegaConfBaseException
from pydantic import TypeAdapter, ValidationError

from trainer.app.config import overrides as override_text
from trainer.app.config.limits import MAX_VALUES, SizeLimit, limited_interpolation
from trainer.app.config.schema import Config
from trainer.chain import Refused
from trainer.chain.trees import flatten

RUN_FOLDER = "<run folder>"
"""What ``${hydra:runtime.output_dir}`` resolves to until the job's folder is settled."""

_OUTPUT_DIR = "${hydra:runtime.output_dir}"
_ABSENT = object()


@dataclass
class SavedConfig:
    """A resolved config, with what is needed to compose it again. The field names are saved too."""

    config: Config
    """The config, with every interpolation resolved."""
    references: list[tuple[list[Any], str]] = field(default_factory=list)
    """Where the config had an interpolation of other keys, and its text."""
    choices: dict[str, str] = field(default_factory=dict)
    """The file chosen in each config group."""
    working_folder: str = ""
    overrides: list[str] = field(default_factory=list)

    automatic: Config = field(default_factory=dict)
    """If ``auto`` ran: what it was ``asked``, and the ``values`` that it chose, by dotted key."""
    code_folder: str = ""
    """Where the user's code is imported from. Earlier releases had the working folder only."""

    @property
    def imports_from(self) -> str:
        return self.code_folder or self.working_folder

    @classmethod
    def from_saved(cls, fields: Any, source: object) -> "SavedConfig":
        """Checks the size and the form of what was read from ``source``, which anybody may have written."""
        SizeLimit(f"The config in {source}", 2 * MAX_VALUES).add(fields, depth=-1)
        try:
            saved_config = TypeAdapter(cls).validate_python(fields)
        except ValidationError as error:
            name = ".".join(map(str, error.errors()[0]["loc"]))
            raise Refused(f"{source} is damaged: its {name or 'config'} has the wrong form.") from error
        SizeLimit(f"The config in {source}").add(saved_config.config)
        if not _is_choice_of_auto(saved_config.automatic):
            raise Refused(f"{source} is damaged: it records a choice that auto cannot have made.")
        # Also turns tuples into lists, which every later step takes for granted.
        return replace(saved_config, config=map_strings(saved_config.config, lambda _, text: text))

    @classmethod
    def of(
        cls, composed: DictConfig, choices: dict[str, str], working_folder: str, overrides: list[str]
    ) -> "SavedConfig":
        """Resolves the config that Hydra composed, and remembers its references to other keys."""
        try:
            with limited_interpolation("The config"):
                config: Any = OmegaConf.to_container(
                    composed, resolve=True, throw_on_missing=True, enum_to_str=True
                )
        except OmegaConfBaseException as error:
            raise Refused(f"{error.full_key}: {str(error).splitlines()[0]}. {_fix(error)}") from error
        SizeLimit("The config").add(config)
        # Resolvers that read the clock or the environment must keep their first values on resume.
        references = [
            (path, text)
            for path, text in strings_in(OmegaConf.to_container(composed))
            if "${" in text and not calls_resolver(text)
        ]
        return cls(
            map_strings(config, lambda _, text: override_text.expanded(text)),
            references,
            choices,
            working_folder,
            overrides,
        )

    def with_run_folder(self, folder: object) -> Config:
        """Returns the config with ``folder`` in place of ``RUN_FOLDER``."""
        return map_strings(self.config, lambda _, text: text.replace(RUN_FOLDER, str(folder)))

    def checkpoint_url(self, folder: object) -> str | None:
        """Returns ``checkpoint.url`` for a run in ``folder``."""
        url = value_at(self.config, ("checkpoint", "url"))
        return url.replace(RUN_FOLDER, str(folder)) if isinstance(url, str) else None

    def with_checkpoint_url(self, url: str | None) -> "SavedConfig":
        """Returns a copy whose ``checkpoint.url`` is ``url``, and follows no other key."""
        section = self.config.get("checkpoint")
        config = {**self.config, "checkpoint": (section if isinstance(section, dict) else {}) | {"url": url}}
        references = [entry for entry in self.references if entry[0] != ["checkpoint", "url"]]
        return replace(self, config=config, references=references)

    def _inputs_of_auto(self) -> Config:
        return {
            "auto": self.config["strategy"].get("auto"),
            "batch_size": self.config["data"].get("batch_size"),
        }

    def with_auto_resolved(self, values: Config) -> "SavedConfig":
        """Returns a copy in which ``values``, by dotted key, replace the ``auto`` block that chose them."""
        config = copy.deepcopy(self.config)
        del config["strategy"]["auto"]
        for key, value in values.items():
            section, name = key.split(".")
            config[section][name] = value
        return replace(self, config=config, automatic={"asked": self._inputs_of_auto(), "values": values})

    def following(self, saved: "SavedConfig") -> "SavedConfig":
        """Returns this config with what ``auto`` chose for ``saved``, if its inputs are the same again."""
        if "auto" in self.config["strategy"] and self._inputs_of_auto() == saved.automatic.get("asked"):
            return self.with_auto_resolved(saved.automatic["values"])
        return self if self.automatic else replace(self, automatic=saved.automatic)

    def with_references(self) -> Config:
        """Returns the config with its interpolations restored, so that they follow a new override."""
        config: Any = OmegaConf.create(escaped(self.config))
        with limited_interpolation("The saved config"):
            for path, text in self.references:
                if path and not calls_resolver(text):
                    self._restore_reference(config, path, text)
        return OmegaConf.to_container(config)  # type: ignore[return-value]

    def _restore_reference(self, config: DictConfig, path: list[Any], text: str) -> None:
        value = value_at(self.config, path, _ABSENT)
        parent = config
        if value is _ABSENT:
            return
        for part in path[:-1]:
            # Through another reference, this one would be written to a key that it does not name.
            if OmegaConf.is_interpolation(parent, part):
                return
            parent = value_at(parent, [part])
            if not OmegaConf.is_config(parent):
                return
        try:
            parent[path[-1]] = text
            # A value that was edited by hand wins over its reference.
            fits = _OUTPUT_DIR in text or parent[path[-1]] == value
        except OmegaConfBaseException:
            fits = False
        if not fits:
            parent[path[-1]] = escaped(value)


def calls_resolver(text: str) -> bool:
    """Whether an interpolation may do more than look up other keys or the run's folder."""
    if "${" not in text or ":" not in text:
        return False
    try:
        nodes = [grammar_parser.parse(text)]
    except (GrammarParseError, RecursionError):
        return True
    while nodes:
        node = nodes.pop()
        is_resolver = isinstance(node, grammar_parser.OmegaConfGrammarParser.InterpolationResolverContext)
        if is_resolver and node.getChild(1).getText() != "oc.select" and node.getText() != _OUTPUT_DIR:
            return True
        nodes += getattr(node, "children", None) or ()
    return False


def _is_choice_of_auto(automatic: Config) -> bool:
    """Whether ``automatic`` sets only what ``auto`` can: built-in blocks, batch size and background saves."""
    values = automatic.get("values") if automatic else {}
    return isinstance(values, dict) and all(
        (key in ("data.batch_size", "checkpoint.background") and isinstance(value, int))
        or (re.fullmatch(r"strategy\.\w+", str(key)) and isinstance(value, dict) and "_target_" not in value)
        for key, value in values.items()
    )


def _fix(error: OmegaConfBaseException) -> str:
    name = re.search(r"'([A-Z_][A-Z_\d]*)'", str(error))
    if name and isinstance(error, InterpolationKeyError):
        return f"For an environment variable, write ${{oc.env:{name[1]}}}."
    return f"Give it a value: {error.full_key}=VALUE."


def value_at(node: Any, path: Sequence[Any], default: Any = None) -> Any:
    """Returns the value under the keys and indices in ``path``, or ``default`` if there is none."""
    try:
        for part in path:
            node = node[part]
    except (LookupError, TypeError, OmegaConfBaseException):
        return default
    return node


def strings_in(tree: Any) -> list[tuple[list[Any], str]]:
    """Returns the path and the text of every string in ``tree``."""
    return [(list(path), value) for path, value in flatten(tree).items() if isinstance(value, str)]


def map_strings(value: Any, change: Callable[[list[Any], str], Any], path: tuple[Any, ...] = ()) -> Any:
    """Returns a copy with ``change(path, text)`` in place of each string, and lists in place of tuples."""
    if isinstance(value, dict):
        return {key: map_strings(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change, (*path, index)) for index, item in enumerate(value)]
    return change(list(path), value) if isinstance(value, str) else value


def escaped(config: Any) -> Any:
    """Escapes every string in ``config``, so that OmegaConf does not read an interpolation in it."""
    return map_strings(config, lambda _, text: override_text.escaped(text))
