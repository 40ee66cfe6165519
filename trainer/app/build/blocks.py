"""Builds the blocks that a config's ``strategy`` section names."""

from trainer.app.config import targets
from trainer.app.config.schema import Config, Settings
from trainer.blocks import CHOICES
from trainer.blocks._trainer_arguments import with_trainer_arguments
from trainer.chain import Block, Refused
from trainer.chain.errors import Problems


def build_blocks(settings: Settings) -> list[Block]:
    """Returns the config's blocks, with those that Trainer arguments such as ``precision`` stand for.

    Raises:
        Refused: With every bad setting of every block.
    """
    classes = {key: _block_class(key, section) for key, section in settings.strategy.items()}
    keys_of_user_blocks = {cls.name: key for key, cls in classes.items() if cls not in CHOICES.values()}
    blocks, problems = [], Problems()
    for key, cls in classes.items():
        if cls not in CHOICES.values():
            cls = _named_after_key(cls, key, keys_of_user_blocks)
        arguments = {name: value for name, value in settings.strategy[key].items() if name != "_target_"}
        with problems.collect():
            blocks.append(cls(**arguments))
    problems.refuse()
    trainer = settings.trainer
    return with_trainer_arguments(
        blocks, trainer.precision, accumulate_grad_batches=trainer.accumulate_grad_batches
    )


def _block_class(key: str, section: Config) -> type[Block]:
    if "_target_" not in section:
        return CHOICES[key]
    cls = targets.locate(f"strategy.{key}", section["_target_"])
    if not (isinstance(cls, type) and issubclass(cls, Block)):
        raise Refused(f"strategy.{key}._target_: {section['_target_']} must derive from trainer.chain.Block.")
    return cls


def _named_after_key(cls: type[Block], key: str, keys_by_name: dict[str, str]) -> type[Block]:
    """Returns a subclass that goes by its config key in messages, checkpoints and other blocks' conflicts."""
    conflicts = {
        **cls.conflicts,
        **{keys_by_name.get(name, name): why for name, why in cls.conflicts.items()},
    }
    return type(cls.__name__, (cls,), {"name": key, "conflicts": conflicts, "__module__": cls.__module__})
