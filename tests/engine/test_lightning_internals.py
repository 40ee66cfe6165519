"""Fails when a private part of Lightning that the engine builds on changes."""

import ast
import inspect
import textwrap
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
import torchmetrics
from pytorch_lightning.loops import _EvaluationLoop, _FitLoop, _PredictionLoop, _TrainingEpochLoop
from pytorch_lightning.loops.fetchers import _PrefetchDataFetcher
from pytorch_lightning.loops.optimization.automatic import _AutomaticOptimization
from pytorch_lightning.strategies import DDPStrategy
from pytorch_lightning.strategies.launchers.multiprocessing import _MultiProcessingLauncher
from pytorch_lightning.trainer.connectors.data_connector import _DataConnector
from pytorch_lightning.trainer.connectors.logger_connector.result import (
    _Metadata,
    _ResultCollection,
    _ResultMetric,
)
from pytorch_lightning.utilities.combined_loader import _MaxSizeCycle

import trainer.engine
from trainer.engine.distributed.process_strategy import ProcessStrategy
from trainer.engine.lightning import (
    async_loops,
    internals,
    loops,
    results,
    resume_epoch_loop,
    resume_fit_loop,
)

ENGINE = Path(trainer.engine.__file__).parent

# Our classes, each with the class of Lightning's that it extends and the members of that which it overrides.
OVERRIDES = {
    loops.FitLoop: (_FitLoop, "on_run_end"),
    loops.Optimization: (_AutomaticOptimization, "_training_step"),
    loops.EpochLoop: (
        _TrainingEpochLoop,
        "update_lr_schedulers advance on_advance_end _broadcast_sigterm_tensor _should_check_val_fx",
    ),
    loops.EvaluationLoop: (
        _EvaluationLoop,
        "_on_evaluation_start _evaluation_step _store_dataloader_outputs on_run_end",
    ),
    loops.PredictionLoop: (_PredictionLoop, "_on_predict_start on_run_end"),
    resume_epoch_loop.ExactEpochLoop: (
        _TrainingEpochLoop,
        "done reset on_run_start _on_before_fetch _on_after_fetch _should_accumulate "
        "advance update_lr_schedulers on_advance_end _should_check_val_fx",
    ),
    resume_epoch_loop.ExactValidationLoop: (
        _EvaluationLoop,
        "setup_data reset on_run_start _on_evaluation_end",
    ),
    resume_fit_loop.ExactFitLoop: (
        _FitLoop,
        "done skip run teardown setup_data on_advance_start on_advance_end on_run_end",
    ),
    async_loops.AsyncEpochLoop: (
        _TrainingEpochLoop,
        "run on_run_start _broadcast_sigterm_tensor advance update_lr_schedulers _should_check_val_fx",
    ),
    async_loops.AsyncFitLoop: (_FitLoop, "setup_data reset on_advance_start on_advance_end"),
    internals._StrategyDataConnector: (_DataConnector, "_prepare_dataloader"),
    internals.ReturningLauncher: (
        _MultiProcessingLauncher,
        "launch get_extra_results update_main_process_results",
    ),
    results._RestoredMetadata: (_Metadata, ""),
    results._TensorResult: (_ResultMetric, "to"),
    results.Results: (_ResultCollection, "update_metrics"),
    ProcessStrategy: (DDPStrategy, "_configure_launcher setup_distributed"),
}


def parameters_of(member):
    return "property" if isinstance(member, property) else list(inspect.signature(member).parameters)


@pytest.mark.parametrize("ours", OVERRIDES, ids=lambda cls: cls.__name__)
def test_what_we_override_exists_with_the_same_arguments(ours):
    theirs, names = OVERRIDES[ours]
    for name in names.split():
        assert parameters_of(vars(ours)[name]) == parameters_of(getattr(theirs, name)), name


def test_every_override_is_listed_and_none_is_accidental():
    for module in (async_loops, internals, loops, results, resume_epoch_loop, resume_fit_loop):
        for _, ours in inspect.getmembers(module, inspect.isclass):
            extends_lightning = any(base.__module__.startswith("pytorch_lightning") for base in ours.__mro__)
            if ours.__module__ == module.__name__ and extends_lightning:
                theirs, names = OVERRIDES[ours]
                shared = {name for name in vars(ours).keys() & dir(theirs) if not name.startswith("__")}
                assert shared - {"_abc_impl"} == set(names.split()), ours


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
        # ChainStrategy.setup replaces this one.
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


def nodes_of(paths):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def private(names):
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


def names_in(nodes):
    """The private names that are defined, imported, used as attributes, or written as strings for getattr."""
    names = []
    for node in nodes:
        value = (
            node.value if isinstance(node, ast.Constant) else getattr(node, "attr", getattr(node, "name", ""))
        )
        if isinstance(value, str) and value.isidentifier():
            names.append(value)
    return private(names)


def names_defined_in(nodes):
    """The private functions and classes, the attributes that classes declare, and those set in __init__."""
    names = []
    for node in nodes:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.append(node.name)
        if isinstance(node, ast.ClassDef):
            names += [line.target.id for line in node.body if isinstance(line, ast.AnnAssign)]
        if isinstance(node, ast.FunctionDef) and node.name == "__init__":
            attributes = [inner for inner in ast.walk(node) if isinstance(inner, ast.Attribute)]
            names += [attribute.attr for attribute in attributes if isinstance(attribute.ctx, ast.Store)]
    return private(names)


def test_every_private_name_that_we_use_still_exists():
    paths = [
        *ENGINE.glob("lightning/*.py"),
        ENGINE / "distributed/process_strategy.py",
        ENGINE / "strategy.py",
    ]
    nodes = nodes_of(paths)
    used = names_in(nodes) - names_defined_in(nodes) - {"_adapted_from"}
    assert {"_combined_loader", "_train_time_interval", "_consumed"} <= used

    lightning = Path(pl.__file__).parent
    sources = [
        path for folder in ("loops", "trainer", "strategies") for path in (lightning / folder).rglob("*.py")
    ]
    sources += [lightning / "utilities/combined_loader.py", lightning / "callbacks/model_checkpoint.py"]
    sources.append(Path(inspect.getfile(torchmetrics.Metric)))
    sources += [Path(torch.__file__).parent / name for name in ("optim/lr_scheduler.py", "autograd/graph.py")]
    assert used - names_in(nodes_of(sources)) == set()


def test_the_fields_that_we_read():
    assert (_MaxSizeCycle([])._consumed, _PrefetchDataFetcher().batches) == ([], [])
    assert _PrefetchDataFetcher().prefetch_batches == 1
    assert set(inspect.signature(_Metadata).parameters) == {*results._META, "reduce_fx", "_sync"}
    assert "meta != self[key].meta" in ast.unparse(tree_of(_ResultCollection.log))


def test_private_imports_stay_in_the_lightning_package():
    for path in ENGINE.rglob("*.py"):
        if path.parent == ENGINE / "lightning":
            continue
        for node in nodes_of([path]):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for alias in node.names:
                    parts = f"{getattr(node, 'module', None) or ''}.{alias.name}".strip(".").split(".")
                    if "lightning" in parts[0]:
                        assert not private(parts), path
