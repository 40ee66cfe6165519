"""``command=eval``: the metrics of a trained run on its validation and test data."""

import logging
from pathlib import Path

from trainer.app.commands.trained_run import TrainedRun
from trainer.app.run.folder import write_json
from trainer.chain import Refused, deferred
from trainer.engine.callbacks.progress import format_metrics
from trainer.engine.lightning.packages import is_overridden

log = logging.getLogger("trainer")


def evaluate(run: TrainedRun) -> None:
    """Evaluates the splits that ``eval.split`` selects, and writes their metrics to ``eval.json``."""
    requested = run.settings.eval.split
    splits = {"val": ("validation_step", run.trainer.validate), "test": ("test_step", run.trainer.test)}
    metrics: dict[str, float] = {}
    checkpoint: Path | str | None = run.checkpoint
    for split, (step_hook, run_split) in splits.items():
        available = is_overridden(step_hook, run.task) and is_overridden(f"{split}_dataloader", run.data)
        if available and requested in ("all", split):
            per_loader = run_split(
                run.task,
                datamodule=run.data,
                ckpt_path=checkpoint,
                weights_only=run.weights_only,
                verbose=False,
            )
            for results in per_loader or []:
                metrics.update(results)
            if deferred.applies_to(run.task):
                # The ranks still hold their parts of the weights.
                checkpoint = None
    run.strategy.close()
    if not metrics:
        raise Refused(f"eval.split={requested}: the task and its data give no metric for it.")
    if run.trainer.is_global_zero:
        log.info(f"Step {run.step}, {run.weights} weights: {format_metrics(metrics)}")
        write_json(
            run.folder.path / "eval.json", {"step": run.step, "weights": run.weights, "metrics": metrics}
        )
