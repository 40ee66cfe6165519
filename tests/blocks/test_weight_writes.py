"""What hooks, callbacks, layers and optimizers do to weights and gradients, against stock Lightning."""

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import BackboneFinetuning
from torch import nn
from torch.nn.utils import parametrizations

from tests.blocks.harness import (
    QUIET,
    Batches,
    Task,
    assert_same,
    fit,
    mlp,
    rank,
    regression_batches,
    snapshot,
)
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import Amp, Sharding

MASTERS = Amp(dtype="bf16", master_weights=True)
CHAINS = {
    "stage 1, masters": [Sharding(stage=1), MASTERS],
    "stage 2": [Sharding(stage=2)],
    "stage 3": [Sharding(stage=3)],
    "stage 3, masters": [Sharding(stage=3), MASTERS],
}
# With three rows, one of two ranks has a padded shard.
WIDTH = 3
PATTERN = torch.arange(9.0).view(3, 3) / 8 - 0.5


def stock_fit(task, batches, mixed=False, **options):
    precision = "bf16-mixed" if mixed else "32-true"
    trainer = pl.Trainer(accelerator="cpu", devices=1, precision=precision, **QUIET, **options)
    trainer.fit(task, Batches(batches), Batches(batches[:1]))


def swap_and_restore(tensor):
    kept = tensor.data
    tensor.data = torch.zeros_like(kept)
    tensor.data = kept


WRITES = [
    lambda t: setattr(t, "data", t.data * -0.5 + 0.25),
    lambda t: t.data.copy_(t.data.flip(0)),
    lambda t: t.data.__setitem__(2, 0.75),
    lambda t: setattr(t, "data", PATTERN.to(t.dtype, copy=True)),
    lambda t: t.data[1:].mul_(-1),
    swap_and_restore,
    lambda t: t.data.view(-1)[::4].add_(PATTERN[0].to(t.dtype)),
]
WEIGHT_HOOKS = [
    *("training_step", "on_train_batch_start", "on_before_zero_grad", "on_after_backward"),
    *("on_before_optimizer_step", "on_train_batch_end", "on_train_epoch_end", "on_validation_start"),
    *("validation_step", "forward", "backward"),
]
GRADIENT_HOOKS = ["on_after_backward", "on_before_optimizer_step"]


class Branch(nn.Linear):
    def forward(self, x):
        if hasattr(self, "write"):
            self.write()
        return super().forward(x)


class Assigning(torch.optim.SGD):
    def step(self, closure=None):
        closure()
        for param in self.param_groups[0]["params"]:
            if param.grad is not None:
                param.data = param.data - 0.5 * param.grad


class Writing(pl.LightningModule):
    """Each hook has a layer of its own, and makes each kind of write to it in turn.

    The loss is linear in the weights, so that no gradient depends on the moment of a write.
    """

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        names = [*WEIGHT_HOOKS, *(f"{hook} gradient" for hook in GRADIENT_HOOKS), "loaded", "new gradient"]
        self.layers = nn.ModuleDict({f"in {name}": Branch(WIDTH, WIDTH, bias=False) for name in names})
        self.gain = nn.Parameter(torch.tensor(1.0))
        self.layers["in forward"].write = lambda: self.training and self.write("forward")
        self.history, self.turn = [], -1

    def write(self, name):
        weight = self.layers[f"in {name}"].weight
        WRITES[self.turn % len(WRITES)](weight.grad if name.endswith("gradient") else weight)

    def on_train_batch_start(self, *_):
        self.history.append(snapshot(self))
        self.turn += 1
        self.write("on_train_batch_start")
        self.gain.data = self.gain.data * 0.5
        if self.turn % 3 == 1:
            self.layers["in loaded"].load_state_dict({"weight": PATTERN * self.turn})

    def training_step(self, batch, index):
        self.write("training_step")
        outputs = {name: layer(batch[0]) for name, layer in self.layers.items()}
        outputs["in backward"].register_hook(lambda _: self.write("backward"))
        return sum(output.float().mean() for output in outputs.values()) + self.gain

    def validation_step(self, batch, index):
        self.write("validation_step")

    def on_before_zero_grad(self, optimizer):
        self.write("on_before_zero_grad")

    def on_after_backward(self):
        self.write("on_after_backward")
        self.write("on_after_backward gradient")
        self.layers["in new gradient"].weight.grad = PATTERN.clone()

    def on_before_optimizer_step(self, optimizer):
        self.write("on_before_optimizer_step")
        self.write("on_before_optimizer_step gradient")

    def on_train_batch_end(self, *_):
        self.write("on_train_batch_end")

    def on_train_epoch_end(self):
        self.write("on_train_epoch_end")

    def on_validation_start(self):
        self.write("on_validation_start")

    def configure_optimizers(self):
        return Assigning(self.parameters())


