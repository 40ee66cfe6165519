"""``command=export``: writes a trained run's model to its ``export`` folder, in safetensors format."""

import logging
import shutil
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

from trainer.app.build.task import model_of, save_data_facts
from trainer.app.commands.trained_run import TrainedRun
from trainer.engine.checkpoint import atomic

log = logging.getLogger("trainer")


def export(run: TrainedRun) -> None:
    """Writes the model as ``trainer.export`` returns it, with the tokenizer and the data's label names."""
    run.skip_data_setup()
    run.strategy.export(run.trainer, run.task, run.data, run.checkpoint, run.weights_only)
    target = run.folder.path / "export"
    # The files are written elsewhere first, so that a failure leaves an earlier export as it was.
    staging = target.with_name(f".export{atomic.PARTIAL}")
    try:
        staging.mkdir(exist_ok=True)
        _save_task_parameters(run, staging)
        _save_model(run, staging)
        _save_tokenizer(run, staging)
        save_data_facts(run.data, staging)
        target.mkdir(exist_ok=True)
        for path in staging.iterdir():
            path.replace(target / path.name)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
    log.info(f"The {run.weights} weights of step {run.step} are in {target / 'model.safetensors'}")


def _save_task_parameters(run: TrainedRun, folder: Path) -> None:
    """Saves the parameters that the task trains outside the model, if there are any."""
    in_model = set(model_of(run.task).parameters())
    names = [name for name, p in run.task.named_parameters() if p not in in_model and p.requires_grad]
    if names:
        state = run.task.state_dict()
        save_file({name: state[name].contiguous() for name in names}, folder / "task.safetensors")
        log.warning(f"The task also trains {', '.join(names)}, outside the model. See task.safetensors.")


def _save_model(run: TrainedRun, folder: Path) -> None:
    model = model_of(run.task)
    state = {name: value for name, value in model.state_dict().items() if torch.is_tensor(value)}
    save_pretrained = getattr(model, "save_pretrained", None)
    if save_pretrained is not None:
        save_pretrained(folder, state_dict=state, max_shard_size=sys.maxsize)
        return
    # safetensors cannot share memory, so a tied weight is written under each of its names.
    tensors = {name: value.clone(memory_format=torch.contiguous_format) for name, value in state.items()}
    metadata = {"format": "pt", "weights": run.weights, "step": str(run.step)}
    save_file(tensors, folder / "model.safetensors", metadata)


def _save_tokenizer(run: TrainedRun, folder: Path) -> None:
    tokenizer = getattr(run.data, "tokenizer", None)
    if tokenizer is not None and hasattr(tokenizer, "save_pretrained"):
        if side := getattr(model_of(run.task), "padding_side", None):
            tokenizer.padding_side = side
        tokenizer.save_pretrained(folder)
