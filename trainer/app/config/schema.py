"""The schema of the composed config, and its validation. Importing this does not import torch."""

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from trainer.blocks import CHOICES
from trainer.blocks._trainer_arguments import MIXED_PRECISIONS, with_trainer_arguments
from trainer.chain import Block, Context, Refused, resolve
from trainer.chain.block import Integer, Real
from trainer.chain.errors import Problems, explain, suggest
from trainer.chain.resolve import OptimizerFacts
from trainer.engine.checkpoint.policy import CheckpointPolicy
from trainer.engine.param_groups import ParamGroup

Config = dict[str, Any]
Count = Annotated[Integer, Field(ge=1)]
Text = Annotated[str, Field(coerce_numbers_to_str=True)]

COMMANDS_ON_A_RUN = ("eval", "predict", "export")
COMMANDS = ("train", "plan", *COMMANDS_ON_A_RUN, "report")

MANAGED_TRAINER_ARGUMENTS = {
    "strategy": "blocks take its place: use +strategy=NAME, and trainer.devices for several processes",
    "logger": "use the top-level key logger",
    "callbacks": "use the top-level key callbacks",
    "default_root_dir": "use hydra.run.dir",
    "enable_checkpointing": "a run always saves its end: see the checkpoint keys",
    "barebones": "a run needs its log and checkpoints: remove it",
    "model_registry": "checkpoints stay in the run's folder: remove it",
}
_TORCH_RULES = {"torch.optim.AdamW": "adamw", "torch.optim.Adam": "adam", "torch.optim.SGD": "sgd"}
_PRECISIONS = (*MIXED_PRECISIONS, "16-true", "bf16-true", "32", "32-true", "64", "64-true")


class Section(BaseModel):
    """A part of the config that is immutable and takes no unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class TrainerSettings(Section):
    """pl.Trainer's arguments. Those typed Any are left to Lightning's own checks."""

    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = "auto"
    devices: Any = 1
    num_nodes: Count = 1
    max_steps: Integer | None = None
    max_epochs: Integer | None = None
    max_tokens: Count | None = Field(default=None, exclude=True)
    """Not an argument of the Trainer's, so ``model_dump`` leaves it out, like ``peak_flops``."""
    peak_flops: Annotated[Real, Field(gt=0)] | None = Field(default=None, exclude=True)
    min_steps: Annotated[Integer, Field(ge=0)] | None = None
    min_epochs: Annotated[Integer, Field(ge=0)] | None = None
    max_time: Any = None
    val_check_interval: Any = None
    check_val_every_n_epoch: Count | None = 1
    num_sanity_val_steps: Annotated[Integer, Field(ge=-1)] = 0
    log_every_n_steps: Count = 10
    precision: Any = None
    accumulate_grad_batches: Count | None = None
    gradient_clip_val: Annotated[Real, Field(ge=0)] | None = None
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    deterministic: Any = None
    benchmark: bool | None = None
    enable_progress_bar: bool = True
    enable_model_summary: bool = False
    enable_autolog_hparams: bool = True
    inference_mode: bool = True
    use_distributed_sampler: bool = True
    detect_anomaly: bool = False
    sync_batchnorm: bool = False
    reload_dataloaders_every_n_epochs: Annotated[Integer, Field(ge=0)] = 0
    fast_dev_run: Any = False
    overfit_batches: Any = 0.0
    limit_train_batches: Any = None
    limit_val_batches: Any = None
    limit_test_batches: Any = None
    limit_predict_batches: Any = None
    profiler: Any = None
    plugins: Any = None
    matmul_precision: Literal["highest", "high", "medium"] = Field(default="highest", exclude=True)
    """A setting of torch's and not of the Trainer's, so ``model_dump`` leaves it out."""

    @field_validator("devices")
    @classmethod
    def _devices(cls, value: Any) -> Any:
        listed = (
            isinstance(value, list) and value and all(type(index) is int and index >= 0 for index in value)
        )
        if not (value in ("auto", -1) or (type(value) is int and value > 0) or listed):
            raise ValueError("it should be 1 or more, a list of GPU indices, or auto")
        return value

    @field_validator("max_steps", "max_epochs")
    @classmethod
    def _limit(cls, value: int | None) -> int | None:
        if value is not None and value < 1 and value != -1:
            raise ValueError("it should be 1 or more, or null for no limit")
        return None if value == -1 else value

    @field_validator("max_time")
    @classmethod
    def _duration(cls, value: Any) -> Any:
        units = {"weeks", "days", "hours", "minutes", "seconds", "milliseconds"}
        if value is None or _is_duration(value) or (isinstance(value, dict) and value.keys() <= units):
            return value
        raise ValueError(
            "it should be 'DD:HH:MM:SS', in quotes in a YAML file, or a mapping like {minutes: 30}"
        )

    @field_validator("val_check_interval")
    @classmethod
    def _interval(cls, value: Any) -> Any:
        number = type(value) in (int, float)
        if number and value > 1 and float(value).is_integer():
            return int(value)
        if value is None or (number and 0 < value <= 1) or _is_duration(value):
            return value
        raise ValueError("it should be a number of steps, a fraction of an epoch, or null for every epoch")

    @field_validator("precision")
    @classmethod
    def _precision(cls, value: Any) -> Any:
        if value is not None and str(value) not in _PRECISIONS:
            raise ValueError(f"it is not one of Lightning's. {suggest(str(value), _PRECISIONS)}")
        return value

    @field_validator("deterministic")
    @classmethod
    def _deterministic(cls, value: Any) -> Any:
        if value not in (None, True, False, "warn"):
            raise ValueError("it should be true, false or warn")
        return value