class Awkward(Task):
    """Parametrized and in-place layers, and a backbone that a callback thaws."""

    def __init__(self):
        torch.manual_seed(0)
        wraps = [parametrizations.weight_norm, parametrizations.spectral_norm, parametrizations.orthogonal]
        wraps += [nn.utils.weight_norm, nn.utils.spectral_norm]
        layers = [nn.Sequential(nn.ReLU(inplace=True), wrap(nn.Linear(WIDTH, WIDTH))) for wrap in wraps]
        super().__init__(nn.ModuleList(layers), lambda model: torch.optim.SGD(model.parameters(), lr=0.05))
        self.backbone = nn.Linear(WIDTH, WIDTH)

    def training_step(self, batch, index):
        x = self.backbone(batch[0])
        for layer in self.model:
            # The layer changes x, which is then used again.
            x = layer(x) + x
        return (x.float() - batch[1]).square().mean()

    def validation_step(self, batch, index):
        pass

    def on_train_batch_end(self, *_):
        self.history.append(snapshot(self))


class Lookups(Task):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(nn.Embedding(7, WIDTH, max_norm=0.5))

    def validation_step(self, batch, index):
        pass


def lookups(*ranks):
    return [
        (torch.tensor([(5 - 4 * r + step) % 7 for r in ranks]), torch.ones(len(ranks), WIDTH))
        for step in range(2)
    ]


def histories(train):
    batches = regression_batches(1, width=WIDTH, seed=0)
    train(writing := Writing(), batches, max_epochs=len(WRITES))
    thaw = BackboneFinetuning(1, backbone_initial_lr=0.05)
    train(awkward := Awkward(), batches, max_epochs=3, callbacks=[thaw])
    return {"writes": [*writing.history, snapshot(writing)], "awkward layers": awkward.history}


def refusal(change, hook):
    task = Task(mlp())
    step = getattr(task, hook)
    setattr(task, hook, lambda *args: (change(task), step(*args))[1])
    with pytest.raises(Refused) as caught:
        fit(task, regression_batches(1), [Sharding(stage=3)])
    return str(caught.value)


def replace(task):
    task.model[0].weight = nn.Parameter(torch.zeros(8, 8))


REFUSED = {
    "replaced between steps": (replace, "on_train_batch_start", "model.0.weight was replaced"),
    "replaced in a step": (replace, "training_step", "model.0.weight was replaced"),
    "reshaped": (
        lambda task: setattr(task.model[0].weight, "data", torch.zeros(2)),
        "on_train_batch_start",
        "assigned a .data of shape (2,)",
    ),
    "gradient left": (
        lambda task: setattr(task.model[0].bias, "grad", torch.ones(8)),
        "training_step",
        "left a gradient on model.0.bias",
    ),
}


def train_under(chain):
    return histories(lambda task, data, **options: fit(task, data, CHAINS[chain], data, **options))


def lookups_and_refusals():
    fit(task := Lookups(), lookups(rank()), [Sharding(stage=3)])
    refusals = {name: refusal(change, hook) for name, (change, hook, _) in REFUSED.items()}
    return {"lookups": task.history, **refusals}


@pytest.fixture(scope="module")
def results():
    return on_ranks(2, lookups_and_refusals)


@pytest.mark.parametrize("chain", CHAINS)
def test_two_ranks_end_as_stock_lightning_does(chain):
    ranks, mixed = on_ranks(2, train_under, chain), "masters" in chain
    stock = histories(lambda task, data, **options: stock_fit(task, data, mixed, **options))
    # A write inside a step is rounded to 16 bits. The awkward layers train by less than that tolerance.
    tolerances = {"writes": 0.02 if mixed else 1e-5, "awkward layers": 1e-4 if mixed else 1e-5}
    for of_rank in ranks:
        for name, tolerance in tolerances.items():
            torch.testing.assert_close(of_rank[name], stock[name], rtol=0, atol=tolerance)


def test_max_norm_shrinks_the_rows_that_any_rank_looked_up(results):
    stock_fit(task := Lookups(), lookups(0, 1), max_epochs=1)
    torch.testing.assert_close(results[0]["lookups"], task.history)


@pytest.mark.parametrize("name", REFUSED)
def test_what_sharding_cannot_follow_stops_the_run(results, name):
    assert all(REFUSED[name][2] in of_rank[name] for of_rank in results)


class Distilling(Task):
    """Its writes are too small for 16 bits."""

    def on_train_batch_end(self, outputs, batch, index):
        self.model[0].weight.data = self.model[0].weight.data * 0.9999
        if index == 0:
            self.model[3].weight.register_hook(torch.zeros_like)
            self.model[3].bias = nn.Parameter(self.model[3].bias.detach() + 1)
        super().on_train_batch_end()


def test_small_writes_new_hooks_and_new_parameters_keep_autocasts_bits_under_master_weights():
    plain, mixed = Distilling(mlp()), Distilling(mlp())
    fit(plain, regression_batches(3), [Amp(dtype="bf16")])
    fit(mixed, regression_batches(3), [MASTERS])
    assert_same(mixed.history, plain.history)


def test_a_write_inside_a_16_bit_step_is_warned_of(caplog):
    class Clamping(Task):
        def training_step(self, batch, index):
            self.model[0].weight.data.clamp_(-0.1, 0.1)
            return super().training_step(batch, index)

    fit(Clamping(mlp()), regression_batches(2), [MASTERS])
    assert caplog.text.count("model.0.weight is written to inside a step") == 1
