"""Writes and reads peft's adapter folder. The libraries are imported only once there is an adapter."""

import logging
import re
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from safetensors.torch import save_file
from torch import Tensor, nn

from trainer.blocks._common.extras import require
from trainer.blocks.lora import RECORD, Lora
from trainer.blocks.lora.files import CONFIG, PREFIX, TOKEN_ROWS, WEIGHTS
from trainer.blocks.lora.tokens import layers_with_trained_rows
from trainer.chain import Block, Refused, conversion, deferred
from trainer.chain.base_weights import base_of

log = logging.getLogger("trainer")


def is_adapter(path: Path) -> bool:
    """Whether ``path`` is peft's adapter folder, or the weights file in one."""
    folder = path.parent if path.name == WEIGHTS else path
    return (folder / CONFIG).is_file()


def save_adapter(
    task: nn.Module, model: nn.Module | None, folder: str | Path, blocks: Sequence[Block] = ()
) -> None:
    """Writes all that ``lora`` has trained in ``model``, for ``peft.PeftModel.from_pretrained``.

    Args:
        task: The LightningModule, with its adapters not merged.
        model: The part of it that the adapter will be loaded onto. None is the task's only submodule with
            adapters, or else the task.
        folder: Where the two files go. It is made if need be.
        blocks: Those that the task was trained with.

    Raises:
        Refused: If the task has no adapters, or another block changes the model too.
    """
    if not hasattr(task, RECORD):
        raise Refused("export.adapter: the run was trained without lora, so it has no adapter. Leave it out.")
    changers = [*conversion.converted_by(task), *(block.name for block in blocks if block.changes_export())]
    if others := [name for name in changers if name != Lora.name]:
        raise Refused(
            f"export.adapter: strategy.{others[0]} has changed the model too, which an adapter cannot hold. "
            "Leave it out, to export the merged model."
        )
    from peft import LoraConfig

    from trainer.blocks.lora.converting import adapter_layers, conversion_of

    record = conversion_of(task)
    assert record is not None
    model = _model_in(task) if model is None else model
    layers = {name: layer for name, layer in adapter_layers(model).items() if ".base_layer." not in name}
    whole = _trained_modules(model)
    tensors = {_peft_name(name): value for name, value in _trained_tensors(model, whole).items()}
    base = base_of(task)
    own = _frozen_weights_not_in_files(task, model)
    sources = set() if base is None else set(base.pretrained.values())
    # Such as a new pooler, on whose random values the adapters were trained.
    fits_files = len(sources) == 1 and all(value.is_floating_point() for value in own.values())
    if fits_files:
        tensors |= own
    token_ids, seen = {}, set()
    for name, _, rows in layers_with_trained_rows(model):
        # peft applies an embedding's rows to the head that is tied to it.
        if rows not in seen:
            seen.add(rows)
            token_ids[name], tensors[f"{name}.{TOKEN_ROWS}"] = rows.token_ids, rows.rows
    config = LoraConfig(
        r=record.settings["rank"],
        lora_alpha=int(alpha) if (alpha := float(record.settings["alpha"])).is_integer() else alpha,
        lora_dropout=record.settings["dropout"],
        target_modules=_patterns(layers, model),
        fan_in_fan_out=any(getattr(layer, "fan_in_fan_out", False) for layer in layers.values()),
        modules_to_save=whole or None,
        trainable_token_indices=token_ids or None,
        base_model_name_or_path=_base_name(sources, model),
        task_type=_task_type(model),
        inference_mode=True,
    )
    config.save_pretrained(str(folder))
    copies = {
        PREFIX + name: deferred.read(value).detach().to("cpu", copy=True).contiguous()
        for name, value in tensors.items()
    }
    save_file(copies, Path(folder, WEIGHTS), {"format": "pt"})
    # safetensors writes a file that only its owner can read.
    with suppress(OSError):
        shutil.copymode(Path(folder, "adapter_config.json"), Path(folder, WEIGHTS))
    if not fits_files:
        log.warning(
            "The adapter fits only the frozen weights that it was trained on, and not all of those come from "
            "a pretrained model's files. Keep them with it, or export the merged model."
        )


def _frozen_weights_not_in_files(task: nn.Module, model: nn.Module) -> dict[str, Tensor]:
    """Returns the frozen parameters of ``model`` that no pretrained model supplies, by name."""
    base = base_of(task)
    supplied = set() if base is None else set(map(task.get_parameter, base.pretrained))
    own: dict[str, Tensor] = {
        name.replace(".parametrizations.weight.original", ".weight"): param
        for name, param in model.named_parameters(remove_duplicate=False)
        if not param.requires_grad and param not in supplied
    }
    # peft wraps a layer with trained tokens.
    for layer, _, _ in layers_with_trained_rows(model):
        for name in own.keys() & {f"{layer}.weight", f"{layer}.bias"}:
            own[f"{layer}.token_adapter.base_layer{name.removeprefix(layer)}"] = own.pop(name)
    return own


