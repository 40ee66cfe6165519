"""Finds a config's problems before anything is built. Importing this does not import torch."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import ValidationError

from trainer.app.config.schema import COMMANDS, COMMANDS_ON_A_RUN, SECTIONS, Config, Settings
from trainer.blocks import CHOICES
from trainer.blocks._trainer_arguments import with_trainer_arguments
from trainer.chain import Block, Context, Refused, resolve
from trainer.chain.errors import Problems, explain, suggest
from trainer.chain.resolve import OptimizerFacts
from trainer.engine.param_groups import ParamGroup

MANAGED_TRAINER_ARGUMENTS = {
    "strategy": "blocks take its place: use +strategy=NAME, and trainer.devices for several processes",
    "logger": "use the top-level key logger",
    "callbacks": "use the top-level key callbacks",
    "default_root_dir": "use hydra.run.dir",
    "enable_checkpointing": "a run always saves its end: see the checkpoint keys",
    "barebones": "a run needs its log and checkpoints: remove it",
    "model_registry": "checkpoints stay in the run's folder: remove it",
}
_TORCH_RULES = {"torch.optim.AdamW": "adamw", "torch.optim.Adam": "adam", "torch.optim.SGD": "sgd"}


def unknown_keys(config: Mapping[str, Any]) -> list[str]:
    """Returns a problem for each unknown key.

    No value could fix these, so a sweep can be refused before its first job.
    """
    problems = _unknown(config, [*Settings.model_fields, "hydra"], "")
    for name, section in SECTIONS.items():
        problems += _unknown(config.get(name), section.model_fields, f"{name}.")
    groups = config.get("param_groups")
    if isinstance(groups, list):
        for number, group in enumerate(groups):
            problems += _unknown(group, ParamGroup.model_fields, f"param_groups.{number}.")
    for name, block in _as_mapping(config.get("strategy")).items():
        if "_target_" in _as_mapping(block):
            continue
        if name in CHOICES:
            problems += _unknown(block, CHOICES[name].model_fields, f"strategy.{name}.")
        else:
            hint = suggest(str(name), CHOICES, "Blocks")
            problems.append(f"strategy.{name}: unknown block. {hint} A block of your own needs a _target_.")
    return problems


def _as_mapping(section: Any) -> Mapping[str, Any]:
    """Treats a section of the wrong type as empty. pydantic reports the wrong type."""
    return section if isinstance(section, Mapping) else {}


def _unknown(section: Any, known: Iterable[str], prefix: str) -> list[str]:
    problems = []
    for key in _as_mapping(section):
        if prefix == "trainer." and key in MANAGED_TRAINER_ARGUMENTS:
            problems.append(f"trainer.{key} cannot be set here; {MANAGED_TRAINER_ARGUMENTS[key]}.")
        elif key not in known:
            problems.append(f"{prefix}{key}: unknown key. {suggest(str(key), known, 'Keys')}")
    return problems


def validate(config: Config) -> Settings:
    """Returns the config as ``Settings``.

    Raises:
        Refused: With every problem that can be seen without building anything.
    """
    problems = Problems()
    settings = None
    try:
        settings = Settings(**config)
    except ValidationError as error:
        problems.extend(explain(error, "", lambda _: ()).problems)
    blocks: list[Block] = []
    for name, keys in _as_mapping(config.get("strategy")).items():
        if not isinstance(keys, dict):
            problems.append(
                f"strategy.{name}={keys!r}: it should be a mapping. Remove it with ~strategy.{name}."
            )
        elif "_target_" not in keys:
            with problems.collect():
                blocks.append(CHOICES[name](**keys))
    if settings is not None:
        problems.extend(_optimizer_problems(settings, blocks))
        problems.extend(_target_problems(settings))
        problems.extend(_command_problems(settings))
        with problems.collect():
            trainer = settings.trainer
            with_trainer_arguments(
                blocks, trainer.precision, accumulate_grad_batches=trainer.accumulate_grad_batches
            )
    if problems or settings is None:
        # Otherwise the strategy reports conflicts, together with what only the built model can show.
        rule = _TORCH_RULES.get(str(_as_mapping(config.get("optimizer")).get("_target_")))
        conflicts = resolve(blocks, Context((OptimizerFacts(rule),) if rule else ())).problems
        raise Refused(*problems, *conflicts)
    return settings


def _command_problems(settings: Settings) -> Iterable[str]:
    if settings.command not in COMMANDS:
        yield f"command={settings.command}: unknown. {suggest(settings.command, COMMANDS, 'Commands')}"
    if settings.command == "report":
        yield "command=report is read from the command line only. Give it there, with run=FOLDER."
    if settings.command == "schema":
        yield "command=schema is read from the command line only. Give it there."
    if settings.command == "train" and settings.run is not None:
        yield "run= names the folder for command=eval, predict, export or report. To train on, use resume=."
    for command in COMMANDS_ON_A_RUN:
        if command != settings.command:
            for key in getattr(settings, command).model_fields_set:
                yield f"{command}.{key} would have no effect without command={command}. Add that."


def _target_problems(settings: Settings) -> Iterable[str]:
    for key in ("data", "model", "task", "scheduler", "optimizer"):
        if key == "optimizer" and settings.own_optimizer:
            continue
        section = getattr(settings, key)
        if section is not None and not isinstance(section.get("_target_"), str):
            yield f"{key}._target_ is missing. Set it to the dotted name of a class, such as my_code.MyClass."


def _optimizer_problems(settings: Settings, blocks: list[Block]) -> Iterable[str]:
    optimizer = settings.optimizer
    if settings.own_optimizer:
        unused = [f"optimizer.{key}" for key in optimizer if key != "own"]
        if settings.param_groups:
            unused.append("param_groups")
        if settings.layer_decay != 1:
            unused.append("layer_decay")
        for key in unused:
            yield f"{key} would have no effect, because optimizer=own leaves that to the task. Remove one."
        return
    for key in ("lr", "weight_decay", "eps", "momentum"):
        value = optimizer.get(key)
        is_out_of_range = isinstance(value, int | float) and not 0 <= value < float("inf")
        if is_out_of_range or isinstance(value, str | bool):
            yield f"optimizer.{key}={value!r}: it should be a number, 0 or more."
    for block in blocks:
        for key, replacement in block.optimizer_overrides().items():
            if optimizer.get(key) not in (None, replacement):
                yield (
                    f"optimizer.{key}={optimizer[key]} would have no effect, because {block.name} replaces "
                    f"it. Set {block.key(key)} instead."
                )
