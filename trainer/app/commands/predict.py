"""``command=predict``: a trained run's predictions for files, or its continuation of a prompt."""

import csv
import io
import logging
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer.app.commands.trained_run import TrainedRun
from trainer.app.config import targets
from trainer.chain import Refused
from trainer.engine.callbacks.metrics_csv import as_cell
from trainer.engine.checkpoint import atomic

log = logging.getLogger("trainer")

_SHOWN_ROWS = 20


def predict(run: TrainedRun) -> None:
    """Predicts for the files in ``predict.input``, or continues ``predict.prompt``."""
    request = run.settings.predict
    if (request.input is None) == (request.prompt is None):
        raise Refused("command=predict needs either predict.input=PATH or predict.prompt=TEXT.")
    if request.input is not None:
        _predict_files(run, Path(request.input).expanduser())
    else:
        _continue_prompt(run)


def _continue_prompt(run: TrainedRun) -> None:
    request, strategy = run.settings.predict, run.strategy
    generate = getattr(run.task, "generate", None)
    if generate is None or not hasattr(run.data, "encode"):
        raise Refused("predict.prompt needs task.generate, data.encode and data.decode. Use predict.input.")
    run.skip_data_setup()
    with strategy.restored(run.trainer, run.task, run.data, run.checkpoint, run.weights_only):
        torch.manual_seed(run.settings.seed)
        with targets.refusing("predict"):
            tokens = run.data.encode(request.prompt)
        step = partial(generate, tokens, request.tokens, request.temperature, run.data.context)
        # The blocks act on generation as on a predict step, for example with autocast.
        with strategy.precision_plugin.predict_step_context():
            new_tokens = strategy.chain.around_step(step)
    text = run.data.decode([*tokens, *new_tokens])
    print(text)
    if request.output:
        _write(Path(request.output), f"{text}\n")


def _predict_files(run: TrainedRun, path: Path) -> None:
    if not hasattr(run.data, "predict_files"):
        fix = "Use predict.prompt=TEXT." if hasattr(run.data, "encode") else "Give it that method."
        raise Refused(f"predict.input: {type(run.data).__name__} has no predict_files(path). {fix}")
    target = Path(run.settings.predict.output or run.folder.path / "predictions.csv")
    with targets.refusing("predict"):
        names, loader = run.data.predict_files(path)
        if target.exists() and path.exists() and target.samefile(path):
            raise Refused(f"predict.output: {target} is the input. Name another file.")
        run.skip_data_setup()
        run.data.predict_dataloader = lambda: loader
        batches = run.trainer.predict(
            run.task, datamodule=run.data, ckpt_path=run.checkpoint, weights_only=run.weights_only
        )
    results: list[Any] = []
    for batch in batches or []:
        results.extend(batch.tolist() if isinstance(batch, torch.Tensor) else batch)
    rows = []
    for name, result in zip(names, results, strict=True):
        columns = result if isinstance(result, dict) else {"prediction": result}
        rows.append({"input": name, **columns})
    _write(target, _as_csv(rows))
    for row in rows[:_SHOWN_ROWS]:
        cells = [f"{value:.4f}" if isinstance(value, float) else str(value) for value in row.values()]
        log.info("  ".join(cells))
    log.info(f"{len(rows)} predictions are in {target}")


def _as_csv(rows: list[dict[str, Any]]) -> str:
    columns = list(dict.fromkeys(column for row in rows for column in row))
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(as_cell, columns))
    for row in rows:
        writer.writerow(as_cell(row.get(column)) for column in columns)
    return text.getvalue()


def _write(target: Path, text: str) -> None:
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        atomic.write_text(target, text)
    except OSError as error:
        raise Refused(f"predict.output: {target} cannot be written: {error.strerror}.") from error
