"""Keeps the module paths and names of earlier releases working. Nothing else in the package uses them."""

import sys
from collections.abc import Mapping
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any, TypeVar

from wrapt import register_post_import_hook

T = TypeVar("T")

MODULES = {
    "app.building": "app.build.task",
    "app.cluster": "app.launch.topology",
    "app.coercion": "app.config.coercion",
    "app.data_setup": "app.build.data",
    "app.environment": "app.run.environment",
    "app.gpus": "app.launch.gpus",
    "app.initial_weights": "app.build.init_from",
    "app.job": "app.commands.job",
    "app.launching": "app.launch.spawn",
    "app.loader": "app.config.compose",
    "app.loggers": "app.build.loggers",
    "app.meeting": "app.launch.rendezvous",
    "app.optimizing": "app.build.optimizer",
    "app.optuna_study": "app.commands.sweep.optuna_study",
    "app.outcome": "app.launch.outcome",
    "app.output": "app.console",
    "app.overrides": "app.config.overrides",
    "app.planning": "app.commands.plan",
    "app.planning.choosing": "app.commands.plan.auto",
    "app.planning.entry": "app.commands.plan.command",
    "app.processes": "app.launch.ranks",
    "app.recipe": "app.config.saved",
    "app.record": "app.run.recorder",
    "app.report": "app.commands.report",
    "app.report_page": "app.commands.report.page",
    "app.resuming": "app.run.resume",
    "app.run_folder": "app.run.folder",
    "app.run_length": "app.build.run_length",
    "app.settings": "app.config.schema",
    "app.sweep": "app.commands.sweep.jobs",
    "app.targets": "app.config.targets",
    "app.training": "app.commands.train",
    "app.using": "app.commands.use_run",
    "app.yaml_files": "app.config.yaml_files",
    "blocks._averaging": "blocks._common.averaging",
    "blocks._layerwise": "blocks._common.layerwise",
    "blocks._sparse": "blocks._common.sparse",
    "blocks._spellings": "blocks._trainer_arguments",
    "blocks._stacks": "blocks._common.stacks",
    "blocks._tensors": "blocks._common.tensors",
    "blocks._wrapping": "blocks._common.wrapping",
    "blocks.compile.seams": "blocks.compile.torch_internals",
    "blocks.recompute.layers": "blocks._common.repeated_layers",
    "blocks.recompute.planner.plain_paths": "blocks.recompute.planner.mode_sensitive",
    "blocks.recompute.planner.seams": "blocks.recompute.planner.torch_internals",
    "blocks.recompute.planner.standins": "blocks.recompute.planner.executors",
    "blocks.recompute.planner.steps": "blocks.recompute.planner.moves",
    "blocks.recompute.planner.untouched": "blocks.recompute.planner.model_state",
    "blocks.recompute.planner.values": "blocks.recompute.planner.saved_values",
    "blocks.recompute.rewind": "blocks.recompute.layer_state",
    "blocks.recompute.sizes": "blocks._common.sizes",
    "blocks.recompute.tallies": "blocks.recompute",
    "blocks.sharding.seams": "blocks.sharding.torch_internals",
    "chain.problems": "chain.errors",
    "chain.ranks": "chain.distributed.group",
    "chain.service": "chain.asynchronous.rpc",
    "chain.shards": "chain.distributed.dtensor",
    "chain.stopwatch": "chain.distributed.timer",
    "chain.turns": "chain.asynchronous.dispatcher",
    "chain.window": "chain.accumulation",
    "engine.assembly": "engine.setup",
    "engine.block_state": "engine.checkpoint.block_state",
    "engine.checkpoint_io": "engine.checkpoint.io",
    "engine.continuation": "engine.resume.state",
    "engine.data.indexed": "engine.data.map_style",
    "engine.data.lanes": "engine.data.iterable_workers",
    "engine.data.order": "engine.data.sampler",
    "engine.data.resumable": "engine.data.base",
    "engine.data.streams": "engine.data.iterable",
    "engine.drift": "engine.checkpoint.ranks.replicas",
    "engine.files": "engine.checkpoint.files.atomic",
    "engine.hook_state": "engine.resume.hook_state",
    "engine.module_state": "engine.resume.module_state",
    "engine.optimizer_state": "engine.checkpoint.optimizers.optimizer_state",
    "engine.processes": "engine.distributed.process_strategy",
    "engine.rehearsal": "engine.dry_run",
    "engine.replicas": "engine.distributed.buffers",
    "engine.running": "engine.callbacks",
    "engine.running.history": "engine.callbacks.metrics_csv",
    "engine.running.history_logger": "engine.callbacks.metrics_logger",
    "engine.running.policy": "engine.checkpoint.policy",
    "engine.running.shelf": "engine.checkpoint.manager",
    "engine.saved_state": "engine.checkpoint.contents",
    "engine.seams": "engine.lightning",
    "engine.seams.exact_epoch": "engine.lightning.resume_epoch_loop",
    "engine.seams.exact_loops": "engine.lightning.resume_fit_loop",
    "engine.seams.free_loops": "engine.lightning.async_loops",
    "engine.seams.own_batches": "engine.lightning.async_batches",
    "engine.seams.trainer": "engine.lightning.internals",
    "engine.sharded_files": "engine.checkpoint.sharded.folder_format",
    "engine.sharded_saving": "engine.checkpoint.sharded.save",
    "engine.snapshot": "engine.checkpoint.memory.snapshot",
    "engine.split_state": "engine.checkpoint.sharded.load",
    "engine.stepping": "engine.step",
    "engine.storable": "engine.checkpoint.serialize",
    "engine.stored": "engine.checkpoint.sharded.lazy_tensor",
    "engine.writer": "engine.checkpoint.async_writer",
}
"""Earlier modules and packages, with their present paths. A package's other modules moved with it."""

