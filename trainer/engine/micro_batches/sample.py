"""Reads one training batch before the blocks have started, without moving on in the data."""

import inspect
from collections.abc import Iterator
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.utilities import CombinedLoader

from trainer.chain import Refused, Site, randomness
from trainer.chain.seeds import derive
from trainer.chain.site import SampleStep
from trainer.engine.data.trial import in_forked_process
from trainer.engine.lightning import internals
from trainer.engine.lightning.packages import in_either
from trainer.engine.micro_batches.attributes import leaving_no_trace

_SECONDS_FOR_A_BATCH = 300


def sample_step(trainer: pl.Trainer, site: Site) -> SampleStep | None:
    """Returns the first batch of rank 0 on every rank, or None if it cannot be read ahead."""
    module = trainer.lightning_module
    arguments = inspect.signature(module.training_step).parameters
    if "dataloader_iter" in arguments:
        raise Refused(
            "A block cuts each batch into micro-batches, so training_step cannot take dataloader_iter. Make "
            "it take a batch."
        )
    with randomness.preserved(randomness.generators_in(trainer.datamodule)):  # type: ignore[attr-defined]
        randomness.reseed(derive(site.generators.seed, "data", 0))
        data = internals.request_train_dataloader(trainer)
        batch = site.world.broadcast_object(_first_batch(data) if site.world.rank == 0 else None)
    if batch is None:
        return None
    with leaving_no_trace(module, site.device):
        batch = internals.prepare_batch(trainer, batch)

    def forward(batch: Any) -> Any:
        with leaving_no_trace(module, site.device):
            # Ranks that split a layer must take the same branches.
            randomness.reseed(site.generators.seed, device=site.device)
            return module.training_step(batch, *([0] if len(arguments) > 1 else []))

    return SampleStep(batch, forward)


def _first_batch(data: Any) -> Any:
    is_combined = isinstance(data, in_either(CombinedLoader))
    loaders = data if is_combined else CombinedLoader(data, "max_size_cycle")

    def read() -> Any:
        return next(iter(loaders), [None])[0]

    # In another process, reading changes no sampler and uses up no stream.
    batch = in_forked_process(read, loaders.flattened, _SECONDS_FOR_A_BATCH)
    if batch is not None or any(isinstance(loader, Iterator) for loader in loaders.flattened):
        return batch
    # A loader that pins memory, for one, does not work after a fork.
    with randomness.preserved(randomness.generators_in(loaders.flattened)):
        batch = read()
    loaders.reset()
    return batch
