"""Fails when a private part of Lightning that the engine builds on changes."""

import ast
import inspect
import textwrap
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.loops import _EvaluationLoop, _FitLoop, _PredictionLoop, _TrainingEpochLoop
from pytorch_lightning.loops.fetchers import _PrefetchDataFetcher
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from pytorch_lightning.trainer.connectors.data_connector import _DataConnector
from pytorch_lightning.trainer.connectors.logger_connector.result import _Metadata, _ResultCollection
from pytorch_lightning.utilities.combined_loader import _MaxSizeCycle

import trainer.engine
from trainer.engine.distributed.process_strategy import ProcessStrategy
from trainer.engine.lightning import internals, loops, results, resume_epoch_loop, resume_fit_loop

ENGINE = Path(trainer.engine.__file__).parent

OVERRIDES = {
    loops.EpochLoop: (
        _TrainingEpochLoop,
        "update_lr_schedulers advance on_advance_end _broadcast_sigterm_tensor _should_check_val_fx",
    ),
    loops.EvaluationLoop: (
        _EvaluationLoop,
        "_on_evaluation_start _evaluation_step _store_dataloader_outputs on_run_end",
    ),
    loops.PredictionLoop: (_PredictionLoop, "_on_predict_start"),
    resume_epoch_loop.ExactEpochLoop: (
        _TrainingEpochLoop,
        "reset on_run_start _on_before_fetch _on_after_fetch _should_accumulate "
        "advance update_lr_schedulers on_advance_end _should_check_val_fx",
    ),
    resume_epoch_loop.ExactValidationLoop: (
        _EvaluationLoop,
        "setup_data reset on_run_start _on_evaluation_end",
    ),
    resume_fit_loop.ExactFitLoop: (
        _FitLoop,
        "run teardown setup_data on_advance_start on_advance_end on_run_end",
    ),
    internals._Loaders: (_DataConnector, "_prepare_dataloader"),
    internals.ReturningLauncher: (_MultiProcessingLauncher, "get_extra_results update_main_process_results"),
    ProcessStrategy: (DDPStrategy, "_configure_launcher setup_distributed"),
}


@pytest.mark.parametrize("ours", OVERRIDES, ids=lambda cls: cls.__name__)
def test_what_we_override_exists_with_the_same_arguments(ours):
    theirs, names = OVERRIDES[ours]
    for name in names.split():
        assert list(inspect.signature(vars(ours)[name]).parameters) == list(
            inspect.signature(getattr(theirs, name)).parameters
        ), name


def tree_of(function):
    return ast.parse(textwrap.dedent(inspect.getsource(inspect.unwrap(function))))


def calls_in(function):
    """The names that ``function`` calls, and the hooks that it names, in the order of its source."""
    nodes = sorted(
        (node for node in ast.walk(tree_of(function)) if isinstance(node, ast.Call)),
        key=lambda node: (node.lineno, node.col_offset),
    )
    names = []
    for node in nodes:
        name = getattr(node.func, "attr", getattr(node.func, "id", ""))
        hook = [arg.value for arg in node.args if isinstance(arg, ast.Constant) and name.startswith("_call_")]
        names.append(hook[0] if hook else name)
    return names


@pytest.mark.parametrize(
    ("function", "calls"),
    [
        # A resumed run does the rest of these two by itself.
        (
            _FitLoop.on_advance_end,
            "epoch_end_reached increment_processed on_train_epoch_end on_train_epoch_end on_train_epoch_end "
            "on_epoch_end _num_ready_batches_reached update_lr_schedulers update_train_epoch_metrics "
            "increment_completed",
        ),
        (
            _TrainingEpochLoop.advance,
            "increment_processed update_lr_schedulers _num_ready_batches_reached update_lr_schedulers "
            "on_train_batch_end on_train_batch_end on_batch_end increment_completed "
            "update_train_step_metrics",
        ),
        (_TrainingEpochLoop.on_run_start, "iter"),
        (
            _TrainingEpochLoop.on_advance_end,
            "run update_lr_schedulers _should_accumulate _save_loggers_on_train_batch_end",
        ),
        (_EvaluationLoop.on_run_end, "log_eval_end_metrics _on_evaluation_end _on_evaluation_model_train"),
        # ChainStrategy.setup stands in for this one.
        (
            DDPStrategy.setup,
            "setup apply convert_module model_to_device configure_ddp setup_optimizers _sync_module_states "
            "setup_precision_plugin _optimizers_to_device isinstance _enable_model_averaging",
        ),
    ],
    ids=lambda value: getattr(value, "__qualname__", ""),
)
def test_the_work_that_we_take_over_is_unchanged(function, calls):
    found = " ".join(name for name in calls_in(function) if name not in ("_print_results", "monotonic"))
    assert found.removesuffix(" SIGTERMException").endswith(calls)


def test_a_run_sets_up_in_the_order_that_we_count_on():
    order = ["setup_environment", "_restore_modules_and_callbacks", "setup", "restore_training_state"]
    assert [name for name in dict.fromkeys(calls_in(pl.Trainer._run)) if name in order] == order


def private_names(paths):
    nodes = (node for path in paths for node in ast.walk(ast.parse(path.read_text())))
    names = (getattr(node, "attr", getattr(node, "name", None)) for node in nodes)
    return {name for name in names if name and name.startswith("_") and not name.endswith("__")}


def test_every_private_attribute_that_we_use_still_exists():
    paths = [*ENGINE.glob("seams/*.py"), ENGINE / "processes.py", ENGINE / "strategy.py"]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    ours |= set(vars(trainer.ChainStrategy())) - set(vars(DDPStrategy()))
    packages = [Path(inspect.getfile(module)).parent for module in (pl, inspect.getmodule(results.Metric))]
    folders = ("loops", "trainer", "strategies")
    sources = [path for folder in folders for path in (packages[0] / folder).rglob("*.py")]
    sources += [packages[0] / "utilities/combined_loader.py", packages[1] / "metric.py"]
    sources += [Path(torch.__file__).parent / name for name in ("optim/lr_scheduler.py", "autograd/graph.py")]
    assert private_names(paths) - ours - private_names(sources) == set()


def test_the_fields_that_we_read():
    assert (_MaxSizeCycle([])._consumed, _PrefetchDataFetcher().batches) == ([], [])
    assert _PrefetchDataFetcher().prefetch_batches == 1
    assert set(inspect.signature(_Metadata).parameters) == {*results._META, "reduce_fx", "_sync"}
    assert "meta != self[key].meta" in ast.unparse(tree_of(_ResultCollection.log))


def test_a_logged_result_is_moved_only_to_another_device(monkeypatch):
    logged, moves = _ResultCollection(training=True), []
    logged.log("training_step", "loss", torch.tensor(1.0))
    results.spare_moves(logged)
    monkeypatch.setattr(results._ResultMetric, "to", lambda _, device: moves.append(device.type))
    logged.log("training_step", "loss", torch.tensor(3.0))
    logged["training_step.loss"].to(torch.device("meta"))
    assert moves == ["meta"] and logged["training_step.loss"].compute() == 2


def test_private_imports_stay_in_the_seams_and_hydra_stays_out():
    for path in ENGINE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = [
                        *filter(None, (getattr(node, "module", None) or "").split(".")),
                        *alias.name.split("."),
                    ]
                    assert parts[0] not in ("hydra", "omegaconf"), path
                    if "lightning" in parts[0] and path.parent.name != "seams":
                        assert not any(part.startswith("_") for part in parts), path
