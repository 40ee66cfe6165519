"""``command=export``: writes a trained run's model to its ``export`` folder, in safetensors format."""

import logging
import shutil
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from trainer.app.build.task import model_of, save_data_facts
from trainer.app.commands.trained_run import TrainedRun
from trainer.blocks._common.sizes import parse_bytes
from trainer.blocks.lora.adapter import save_adapter
from trainer.blocks.qat import files as quantized
from trainer.chain import Refused, deferred
from trainer.engine.checkpoint.files import atomic
from trainer.engine.checkpoint.files.safetensors_writer import INDEX_FILE, SINGLE_FILE, write_model

log = logging.getLogger("trainer")

# A loader would prefer these files of an earlier export to the new ones, or combine them.
_WEIGHT_FILES = (SINGLE_FILE, INDEX_FILE, "model-*-of-*.safetensors", "adapter_model.*")
_MODEL_FILES = (*_WEIGHT_FILES, "config.json", "generation_config.json", "adapter_config.json")


def export(run: TrainedRun) -> None:
    """Writes the model as ``trainer.export`` returns it, with the data's preprocessing and label names."""
    request = run.settings.export
    max_bytes = parse_bytes(request.max_file_size)
    if not max_bytes:
        raise Refused(f"export.max_file_size={request.max_file_size}: it should be a size, such as 2GB.")
    run.skip_data_setup()
    run.strategy.load_for_export(run.trainer, run.task, run.data, run.checkpoint, run.weights_only)
    target = run.folder.path / "export"
    # The files are written elsewhere first, so that a failure leaves an earlier export as it was.
    staging = target.with_name(f".export{atomic.PARTIAL}")
    shutil.rmtree(staging, ignore_errors=True)
    try:
        staging.mkdir()
        if request.adapter:
            save_adapter(run.task, model_of(run.task), staging, run.strategy.trained_with)
        else:
            run.strategy.finish_export(run.task)
            _save_model(run, staging, max_bytes)
        _save_task_parameters(run, staging)
        _save_tokenizer(run, staging)
        processor: Any = getattr(run.data, "image_processor", None)
        if hasattr(processor, "save_pretrained"):
            processor.save_pretrained(staging)
        save_data_facts(run.data, staging)
        _move_files(staging, target)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    single = target / SINGLE_FILE
    log.info(f"The {run.weights} weights of step {run.step} are in {single if single.exists() else target}")


def _move_files(staging: Path, target: Path) -> None:
    target.mkdir(exist_ok=True)
    earlier = {path for pattern in _MODEL_FILES for path in target.glob(pattern)}
    # safetensors writes files that only their owner can read. The new folder's mode follows the umask.
    for path in staging.glob("*.safetensors"):
        with suppress(OSError):
            path.chmod(staging.stat().st_mode & 0o666)
    written = {path.replace(target / path.name) for path in list(staging.iterdir())}
    for path in earlier - written:
        path.unlink()


def _save_task_parameters(run: TrainedRun, folder: Path) -> None:
    """Saves the parameters that the task trains outside the model, if there are any."""
    in_model = set(model_of(run.task).parameters())
    names = [name for name, p in run.task.named_parameters() if p not in in_model and p.requires_grad]
    if names:
        state = run.task.state_dict()
        tensors = {name: deferred.read(state[name]).contiguous() for name in names}
        save_file(tensors, folder / "task.safetensors")
        shown = f"{run.folder}/export/task.safetensors"
        log.warning(f"The task also trains {', '.join(names)}, outside the model. See {shown}.")


def _save_model(run: TrainedRun, folder: Path, max_bytes: int) -> None:
    model: Any = model_of(run.task)
    state = {name: value for name, value in model.state_dict().items() if torch.is_tensor(value)}
    metadata = {"format": "pt", "weights": run.weights, "step": str(run.step)}
    if is_quantized := quantized.holds_quantized(state):
        # torchao takes apart only tensors that have memory.
        deferred.load([*model.parameters(), *model.buffers()])
        state = {name: value for name, value in model.state_dict().items() if torch.is_tensor(value)}
    if not hasattr(model, "save_pretrained"):
        if is_quantized:
            state, layout = quantized.flatten(state)
            metadata |= layout
        # safetensors cannot share memory, so a tied weight is written under each of its names.
        write_model(state, folder, max_bytes, metadata)
    elif deferred.applies_to(run.task) and not is_quantized:
        # save_pretrained needs tensors that have memory, so it only writes the configs.
        model.save_pretrained(folder, state_dict={})
        (folder / SINGLE_FILE).unlink(missing_ok=True)
        write_model(_as_transformers_saves(model, state), folder, max_bytes, {"format": "pt"})
    else:
        # Marian would leave out its table of positions, which loading has made trainable.
        model._keys_to_ignore_on_save = None
        model.save_pretrained(folder, state_dict=state, max_shard_size=max_bytes)


def _as_transformers_saves(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns ``state`` without the copies of tied weights, and in the layout of the architecture's files."""
    from transformers.core_model_loading import revert_weight_conversion

    params = dict(model.named_parameters(remove_duplicate=False))
    names = Counter(params.values())
    kept = dict(state)
    for name in model.all_tied_weights_keys:
        if name in params and names[params[name]] > 1:
            names[params[name]] -= 1
            del kept[name]
    return revert_weight_conversion(model, kept)


def _save_tokenizer(run: TrainedRun, folder: Path) -> None:
    tokenizer = getattr(run.data, "tokenizer", None)
    if tokenizer is not None and hasattr(tokenizer, "save_pretrained"):
        if side := getattr(model_of(run.task), "padding_side", None):
            tokenizer.padding_side = side
        tokenizer.save_pretrained(folder)