def _is_duration(value: Any) -> bool:
    return isinstance(value, str) and re.fullmatch(r"\d+:\d+:\d+:\d+", value) is not None


class ClusterSettings(Section):
    """``cluster``: how the processes of a job on several nodes find each other."""

    launcher: Literal["auto", "local", "torchrun", "slurm", "manual"] = "auto"
    address: Text | None = None
    port: Annotated[Integer, Field(ge=1, le=65535)] | None = None
    node_rank: Annotated[Integer, Field(ge=0)] | None = None
    timeout: Annotated[Real, Field(gt=0)] = 900


def cluster_settings(given: Config) -> ClusterSettings:
    """Validates the ``cluster`` keys alone. Those that are None keep their defaults."""
    try:
        return ClusterSettings(**{key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise explain(error, "cluster", lambda _: ()) from error


class WeightsChoice(Section):
    """Whether a command uses the averaged weights or the live ones."""

    weights: Literal["auto", "averaged", "live"] = "auto"


class EvalSettings(WeightsChoice):
    """``eval``: the keys of ``command=eval``."""

    split: Literal["all", "val", "test"] = "all"


class PredictSettings(WeightsChoice):
    """``predict``: the keys of ``command=predict``."""

    input: Text | None = None
    prompt: Text | None = None
    output: Text | None = None
    tokens: Count = 200
    temperature: Annotated[Real, Field(ge=0)] = 0.8


class ExportSettings(WeightsChoice):
    """``export``: the keys of ``command=export``."""

    adapter: bool = False
    max_file_size: Text = "5GB"


class SweepSettings(Section):
    """``sweep``: the keys of a multirun."""

    stop_on_failure: bool = False


class Settings(Section):
    """The whole config. docs/config.md explains every key."""

    command: str = "train"
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    resume: Text | None = None
    init_from: Text | None = None
    run: Text | None = None
    data: Config
    model: Config | None = None
    task: Config
    optimizer: Config
    scheduler: Config | None = None
    param_groups: list[ParamGroup] = []
    layer_decay: Annotated[Real, Field(gt=0, le=1)] = 1.0
    strategy: Config = {}
    trainer: TrainerSettings = TrainerSettings()
    checkpoint: CheckpointPolicy = CheckpointPolicy()
    cluster: ClusterSettings = ClusterSettings()
    sweep: SweepSettings = SweepSettings()
    eval: EvalSettings = EvalSettings()
    predict: PredictSettings = PredictSettings()
    export: ExportSettings = ExportSettings()
    logger: Any = None
    callbacks: Any = None

    @property
    def own_optimizer(self) -> bool:
        return self.optimizer.get("own") is True


SECTIONS: dict[str, type[BaseModel]] = {
    "trainer": TrainerSettings,
    "checkpoint": CheckpointPolicy,
    "cluster": ClusterSettings,
    "sweep": SweepSettings,
    "eval": EvalSettings,
    "predict": PredictSettings,
    "export": ExportSettings,
}


def unknown_keys(config: Mapping[str, Any]) -> list[str]:
    """Returns a problem for each unknown key.

    No value could fix these, so a sweep can be refused before its first job.
    """
    problems = _unknown(config, [*Settings.model_fields, "hydra"], "")
    for name, section in SECTIONS.items():
        problems += _unknown(config.get(name), section.model_fields, f"{name}.")
    groups = config.get("param_groups")
    if isinstance(groups, list):
        for number, group in enumerate(groups):
            problems += _unknown(group, ParamGroup.model_fields, f"param_groups.{number}.")
    for name, block in _as_mapping(config.get("strategy")).items():
        if "_target_" in _as_mapping(block):
            continue
        if name in CHOICES:
            problems += _unknown(block, CHOICES[name].model_fields, f"strategy.{name}.")
        else:
            hint = suggest(str(name), CHOICES, "Blocks")
            problems.append(f"strategy.{name}: unknown block. {hint} A block of your own needs a _target_.")
    return problems


def _as_mapping(section: Any) -> Mapping[str, Any]:
    """Treats a section of the wrong type as empty. pydantic reports the wrong type."""
    return section if isinstance(section, Mapping) else {}


def _unknown(section: Any, known: Iterable[str], prefix: str) -> list[str]:
    problems = []
    for key in _as_mapping(section):
        if prefix == "trainer." and key in MANAGED_TRAINER_ARGUMENTS:
            problems.append(f"trainer.{key} cannot be set here; {MANAGED_TRAINER_ARGUMENTS[key]}.")
        elif key not in known:
            problems.append(f"{prefix}{key}: unknown key. {suggest(str(key), known, 'Keys')}")
    return problems


def validate(config: Config) -> Settings:
    """Returns the config as ``Settings``.

    Raises:
        Refused: With every problem that can be seen without building anything.
    """
    problems = Problems()
    settings = None
    try:
        settings = Settings(**config)
    except ValidationError as error:
        problems.extend(explain(error, "", lambda _: ()).problems)
    blocks: list[Block] = []
    for name, keys in _as_mapping(config.get("strategy")).items():
        if not isinstance(keys, dict):
            problems.append(
                f"strategy.{name}={keys!r}: it should be a mapping. Remove it with ~strategy.{name}."
            )
        elif "_target_" not in keys:
            with problems.collect():
                blocks.append(CHOICES[name](**keys))
    if settings is not None:
        problems.extend(_optimizer_problems(settings, blocks))
        problems.extend(_target_problems(settings))
        problems.extend(_command_problems(settings))
        with problems.collect():
            trainer = settings.trainer
            with_trainer_arguments(
                blocks, trainer.precision, accumulate_grad_batches=trainer.accumulate_grad_batches
            )
    if problems or settings is None:
        # Otherwise the strategy reports conflicts, together with what only the built model can show.
        rule = _TORCH_RULES.get(str(_as_mapping(config.get("optimizer")).get("_target_")))
        conflicts = resolve(blocks, Context((OptimizerFacts(rule),) if rule else ())).problems
        raise Refused(*problems, *conflicts)
    return settings


def _command_problems(settings: Settings) -> Iterable[str]:
    if settings.command not in COMMANDS:
        yield f"command={settings.command}: unknown. {suggest(settings.command, COMMANDS, 'Commands')}"
    if settings.command == "report":
        yield "command=report is read from the command line only. Give it there, with run=FOLDER."
    if settings.command == "train" and settings.run is not None:
        yield "run= names the folder for command=eval, predict, export or report. To train on, use resume=."
    for command in COMMANDS_ON_A_RUN:
        if command != settings.command:
            for key in getattr(settings, command).model_fields_set:
                yield f"{command}.{key} would have no effect without command={command}. Add that."


def _target_problems(settings: Settings) -> Iterable[str]:
    for key in ("data", "model", "task", "scheduler", "optimizer"):
        if key == "optimizer" and settings.own_optimizer:
            continue
        section = getattr(settings, key)
        if section is not None and not isinstance(section.get("_target_"), str):
            yield f"{key}._target_ is missing. Set it to the dotted name of a class, such as my_code.MyClass."


def _optimizer_problems(settings: Settings, blocks: list[Block]) -> Iterable[str]:
    optimizer = settings.optimizer
    if settings.own_optimizer:
        unused = [f"optimizer.{key}" for key in optimizer if key != "own"]
        if settings.param_groups:
            unused.append("param_groups")
        if settings.layer_decay != 1:
            unused.append("layer_decay")
        for key in unused:
            yield f"{key} would have no effect, because optimizer=own leaves that to the task. Remove one."
        return
    for key in ("lr", "weight_decay", "eps", "momentum"):
        value = optimizer.get(key)
        is_out_of_range = isinstance(value, int | float) and not 0 <= value < float("inf")
        if is_out_of_range or isinstance(value, str | bool):
            yield f"optimizer.{key}={value!r}: it should be a number, 0 or more."
    for block in blocks:
        for key, replacement in block.optimizer_overrides().items():
            if optimizer.get(key) not in (None, replacement):
                yield (
                    f"optimizer.{key}={optimizer[key]} would have no effect, because {block.name} replaces "
                    f"it. Set {block.key(key)} instead."
                )
