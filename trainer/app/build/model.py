"""Builds the config's model: without memory if it will be split, and in its file's type if it is frozen."""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from importlib import import_module
from typing import Any

import pytorch_lightning as pl
import torch
from torch import nn

from trainer.app.config import targets
from trainer.app.config.schema import Config, Settings
from trainer.blocks._common.sizes import show_bytes
from trainer.blocks.amp.runtime import is_native
from trainer.chain import Block, Trait, deferred, randomness
from trainer.engine.checkpoint.deferred_state import open_safetensors
from trainer.engine.lightning.packages import in_either, is_overridden

log = logging.getLogger("trainer")

_HUGGING_FACE = "trainer.tasks.models.huggingface"
# Other code may do what a tensor without memory cannot, such as handing its address to a C library.
_DEFERRABLE = {_HUGGING_FACE, *(f"trainer.tasks.models.{name}" for name in ("cnn", "gpt", "resnet"))}
_WHOLE = "Every rank builds the whole model, {size}, in host memory before it is split: {reason}."


def build_model(
    settings: Settings,
    section: Config,
    from_data: Config,
    blocks: Sequence[Block],
    defer: bool,
    shapes_only: bool = False,
) -> Any:
    """Calls the model's ``_target_``.

    Args:
        settings: The validated config.
        section: The config's ``model``, without the keys that the data supplies.
        from_data: The values of those keys.
        blocks: The run's blocks.
        defer: Give the model deferred weights, if it is a built-in one.
        shapes_only: The weights' values will not be used, so a Hugging Face model's files need not be read.
    """
    target = targets.locate("model", section["_target_"])
    module = getattr(target, "__module__", None)

    def build(deferring: bool) -> Any:
        arguments = dict(from_data)
        if module == _HUGGING_FACE:
            opener = open_safetensors if deferring else None
            kept = _dtypes_to_keep(settings, blocks)
            arguments["loading"] = import_module(module).Loading(opener, kept, shapes_only)
        with deferred.building() if deferring else nullcontext():
            return targets.build("model", section, **arguments)

    if not (defer and module in _DEFERRABLE):
        return build(False)
    generators = randomness.GlobalState(torch.device("cpu"))
    try:
        model = build(True)
    except deferred.NotDeferrable as error:
        log.debug(error)
    else:
        # A recurrent layer holds weak references to its weights, which could then not be loaded in place.
        if not any(isinstance(layer, nn.RNNBase) for layer in model.modules()):
            deferred.load(model.buffers())
            return model
    generators.restore()
    return build(False)


def _dtypes_to_keep(settings: Settings, blocks: Sequence[Block]) -> tuple[torch.dtype, ...]:
    """Returns the 16-bit types that the hardware computes in, if a block freezes the model."""
    # An export merges in fp32, so that it is the same on any hardware and rounds no update away.
    if settings.command == "export" or not any(Trait.FREEZES_MODEL in block.traits() for block in blocks):
        return ()
    formats = {"bf16": torch.bfloat16, "fp16": torch.float16}
    on_gpu = settings.trainer.accelerator != "cpu" and torch.cuda.is_available()
    if settings.command == "plan" and settings.trainer.accelerator in ("cuda", "gpu") and not on_gpu:
        # A GPU that is not here is planned as an Ampere or later one.
        return tuple(formats.values())
    device = torch.device("cuda" if on_gpu else "cpu")
    return tuple(dtype for name, dtype in formats.items() if is_native(name, device))


def keep_deferred(task: pl.LightningModule, settings: Settings, announces: bool) -> None:
    """Marks a task whose weights are mostly deferred as never whole, or else loads it and says why.

    Args:
        task: The newly built task.
        settings: The validated config.
        announces: Whether this process tells the user of a model that is whole.
    """
    params = [param for param in task.parameters() if not nn.parameter.is_lazy(param)]
    size = sum(param.nbytes for param in params)
    held = sum(param.nbytes for param in params if not deferred.is_deferred(param))
    if 2 * held >= size:
        reason = "only built-in models and Hugging Face models in safetensors files are built without memory"
    elif settings.command == "train" and (owner := _reads_weights_after_fit(task, settings)):
        reason = f"{owner}.on_fit_end may need the whole weights. Use on_train_end or command=export instead"
    else:
        deferred.mark(task)
        return
    deferred.load([*params, *task.buffers()])
    if announces:
        log.warning(_WHOLE.format(size=show_bytes(size), reason=reason))


def _reads_weights_after_fit(task: pl.LightningModule, settings: Settings) -> str | None:
    """Returns the name of a class that defines ``on_fit_end``, which runs once the blocks have closed."""
    if is_overridden("on_fit_end", task):
        return type(task).__name__
    defaults = [base.on_fit_end for base in in_either(pl.Callback)]
    for key, section in targets.sections_in("callbacks", settings.callbacks).items():
        target = targets.locate(key, section["_target_"])
        if hasattr(target, "on_fit_end") and target.on_fit_end not in defaults:
            return target.__name__
    return None