SPLIT_OFF = {"trainer.app.settings": "trainer.app.config.validation"}
"""Earlier modules, with a second present module that holds some of their names."""

NAMES = {
    "Anchor": "StreamSnapshot",
    "Carried": "RetainedState",
    "Continuation": "ResumeState",
    "Drift": "ReplicaStates",
    "Fake": "FakeExecutor",
    "Feed": "RequestSampler",
    "FreeEpochLoop": "AsyncEpochLoop",
    "FreeFitLoop": "AsyncFitLoop",
    "Habits": "LayerProfile",
    "History": "MetricsCsv",
    "HistoryLogger": "MetricsLogger",
    "IndexedLoader": "MapStyleLoader",
    "Lanes": "IterableWorkers",
    "Layout": "Topology",
    "Meeting": "Rendezvous",
    "Mode": "DispatchMode",
    "Note": "BatchInfo",
    "Order": "SamplerOrder",
    "Owed": "Stage",
    "OwnBatches": "WorkerBatches",
    "Place": "LaunchEnvironment",
    "REST": "META_FILE",
    "Reading": "TensorReader",
    "Real": "RealExecutor",
    "Recipe": "SavedConfig",
    "Record": "Recorder",
    "Replacing": "LayerwiseRuntime",
    "Seat": "RankContext",
    "Shelf": "CheckpointManager",
    "StandIn": "DatasetProxy",
    "Step": "Move",
    "Steps": "Moves",
    "Stopwatch": "DeviceTimer",
    "Stored": "LazyTensor",
    "StreamLoader": "IterableLoader",
    "Window": "AccumulationWindow",
    "Writer": "AsyncWriter",
    "as_built": "initial_settings",
    "blame_input": "refuse_if_caused_by_input",
    "builds_late": "builds_layers_in_hooks",
    "copy_from_first": "broadcast_named",
    "doubt_about": "fix_for_typo",
    "find_place": "find_launch_environment",
    "first_ranks_buffers": "rank_zero_buffers",
    "judge_changes": "check_config_changes",
    "make_free": "make_async",
    "mark": "size_and_checksum",
    "marks_of": "manifest_entries",
    "no_state": "empty_state",
    "own_rows": "own_shard",
    "own_state": "rank_state",
    "plain_paths": "hiding_mode_sensitive",
    "meet": "join_rendezvous",
    "plan_layout": "plan_topology",
    "read_as": "run_probe",
    "read_in": "copy_to_memory",
    "read_whole": "read_unsharded",
    "regroup": "match_parameters",
    "route_loaders_through_strategy": "prepare_loaders_with_strategy",
    "say_what_evaluation_lacks": "warn_of_missing_state",
    "show_gradients": "call_before_optimizer_step_hooks",
    "tidy": "normalize",
    "unseen": "without_dispatch_modes",
    "untouched": "preserved_state",
    "whole": "unsharded_sampler",
    "with_right_pluses": "with_group_prefixes",
    "with_spellings": "with_trainer_arguments",
    "with_stand_ins": "with_placeholders",
    "witness": "version_alias",
}
"""Earlier classes and functions of those modules, with their present names."""

