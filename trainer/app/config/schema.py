"""The schema of the composed config. Importing this does not import torch."""

import re
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from trainer.blocks._trainer_arguments import MIXED_PRECISIONS
from trainer.chain.block import Integer, Real
from trainer.chain.errors import explain, suggest
from trainer.engine.checkpoint.policy import CheckpointPolicy
from trainer.engine.param_groups import ParamGroup

Config = dict[str, Any]
Count = Annotated[Integer, Field(ge=1)]
Text = Annotated[str, Field(coerce_numbers_to_str=True)]

COMMANDS_ON_A_RUN = ("eval", "predict", "export")
COMMANDS = ("train", "plan", *COMMANDS_ON_A_RUN, "report", "schema")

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
        if value is None:
            return None
        if _is_duration(value):
            amounts = [int(part) for part in value.split(":")]
        elif _is_timedelta(value):
            amounts = list(value.values())
        elif value in (0, -1):
            amounts = [value]
        else:
            raise ValueError(
                "it should be 'DD:HH:MM:SS', in quotes in a YAML file, or a mapping like {minutes: 30}"
            )
        if not any(amount > 0 for amount in amounts):
            raise ValueError("it should be longer than 0, or null for no limit")
        return value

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


def _is_timedelta(value: Any) -> bool:
    """Whether ``value`` holds the arguments of a ``timedelta``."""
    units = ("weeks", "days", "hours", "minutes", "seconds", "milliseconds")
    return isinstance(value, dict) and all(
        unit in units and type(amount) in (int, float) for unit, amount in value.items()
    )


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
