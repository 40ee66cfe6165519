"""How a job ended."""

import time
import traceback
from dataclasses import dataclass, field
from typing import Literal

from trainer.chain import Refused
from trainer.engine.callbacks.signals import Stopped, exit_code

# What a rank sees when the fault lies with another.
_LOST_PEER = ("Connection closed by peer", "Connection reset by peer", "Broken pipe", "remote process exit")
_TIMED_OUT = ("Timed out", "timed out", "timeout")


class OutOfMemory(RuntimeError):
    """Its message says what would fit."""


@dataclass
class Outcome:
    status: Literal["finished", "interrupted", "failed", "refused"]
    error: str = ""
    trace: str = ""
    signal: int = 0
    cause: Literal["own", "lost peer", "timeout"] = "own"
    time: float = field(default_factory=time.time)

    @property
    def exit_code(self) -> int:
        return exit_code(self.signal) if self.signal else {"finished": 0, "refused": 2}.get(self.status, 1)

    @classmethod
    def of(cls, error: BaseException) -> "Outcome":
        if isinstance(error, Stopped):
            return cls("interrupted", signal=error.number)
        if isinstance(error, Refused):
            return cls("refused", str(error))
        if isinstance(error, OutOfMemory):
            return cls("failed", str(error))
        text = f"{type(error).__name__}: {error}"
        outcome = cls("failed", text, "".join(traceback.format_exception(error)))
        from_gloo = "gloo" in text or "caused pair closure" in text
        if isinstance(error, RuntimeError) and (from_gloo or type(error).__module__ == "torch.distributed"):
            if any(sign in text for sign in _LOST_PEER):
                outcome.cause = "lost peer"
            elif any(sign in text for sign in _TIMED_OUT):
                outcome.cause = "timeout"
        return outcome
