"""Builds the data module, the model and the task from the config."""

import traceback
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, TypeVar

import pytorch_lightning as pl
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from torch import nn

from trainer.app.build.blocks import build_blocks as build_blocks
from trainer.app.build.data import DataSetup, setup_of
from trainer.app.build.matmul_precision import set_matmul_precision
from trainer.app.build.model import build_model, keep_deferred
from trainer.app.build.optimizer import optimizer_section, scheduler_section
from trainer.app.config import targets
from trainer.app.config.schema import Config, Settings
from trainer.app.launch.outcome import explains_itself
from trainer.app.run.folder import save_data_facts as save_data_facts
from trainer.blocks._trainer_arguments import MIXED_PRECISIONS
from trainer.chain import Refused, Split
from trainer.chain.distributed.group import Ranks
from trainer.chain.errors import Problems
from trainer.engine.data.fingerprint import digest
from trainer.engine.lightning.packages import in_either, is_overridden

T = TypeVar("T")

FROM_DATA = "from_data"
_BUILT_MODEL = "_configured_model"


def check_targets(settings: Settings) -> None:
    """Refuses with every unknown target and key at once, before any data is read."""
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
    defer: bool | None = None,
    shapes_only: bool = False,
) -> tuple[pl.LightningModule, Any]:
    """Seeds this process, and returns the task and the data module, whose optional methods are duck-typed.

    Args:
        settings: The validated config.
        ranks: All ranks. They wait for the one that prepares the data.
        local_rank: This rank's index on its node.
        checkpoint: If it holds the data module's state, the model's sizes come from that state, and the data
            files need not exist.
        around_model: A context in which the model and the task are built, such as the meta device.
        defer: Whether to build the model without memory, if it can be. By default, if a block splits its
            weights over several ranks.
        shapes_only: Whether ``around_model`` makes tensors without values, so that none need be read.
    """
    set_matmul_precision(settings)
    pl.seed_everything(settings.seed, verbose=False)
    data = _expect(
        "data", targets.build("data", settings.data, **_data_arguments(settings)), pl.LightningDataModule
    )
    DataSetup(data, settings.seed, ranks, local_rank)
    saved = checkpoint or {}
    restored = type(data).__qualname__ in saved
    if restored:
        # A data module may only be able to load its state once it is set up, which Lightning does later.
        with suppress(AttributeError), targets.refusing("data"):
            data.load_state_dict(saved[type(data).__qualname__])
    sizes = _DataAttributes(data, restored)
    model_sizes = sizes.wanted_by("model", settings.model) if settings.model else {}
    tokens = getattr(data, "chat_tokens", None)
    extra = sizes.wanted_by("task", settings.task)
    blocks = build_blocks(settings)
    if defer is None:
        defer = ranks.size > 1 and any(block.splits() == Split.WEIGHTS for block in blocks)
    # The initial weights must not depend on how many random numbers the data module drew.
    pl.seed_everything(settings.seed, verbose=False)
    with around_model or nullcontext():
        if settings.model:
            task_class = targets.locate("task", settings.task["_target_"])
            if "model" not in targets.parameters(task_class) and not targets.takes_any_keyword(task_class):
                raise Refused(
                    f"task: {task_class.__name__} takes no model=. If it builds its own, set model=none."
                )
            model_parameters = targets.parameters(targets.locate("model", settings.model["_target_"]))
            if tokens and "chat_tokens" in model_parameters:
                model_sizes["chat_tokens"] = tokens
            section = _without(settings.model, model_sizes)
            model = build_model(settings, section, model_sizes, blocks, defer, shapes_only)
            extra["model"] = _expect("model", model, nn.Module)
            if tokens:
                model.trained_token_ids = list(tokens.trained)
        task = _expect(
            "task", targets.build("task", _without(settings.task, extra), **extra), pl.LightningModule
        )
    # In a tuple, so that it does not become a second submodule.
    setattr(task, _BUILT_MODEL, (extra.get("model"),))
    _check_own_optimizer(task, settings)
    if defer:
        keep_deferred(task, settings, announces=ranks.size > 1 and ranks.rank == 0)
    return task, data


