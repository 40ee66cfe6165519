"""Small tasks, and a quiet Trainer that runs them under ChainStrategy on however many ranks there are."""

import copy

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch import nn

from tests.processes import rank, world_size
from trainer import ChainStrategy
from trainer.blocks import BLOCKS
from trainer.chain import resolve
from trainer.chain.distributed.dtensor import gathered

QUIET = {
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}
QUICK_SETTINGS = {
    "compile": {"backend": "eager"},
    # The workers then take strict turns, so that a run can be repeated.
    "a_sync": {"max_staleness": 0},
    # The fourth update is then an averaging, and the eighth is not.
    "localsgd": {"k_steps": 3},
    "diloco": {"k_steps": 3},
    # In bf16, devices round differently.
    "muon": {"dtype": "fp32"},
}


def quick(name):
    """A registered block, with its defaults unless those are slow to start or hard to check."""
    return BLOCKS[name](**QUICK_SETTINGS.get(name, {}))


def replica(blocks):
    """The data-parallel rank. Ranks that split one model must see the same batches."""
    return rank() // resolve(blocks).model_parallel_size


def sgd(**options):
    return lambda model: torch.optim.SGD(model.parameters(), **{"lr": 0.05, "momentum": 0.9, **options})


def adamw(**options):
    return lambda model: torch.optim.AdamW(model.parameters(), **{"lr": 0.01, **options})


def trainer_for(blocks, exact_resume=False, **options):
    # Otherwise Lightning probes for MPI, which raises where mpi4py is installed without its library.
    strategy = ChainStrategy(blocks, exact_resume=exact_resume, cluster_environment=LightningEnvironment())
    options = QUIET | {"max_epochs": 1} | options
    return pl.Trainer(accelerator="cpu", devices=world_size(), strategy=strategy, **options)


def fit(task, batches, blocks=(), validation=None, ckpt_path=None, **options):
    """Trains on this rank's ``batches``, and returns the Trainer."""
    trainer = trainer_for(blocks, limit_val_batches=0 if validation is None else None, **options)
    trainer.fit(
        task, Batches(batches), None if validation is None else Batches(validation), ckpt_path=ckpt_path
    )
    return trainer


class Batches:
    """Lightning would take a plain list for several loaders."""

    def __init__(self, batches):
        self.batches = list(batches)

    def __iter__(self):
        # A model may write to its input.
        return iter(copy.deepcopy(self.batches))

    def __len__(self):
        return len(self.batches)


def snapshot(module):
    state = {name: value.detach().clone() for name, value in gathered(module.state_dict()).items()}
    if absent := [name for name, value in state.items() if value.is_meta]:
        # Other stages of a pipeline hold these.
        others = [None] * dist.get_world_size()
        dist.all_gather_object(others, state)
        state |= {name: next(each[name] for each in others if not each[name].is_meta) for name in absent}
    return state


def assert_same(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=0)


def differs(first, second):
    return first.keys() != second.keys() or any(not torch.equal(first[name], second[name]) for name in first)


class Task(pl.LightningModule):
    """Regression. Records the model's state after each batch, and what each validation saw."""

    def __init__(self, model, optimizer=None):
        super().__init__()
        self.model, self.build = model, optimizer or sgd()
        self.history, self.evaluated = [], []

    def training_step(self, batch, index):
        inputs, targets = batch
        return (self.model(inputs).float() - targets).square().mean()

    def validation_step(self, batch, index):
        self.evaluated.append(snapshot(self.model))

    test_step = predict_step = validation_step

    def on_train_batch_end(self, *_):
        self.history.append(snapshot(self.model))

    def configure_optimizers(self):
        return self.build(self.model)


class Scripted(Task):
    """A batch is the gradients themselves, by parameter name. One that is left out has none."""

    def __init__(self, weights, optimizer=None):
        model = nn.Module()
        for name, weight in weights.items():
            *path, leaf = name.split(".")
            owner = model
            for part in path:
                if not hasattr(owner, part):
                    owner.add_module(part, nn.Module())
                owner = getattr(owner, part)
            owner.register_parameter(leaf, nn.Parameter(weight.clone()))
        super().__init__(model, optimizer)

    def training_step(self, batch, index):
        return sum((self.model.get_parameter(name) * grad).sum().real for name, grad in batch.items())


def random_tensors(shapes, seed, scale=1.0, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: scale * torch.randn(shape, generator=generator, dtype=dtype) for name, shape in shapes.items()
    }


def regression_batches(count, size=4, width=8, seed=None):
    """Different on each rank, unless ``seed`` is given."""
    generator = torch.Generator().manual_seed(100 + rank() if seed is None else seed)
    return [tuple(torch.randn(2, size, width, generator=generator)) for _ in range(count)]


def mlp(width=8, norm=nn.Identity):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(width, width), norm(width), nn.Tanh(), nn.Linear(width, width))


class CountedCollectives:
    """Records the name and size in bytes of each tensor collective that Python code starts."""

    NAMES = ("all_reduce", "all_gather", "broadcast")

    def __enter__(self):
        self.calls, self.real = [], {name: getattr(dist, name) for name in self.NAMES}
        for name in self.NAMES:
            setattr(dist, name, self._counting(name))
        return self

    def _counting(self, name):
        def call(*args, **kwargs):
            self.calls.append((name, args[name == "all_gather"].nbytes))
            return self.real[name](*args, **kwargs)

        return call

    def __exit__(self, *_):
        for name, real in self.real.items():
            setattr(dist, name, real)
