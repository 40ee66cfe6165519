"""From settings to the data, the task and the blocks."""

import functools
import traceback
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import nn

from trainer.app import targets
from trainer.app.optimizing import optimizer_section, scheduler_section
from trainer.app.run_folder import write_json
from trainer.app.settings import Config, Settings
from trainer.blocks import CHOICES
from trainer.blocks._spellings import MIXED_PRECISIONS, with_spellings
from trainer.chain import Block, Refused
from trainer.chain.problems import Problems
from trainer.chain.ranks import Ranks

FROM_DATA = "from_data"


def check_targets(settings: Settings) -> None:
    """Every unknown target and key at once, before any data is read."""
    sections = {
        "data": settings.data,
        "model": settings.model,
        "task": settings.task,
        "optimizer": None if settings.own_optimizer else optimizer_section(settings),
        "scheduler": scheduler_section(settings),
    }
    problems = Problems()
    for key, section in sections.items():
        if section is not None:
            with problems.collect():
                targets.check_keys(key, section)
    problems.refuse()


def build_task(
    settings: Settings,
    ranks: Ranks,
    local_rank: int,
    checkpoint: dict[str, Any] | None = None,
    around_model: AbstractContextManager[Any] | None = None,
) -> tuple[pl.LightningModule, Any]:
    """With a ``checkpoint``, sizes come from the data's saved state, if it has one, and not its files."""
    pl.seed_everything(settings.seed, verbose=False)
    data = _expect("data", targets.build("data", settings.data), pl.LightningDataModule)
    if checkpoint and type(data).__qualname__ in checkpoint:
        # A datamodule may only be able to load its state once it is set up, which Lightning does later.
        with suppress(AttributeError), targets.refusing("data"):
            data.load_state_dict(checkpoint[type(data).__qualname__])
    sizes = _Sizes(
        data, ranks, local_rank, restored=bool(checkpoint and type(data).__qualname__ in checkpoint)
    )
    model_sizes = sizes.wanted_by("model", settings.model) if settings.model else {}
    extra = sizes.wanted_by("task", settings.task)
    # The model's first weights do not depend on what the data drew.
    pl.seed_everything(settings.seed, verbose=False)
    with around_model or nullcontext():
        if settings.model:
            task_class = targets.locate("task", settings.task["_target_"])
            if "model" not in targets.parameters(task_class) and not targets.takes_any_keyword(task_class):
                raise Refused(
                    f"task: {task_class.__name__} takes no model=. If it builds its own, set model=none."
                )
            model = targets.build("model", _without(settings.model, model_sizes), **model_sizes)
            extra["model"] = _expect("model", model, nn.Module)
        task = _expect(
            "task", targets.build("task", _without(settings.task, extra), **extra), pl.LightningModule
        )
    name, has_own = type(task).__name__, is_overridden("configure_optimizers", task)
    if has_own and not settings.own_optimizer:
        raise Refused(
            f"task: {name} has configure_optimizers, which would be ignored. Set optimizer=own, or remove it."
        )
    if settings.own_optimizer and not has_own:
        raise Refused(
            f"optimizer=own: {name} has no configure_optimizers. Add one, or choose another optimizer."
        )
    return task, data


def _without(section: Config, names: Config) -> Config:
    return {key: value for key, value in section.items() if key not in names}


def model_of(task: pl.LightningModule, settings: Settings) -> nn.Module:
    """The module that the config's ``model`` built, whatever the task calls it. Else the task's own."""
    target = settings.model and targets.locate("model", settings.model["_target_"])
    children = dict(task.named_children())
    built = [child for child in children.values() if isinstance(target, type) and isinstance(child, target)]
    if len(built) == 1:
        return built[0]
    weighted = [child for child in children.values() if child.state_dict()]
    if settings.model:
        return children.get("model", weighted[0] if len(weighted) == 1 else task)
    holds_all = "model" in children and len(children["model"].state_dict()) == len(task.state_dict())
    return children["model"] if holds_all else task


def evaluation_arguments(settings: Settings) -> Config:
    """The Trainer's arguments that shape an evaluation. A mixed precision has become a block."""
    names = {
        "limit_val_batches",
        "limit_test_batches",
        "inference_mode",
        "deterministic",
        "use_distributed_sampler",
    }
    precision = settings.trainer.precision
    return {
        **settings.trainer.model_dump(include=names),
        "precision": None if str(precision) in MIXED_PRECISIONS else precision,
    }


