"""``command=eval``, ``predict`` and ``export``: a trained run's weights, as its chain evaluates them."""

import csv
import io
import logging
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.utilities.model_helpers import is_overridden
from safetensors.torch import save_file
from torch.nn.parameter import is_lazy

from trainer.app.build.data import setup_of
from trainer.app.build.task import (
    blame_input,
    build_blocks,
    build_task,
    builds_late,
    evaluation_arguments,
    model_of,
    save_data_facts,
)
from trainer.app.config import targets
from trainer.app.config.saved import SavedConfig
from trainer.app.config.schema import Settings
from trainer.app.launch.outcome import Outcome
from trainer.app.launch.ranks import RankContext, run_ranks
from trainer.app.launch.topology import JoinedEnvironment, plan_topology
from trainer.app.run.folder import RunFolder, write_json
from trainer.app.run.resume import Source, differences
from trainer.chain import Block, Refused
from trainer.chain.checksums import checksums
from trainer.chain.distributed import dtensor
from trainer.engine.callbacks.metrics_csv import as_cell
from trainer.engine.callbacks.progress import format_metrics
from trainer.engine.checkpoint import atomic
from trainer.engine.checkpoint.io import peek
from trainer.engine.lightning.supervision import leave_signals_alone
from trainer.engine.strategy import ChainStrategy

log = logging.getLogger("trainer")

_SHOWN_ROWS = 20


def use_run(recipe: SavedConfig, settings: Settings) -> Outcome:
    source = Source.named(settings.run or "", "run")
    checkpoint = source.checkpoint()
    saved = source.recipe(settings.checkpoint.trust)
    for key in differences(saved.config, recipe.config) if saved else ():
        if key.startswith("model"):
            raise Refused(f"{key} cannot change: the saved weights belong to the run's model. Leave it out.")
    folder = source.folder or RunFolder(checkpoint.parent)
    layout = plan_topology(settings, None)
    if settings.command != "eval" and layout.world_size > 1:
        raise Refused(f"trainer.devices: command={settings.command} runs in one process. Leave it out.")
    outcome = run_ranks(partial(_work, Settings(**recipe.placed_in(folder.path)), checkpoint, folder), layout)
    if outcome.error:
        log.error(f"{outcome.trace}{outcome.status.capitalize()}: {outcome.error}")
    return outcome


def _work(settings: Settings, checkpoint: Path, folder: RunFolder, seat: RankContext) -> None:
    use = _Use(settings, checkpoint, folder, seat)
    try:
        getattr(use, settings.command)()
    except Exception as error:
        blame_input(error, use.data)
        raise


class _ChoosingStrategy(ChainStrategy):
    """Evaluates the weights that the command asks for, and finds out whether they are an average."""

    evaluated = "live"

    def __init__(self, blocks: list[Block], settings: Settings) -> None:
        # As in training, so that metrics are the mean over all ranks, with or without sync_dist.
        super().__init__(
            blocks,
            exact_resume=True,
            timeout=timedelta(seconds=settings.cluster.timeout),
            cluster_environment=JoinedEnvironment(),
        )
        self.command = settings.command
        self.wanted = getattr(settings, settings.command).weights

    @contextmanager
    def weights_to_evaluate(self) -> Iterator[None]:
        live = self._checksums()
        with self.chain.evaluating(live=self.wanted == "live"):
            # Any block may keep an average, under any name. What tells is that it puts in other weights.
            changed = self.ranks.all_reduce_numbers([self._checksums() != live], "max")[0]
            self.evaluated = "averaged" if changed else "live"
            if self.wanted == "averaged" and not changed:
                raise Refused(f"{self.command}.weights=averaged: the run kept no average. Use live, or auto.")
            yield

    def _checksums(self) -> list[int]:
        state = self.chain.site.module.state_dict().values()
        dense = [value for value in state if torch.is_tensor(value) and value.layout == torch.strided]
        return checksums([dtensor.local(value) for value in dense if not is_lazy(value)]).tolist()


