"""Restores the running statistics that an overflow has made non-finite."""

import torch
from torch import Tensor

from trainer.blocks._common.tensors import Statistics
from trainer.chain.runtime import State


class BufferBackup:
    """Copies of a model's statistics, which a forward pass that overflows spoils before its step is skipped.

    They are taken anew before an update's first batch. Blocks and hooks may change the statistics between
    updates, and a run that resumes there must go back to the same values as the one that never stopped.
    """

    def __init__(self, statistics: Statistics) -> None:
        self.statistics = statistics
        self.copies: dict[str, Tensor] = {}
        self.in_update = False
        """Whether a training batch has run since the last overflow check."""

    def before_batch(self) -> None:
        """Takes the copies, if this is the first batch of an update."""
        if not self.in_update:
            self.in_update = True
            self.refresh()

    def after_overflow_check(self, overflowed: bool) -> None:
        """Ends the update. If it ``overflowed``, each buffer that is not finite gets its copy's values."""
        self.in_update = False
        if overflowed:
            for name, saved in self.copies.items():
                buffer = self.statistics.get(name)
                if buffer is not None and buffer.shape == saved.shape:
                    buffer.copy_(torch.where(buffer.isfinite().all(), buffer, saved))
        # Under manual optimization, the same batch may go on to another update.
        self.refresh()

    @torch.no_grad()
    def refresh(self) -> None:
        """Copies the statistics as they are now."""
        copies, buffers = [], []
        for name in self.statistics.locations:
            buffer = self.statistics.get(name)
            if buffer is None:
                continue
            if name in self.copies and self.copies[name].shape == buffer.shape:
                copies.append(self.copies[name])
                buffers.append(buffer)
            else:
                self.copies[name] = buffer.detach().clone()
        if copies:
            torch._foreach_copy_(copies, buffers)

    def state_dict(self) -> State:
        """Returns the copies. Between updates there are none to save, so the run may resume on any layout."""
        if not self.in_update:
            return {}
        return {name: saved for name, saved in self.copies.items() if not saved.is_meta}

    def load_state_dict(self, state: State) -> None:
        """Restores what ``state_dict`` returned."""
        self.in_update = bool(state)
        for name in state.keys() & self.copies.keys():
            self.copies[name] = state[name].to(self.copies[name], copy=True)
