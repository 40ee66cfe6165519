"""The command line, ``python -m trainer``. torch is imported only after the config has passed its checks."""

import io
import logging
import os
import sys
from argparse import Namespace
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

import trainer
from trainer.app.commands.report import report
from trainer.app.commands.sweep.jobs import Sweep
from trainer.app.commands.sweep.optuna_study import sweeper_overrides
from trainer.app.config import overrides as override_text
from trainer.app.config.compose import Hydra, get_args_parser, start_hydra
from trainer.app.config.limits import check_grid_size, limited_interpolation
from trainer.app.config.saved import RUN_FOLDER, SavedConfig, value_at
from trainer.app.config.saved_paths import make_new_paths_absolute
from trainer.app.config.schema import COMMANDS, COMMANDS_ON_A_RUN, Config, cluster_settings
from trainer.app.config.start_folder import working_in
from trainer.app.config.trust import check_saved_calls
from trainer.app.config.validation import validate
from trainer.app.config.yaml_files import read_config
from trainer.app.console import start_logging
from trainer.app.help import help_text
from trainer.app.importing import import_engine
from trainer.app.launch.outcome import Outcome
from trainer.app.launch.rendezvous import find_launch_environment, join_rendezvous
from trainer.app.run.folder import RunFolder, runs_under, unwritable
from trainer.app.run.name import new_run_name
from trainer.app.run.resume import AUTO, Source, primary_config
from trainer.app.run.saved_run import SavedRun
from trainer.chain import Refused
from trainer.chain.errors import suggest
from trainer.engine.callbacks.signals import Stopped, StopRequests

log = logging.getLogger("trainer")

ROOT_CONFIG = "chain_trainer"
BUILT_IN = next(folder for path in trainer.__path__ if (folder := Path(path) / "conf").is_dir())


def main(argv: Sequence[str] | None = None) -> NoReturn:
    """Runs the command in ``argv``, by default the process's own, and exits. A refusal exits with code 2."""
    # DDP's advice on unused parameters does not apply here.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Counting GPUs must not initialize CUDA before a fork.
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    # By default idle threads spin so long that a run on a busy machine is several times slower.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    start_logging()
    try:
        StopRequests().install()
        code = Command(get_args_parser().parse_intermixed_args(argv)).run()
    except (Refused, _Refusal, HydraException, OmegaConfBaseException) as error:
        log.error(f"Refused: {error}")
        code = 2
    except Stopped as stop:
        code = Outcome.of(stop).exit_code
    sys.exit(code)


class _Refusal(BaseException):
    """Carries a refusal through Hydra, which would print its own lines around an ordinary exception."""


@dataclass
class _TaskFunction:
    """The function that Hydra calls with each job's config. A launcher may send it to another process."""

    saved: SavedRun | None
    run_name: str
    primary: Config
    """The saved config as Hydra composed from it."""
    sweep: Sweep | None = None
    start_folder: str = field(default_factory=os.getcwd)
    output_dir: Path | None = None
    """The folder that Hydra made for the latest job. A sweep may run the job in another."""
    exit_code: int = 0

    def __call__(self, composed: DictConfig) -> float | None:
        start_logging()
        context: Any = HydraConfig.get()
        self.output_dir = Path(context.runtime.output_dir)
        with read_write(context.runtime):
            context.runtime.output_dir = RUN_FOLDER
        try:
            with self._prepared(composed, context) as saved_config:
                if self.sweep is not None:
                    return self.sweep.run(saved_config, self.output_dir, context.job.num)
                self.exit_code = self._run(saved_config, RunFolder(self.output_dir)).exit_code
        except Refused as refusal:
            raise _Refusal(str(refusal)) from None
        return None

    @contextmanager
    def _prepared(self, composed: DictConfig, context: Any) -> Iterator[SavedConfig]:
        """Yields the job's config, inside the current directory and with the import path that it needs."""
        choices = {key: value for key, value in context.runtime.choices.items() if "hydra/" not in key}
        overrides: Any = OmegaConf.to_container(context.overrides.task)
        if self.start_folder not in sys.path:
            sys.path.insert(0, self.start_folder)
        if self.saved is None:
            yield replace(
                SavedConfig.of(composed, choices, self.start_folder, overrides), code_folder=self.start_folder
            )
            return
        saved = self.saved
        if saved.paths_from is not None or saved.saved_config.working_folder != self.start_folder:
            log.warning(
                f"Relative paths in the saved config start from {saved.paths_from or self.start_folder}."
            )
        if saved.paths_from is not None:
            make_new_paths_absolute(composed, self.primary, overrides, saved.paths_from)
        saved_config = SavedConfig.of(
            composed, saved.saved_config.choices | choices, saved.paths_from or self.start_folder, overrides
        )
        trust = _is_true(value_at(saved_config.config, ("checkpoint", "trust")))
        saved_config.code_folder = saved.allow_imports(self.start_folder, trust)
        with working_in(saved.paths_from):
            if not trust:
                if self.sweep is None:
                    validate(saved_config.config)
                import_engine()
                check_saved_calls(saved_config.config, OmegaConf.to_container(composed), saved.origin())
            yield saved_config

    def _run(self, saved_config: SavedConfig, folder: RunFolder) -> Outcome:
        """Runs the config's command as a single job."""
        settings = validate(saved_config.config)
        import_engine()
        if settings.command == "plan":
            from trainer.app.commands.plan.command import plan

            return plan(saved_config, folder)
        if settings.command in COMMANDS_ON_A_RUN:
            from trainer.app.commands.use_run import use_run

            return use_run(saved_config, settings, folder)
        from trainer.app.commands.job import run_job

        launch = find_launch_environment(settings.cluster, settings.trainer.num_nodes)
        if launch is not None and folder.path.name == self.run_name:
            # Each process made up a folder name of its own, and all will use that of process 0.
            with suppress(OSError):
                folder.path.rmdir()
        if launch is not None and launch.index == 0:
            rendezvous = join_rendezvous(launch, settings.cluster.timeout)
            rendezvous.publish("saved", self.saved and asdict(self.saved))
        return run_job(saved_config, settings, folder, isolated=False)