class _Use:
    def __init__(self, settings: Settings, checkpoint: Path, folder: RunFolder, seat: RankContext) -> None:
        self.settings, self.folder = settings, folder
        contents = peek(checkpoint, not settings.checkpoint.trust)
        self.step = contents.get("global_step")
        self.task, self.data = build_task(settings, seat.ranks, seat.local_rank, contents)
        self.strategy = _ChoosingStrategy(build_blocks(settings), settings)
        self.options: dict[str, Any] = {
            "ckpt_path": checkpoint,
            "weights_only": not settings.checkpoint.trust,
        }
        self.trainer = pl.Trainer(
            strategy=self.strategy,
            accelerator=seat.layout.accelerator,
            devices=seat.layout.devices,
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            **evaluation_arguments(settings),
        )
        leave_signals_alone(self.trainer)

    def eval(self) -> None:
        metrics: dict[str, float] = {}
        splits = {"val": ("validation_step", self.trainer.validate), "test": ("test_step", self.trainer.test)}
        for split, (step, evaluate) in splits.items():
            offered = is_overridden(step, self.task) and is_overridden(f"{split}_dataloader", self.data)
            if offered and self.settings.eval.split in ("all", split):
                for results in evaluate(self.task, datamodule=self.data, verbose=False, **self.options) or ():
                    metrics.update(results)
        if not metrics:
            raise Refused(
                f"eval.split={self.settings.eval.split}: the task and its data give no metric for it."
            )
        if self.trainer.is_global_zero:
            log.info(f"Step {self.step}, {self.strategy.evaluated} weights: {format_metrics(metrics)}")
            write_json(
                self.folder.path / "eval.json",
                {"step": self.step, "weights": self.strategy.evaluated, "metrics": metrics},
            )

    def _predict_on(self, loader: Any) -> list[Any]:
        if builds_late(self.task):
            setup_of(self.data).now()
        setup_of(self.data).idle = True
        self.data.predict_dataloader = lambda: loader
        return self.trainer.predict(self.task, datamodule=self.data, **self.options) or []

    def _with_weights_in_place(self, action: Callable[[], None]) -> None:
        # The batch is a stand-in, so the user's hooks must not see it.
        for owner in (self.task, self.data):
            for hook in ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"):
                if is_overridden(hook, owner):
                    vars(owner)[hook] = lambda batch, *args, **kwargs: batch
        vars(self.task)["predict_step"] = lambda *args, **kwargs: action()
        self._predict_on(torch.utils.data.DataLoader([0]))  # type: ignore[arg-type]

    def predict(self) -> None:
        request = self.settings.predict
        if (request.input is None) == (request.prompt is None):
            raise Refused("command=predict needs either predict.input=PATH or predict.prompt=TEXT.")
        if request.prompt is None:
            self._predict_files(Path(request.input or "").expanduser())
        elif hasattr(self.task, "generate") and hasattr(self.data, "encode"):
            self._with_weights_in_place(self._continue_prompt)
        else:
            raise Refused(
                "predict.prompt needs task.generate, data.encode and data.decode. Use predict.input."
            )

    def _continue_prompt(self) -> None:
        request, task = self.settings.predict, self.task
        torch.manual_seed(self.settings.seed)
        with targets.refusing("predict"):
            tokens = self.data.encode(request.prompt)
        new = task.generate(tokens, request.tokens, request.temperature, self.data.context)  # type: ignore[operator]
        text = self.data.decode([*tokens, *new])
        print(text)
        if request.output:
            self._write(Path(request.output), f"{text}\n")

    def _predict_files(self, path: Path) -> None:
        if not hasattr(self.data, "predict_files"):
            other = "Use predict.prompt=TEXT." if hasattr(self.data, "encode") else "Give it that method."
            raise Refused(f"predict.input: {type(self.data).__name__} has no predict_files(path). {other}")
        with targets.refusing("predict"):
            names, loader = self.data.predict_files(path)
            batches = self._predict_on(loader)
        results = [
            item for batch in batches for item in (batch.tolist() if torch.is_tensor(batch) else batch)
        ]
        rows = [
            {"input": name, **(result if isinstance(result, dict) else {"prediction": result})}
            for name, result in zip(names, results, strict=True)
        ]
        text = io.StringIO()
        columns = list(dict.fromkeys(column for row in rows for column in row))
        cells = [columns, *([row.get(column) for column in columns] for row in rows)]
        csv.writer(text).writerows([map(as_cell, line) for line in cells])
        target = Path(self.settings.predict.output or self.folder.path / "predictions.csv")
        self._write(target, text.getvalue())
        for row in rows[:_SHOWN_ROWS]:
            log.info(
                "  ".join(
                    f"{value:.4f}" if isinstance(value, float) else str(value) for value in row.values()
                )
            )
        log.info(f"{len(rows)} predictions are in {target}")

    def _write(self, target: Path, text: str) -> None:
        source = self.settings.predict.input
        if source and target.exists() and target.samefile(source):
            raise Refused(f"predict.output: {target} is the input. Name another file.")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            atomic.write_text(target, text)
        except OSError as error:
            raise Refused(f"predict.output: {target} cannot be written: {error.strerror}.") from error

    def export(self) -> None:
        target = self.folder.path / "export"
        staging = target.with_name(f".export{atomic.PARTIAL}")
        try:
            staging.mkdir(exist_ok=True)
            self._with_weights_in_place(partial(self._save_model, staging))
            if (tokenizer := getattr(self.data, "tokenizer", None)) and hasattr(tokenizer, "save_pretrained"):
                if side := getattr(model_of(self.task), "padding_side", None):
                    tokenizer.padding_side = side
                tokenizer.save_pretrained(staging)
            save_data_facts(self.data, staging)
            target.mkdir(exist_ok=True)
            for path in staging.iterdir():
                path.replace(target / path.name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        log.info(
            f"The {self.strategy.evaluated} weights of step {self.step} are in {target / 'model.safetensors'}"
        )

    def _save_model(self, folder: Path) -> None:
        model: Any = model_of(self.task)
        inside = set(map(id, model.parameters()))
        rest = {
            name: p for name, p in self.task.named_parameters() if id(p) not in inside and p.requires_grad
        }
        if rest:
            whole = self.task.state_dict()
            save_file({name: whole[name].cpu().contiguous() for name in rest}, folder / "task.safetensors")
            log.warning(f"The task also trains {', '.join(rest)}, outside the model. See task.safetensors.")
        state = {name: value for name, value in model.state_dict().items() if torch.is_tensor(value)}
        if hasattr(model, "save_pretrained"):
            model.save_pretrained(folder, state_dict=state, max_shard_size=sys.maxsize)
            return
        # safetensors cannot share memory, so a tied weight is written under each of its names.
        tensors = {
            name: value.cpu().clone(memory_format=torch.contiguous_format) for name, value in state.items()
        }
        save_file(
            tensors,
            folder / "model.safetensors",
            {"format": "pt", "weights": self.strategy.evaluated, "step": f"{self.step}"},
        )
