"""Trains a task on given batches, and runs many such cases in one launch of processes."""

import warnings

import pytest
import torch

from tests.blocks.harness import Batches
from tests.engine.kit import QUIET, notices, world_size
from tests.lightning.package import pl
from tests.processes import on_ranks
from trainer import ChainStrategy, Refused


class Logged(pl.Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, *_):
        self.values.append(dict(trainer.callback_metrics))


def fit(make_task, blocks, data, validation=None, predict=False, callbacks=(), **options):
    """Returns what the run did, or else why it was refused. ``options`` go to the strategy."""
    torch.manual_seed(0)
    task, logged = make_task(), Logged()
    strategy = ChainStrategy(blocks, exact_resume=True, **options)
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=world_size(),
        strategy=strategy,
        logger=False,
        max_epochs=1,
        num_sanity_val_steps=0,
        callbacks=[logged, *callbacks],
        **QUIET,
    )
    with notices() as said, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            trainer.fit(task, Batches(data), Batches(validation or data[:1]))
        except Refused as refusal:
            return {"refusal": str(refusal), "steps": trainer.global_step}
        result = {
            "state": {name: value.clone() for name, value in task.state_dict().items()},
            "logged": [*logged.values, dict(trainer.callback_metrics)],
            "noted": getattr(task, "noted", None),
        }
        described = strategy.chain.describe()
        if predict:
            result["predicted"] = trainer.predict(task, Batches(data[:2]))
    return {"result": result, "said": said, "chain": described}


def assert_as_unsplit(of_ranks, whole):
    for of_rank in of_ranks:
        assert "refusal" not in of_rank, of_rank["refusal"]
        torch.testing.assert_close(of_rank["result"], whole["result"], rtol=1e-4, atol=1e-5)


def assert_refused(of_ranks, reason):
    for of_rank in of_ranks:
        assert reason in of_rank.get("refusal", "it trained")
        assert of_rank["steps"] == 0


def _run_each(function, names):
    return {name: function(name) for name in names}


class Cases:
    """Gives each rank's ``function(name)``. The ``quick`` names share one launch, and the others another."""

    def __init__(self, size, function, names, quick=()):
        self.size, self.function, self.names, self.quick = size, function, list(names), set(quick)
        self.results = {}

    def __getitem__(self, name):
        if name not in self.results:
            names = [each for each in self.names if (each in self.quick) == (name in self.quick)]
            # If the launch fails, the other cases fail without another.
            self.results |= dict.fromkeys(names)
            of_ranks = on_ranks(self.size, _run_each, self.function, names)
            self.results |= {each: [of_rank[each] for of_rank in of_ranks] for each in names}
        return self.results[name]

    def parameters(self, names):
        return [pytest.param(name, marks=() if name in self.quick else pytest.mark.long) for name in names]