class Command:
    """One invocation of the program: chooses the config to start from, and hands it to Hydra."""

    def __init__(self, arguments: Namespace) -> None:
        self.arguments = arguments
        self.hydra: Hydra = start_hydra(_config_folders(arguments))
        self.root: Any = read_config(BUILT_IN / "config.yaml")[1]
        ConfigStore.instance().store(ROOT_CONFIG, self.root)
        self.name = arguments.config_name or ROOT_CONFIG
        self.sweeping = arguments.multirun or "hydra.mode=MULTIRUN" in arguments.overrides
        self.groups = self.hydra.config_loader.list_groups("")
        self.overrides = override_text.normalize(arguments.overrides, self.sweeping)
        self.saved: SavedRun | None = None
        self.primary: Config = {}
        self.run_name = ""

    def given(self, key: str) -> str | None:
        """Returns the value that the command line gives ``key``, or None."""
        return override_text.value_of(self.overrides, key)

    def run(self) -> int:
        """Carries the command out, and returns the exit code."""
        arguments = self.arguments
        hydra = self.hydra
        if arguments.help:
            print(help_text(hydra.config_loader))
            return 0
        command = self.given("command") or "train"
        if command not in COMMANDS:
            raise Refused(f"command={command}: unknown command. {suggest(command, COMMANDS, 'Commands')}")
        if command in (*COMMANDS_ON_A_RUN, "report") and (self.sweeping or not self.given("run")):
            raise Refused(f"command={command} works on one folder. Give it run=FOLDER, and no -m.")
        if command == "report":
            return report(self.given("run") or "", self.overrides)
        if command == "schema":
            import_engine()
            from trainer.app.commands.json_schema import write_schema

            # The user's own files name targets in the current folder.
            sys.path.insert(0, os.getcwd())
            return write_schema(hydra.config_loader, ROOT_CONFIG, self.root, self.overrides)
        self._choose_primary_config(command)
        if arguments.hydra_help:
            hydra.hydra_help(self.name, get_args_parser(), arguments)
        elif arguments.cfg:
            with limited_interpolation("The config"):
                hydra.show_cfg(self.name, self.overrides, arguments.cfg, arguments.package, arguments.resolve)
        elif arguments.info:
            hydra.show_info(arguments.info, self.name, self.overrides)
        elif arguments.shell_completion:
            hydra.shell_completion(self.name, self.overrides)
        else:
            return self._start()
        return 0

    def _choose_primary_config(self, command: str) -> None:
        """Makes a saved config Hydra's primary config, if ``resume=`` or ``run=`` names a run."""
        key = "run" if command != "train" and self.given("run") else "resume"
        named = self.given(key)
        name = self.run_name = new_run_name(self.arguments, self.overrides, resumes_itself=named == AUTO)
        OmegaConf.register_new_resolver("run_name", lambda: name, replace=True)
        folder = None
        if named is not None and (key, named) != ("resume", AUTO):
            folder = self._open_saved_run(key, named)
        if self.saved is None:
            listed = [group for entry in self.root["defaults"] if isinstance(entry, dict) for group in entry]
            if self.name == ROOT_CONFIG:
                self.overrides = override_text.with_group_prefixes(self.overrides, self.groups, listed)
            return
        config, self.overrides = primary_config(
            self.saved.saved_config, self.overrides, self.groups, self.saved.in_place
        )
        self.primary = config
        if command in COMMANDS_ON_A_RUN:
            # What a cluster trained can be used on a laptop.
            one_device = {"accelerator": "auto", "devices": 1, "num_nodes": 1}
            config["trainer"] = (config.get("trainer") or {}) | one_device
            config |= {"cluster": {}, "resume": None}
        defaults = ["_self_", *(entry for entry in self.root["defaults"] if "override hydra/" in str(entry))]
        self.name = f"{ROOT_CONFIG}_saved"
        ConfigStore.instance().store(self.name, {**config, "defaults": defaults, "hydra": self.root["hydra"]})
        if folder is not None and self.given("hydra.run.dir") is None:
            self.overrides.append(f"hydra.run.dir={override_text.quoted(str(folder.path))}")

    def _open_saved_run(self, key: str, named: str) -> RunFolder | None:
        """Sets ``self.saved``, and returns the run's folder if it has one.

        Other nodes may not see that folder, so they receive the saved config from node 0.
        """
        cluster = cluster_settings(
            {name: self.given(f"cluster.{name}") for name in ("address", "port", "node_rank", "timeout")}
        )
        launch = find_launch_environment(cluster, nodes=1) if key == "resume" else None
        if launch is not None and launch.index:
            saved = join_rendezvous(launch, cluster.timeout).receive("saved")
            self.saved = saved and SavedRun.from_first_node(saved)
            return None
        source = Source.named(named, key)
        self.saved = SavedRun.open(source, _is_true(self.given("checkpoint.trust")))
        return source.folder

    def _start(self) -> int:
        """Runs one job or a sweep, and returns the exit code."""
        for key in ("hydra.run.dir", "hydra.sweep.dir"):
            if "://" in (self.given(key) or ""):
                raise Refused(f"{key} must be a folder on a disk. For object storage, set checkpoint.url.")
        task = _TaskFunction(self.saved, self.run_name, self.primary)
        config = self.hydra.config_loader.load_configuration(self.name, self.overrides, RunMode.MULTIRUN)
        if config.hydra.mode == RunMode.MULTIRUN:
            self.sweeping = True
        overrides = [*self.overrides, f"hydra.mode={'MULTIRUN' if self.sweeping else 'RUN'}"]
        if self.sweeping:
            return self._sweep(task, config, overrides)
        try:
            self.hydra.run(self.name, task, overrides, with_log_configuration=False)
        except OSError as error:
            if task.output_dir is None:
                raise unwritable(error.filename, error) from error
            raise
        finally:
            # Hydra makes the folder before the job can be refused.
            with suppress(OSError):
                os.rmdir(task.output_dir or "")
        return task.exit_code

    def _sweep(self, task: _TaskFunction, config: DictConfig, overrides: list[str]) -> int:
        if "LOCAL_WORLD_SIZE" in os.environ:
            raise Refused(
                "A sweep starts its own processes. Run -m without torchrun, and set trainer.devices."
            )
        if config.hydra.sweeper._target_.endswith(".BasicSweeper"):
            listed = [f"{key}={value}" for key, value in (config.hydra.sweeper.params or {}).items()]
            swept = {override_text.key_of(line): override_text.parse(line) for line in (*listed, *overrides)}
            check_grid_size(list(swept.values()))
        root = Path(os.path.abspath(config.hydra.sweep.dir))
        resuming = config.get("resume") is not None
        if not resuming and runs_under(root):
            raise Refused(
                f"{root} already holds a sweep. Add resume=auto to go on, or set another hydra.sweep.dir."
            )
        overrides += [
            f"hydra.sweep.dir={override_text.quoted(str(root))}",
            *sweeper_overrides(config, overrides, root, resuming),
        ]
        task.sweep = Sweep(root, resuming)
        try:
            with task.sweep.opened():
                self.hydra.multirun(self.name, task, overrides, with_log_configuration=False)
        except ValueError as error:
            # A sweeper has no best trial to name when none gave a metric.
            if not task.sweep.rows or any(row.get("score") is not None for row in task.sweep.rows):
                raise
            if not task.sweep.exit_code:
                raise Refused(
                    "checkpoint.monitor: no job logged it in validation. Name what they log."
                ) from error
        finally:
            if not task.sweep.rows and not resuming:
                (root / "multirun.yaml").unlink(missing_ok=True)
                with suppress(OSError):
                    root.rmdir()
        return task.sweep.exit_code


def _is_true(value: Any) -> bool:
    return str(value).lower() in ("true", "yes", "on", "1")


def _config_folders(arguments: Namespace) -> list[Path]:
    """Returns the folders that hold config groups: the user's first, then the built-in one."""
    named = [Path(folder).expanduser() for folder in (arguments.config_dir, arguments.config_path) if folder]
    for folder in named:
        if not folder.is_dir():
            raise Refused(
                f"--config-dir: {folder} is not a folder. Name the one that holds your config groups."
            )
    own = [folder for folder in (*named, Path("conf")) if folder.is_dir() and not folder.samefile(BUILT_IN)]
    for folder in own:
        if (folder / "config.yaml").exists() and not arguments.config_name:
            log.warning(f"{folder}/config.yaml is not used. To start from it, add --config-name config.")
    return [*own, BUILT_IN]
