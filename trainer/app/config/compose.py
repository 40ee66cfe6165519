"""Hydra's config loader, extended for blocks and size limits. Most uses of Hydra's private API are here."""

import copy
import itertools
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hydra import version
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra._internal.sources_registry import SourcesRegistry
from hydra._internal.utils import create_config_search_path, get_args_parser
from hydra.core.config_search_path import SearchPathQuery
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.types import Override, OverrideType
from hydra.errors import ConfigCompositionException, MissingConfigException
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import OmegaConfBaseException

from trainer.app.config.limits import MAX_INCLUDED_FILES, MAX_VALUES, SizeLimit, limited_interpolation
from trainer.app.config.validation import unknown_keys
from trainer.app.config.yaml_files import YamlFolder, fix_for_typo, plain_scalar
from trainer.blocks import CHOICES
from trainer.chain import Refused
from trainer.chain.errors import Problems, suggest
from trainer.chain.trees import Keys, map_leaves

__all__ = ["Hydra", "get_args_parser", "start_hydra"]

DEFAULT_STEPS = 300
DEFAULT_VALIDATION_STEPS = 100
_OPEN_SECTIONS = ("data", "model", "task", "optimizer", "scheduler", "logger", "callbacks")
# Keys that need no plus. The default task's file cannot list them, as it also serves other `_target_`s.
UNLISTED_KEYS = {"trainer.tasks.language_model.LanguageModel": ("aux_loss", "chunked_head")}


def start_hydra(folders: list[Path]) -> Hydra:
    """Returns a Hydra that looks for config groups in ``folders``, in their order."""
    version.setbase("1.3")
    SourcesRegistry.instance().register(YamlFolder)
    search_path = create_config_search_path(None)
    for folder in folders:
        search_path.prepend(
            "main", f"{YamlFolder.scheme()}://{os.path.abspath(folder)}", SearchPathQuery(provider="schema")
        )
    hydra = Hydra("chain-trainer", _Loader(search_path))
    GlobalHydra.instance().clear()
    GlobalHydra.instance().initialize(hydra)
    return hydra