def _data_arguments(settings: Settings) -> Config:
    """Returns those of the task class's ``data_arguments`` that the data takes and its config leaves out."""
    wanted = getattr(targets.locate("task", settings.task["_target_"]), "data_arguments", {})
    known = targets.parameters(targets.locate("data", settings.data["_target_"])) if wanted else {}
    return {name: value for name, value in wanted.items() if name in known and name not in settings.data}


def _check_own_optimizer(task: pl.LightningModule, settings: Settings) -> None:
    name = type(task).__name__
    has_own = is_overridden("configure_optimizers", task)
    if has_own and not settings.own_optimizer:
        raise Refused(
            f"task: {name} has configure_optimizers, which would be ignored. Set optimizer=own, or remove it."
        )
    if settings.own_optimizer and not has_own:
        raise Refused(
            f"optimizer=own: {name} has no configure_optimizers. Add one, or choose another optimizer."
        )


def _without(section: Config, names: Config) -> Config:
    return {key: value for key, value in section.items() if key not in names}


def model_of(task: pl.LightningModule) -> nn.Module:
    """Returns the module that the config's ``model`` built, whatever the task calls it.

    Without one, this is ``task.model`` if that holds all of the task's state, or else the task itself.
    """
    (built,) = getattr(task, _BUILT_MODEL)
    if any(module is built for module in task.modules()):
        return built
    own = dict(task.named_children()).get("model")
    return own if own is not None and len(own.state_dict()) == len(task.state_dict()) else task


def initial_state_digest(task: pl.LightningModule) -> str:
    """Returns a hash of the task's tensors outside the model.

    The task's arguments shape these, and a checkpoint overwrites them. A changed hash on resume thus shows
    an override that would have no effect.
    """
    (built,) = getattr(task, _BUILT_MODEL)
    skipped = set() if built is None else set(map(id, built.state_dict(keep_vars=True).values()))
    state = task.state_dict(keep_vars=True).values()
    return digest([value for value in state if id(value) not in skipped and not nn.parameter.is_lazy(value)])


def builds_layers_in_hooks(task: pl.LightningModule) -> bool:
    """Whether the task may make layers in a hook that Lightning calls."""
    return is_overridden("setup", task) or is_overridden("configure_model", task)


def evaluation_arguments(settings: Settings) -> Config:
    """Returns the Trainer's arguments that affect an evaluation. Mixed precision is left to its block."""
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


def refuse_if_caused_by_input(error: Exception, data: pl.LightningDataModule) -> None:
    """Raises ``Refused`` if ``error``, from before the first step, is caused by the config or the data."""
    if any(frame.f_locals.get("self") is data for frame, _ in traceback.walk_tb(error.__traceback__)):
        with targets.refusing("data"):
            raise error
    # torch raises a plain RuntimeError for a state dict that does not fit.
    if isinstance(error, RuntimeError) and "in loading state_dict" in str(error):
        first = " ".join(str(error).splitlines()[1].split())[:300]
        raise Refused(f"The checkpoint does not fit the task as it is now built: {first} Undo that change.")
    if isinstance(error, in_either(MisconfigurationException, FileNotFoundError)) or explains_itself(error):
        raise Refused(str(error)) from error


def _expect(key: str, built: object, kind: type[T]) -> T:
    if isinstance(built, in_either(kind)):
        return built
    raise Refused(
        f"{key}._target_ gave a {type(built).__name__}, which is not a {kind.__name__}. "
        "Name a class that derives from it."
    )


class _DataAttributes:
    """Supplies arguments of the model and the task, such as a vocabulary size, from the data module."""

    def __init__(self, data: pl.LightningDataModule, restored: bool) -> None:
        self.data = data
        self.restored = restored

    def wanted_by(self, key: str, section: Config) -> Config:
        """Returns values for the arguments that say ``from_data``, or that are required and left out."""
        target = targets.locate(key, section["_target_"])
        needed = [] if "_args_" in section else targets.required(target)
        sizes = {}
        for name in needed:
            if name in section or (key, name) == ("task", "model"):
                continue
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
        """Returns the attribute, after setting the data up if it has no value yet."""
        if getattr(self.data, name, None) is None and not (optional and self.restored):
            setup_of(self.data).now()
        return getattr(self.data, name, None)
