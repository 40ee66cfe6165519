"""From settings to the data, the task and the blocks."""

import traceback
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import nn

from trainer.app.build.data import DataSetup, setup_of
from trainer.app.build.matmul_precision import set_matmul_precision
from trainer.app.build.optimizer import optimizer_section, scheduler_section
from trainer.app.config import targets
from trainer.app.config.schema import Config, Settings
from trainer.app.run.folder import write_json
from trainer.blocks import CHOICES
from trainer.blocks._common.trainer_arguments import MIXED_PRECISIONS, with_trainer_arguments
from trainer.chain import Block, Refused
from trainer.chain.distributed.group import Ranks
from trainer.chain.errors import Problems
from trainer.engine.data.fingerprint import digest

FROM_DATA = "from_data"
_BUILT_MODEL = "_configured_model"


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
    set_matmul_precision(settings)
    pl.seed_everything(settings.seed, verbose=False)
    data = _expect("data", targets.build("data", settings.data), pl.LightningDataModule)
    DataSetup(data, settings.seed, ranks, local_rank)
    if checkpoint and type(data).__qualname__ in checkpoint:
        # A datamodule may only be able to load its state once it is set up, which Lightning does later.
        with suppress(AttributeError), targets.refusing("data"):
            data.load_state_dict(checkpoint[type(data).__qualname__])
    sizes = _Sizes(data, restored=bool(checkpoint and type(data).__qualname__ in checkpoint))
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
    # In a tuple, so that it does not become a second submodule.
    vars(task)[_BUILT_MODEL] = (extra.get("model"),)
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


def model_of(task: pl.LightningModule) -> nn.Module:
    """The module that the config's ``model`` built, whatever the task calls it. Else the task's own."""
    (built,) = vars(task)[_BUILT_MODEL]
    if any(module is built for module in task.modules()):
        return built
    own = dict(task.named_children()).get("model")
    return own if own is not None and len(own.state_dict()) == len(task.state_dict()) else task


def initial_state_digest(task: pl.LightningModule) -> str:
    """Of the tensors that the task's own arguments shape, and that a checkpoint would overwrite."""
    (built,) = vars(task)[_BUILT_MODEL]
    skipped = set() if built is None else set(map(id, built.state_dict(keep_vars=True).values()))
    state = task.state_dict(keep_vars=True).values()
    return digest([value for value in state if id(value) not in skipped and not nn.parameter.is_lazy(value)])


def builds_late(task: pl.LightningModule) -> bool:
    """Whether the task may make layers in a hook that Lightning calls."""
    return is_overridden("setup", task) or is_overridden("configure_model", task)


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
    if isinstance(error, RuntimeError) and "in loading state_dict" in str(error):
        first = " ".join(str(error).splitlines()[1].split())[:300]
        raise Refused(f"The checkpoint does not fit the task as it is now built: {first} Undo that change.")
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

    def __init__(self, data: Any, restored: bool) -> None:
        self.data, self.restored = data, restored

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
        if getattr(self.data, name, None) is None and not (optional and self.restored):
            setup_of(self.data).now()
        return getattr(self.data, name, None)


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
    return with_trainer_arguments(
        blocks, trainer.precision, accumulate_grad_batches=trainer.accumulate_grad_batches
    )


def _block_class(name: str, keys: Config) -> type[Block]:
    if "_target_" not in keys:
        return CHOICES[name]
    cls = targets.locate(f"strategy.{name}", keys["_target_"])
    if not (isinstance(cls, type) and issubclass(cls, Block)):
        raise Refused(f"strategy.{name}._target_: {keys['_target_']} must derive from trainer.chain.Block.")
    return cls
