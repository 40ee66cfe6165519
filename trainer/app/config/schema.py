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
COMMANDS = ("train", "plan", *COMMANDS_ON_A_RUN, "report", "schema")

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
    """pl.Trainer's arguments. Those typed Any are left to Lightning's own checks.

    The keys with ``exclude`` are not the Trainer's, so ``model_dump`` leaves them out.
    """

    accelerator: Literal["auto", "cpu", "cuda", "gpu"] = "auto"
    """``auto`` is CUDA if there is a GPU, and otherwise the CPU."""
    devices: Any = 1
    """The processes on each node: a count, a list of GPU indices, or ``auto``."""
    num_nodes: Count = 1
    """The number of nodes."""
    max_steps: Integer | None = None
    """Optimizer steps. ``auto`` is 300, unless ``max_epochs`` or ``max_tokens`` is set. None is no limit."""
    max_epochs: Integer | None = None
    """Passes over the data. The first limit that is reached ends the run."""
    max_tokens: Count | None = Field(default=None, exclude=True)
    """Input tokens over all replicas, without padding. It also sets the schedule's length."""
    peak_flops: Annotated[Real, Field(gt=0)] | None = Field(default=None, exclude=True)
    """One device's peak FLOPs per second, for MFU. None looks it up by the GPU's name."""
    min_steps: Annotated[Integer, Field(ge=0)] | None = None
    min_epochs: Annotated[Integer, Field(ge=0)] | None = None
    max_time: Any = None
    """As ``DD:HH:MM:SS``, counted across resumes."""
    val_check_interval: Any = None
    """Steps between validations, across epochs; a fraction of an epoch; or None for each epoch. ``auto`` is
    100, or each epoch if ``max_epochs`` is set. A finished run always ends with a validation.
    """
    check_val_every_n_epoch: Count | None = 1
    num_sanity_val_steps: Annotated[Integer, Field(ge=-1)] = 0
    log_every_n_steps: Count = 10
    """Steps between rows of metrics.csv."""
    precision: Any = None
    """As in ``pl.Trainer``. A mixed precision is an alias for the block ``amp``."""
    accumulate_grad_batches: Count | None = None
    """An alias for the block ``gradient_merge``."""
    gradient_clip_val: Annotated[Real, Field(ge=0)] | None = None
    """An alias for the block ``clip``."""
    gradient_clip_algorithm: Literal["norm", "value"] | None = None
    deterministic: Any = None
    """True selects deterministic CUDA kernels, and ``warn`` only warns of the others."""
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
    """torch's ``set_float32_matmul_precision``, for every command. ``high`` lets fp32 matrix products use
    TF32 on Ampere and later GPUs, and ``medium`` also bf16. ``highest`` leaves torch's setting as it is.
    """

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
    """What started the processes. ``auto`` finds that in the environment."""
    address: Text | None = None
    """The address of node 0. None is ``MASTER_ADDR``, or SLURM's first host."""
    port: Annotated[Integer, Field(ge=1, le=65535)] | None = None
    """The rendezvous port. None is ``MASTER_PORT``, one from SLURM's job and step ids, or 29500."""
    node_rank: Annotated[Integer, Field(ge=0)] | None = None
    """This node's number from 0, for a start by hand. None is ``NODE_RANK``."""
    timeout: Annotated[Real, Field(gt=0)] = 900
    """Seconds that a node or a rank waits for another."""


def cluster_settings(given: Config) -> ClusterSettings:
    """Validates the ``cluster`` keys alone. Those that are None keep their defaults."""
    try:
        return ClusterSettings(**{key: value for key, value in given.items() if value is not None})
    except ValidationError as error:
        raise explain(error, "cluster", lambda _: ()) from error


class WeightsChoice(Section):
    """Whether a command uses the averaged weights or the live ones."""

    weights: Literal["auto", "averaged", "live"] = "auto"
    """``auto`` takes what validation used: the ``averaged`` weights if any, or else the ``live`` ones."""


class EvalSettings(WeightsChoice):
    """``eval``: the keys of ``command=eval``."""

    split: Literal["all", "val", "test"] = "all"
    """The data to evaluate on."""


class PredictSettings(WeightsChoice):
    """``predict``: the keys of ``command=predict``."""

    input: Text | None = None
    """A file or a folder of inputs."""
    prompt: Text | None = None
    """A text to continue or answer, in place of ``input``."""
    output: Text | None = None
    """The file to write. For ``input``, None is predictions.csv in the run's folder."""
    tokens: Count = 200
    """The most tokens to generate."""
    temperature: Annotated[Real, Field(ge=0)] = 0.8
    """Divides the logits. 0 always takes the likeliest token."""


class ExportSettings(WeightsChoice):
    """``export``: the keys of ``command=export``."""

    adapter: bool = False
    """Under ``lora``, write peft's adapter folder in place of the merged model."""
    max_file_size: Text = "5GB"
    """A larger model is written in several files, with an index."""


class SweepSettings(Section):
    """``sweep``: the keys of a multirun."""

    stop_on_failure: bool = False
    """End the sweep at the first job that fails."""


class Settings(Section):
    """The whole config. docs/reference.md is generated from it."""

    command: str = "train"
    """``train``, ``plan``, ``eval``, ``predict``, ``export``, ``report`` or ``schema``."""
    seed: Annotated[Integer, Field(ge=0, lt=2**32)] = 0
    """Decides the initial weights, the order of the data and all other randomness."""
    resume: Text | None = None
    """A run or a checkpoint to continue. ``auto`` continues ``hydra.run.dir`` if it has a checkpoint."""
    init_from: Text | None = None
    """A run, a checkpoint or safetensors files whose weights a new run starts from."""
    run: Text | None = None
    """The run or the checkpoint that a command other than ``train`` works on."""
    data: Config
    """The ``_target_`` of a LightningDataModule, and its arguments."""
    model: Config | None = None
    """The ``_target_`` of a module, and its arguments. None if the task builds its own."""
    task: Config
    """The ``_target_`` of a LightningModule, which is called with the model, and its arguments."""
    optimizer: Config
    """The ``_target_`` of an optimizer, and its arguments."""
    scheduler: Config | None = None
    """The ``_target_`` of a learning rate schedule, and its arguments."""
    param_groups: list[ParamGroup] = []
    """Options for the parameters that match a pattern. The first match wins."""
    layer_decay: Annotated[Real, Field(gt=0, le=1)] = 1.0
    """Each layer trains at this factor times the learning rate of the one after it."""
    strategy: Config = {}
    """The blocks by name, each with its keys."""
    trainer: TrainerSettings = TrainerSettings()
    checkpoint: CheckpointPolicy = CheckpointPolicy()
    cluster: ClusterSettings = ClusterSettings()
    sweep: SweepSettings = SweepSettings()
    eval: EvalSettings = EvalSettings()
    predict: PredictSettings = PredictSettings()
    export: ExportSettings = ExportSettings()
    logger: Any = None
    """One or several Lightning loggers, by ``_target_``. metrics.csv is always written."""
    callbacks: Any = None
    """Lightning callbacks, each under a name of your choice and with a ``_target_``."""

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
    if settings.command == "schema":
        yield "command=schema is read from the command line only. Give it there."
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
