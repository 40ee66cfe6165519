"""How a job, or one of its ranks, ended. Importing this does not import torch."""

import re
import time
import traceback
from dataclasses import dataclass, field
from typing import Literal

from trainer.chain import Refused
from trainer.chain.asynchronous.errors import PeerLost
from trainer.chain.lazy import torch
from trainer.engine.callbacks.signals import Stopped, exit_code

Cause = Literal["own", "lost peer", "timeout"]

# gloo raises a plain RuntimeError, and NCCL one class for all failures, so only their text tells the cause.
_GLOO = ("gloo", "caused pair closure")
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exit")
_TIMED_OUT = ("Timed out", "timed out", "timeout")


class OutOfMemory(RuntimeError):
    """The run ran out of memory. The message says which settings would fit."""


@dataclass
class Outcome:
    """How a job or a rank ended."""

    status: Literal["finished", "interrupted", "failed", "refused"]
    error: str = ""
    trace: str = ""
    """The traceback, if the error's message is not enough."""
    signal: int = 0
    """The signal that stopped the job, or 0."""
    cause: Cause = "own"
    """Whether the error is this rank's own, or only shows that another rank has died or hangs."""
    time: float = field(default_factory=time.time)
    """When the error was caught. It is 0 for a process that died without reporting."""

    @property
    def exit_code(self) -> int:
        if self.signal:
            return exit_code(self.signal)
        return {"finished": 0, "refused": 2}.get(self.status, 1)

    @property
    def has_failed(self) -> bool:
        """Whether the job ended with an error, which includes a refusal."""
        return self.status in ("failed", "refused")

    @property
    def recorded_status(self) -> str:
        """The status for a run's summary and a sweep's table, where a refusal counts as a failure."""
        return "failed" if self.has_failed else self.status

    @property
    def message(self) -> str:
        """The error as it is shown to the user."""
        return f"{self.trace}{self.status.capitalize()}: {self.error}"

    @classmethod
    def of(cls, error: BaseException) -> "Outcome":
        """Returns the outcome of a job or a rank that raised ``error``."""
        if isinstance(error, Stopped):
            return cls("interrupted", signal=error.number)
        if isinstance(error, Refused):
            return cls("refused", str(error))
        if isinstance(error, OutOfMemory) or explains_itself(error):
            return cls("failed", str(error))
        trace = "".join(traceback.format_exception(error))
        return cls("failed", f"{type(error).__name__}: {error}", trace, cause=_cause_of(error))


def explains_itself(error: BaseException) -> bool:
    """Whether a built-in task, model or data module raised ``error`` about a config key."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    is_built_in = bool(modules) and modules[-1].startswith("trainer.tasks.")
    names_a_key = re.match(r"(data|model|task|predict)[.:]", str(error)) is not None
    return isinstance(error, ValueError) and is_built_in and names_a_key


def _cause_of(error: BaseException) -> Cause:
    if isinstance(error, PeerLost):
        return "lost peer"
    if not isinstance(error, RuntimeError):
        return "own"
    text = str(error)
    if isinstance(error, torch.distributed.DistError) or any(phrase in text for phrase in _GLOO):
        if any(phrase in text for phrase in _LOST_PEER):
            return "lost peer"
        if any(phrase in text for phrase in _TIMED_OUT):
            return "timeout"
    return "own"
