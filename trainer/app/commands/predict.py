"""``command=predict``: a trained run's predictions for files, or its continuation of a prompt."""

import csv
import io
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from trainer.app.commands.trained_run import TrainedRun
from trainer.app.config import targets
from trainer.chain import Refused
from trainer.engine.callbacks.metrics_csv import as_cell
from trainer.engine.checkpoint.files import atomic

log = logging.getLogger("trainer")

_SHOWN_ROWS = 20


def predict(run: TrainedRun) -> None:
    """Predicts for the files in ``predict.input``, or continues ``predict.prompt``."""
    request = run.settings.predict
    if (request.input is None) == (request.prompt is None):
        raise Refused("command=predict needs either predict.input=PATH or predict.prompt=TEXT.")
    if request.input is None:
        _predict_prompt(run)
    else:
        _predict_files(run, Path(request.input).expanduser())


def _predict_prompt(run: TrainedRun) -> None:
    """Prints the answer to a chat prompt, or else the prompt with its continuation."""
    request = run.settings.predict
    if not hasattr(run.task, "generate") or not hasattr(run.data, "encode"):
        raise Refused("predict.prompt needs task.generate, data.encode and data.decode. Use predict.input.")
    is_chat = hasattr(run.data, "encode_prompt")
    with _generating(run) as generate:
        with targets.refusing("predict"):
            tokens = (run.data.encode_prompt if is_chat else run.data.encode)(request.prompt)
        new_tokens = generate(tokens)
    text = run.data.decode(new_tokens if is_chat else [*tokens, *new_tokens])
    print(text)
    if request.output:
        _write(Path(request.output), f"{text}\n")


@contextmanager
def _generating(run: TrainedRun) -> Iterator[Callable[[list[int]], list[int]]]:
    """Loads the weights, and yields a function from a prompt's tokens to the tokens that follow."""
    request, strategy = run.settings.predict, run.strategy
    # A user's task need not take these arguments unless its data has them.
    attributes = {"stop": "stop_token_ids", "empty_target": "empty_target"}
    options = {name: value for name, own in attributes.items() if (value := getattr(run.data, own, None))}
    unfinished = 0
    task: Any = run.task

    def generate(tokens: list[int]) -> list[int]:
        nonlocal unfinished
        step = partial(
            task.generate, tokens, request.tokens, request.temperature, run.data.context, **options
        )
        # The blocks act on generation as on a predict step, for example with autocast.
        with strategy.precision_plugin.predict_step_context():
            new_tokens = strategy.chain.around_step(step)
        unfinished += len(new_tokens) == request.tokens
        return new_tokens

    run.skip_data_setup()
    with strategy.restored(run.trainer, run.task, run.data, run.checkpoint, run.weights_only):
        torch.manual_seed(run.settings.seed)
        yield generate
    if unfinished and hasattr(run.data, "encode_prompt"):
        log.warning(f"predict.tokens: {unfinished} answer(s) had not ended after {request.tokens} tokens.")


def _predict_files(run: TrainedRun, path: Path) -> None:
    is_chat = hasattr(run.data, "prompts_in") and hasattr(run.task, "generate")
    if not is_chat and not hasattr(run.data, "predict_files"):
        fix = "Use predict.prompt=TEXT." if hasattr(run.data, "encode") else "Give it that method."
        raise Refused(f"predict.input: {type(run.data).__name__} has no predict_files(path). {fix}")
    target = Path(run.settings.predict.output or run.folder.path / "predictions.csv")
    if target.exists() and path.exists() and target.samefile(path):
        raise Refused(f"predict.output: {target} is the input. Name another file.")
    rows = []
    for name, result in _answers(run, path) if is_chat else _predictions(run, path):
        columns = result if isinstance(result, dict) else {"prediction": result}
        rows.append({"input": name, **columns})
    _write(target, _as_csv(rows))
    for row in rows[:_SHOWN_ROWS]:
        cells = [f"{value:.4f}" if isinstance(value, float) else str(value) for value in row.values()]
        log.info("  ".join(cells))
    log.info(f"{len(rows)} predictions are in {target}")


def _answers(run: TrainedRun, path: Path) -> list[tuple[str, Any]]:
    """Each prompt in a chat file, and the model's answer."""
    # All rows are read first, so that a broken one costs no generation.
    with targets.refusing("predict"):
        prompts = list(run.data.prompts_in(path))
    if not prompts:
        raise Refused(f"predict.input: {path} has no rows. Add some, or use predict.prompt=TEXT.")
    with _generating(run) as generate:
        return [(text, run.data.decode(generate(tokens))) for text, tokens in prompts]


def _predictions(run: TrainedRun, path: Path) -> list[tuple[str, Any]]:
    """Each input's name, and what the task's ``predict_step`` gives for it."""
    with targets.refusing("predict"):
        names, loader = run.data.predict_files(path)
        run.skip_data_setup()
        run.data.predict_dataloader = lambda: loader
        batches = run.trainer.predict(
            run.task, datamodule=run.data, ckpt_path=run.checkpoint, weights_only=run.weights_only
        )
    results: list[Any] = []
    for batch in batches or []:
        results.extend(batch.tolist() if isinstance(batch, torch.Tensor) else batch)
    return list(zip(names, results, strict=True))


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
