"""Finds where the host waits for the device in one step of the README's chain."""

import traceback
from contextlib import ExitStack
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import trainer as package
from tasks.language_model import LanguageModel
from tasks.models.gpt import GPT
from tests.device.cases import README_CHAIN, Case
from tests.device.training import trainer_on
from trainer.engine.callbacks.meter import Meter
from trainer.engine.callbacks.progress import Progress
from trainer.engine.callbacks.signals import StopRequests
from trainer.engine.callbacks.supervisor import Supervisor
from trainer.engine.checkpoint.policy import CheckpointPolicy

ROOT = Path(package.__file__).parents[1]
UPDATE = "the end of the update"
# Late enough for every block to have left its first steps behind, and neither logged nor the last.
WATCHED_STEP = 4


class Timeline(Dataset):
    """Batches of tokens. After ``watch``, records the update and each wait until the next batch is loaded."""

    def __init__(self, on_each_wait):
        self.on_each_wait, self.events, self.watching = on_each_wait, [], ExitStack()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.watching.close()
        tokens = torch.randint(256, (17,), generator=torch.Generator().manual_seed(index))
        return tokens[:-1], tokens[1:]

    def watch(self, optimizer):
        self.watching.enter_context(self.on_each_wait(self.note_wait))
        self.watching.enter_context(optimizer.register_step_post_hook(lambda *_: self.events.append(UPDATE)))

    def note_wait(self, cause):
        callers = [
            f"{Path(frame.filename).relative_to(ROOT)}:{frame.lineno}"
            for frame in traceback.extract_stack()
            if frame.filename.startswith((str(ROOT / "trainer"), str(ROOT / "tasks")))
        ]
        self.events.append(f"{cause} at {callers[-1] if callers else 'an unknown place'}")


class Watched(LanguageModel):
    def __init__(self, timeline):
        super().__init__(GPT(256, 16, layers=2, width=128))
        self.watch = timeline.watch

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)

    def on_before_batch_transfer(self, batch, dataloader_idx):
        if self.global_step + 1 == WATCHED_STEP:
            self.watch(self.trainer.optimizers[0])
        return super().on_before_batch_transfer(batch, dataloader_idx)


def events_of_a_step(devices, on_each_wait, folder):
    """The waits and the update, in order. ``on_each_wait(callback)`` is a context that reports waits."""
    torch.manual_seed(0)
    timeline = Timeline(on_each_wait)
    supervisor = Supervisor(folder, CheckpointPolicy(), StopRequests(), None)
    trainer = trainer_on(
        devices,
        Case(README_CHAIN, len(devices), {"amp": {"dtype": "bf16"}}).blocks(),
        # A progress line reads its step's loss, and a clock decides which steps get one.
        callbacks=[supervisor, Meter(supervisor), Progress(supervisor, show=False)],
        logger=supervisor.logger,
        log_every_n_steps=10,
        limit_val_batches=0,
    )
    trainer.fit(Watched(timeline), DataLoader(timeline, batch_size=1))
    return timeline.events


def assert_the_host_runs_ahead(events):
    assert events[-1] == UPDATE and len(events) <= 2, "\n".join(events)