def leaves(value: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of everything in ``value`` that is not a mapping with entries."""
    if isinstance(value, Mapping) and (value or not prefix):
        for key, item in value.items():
            yield from leaves(item, f"{prefix}.{key}" if prefix else str(key))
    else:
        yield prefix, value


class _Loader(ConfigLoaderImpl):
    """Composes a config as Hydra does, fills in defaults, and refuses unknown keys with advice."""

    _overrides: list[Override]
    _problems: list[str]
    _sweeps_chains: bool

    def load_configuration(
        self, config_name: str | None, overrides: list[str], *args: Any, **kwargs: Any
    ) -> Any:
        try:
            with limited_interpolation("The config"):
                config = super().load_configuration(config_name, overrides, *args, **kwargs)
                _try_resolving(config.hydra)
        except MissingConfigException as error:
            raise Refused(self._explain_missing_file(error)) from error
        except ConfigCompositionException as error:
            raise Refused(self._explain_composition_error(error)) from error
        except AssertionError as error:
            # Hydra fails an assertion while it formats its own error about the defaults list.
            raise Refused(
                "A config file's defaults list has an entry after an override. Put overrides last."
            ) from error
        with open_dict(config), limited_interpolation("The config"):
            _fill_block_defaults(config)
            _resolve_auto_limits(config)
        tree: Any = OmegaConf.to_container(config)
        SizeLimit("The config").add(tree)
        Problems([*self._problems, *unknown_keys(tree)]).refuse()
        return config

    def _parse_overrides_and_create_caching_repo(self, config_name: str | None, overrides: list[str]) -> Any:
        parsed, repo = super()._parse_overrides_and_create_caching_repo(config_name, overrides)
        _limit_loading(repo)
        self._overrides = []
        self._sweeps_chains = any(o.key_or_group == "strategy" and o.is_sweep_override() for o in parsed)
        for override in parsed:
            names_group = repo.group_exists(override.key_or_group) and not isinstance(override.value(), dict)
            if not (names_group or override.is_hydra_override() or override.is_delete() or override.package):
                override._value = map_leaves(override._value, partial(_as_in_yaml, override))
                self._overrides.append(copy.copy(override))
                # Hydra would advise a plus for a typo, and forbid one on a key that has a default.
                override.type = OverrideType.FORCE_ADD
        return parsed, repo

    def _compose_config_from_defaults_list(self, defaults: list[Any], repo: Any) -> DictConfig:
        config = super()._compose_config_from_defaults_list(defaults, repo)
        _fill_block_defaults(config)
        # A sweep's own config lacks the blocks that it sweeps over. Their keys are checked for each job.
        checked = [
            override
            for override in self._overrides
            if not (self._sweeps_chains and override.key_or_group.startswith("strategy."))
        ]
        self._problems = [*self._compare_presets(defaults, repo), *_check_overrides(checked, config)]
        return config

    def _load_single_config(self, default: Any, repo: Any) -> Any:
        result = super()._load_single_config(default, repo)
        # A bare `amp:` means on, and must not erase what another file has set.
        for name, block in _blocks_in(result.config).items():
            if block is None:
                OmegaConf.update(result.config, f"strategy.{name}", {})
        return result

    def _compare_presets(self, defaults: list[Any], repo: Any) -> list[str]:
        """Returns a problem for each key on which two chosen strategy files disagree.

        A file may override those that it includes, but not another that was chosen beside it.
        """
        parents = {d.config_path: d.parent for d in defaults if d.config_path.startswith("strategy/")}
        presets: dict[str, dict[str, Any]] = {}
        for default in defaults:
            top = default.config_path
            if top in parents:
                while parents[top] in parents:
                    top = parents[top]
                found = leaves(OmegaConf.to_container(self._load_single_config(default, repo).config))
                preset = presets.setdefault(top.removeprefix("strategy/"), {})
                preset.update({key: value for key, value in found if value != {}})
        settled = tuple(f"{override.key_or_group}." for override in self._overrides)
        first: dict[str, tuple[str, Any]] = {}
        disagreements = {}
        for name, values in sorted(presets.items()):
            for key, value in values.items():
                other, wanted = first.setdefault(key, (name, value))
                if wanted != value and not f"{key}.".startswith(settled):
                    disagreements[key] = (
                        f"{key}: the presets {other} and {name} disagree, with {wanted} and {value}. "
                        f"Drop one, or settle it with {key}=VALUE."
                    )
        return list(disagreements.values())

    def _explain_missing_file(self, error: MissingConfigException) -> str:
        group, _, name = str(error.missing_cfg_file).rpartition("/")
        if not group or error.missing_cfg_file is None:
            return str(error).splitlines()[0]
        hint = suggest(name, self.get_group_options(group))
        return (
            f"{group}={name}: there is no {group}/{name}.yaml among the built-in files or in ./conf. {hint}"
        )

    def _explain_composition_error(self, error: ConfigCompositionException) -> str:
        cause = str(error.__cause__).splitlines()[0] if error.__cause__ else ""
        return " ".join(f"{error} {cause}".split())


def _limit_loading(repo: Any) -> None:
    """Limits how many files and values ``repo`` loads.

    A few files that each include the next one many times would otherwise make a config of any size.
    """
    load = repo.load_config
    loads = itertools.count(1)
    # Hydra loads each file twice: for its defaults list, and to merge it.
    limit = SizeLimit("The config", 2 * MAX_VALUES)

    def load_and_count(config_path: str) -> Any:
        if next(loads) > 2 * MAX_INCLUDED_FILES:
            raise Refused(f"The defaults lists include more than {MAX_INCLUDED_FILES} files. Use fewer.")
        result = load(config_path=config_path)
        limit.add(result and OmegaConf.to_container(result.config))
        return result

    repo.load_config = load_and_count


def _try_resolving(node: Any) -> None:
    """Resolves Hydra's own keys now, under the limits, since Hydra does so later without any.

    Errors are ignored, because some of these keys have no value until then.
    """
    for key in node if isinstance(node, DictConfig) else range(len(node)):
        with suppress(OmegaConfBaseException):
            child = node[key]
            if OmegaConf.is_config(child):
                _try_resolving(child)


def _check_overrides(overrides: list[Override], config: DictConfig) -> Iterator[str]:
    """Yields the problems of overrides in sections that have no schema, where only a ``+`` adds a key."""
    tree: Any = OmegaConf.to_container(config)
    added = [override.key_or_group for override in overrides if override.type != OverrideType.CHANGE]
    for override in overrides:
        key = override.key_or_group
        section, *rest = key.split(".")
        block = rest[0] if section == "strategy" and rest else None
        is_on = block in (tree.get("strategy") or ())
        if is_on and len(rest) == 1 and override.value() is None:
            yield f"{key}=null does not switch {block} off. Use ~{key}."
        elif override.type != OverrideType.CHANGE or any(f"{key}.".startswith(f"{new}.") for new in added):
            continue
        elif block in CHOICES:
            if not is_on and not any(new.startswith(f"strategy.{block}.") for new in added):
                yield f"{key}: {block} is not in the chain. Add +strategy={block}."
        elif section in _OPEN_SECTIONS or is_on:
            node, path = tree.get(section), section
            for part in rest:
                if isinstance(node, dict):
                    node = dict.fromkeys(UNLISTED_KEYS.get(str(node.get("_target_")), ())) | node
                if isinstance(node, list | str):
                    break
                if not isinstance(node, dict) or part not in node:
                    hint = suggest(part, [name for name in map(str, node or ()) if name[0] != "_"], "Keys")
                    yield f"{path}.{part}: unknown key. {hint} To add it, write +{override.input_line}."
                    break
                node, path = node[part], f"{path}.{part}"


def _as_in_yaml(override: Override, _: Keys, value: Any) -> Any:
    """Reads an unquoted word as a config file would. A quoted one is a ``QuotedString``, and is kept."""
    if not isinstance(value, str) or not value:
        return value
    if fix := fix_for_typo(value):
        raise Refused(f"{override.input_line} would be read as text: {fix}, or quote it.")
    return plain_scalar(value)


def _blocks_in(config: Any) -> dict[Any, Any]:
    strategy = config._get_node("strategy", validate_access=False) if isinstance(config, DictConfig) else None
    blocks = OmegaConf.to_container(strategy) if isinstance(strategy, DictConfig) else None
    return blocks if isinstance(blocks, dict) else {}


def _fill_block_defaults(config: DictConfig) -> None:
    """Writes each built-in block's defaults, which only its class defines, into the config."""
    for name, given in _blocks_in(config).items():
        given = {} if given is None or given is True else given
        if name in CHOICES and isinstance(given, dict) and "_target_" not in given:
            config.strategy[name] = CHOICES[name].model_construct().model_dump(mode="json") | given


def _resolve_auto_limits(config: DictConfig) -> None:
    """Replaces ``auto`` in ``trainer.max_steps`` and ``trainer.val_check_interval``."""
    trainer = config.get("trainer")
    if not isinstance(trainer, DictConfig):
        return
    given: Any = OmegaConf.to_container(trainer)
    by_epoch = given.get("max_epochs") not in (None, -1)
    for key in ("max_steps", "max_epochs", "max_tokens"):
        # Other keys may refer to these, and would take 1e5 for a fraction.
        if isinstance(given.get(key), float) and given[key].is_integer():
            trainer[key] = int(given[key])
    if given.get("max_steps") == "auto":
        trainer.max_steps = None if by_epoch or given.get("max_tokens") is not None else DEFAULT_STEPS
    if given.get("val_check_interval") == "auto":
        by_epoch |= given.get("check_val_every_n_epoch") is not None
        trainer.val_check_interval = None if by_epoch else DEFAULT_VALIDATION_STEPS