def _base_name(sources: Collection[str], model: nn.Module) -> str | None:
    """Returns what ``from_pretrained`` takes to load the base model."""
    if len(sources) != 1:
        return str(getattr(model, "name_or_path", "")) or None
    (source,) = sources
    path = Path(source).expanduser()
    if path.name == "model.safetensors":
        path = path.parent
    # The adapter will be used from other folders.
    return str(path.resolve()) if path.exists() else source


def _model_in(task: nn.Module) -> nn.Module:
    from trainer.blocks.lora.converting import adapter_layers

    holders = [child for child in task.children() if adapter_layers(child)]
    if len(holders) != 1 or "" in adapter_layers(holders[0]):
        return task
    inside = set(holders[0].parameters())
    return holders[0] if all(p in inside for p in task.parameters() if p.requires_grad) else task


def _trained_modules(model: nn.Module) -> list[str]:
    """Returns the names of the outermost modules that are trained in full, or whose statistics have moved."""
    from trainer.blocks.lora.converting import adapter_layers

    closed = [f"{name}." for name in adapter_layers(model)]
    names = []
    for name, module in model.named_modules(remove_duplicate=False):
        if not name or f"{name}.".startswith(tuple(closed)) or ".parametrizations" in name:
            continue
        trained = [param.requires_grad for param in module.parameters()]
        is_container = isinstance(module, nn.ModuleList | nn.ModuleDict | nn.ParameterList | nn.ParameterDict)
        if (trained and all(trained) and not is_container) or getattr(module, "track_running_stats", False):
            names.append(name)
            closed.append(f"{name}.")
    return names


def _trained_tensors(model: nn.Module, whole: Collection[str]) -> dict[str, Tensor]:
    """Returns the trained tensors by name, with the state of every module that peft finds by ``whole``."""
    tensors: dict[str, Tensor] = {
        name: param
        for name, param in model.named_parameters(remove_duplicate=False)
        if param.requires_grad and not name.endswith(".parametrizations.weight.0.rows")
    }
    for name, module in model.named_modules(remove_duplicate=False):
        if any(f".{name}".endswith(f".{tail}") for tail in whole):
            tensors |= module.state_dict(prefix=f"{name}.")
    return tensors


def _peft_name(name: str) -> str:
    """peft's files leave out the adapter's name."""
    return re.sub(r"(\.lora_\w+)\.default\b", r"\1", name)


def _patterns(layers: Collection[str], model: nn.Module) -> list[str] | str:
    """Returns the layers' last names, as inference servers expect, or a regex if those would match others."""
    tails = {name.rpartition(".")[2] for name in layers}
    matched = {name for name, _ in model.named_modules() if name.rpartition(".")[2] in tails}
    return sorted(tails) if matched == set(layers) else "|".join(map(re.escape, layers))


def _task_type(model: nn.Module) -> str | None:
    """The type by which peft's ``AutoPeftModel`` classes choose a model's class."""
    if type(model).__name__.endswith("ForSequenceClassification"):
        return "SEQ_CLS"
    if callable(getattr(model, "can_generate", None)) and model.can_generate():  # type: ignore[operator]
        return "SEQ_2_SEQ_LM" if model.config.is_encoder_decoder else "CAUSAL_LM"  # type: ignore[union-attr]
    return None


def load_adapter(task: nn.Module, model: nn.Module, path: Path, blocks: Sequence[Block], seed: int) -> None:
    """Starts ``task``, which no block has converted yet, from a peft adapter.

    If the run's ``lora`` block has the adapter's rank and layers, it trains that adapter further. Otherwise
    the adapter is merged into the model. Either way the model computes what it would with the adapter.

    Args:
        task: The LightningModule.
        model: The part of it that the adapter was made for.
        path: The adapter's folder, or its weights file.
        blocks: The new run's blocks.
        seed: The run's seed, for the parameters that a conversion adds.

    Raises:
        Refused: If the files cannot be read, or do not fit the model.
    """
    require("peft", "lora", "init_from")
    from trainer.blocks.lora.saved_adapter import SavedAdapter

    folder = path.parent if path.name == WEIGHTS else path
    saved = SavedAdapter(folder, model)
    saved.load_whole_tensors()
    lora = next((block for block in blocks if isinstance(block, Lora)), None)
    if lora is not None and saved.fits(task, lora):
        conversion.convert(task, blocks, seed)
        saved.load_into_adapters()
        log.info(f"init_from: training goes on with the adapter in {folder}.")
        return
    saved.merge()
    log.info(f"init_from: merged the adapter in {folder} into the model.")
    if lora is not None:
        log.warning(
            f"init_from: the adapter's rank or layers differ from those of strategy.{lora.name}, so new "
            "adapters start on the merged model, and checkpoints hold that model too."
        )