MOVED_NAMES = {
    "blocks.recompute.inputs": {
        "is_plain_object": "blocks._common.arguments:is_plain_object",
        "rebuild": "blocks._common.arguments:rebuild",
    },
    "blocks.recompute.planner.operations": {"Places": ":OperationIds", "split_place": ":split_op_id"},
    "blocks.recompute.planner.timeline": {"Way": ":Action"},
    "blocks.recompute.planner.trace": {"collector_paused": ":gc_paused"},
    "engine.callbacks.divergence": {"Diverged": "chain.errors:Diverged"},
    "engine.callbacks.progress": {
        "Meter": "engine.callbacks.meter:Meter",
        "peak_resident_bytes": "engine.callbacks.meter:peak_resident_bytes",
    },
    "engine.checkpoint.block_state": {"load_own_state": "engine.checkpoint.ranks.restore:load_rank_state"},
    "engine.checkpoint.optimizers.optimizer_state": {
        "hand_over": "engine.scheduler_handover:retarget_schedulers"
    },
    "engine.checkpoint.sharded.save": {"own_part": "engine.checkpoint.sharded.parts:prepare_rank_files"},
    "engine.param_groups": {"apply_rate_scales": ":apply_lr_scales"},
}
"""By present module, the earlier names that ``NAMES`` misses: the module kept its path, or the name left it.
Each leads to ``module:name``, where an empty module is the same one."""

HOOKS = {
    "agreed": "averaged_model",
    "conclude": "after_overflow_check",
    "rehearse": "dry_run",
    "window": "accumulation",
}

ASYNC_HOOKS = {
    "before_turn": "pull_weights",
    "begin_turns": "begin_async",
    "end_turns": "end_async",
    "gather": "synchronize",
    "next_turn": "next_step",
}

RANKS_METHODS = {
    "collect": "all_gather_object",
    "collect_on_first": "gather_object",
    "combine": "all_reduce_numbers",
    "copy_from_": "broadcast_from_",
    "copy_from_first_": "broadcast_",
    "gather": "all_gather",
    "going_alone": "without_collectives",
    "has_company": "needs_collective",
    "share": "broadcast_object",
    "start_deal": "start_all_to_all",
    "start_gather": "start_all_gather",
    "sum_": "all_reduce_",
}


def present_path(name: str) -> str | None:
    """The present path of an earlier module, or None if ``name`` is not one."""
    package, _, path = name.partition(".")
    parent, _, leaf = path.rpartition(".")
    if package != "trainer" or not (path in MODULES or parent in MODULES):
        return None
    return f"trainer.{MODULES.get(path) or f'{MODULES[parent]}.{leaf}'}"


class _EarlierModules(MetaPathFinder, Loader):
    """Answers the import of an earlier path with the present module."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        present = present_path(name)
        if present is None or find_spec(present) is None:
            return None
        return ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        present = import_module(str(present_path(module.__name__)))
        # A package stays a module of its own. Otherwise its modules would be executed again under both paths.
        if not hasattr(present, "__path__"):
            names = vars(present)
            if second := SPLIT_OFF.get(module.__name__):
                names.update(vars(import_module(second)) | names)
            names.update({old: names[new] for old, new in NAMES.items() if new in names and old not in names})
            sys.modules[module.__name__] = present


def install_earlier_modules() -> None:
    """Makes the earlier paths importable, and gives each module its earlier names once it is imported."""
    sys.meta_path.append(_EarlierModules())
    for path in MOVED_NAMES:
        register_post_import_hook(_add_moved_names, f"{__package__}.{path}")


def _add_moved_names(module: ModuleType) -> None:
    for old, target in MOVED_NAMES[module.__name__.partition(".")[2]].items():
        path, _, name = target.partition(":")
        setattr(module, old, getattr(import_module(f".{path}", __package__) if path else module, name))


def add_released_names(cls: type, renamed: Mapping[str, str]) -> None:
    """Makes each renamed method of ``cls`` callable under its earlier name too."""
    for old, new in renamed.items():
        setattr(cls, old, vars(cls)[new])


def alias(name: str) -> property:
    """A property that stands for the attribute ``name``."""
    return property(lambda self: getattr(self, name), lambda self, value: setattr(self, name, value))


def adopt_renamed_hooks(cls: type, renamed: Mapping[str, str]) -> None:
    """Makes a hook that ``cls`` defines under its earlier name run under the present one."""
    for old, new in renamed.items():
        owner = next((base for base in cls.__mro__ if old in vars(base) or new in vars(base)), None)
        if owner is not None and new not in vars(owner):
            setattr(cls, new, vars(owner)[old])


def extended(runtime: Any, base: type[T]) -> T:
    """``runtime`` as an instance of ``base``, whose hooks an earlier ``Runtime`` had itself."""
    if not isinstance(runtime, base):
        cls = type(runtime)
        bases = (base,) if issubclass(base, cls) else (cls, base)
        runtime.__class__ = type(cls.__name__, bases, {})
    return runtime
