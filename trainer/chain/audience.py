"""Words a message for where it is read. Messages are written with config keys, and Python has arguments."""

import inspect
import logging
import re

_APP = f"{__name__.partition('.')[0]}.app."

BLOCK_CLASSES: dict[str, str] = {}
"""The class name of each block that has been defined, by its key under ``strategy``."""

_TRAINER_ARGUMENTS = (
    "accelerator|accumulate_grad_batches|benchmark|deterministic|devices|gradient_clip_algorithm|"
    "gradient_clip_val|limit_train_batches|max_epochs|max_steps|num_nodes|precision|sync_batchnorm|"
    "use_distributed_sampler|val_check_interval"
)
# A key stands alone, and is no part of a path or of a longer name.
_KEY = re.compile(
    r"(?<![\w./\\-])(?:strategy\.(?P<block>\w+)(?:\.(?P<setting>\w+)(?P<inside>(?:\.\w+)*))?"
    rf"|trainer\.(?P<Trainer>{_TRAINER_ARGUMENTS})|data\.(?P<DataLoader>batch_size|num_workers)"
    r"|checkpoint\.(?P<ChainStrategy>allow_changed_data))\b"
    r"(?:=(?P<value>'[^']*'|\[[^\]]*\]|\([^)]*\)|\{[^}]*\}|[\w+-]+(?:[./][\w+-]+)*))?"
)
_PYTHON_VALUES = {"true": "True", "false": "False", "null": "None"}


def on_command_line() -> bool:
    """Whether the command line has led to this call. One process may serve both it and the Python API."""
    frame = inspect.currentframe()
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_APP):
        frame = frame.f_back
    return frame is not None


def for_reader(message: str) -> str:
    """Returns ``message`` as it is on the command line. Elsewhere its config keys become arguments."""
    if on_command_line():
        return message
    message = message.replace("set checkpoint.trust=true, or pass", "pass")
    message = message.replace("optimizer.lr", "the optimizer's lr")
    message = re.sub(r"\(optimizer=\w+\)", "in configure_optimizers", message)
    message = message.replace("param_groups cannot change", "The parameter groups cannot change")
    message = re.sub(r"\+strategy=(\w+)", lambda found: _block(found[1]) or found[0], message)
    message = _KEY.sub(_as_argument, message)
    return re.sub(r"(?<=\w=)(true|false|null)\b", lambda found: _PYTHON_VALUES[found[0]], message)


def _block(name: str) -> str | None:
    return f"{BLOCK_CLASSES[name]}()" if name in BLOCK_CLASSES else None


def _as_argument(found: re.Match[str]) -> str:
    if found["block"] is None:
        owner = next(name for name in ("Trainer", "DataLoader", "ChainStrategy") if found[name])
        argument = found[owner]
    elif found["block"] in BLOCK_CLASSES:
        owner, argument = BLOCK_CLASSES[found["block"]], found["setting"]
    else:
        return found[0]
    if argument is None:
        return owner
    value = found["value"] or "..."
    if found["inside"]:
        # One item of a list or a mapping.
        value = "..." if found["value"] is None else f"... {value} ..."
    elif value.isidentifier() and value not in (*_PYTHON_VALUES.values(), "nan", "inf"):
        value = _PYTHON_VALUES.get(value, repr(value))
    return f"{owner}({argument}={value})"


def reword_notices() -> None:
    """Has the ``trainer`` logger pass its messages through ``for_reader``."""
    logging.getLogger("trainer").addFilter(_reword)


def _reword(record: logging.LogRecord) -> bool:
    if isinstance(record.msg, str):
        record.msg = for_reader(record.msg)
    return True
