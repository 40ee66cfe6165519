"""``resume=``: finds the checkpoint to continue from, and checks what has changed in the config since."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from trainer.app.config.compose import leaves
from trainer.app.config.limits import MAX_VALUES, SizeLimit
from trainer.app.config.overrides import key_of
from trainer.app.config.saved import SavedConfig
from trainer.app.config.schema import COMMANDS_ON_A_RUN, Config
from trainer.app.run.folder import RunFolder
from trainer.chain import Refused
from trainer.chain.errors import Problems, suggest
from trainer.engine.checkpoint.files.remote import Location, RemotePath, location
from trainer.engine.checkpoint.files.transfer import holds_checkpoint

AUTO = "auto"

_FIXED_ON_RESUME = {
    "model": "the saved weights belong to the old model",
    "task._target_": "the saved weights belong to the old task",
    "optimizer._target_": "the saved state belongs to the old optimizer",
    "optimizer.own": "the saved state belongs to the old optimizer",
    "layer_decay": "the optimizer's saved state follows the old groups",
    "init_from": "the run has its own weights by now",
    "seed": "the order of the data follows from it",
}
_LENGTHS = ("trainer.max_steps", "trainer.max_epochs", "trainer.max_tokens")
# Keys that the configs of earlier releases lack, with the value that those runs had.
_ADDED_KEYS = {"trainer.matmul_precision": "highest", "layer_decay": 1.0}


@dataclass(frozen=True)
class Source:
    """The run folder or the checkpoint that ``resume=``, ``run=`` or ``init_from=`` names."""

    folder: RunFolder | None
    """None for a checkpoint that lies outside any run."""
    file: Location | None
    """None for the folder's newest."""
    key: str = "resume"
    """The config key, for messages."""
    store: Location | None = None
    """The place in object storage that holds the checkpoints, if that was named and not a run's folder."""

    @classmethod
    def named(cls, text: str, key: str = "resume") -> "Source":
        """Interprets the path ``text``, the value of ``key``. Raises ``Refused`` if it has no checkpoint."""
        named = location(text)
        if isinstance(named, RemotePath):
            return cls._in_store(named, key)
        path = Path(os.path.abspath(os.path.expanduser(named)))
        if (path.suffix == ".ckpt" and path.exists()) or path.is_file():
            owners = [RunFolder(parent.parent) for parent in path.parents[:2] if parent.name == "checkpoints"]
            return cls(next((owner for owner in owners if owner.summary.exists()), None), path, key)
        if not path.is_dir():
            hint = suggest(path.name, sorted(other.name for other in path.parent.glob("[!.]*")), "Beside it")
            raise Refused(f"{key}: {text} does not exist. {hint}")
        folder = RunFolder(path.parent if path.name == "checkpoints" else path)
        if (path / "multirun.yaml").exists():
            fix = "Name one of its jobs"
            if key == "resume":
                fix += f", or repeat its command with resume=auto hydra.sweep.dir={text}"
            raise Refused(f"{key}: {text} is a sweep. {fix}.")
        if not folder.has_checkpoint:
            if folder.checkpoint_url and not folder.is_in_place():
                raise Refused(
                    f"{key}: {text} was written elsewhere, and kept its checkpoints in object storage. To "
                    f"use those, set {key}={folder.checkpoint_url}"
                )
            fix = "Name a run's folder or a checkpoint."
            if key == "resume":
                fix += " To start when there is none, use resume=auto with hydra.run.dir."
            raise Refused(f"{key}: {text} holds no checkpoint. {fix}")
        return cls(folder, None, key)

    @classmethod
    def _in_store(cls, path: RemotePath, key: str) -> "Source":
        if path.exists():
            # Checkpoints that a resume has replaced lie one level further down.
            store = path.parent.parent if path.parent.name.startswith("replaced-") else path.parent
            return cls(None, path, key, store)
        if not holds_checkpoint(path):
            fix = "Name a run's checkpoint.url, or a checkpoint under it."
            if key == "resume":
                fix += " To start when there is none, use resume=auto with checkpoint.url."
            raise Refused(f"{key}: {path} holds no checkpoint. {fix}")
        return cls(None, None, key, path)

    def checkpoint_folder(self) -> Location | None:
        """Returns where the run keeps its checkpoints, or None for a checkpoint outside any run."""
        return self.store if self.folder is None else self.folder.find_checkpoints()

    def saved_config(self, trust: bool) -> SavedConfig | None:
        """Returns the saved config, or None for a checkpoint that another program wrote."""
        if self.file is None and self.folder is not None:
            saved_config = self.folder.read_saved_config()
            if saved_config is not None:
                return saved_config
        saved = read_record(self.checkpoint(), trust).get("recipe")
        return SavedConfig(**saved) if saved else None

    def checkpoint(self) -> Location:
        """Returns the checkpoint's path. A damaged newest one is passed over for the one before it."""
        from trainer.engine.checkpoint.io import find_damage
        from trainer.engine.checkpoint.manager import CheckpointManager

        folder = self.checkpoint_folder()
        if self.file is None:
            assert folder is not None
            return CheckpointManager(folder).newest_intact()
        if damage := find_damage(self.file):
            if folder is not None and self.file == CheckpointManager(folder).last:
                return CheckpointManager(folder).newest_intact()
            raise Refused(
                f"{self.key}: {self.file} is damaged: {damage}. Name another checkpoint, or a run's folder."
            )
        return self.file


