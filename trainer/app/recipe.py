"""A run's config in the form that it is saved in, and comes back from."""

import copy
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from trainer.app import overrides as typed
from trainer.app.settings import Config
from trainer.chain import Refused

RUN_FOLDER = "<run folder>"
"""What ``${hydra:runtime.output_dir}`` resolves to until the job's folder is settled."""

# Other keys and the run's folder follow an override. The clock and the environment must not move.
_FROZEN_RESOLVER = re.compile(r"\$\{\s*(?!hydra:runtime\.output_dir\}|oc\.select:)[\w.]+\s*:")


@dataclass
class Recipe:
    config: Config
    """Resolved."""
    references: list[tuple[list[Any], str]] = field(default_factory=list)
    """Where the config had an interpolation of other keys, and its text."""
    choices: dict[str, str] = field(default_factory=dict)
    """The file chosen in each config group."""
    working_folder: str = ""
    overrides: list[str] = field(default_factory=list)

    automatic: Config = field(default_factory=dict)
    """If ``auto`` ran: what it was ``asked``, and the ``values`` that it chose, by dotted key."""

    @classmethod
    def of(
        cls, composed: DictConfig, choices: dict[str, str], working_folder: str, overrides: list[str]
    ) -> "Recipe":
        try:
            config: Any = OmegaConf.to_container(
                composed, resolve=True, throw_on_missing=True, enum_to_str=True
            )
        except OmegaConfBaseException as error:
            raise Refused(f"{error.full_key}: {str(error).splitlines()[0]}. {_fix(error)}") from error
        references = []

        def note(path: list[Any], text: str) -> str:
            if "${" in text and not _FROZEN_RESOLVER.search(text):
                references.append((path, text))
            return text

        map_strings(OmegaConf.to_container(composed), note)
        return cls(
            map_strings(config, lambda _, text: typed.expanded(text)),
            references,
            choices,
            working_folder,
            overrides,
        )

    def placed_in(self, folder: object) -> Config:
        return map_strings(self.config, lambda _, text: text.replace(RUN_FOLDER, str(folder)))

    def _asked_of_auto(self) -> Config:
        return {
            "auto": self.config["strategy"].get("auto"),
            "batch_size": self.config["data"].get("batch_size"),
        }

    def with_auto_resolved(self, values: Config) -> "Recipe":
        config = copy.deepcopy(self.config)
        del config["strategy"]["auto"]
        for key, value in values.items():
            section, name = key.split(".")
            config[section][name] = value
        return replace(self, config=config, automatic={"asked": self._asked_of_auto(), "values": values})

    def following(self, saved: "Recipe") -> "Recipe":
        """Takes over what ``auto`` chose for ``saved``, if it is asked the same again."""
        if "auto" in self.config["strategy"] and self._asked_of_auto() == saved.automatic.get("asked"):
            return self.with_auto_resolved(saved.automatic["values"])
        return self if self.automatic else replace(self, automatic=saved.automatic)

    def reopened(self) -> Config:
        """The config to compose from again, in which references follow the keys that they name."""
        config = escaped(self.config)
        for path, text in self.references:
            trial = copy.deepcopy(config)
            with suppress(LookupError, TypeError, OmegaConfBaseException):
                _at(trial, path[:-1])[path[-1]] = text
                # A value that was edited by hand wins over its reference.
                if "${hydra:" in text or _at(OmegaConf.create(trial), path) == _at(self.config, path):
                    config = trial
        return config


def _fix(error: OmegaConfBaseException) -> str:
    name = re.search(r"key '([A-Z_][A-Z_\d]*)' not found", str(error))
    if name:
        return f"For an environment variable, write ${{oc.env:{name[1]}}}."
    return f"Give it a value: {error.full_key}=VALUE."


def _at(node: Any, path: list[Any]) -> Any:
    for part in path:
        node = node[part]
    return node


def map_strings(value: Any, change: Callable[[list[Any], str], Any], path: tuple[Any, ...] = ()) -> Any:
    if isinstance(value, dict):
        return {key: map_strings(item, change, (*path, key)) for key, item in value.items()}
    if isinstance(value, list):
        return [map_strings(item, change, (*path, index)) for index, item in enumerate(value)]
    return change(list(path), value) if isinstance(value, str) else value


def escaped(config: Any) -> Any:
    """Keeps OmegaConf from reading resolved text as an interpolation."""
    return map_strings(config, lambda _, text: typed.escaped(text))
