"""``python -m trainer``. Nothing here imports torch before the config has passed its checks."""

import logging
import os
import secrets
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, read_write
from omegaconf.errors import OmegaConfBaseException

import trainer
from trainer.app import overrides as typed
from trainer.app.help import help_text
from trainer.app.loader import Hydra, get_args_parser, start_hydra
from trainer.app.outcome import Outcome
from trainer.app.output import start_logging
from trainer.app.recipe import RUN_FOLDER, Recipe
from trainer.app.resuming import AUTO, Source, primary_config
from trainer.app.run_folder import RunFolder, unwritable
from trainer.app.settings import validate
from trainer.app.sweep import Sweep, SweepEnded
from trainer.chain import Refused
from trainer.engine.running.signals import Stopped, StopRequests

log = logging.getLogger("trainer")

ROOT_CONFIG = "chain_trainer"
BUILT_IN = next(folder for path in trainer.__path__ if (folder := Path(path) / "conf").is_dir())


def main(argv: Sequence[str] | None = None) -> NoReturn:
    # DDP's advice on unused parameters does not apply, and asking for GPUs must not spoil a fork.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    start_logging()
    try:
        StopRequests().install()
        code = Command(get_args_parser().parse_intermixed_args(argv)).run()
    except (Refused, HydraException, OmegaConfBaseException) as error:
        log.error(f"Refused: {error}")
        code = 2
    except Stopped as stop:
        code = Outcome.of(stop).exit_code
    sys.exit(code)


class Command:
    def __init__(self, arguments: Namespace) -> None:
        self.arguments = arguments
        self.hydra: Hydra = start_hydra(_config_folders(arguments))
        self.sweeping = arguments.multirun or "hydra.mode=MULTIRUN" in arguments.overrides
        self.overrides = typed.tidy(arguments.overrides, self.sweeping)
        self.name = arguments.config_name or ROOT_CONFIG
        self.saved: Recipe | None = None
        self.sweep = Sweep()
        self.outcome = Outcome("finished")
        self._offered: list[Path] = []
        self._root: Any = OmegaConf.to_container(OmegaConf.load(BUILT_IN / "config.yaml"))
        ConfigStore.instance().store(ROOT_CONFIG, self._root)

    def run(self) -> int:
        arguments, hydra = self.arguments, self.hydra
        if arguments.help:
            print(help_text(hydra.config_loader))
            return 0
        self._take_up_resume()
        if arguments.hydra_help:
            hydra.hydra_help(self.name, get_args_parser(), arguments)
        elif arguments.cfg:
            hydra.show_cfg(self.name, self.overrides, arguments.cfg, arguments.package, arguments.resolve)
        elif arguments.info:
            hydra.show_info(arguments.info, self.name, self.overrides)
        elif arguments.shell_completion:
            hydra.shell_completion(self.name, self.overrides)
        else:
            return self._train()
        return 0

    def _take_up_resume(self) -> None:
        resume = typed.value_of(self.overrides, "resume")
        # A requeued SLURM job must find its folder again.
        slurm = resume == AUTO and os.environ.get("SLURM_JOB_ID")
        name = f"slurm-{slurm}" if slurm else f"{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(3)}"
        OmegaConf.register_new_resolver("run_name", lambda: name, replace=True)
        if resume in (None, AUTO):
            return
        assert resume is not None
        source = Source.named(resume)
        self.saved = source.recipe(trust=typed.value_of(self.overrides, "checkpoint.trust") == "True")
        if self.saved is None:
            return
        config, self.overrides = primary_config(
            self.saved, self.overrides, self.hydra.config_loader.list_groups("")
        )
        logging_choices = [entry for entry in self._root["defaults"] if "override hydra/" in str(entry)]
        self.name = f"{ROOT_CONFIG}_resumed"
        node = {**config, "defaults": ["_self_", *logging_choices], "hydra": self._root["hydra"]}
        ConfigStore.instance().store(self.name, node)
        if source.folder is not None and typed.value_of(self.overrides, "hydra.run.dir") is None:
            self.overrides.append(f"hydra.run.dir={typed.quoted(str(source.folder.path))}")

    def _train(self) -> int:
        mode = self.hydra.config_loader.load_configuration(self.name, self.overrides, RunMode.MULTIRUN).hydra
        self.sweeping |= mode.mode == RunMode.MULTIRUN
        key = "hydra.sweep.dir" if self.sweeping else "hydra.run.dir"
        if (given := typed.value_of(self.overrides, key)) and given.startswith("~"):
            self.overrides.append(f"{key}={typed.quoted(os.path.expanduser(given))}")
        overrides = [*self.overrides, f"hydra.mode={'MULTIRUN' if self.sweeping else 'RUN'}"]
        try:
            if self.sweeping:
                return self._run_sweep(overrides, mode)
            self.hydra.run(self.name, self._job, overrides, with_log_configuration=False)
        except OSError as error:
            if self._offered:
                raise
            raise unwritable(error.filename, error) from error
        except _Refusal as ended:
            raise ended.args[0] from None
        finally:
            # Hydra makes a job's folder before the job can be refused, or be matched to an older one.
            for path in self._offered:
                with suppress(OSError):
                    path.rmdir()
        return self.outcome.exit_code

    def _run_sweep(self, overrides: list[str], hydra_config: DictConfig) -> int:
        if "LOCAL_WORLD_SIZE" in os.environ:
            raise Refused(
                "A sweep starts its own processes, so run -m without torchrun, and set trainer.devices."
            )
        root = Path(hydra_config.sweep.dir)
        if typed.value_of(overrides, "resume") != AUTO and any(root.rglob(RunFolder(root).origin.name)):
            raise Refused(
                f"{root} already holds a sweep. Add resume=auto to continue it, or set another hydra.sweep.dir."
            )
        try:
            with suppress(SweepEnded):
                self.hydra.multirun(self.name, self._job, overrides, with_log_configuration=False)
        finally:
            if self.sweep.rows:
                log.info(f"\n{self.sweep.table()}")
                log.info(f"To continue this sweep, add to its command: resume=auto hydra.sweep.dir={root}")
        return self.sweep.exit_code

    def _job(self, composed: DictConfig) -> float | None:
        """Hydra's task function."""
        start_logging()
        context: Any = HydraConfig.get()
        offered = Path(context.runtime.output_dir)
        self._offered.append(offered)
        choices = {key: value for key, value in context.runtime.choices.items() if "hydra/" not in key}
        with read_write(context.runtime):
            context.runtime.output_dir = RUN_FOLDER
        try:
            recipe = Recipe.of(
                composed, {**self.saved.choices, **choices} if self.saved else choices, self._home()
            )
            if self.sweeping:
                root = Path(context.runtime.cwd, context.sweep.dir)
                return self.sweep.run(
                    recipe, offered, Path(os.path.abspath(root)), list(context.overrides.task)
                )
            settings = validate(recipe.config)

            from trainer.app.job import run_job

            self.outcome = run_job(recipe, settings, RunFolder(offered), isolated=False)
        except Refused as refusal:
            # Hydra would print its own lines around an ordinary exception.
            raise _Refusal(refusal) from None
        return None

    def _home(self) -> str:
        return self.saved.working_folder if self.saved and self.saved.working_folder else os.getcwd()


class _Refusal(BaseException):
    pass


def _config_folders(arguments: Namespace) -> list[Path]:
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