def save_data_facts(data: Any, folder: Path) -> None:
    """Label names and the like, where people can read them. Other state is left to the checkpoint."""
    with suppress(TypeError, ValueError, AttributeError):
        if facts := data.state_dict():
            write_json(folder / "data.json", facts)


def blame_input(error: Exception, data: Any) -> None:
    """Refuses, if an error that came before the first step is the fault of the config or the data."""
    if any(frame.f_locals.get("self") is data for frame, _ in traceback.walk_tb(error.__traceback__)):
        with targets.refusing("data"):
            raise error
    if isinstance(error, MisconfigurationException | FileNotFoundError):
        raise Refused(str(error)) from error


def _expect(key: str, built: Any, kind: type) -> Any:
    if isinstance(built, kind):
        return built
    rival = any(base.__module__.startswith("lightning.pytorch") for base in type(built).__mro__)
    fix = "Import pytorch_lightning in place of lightning." if rival else "Name a class that derives from it."
    raise Refused(f"{key}._target_ gave a {type(built).__name__}, which is not a {kind.__name__}. {fix}")


class _Sizes:
    """Hands the data's attributes to arguments that say ``from_data``, or that are required and left out."""

    def __init__(self, data: Any, ranks: Ranks, local_rank: int, restored: bool) -> None:
        self.data, self.ranks, self.local_rank, self.restored = data, ranks, local_rank, restored
        self.is_set_up = False

    def wanted_by(self, key: str, section: Config) -> Config:
        target = targets.locate(key, section["_target_"])
        needed = [] if "_args_" in section else targets.required(target)
        sizes = {}
        for name in (name for name in needed if name not in section and (key, name) != ("task", "model")):
            if (value := self._attribute(name)) is not None:
                sizes[name] = value
        for name, value in section.items():
            if isinstance(value, str) and value.partition(".")[0] == FROM_DATA:
                attribute = value.partition(".")[2] or name
                optional = getattr(targets.parameters(target).get(name), "default", ...) is None
                sizes[name] = self._attribute(attribute, optional)
                if sizes[name] is None and not optional:
                    raise Refused(
                        f"{key}.{name} comes from the data, but {type(self.data).__name__} has no attribute "
                        f"{attribute}. Add one, or set {key}.{name} to a value."
                    )
        return sizes

    def _attribute(self, name: str, optional: bool = False) -> Any:
        if getattr(self.data, name, None) is None and not self.is_set_up and not (optional and self.restored):
            self._set_up()
        return getattr(self.data, name, None)

    def _set_up(self) -> None:
        data, self.is_set_up = self.data, True
        with targets.refusing("data"):
            if (self.local_rank if data.prepare_data_per_node else self.ranks.rank) == 0:
                data.prepare_data()
            self.ranks.combine([0])
            data.setup("fit")
        # Lightning would run both again, and a second setup could draw another split.
        data.prepare_data = _already_prepared
        data.setup = functools.partial(_set_up_other_stages, data)


def _already_prepared() -> None:
    pass


def _set_up_other_stages(data: Any, stage: str) -> None:
    if stage != "fit":
        type(data).setup(data, stage)


def build_blocks(settings: Settings) -> list[Block]:
    classes = {name: _block_class(name, keys) for name, keys in settings.strategy.items()}
    # A user's block goes by its key, in messages, in checkpoints and in other blocks' conflicts.
    keys_by_name = {cls.name: key for key, cls in classes.items() if cls not in CHOICES.values()}
    blocks, problems = [], Problems()
    for key, cls in classes.items():
        if cls not in CHOICES.values():
            conflicts = {
                **cls.conflicts,
                **{keys_by_name.get(name, name): why for name, why in cls.conflicts.items()},
            }
            cls = type(
                cls.__name__, (cls,), {"name": key, "conflicts": conflicts, "__module__": cls.__module__}
            )
        with problems.collect():
            blocks.append(
                cls(**{name: v for name, v in settings.strategy[key].items() if name != "_target_"})
            )
    problems.refuse()
    trainer = settings.trainer
    return with_spellings(blocks, trainer.precision, accumulate_grad_batches=trainer.accumulate_grad_batches)


def _block_class(name: str, keys: Config) -> type[Block]:
    if "_target_" not in keys:
        return CHOICES[name]
    cls = targets.locate(f"strategy.{name}", keys["_target_"])
    if not (isinstance(cls, type) and issubclass(cls, Block)):
        raise Refused(f"strategy.{name}._target_: {keys['_target_']} must derive from trainer.chain.Block.")
    return cls
