"""From settings to the data, the task and the blocks."""

import functools
import traceback
from contextlib import suppress
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import nn

from trainer.app import targets
from trainer.app.optimizing import optimizer_section, scheduler_section
from trainer.app.settings import Config, Settings
from trainer.blocks import BLOCKS
from trainer.blocks._spellings import with_spellings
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


def build_task(settings: Settings, ranks: Ranks, local_rank: int) -> tuple[pl.LightningModule, Any]:
    pl.seed_everything(settings.seed, verbose=False)
    data = _expect("data", targets.build("data", settings.data), pl.LightningDataModule)
    sizes = _Sizes(data, ranks, local_rank)
    model_section = settings.model and sizes.filled("model", settings.model)
    task_section = sizes.filled("task", settings.task)
    # The model's first weights do not depend on what the data drew.
    pl.seed_everything(settings.seed, verbose=False)
    extra = {}
    if model_section:
        task_class = targets.locate("task", task_section["_target_"])
        if "model" not in targets.parameters(task_class) and not targets.takes_any_keyword(task_class):
            raise Refused(
                f"task: {task_section['_target_']} takes no model=. If it builds its own, set model=none."
            )
        extra["model"] = _expect("model", targets.build("model", model_section), nn.Module)
    task = _expect("task", targets.build("task", task_section, **extra), pl.LightningModule)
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

    def __init__(self, data: Any, ranks: Ranks, local_rank: int) -> None:
        self.data, self.ranks, self.local_rank = data, ranks, local_rank
        self.is_set_up = False

    def filled(self, key: str, section: Config) -> Config:
        target = targets.locate(key, section["_target_"])
        needed = [] if "_args_" in section else targets.required(target)
        result = dict(section)
        for name in (name for name in needed if name not in section and (key, name) != ("task", "model")):
            if (value := self._attribute(name)) is not None:
                result[name] = value
        for name, value in section.items():
            if isinstance(value, str) and value.partition(".")[0] == FROM_DATA:
                attribute = value.partition(".")[2] or name
                result[name] = self._attribute(attribute)
                if result[name] is None:
                    raise Refused(
                        f"{key}.{name} comes from the data, but {type(self.data).__name__} has no attribute "
                        f"{attribute}. Add one, or set {key}.{name} to a value."
                    )
        return result

    def _attribute(self, name: str) -> Any:
        with suppress(AttributeError):
            if getattr(self.data, name) is not None:
                return getattr(self.data, name)
        if not self.is_set_up:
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
    keys_by_name = {cls.name: key for key, cls in classes.items() if cls not in BLOCKS.values()}
    blocks, problems = [], Problems()
    for key, cls in classes.items():
        if cls not in BLOCKS.values():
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
        return BLOCKS[name]
    cls = targets.locate(f"strategy.{name}", keys["_target_"])
    if not (isinstance(cls, type) and issubclass(cls, Block)):
        raise Refused(f"strategy.{name}._target_: {keys['_target_']} must derive from trainer.chain.Block.")
    return cls