def read_record(checkpoint: Location, trust: bool) -> dict[str, Any]:
    """Returns what a checkpoint records about its run, with its ``step`` and ``epoch``. No tensor is read."""
    from trainer.engine.checkpoint.io import peek

    contents = peek(checkpoint, not trust)
    if not isinstance(contents, dict) or not {"global_step", "optimizer_states"} <= contents.keys():
        raise Refused(
            f"resume: {checkpoint} holds weights only, so a run cannot go on from it. Use a last.ckpt."
        )
    record = dict(contents.get("run", {}))
    SizeLimit(f"The config in {checkpoint}", 2 * MAX_VALUES).add(record, depth=-2)
    if "recipe" in record:
        record["recipe"] = asdict(SavedConfig.from_saved(record["recipe"], checkpoint))
    return {**record, "step": contents["global_step"], "epoch": contents["epoch"]}


def primary_config(
    saved_config: SavedConfig, overrides: Sequence[str], groups: Sequence[str], in_place: bool
) -> tuple[Config, list[str]]:
    """Returns the saved config as Hydra's primary config, and the overrides to apply to it.

    It has no defaults list, so a new choice in one of the config ``groups`` replaces its whole section.
    """
    config = _without_command_line_keys(saved_config, in_place).with_references()
    adapted = []
    for line in overrides:
        key, value = key_of(line), line.partition("=")[2]
        if key not in groups or key == "strategy" or line.startswith("~") or value.startswith("{"):
            adapted.append(line)
        elif saved_config.choices.get(key) != value:
            config.pop(key, None)
            adapted.append(f"+{key}={value}")
    return config, adapted


def _without_command_line_keys(saved_config: SavedConfig, in_place: bool) -> SavedConfig:
    """Resets the command, the trust and the host to connect to, which a saved config must not choose."""
    config = {key: value for key, value in saved_config.config.items() if key not in COMMANDS_ON_A_RUN}
    config |= {"command": "train", "run": None, "resume": None}
    reset: dict[str, Config] = {"checkpoint": {"trust": False}}
    if not in_place:
        reset["cluster"] = dict.fromkeys(("address", "port", "node_rank"))
    paths = [["command"], ["run"], ["resume"]]
    for name, values in reset.items():
        section = config.get(name)
        config[name] = (section if isinstance(section, dict) else {}) | values
        paths += [[name], *([name, key] for key in values)]
    references = [(path, text) for path, text in saved_config.references if path not in paths]
    return replace(saved_config, config=config, references=references)


def differences(before: Config, now: Config) -> dict[str, tuple[Any, Any]]:
    """Returns the old and the new value by dotted key. A block that was added or removed counts once."""
    old, new = (_ADDED_KEYS | dict(leaves({**config, "resume": None})) for config in (before, now))
    found = {key: (old.get(key), new.get(key)) for key in {**old, **new} if old.get(key) != new.get(key)}
    for name in before["strategy"].keys() ^ now["strategy"].keys():
        found = {key: pair for key, pair in found.items() if not f"{key}.".startswith(f"strategy.{name}.")}
        found[f"strategy.{name}"] = ("off", "on") if name in now["strategy"] else ("on", "off")
    found.pop("strategy", None)
    # Trust is given to one command, and is not a setting of the run.
    found.pop("checkpoint.trust", None)
    return found


def check_config_changes(before: Config, now: Config, step: int) -> list[str]:
    """Returns a line for each config change on resuming at ``step``.

    Raises:
        Refused: For the changes that the saved state cannot follow.
    """
    problems, lines = Problems(), []
    for key, (old, new) in differences(before, now).items():
        if key == "init_from" and new is None:
            continue
        reason = next(
            (why for fixed, why in _FIXED_ON_RESUME.items() if f"{key}.".startswith(f"{fixed}.")), None
        )
        if key == "param_groups" and _group_structure(old) != _group_structure(new):
            reason = (
                "the optimizer's saved state follows the old groups. Only lr_scale, weight_decay and l1 can "
                "change"
            )
        if reason:
            problems.append(
                f"{key} cannot change on resume, from {old} to {new}: {reason}. Keep it, or start anew."
            )
        lines.append(f"{key}: {old} -> {new}")
        if key in _LENGTHS and "warmup" in (now.get("scheduler") or {}):
            verb = "fits"
            if None not in (old, new):
                verb = "stretches" if new > old else "shortens"
            lines[-1] += f", which {verb} the schedule to the new length"
    limit = now["trainer"].get("max_steps")
    if limit is not None and 0 <= limit < step:
        problems.append(f"trainer.max_steps={limit}: the run is already at step {step}. Raise it.")
    problems.refuse()
    return lines


def _group_structure(groups: list[Config] | None) -> list[Any]:
    return [(group.get("match"), group.get("frozen", False)) for group in groups or ()]
