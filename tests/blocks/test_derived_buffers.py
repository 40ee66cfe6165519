"""Buffers that derive from the weights fit the averaged weights, under every block that averages."""

import copy
import warnings

import pytest
import torch
from torch import nn
from torch.ao import quantization
from torch.ao.nn import qat
from torch.nn import functional as F
from torch.nn.utils import parametrizations, parametrize, prune

from tests.blocks.harness import Batches, Task, adamw, assert_same, fit, regression_batches, snapshot
from tests.processes import on_ranks
from trainer.blocks import Amp, ASync, Ema, LocalSgd, Sharding

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")

ONE = regression_batches(1, seed=9)


class OneVector(nn.Linear):
    """Spectral norm as BigGAN has it: only the left vector is kept, as a row."""

    def __init__(self):
        super().__init__(8, 8)
        self.register_buffer("u", torch.randn(1, 8))

    def normalized(self):
        with torch.no_grad():
            v = F.normalize(self.u @ self.weight)
            u = F.normalize(v @ self.weight.T)
            if self.training:
                self.u.copy_(u)
        return self.weight / (u @ self.weight @ v.T)

    def forward(self, x):
        return F.linear(x, self.normalized(), self.bias)


class TwoVectors(nn.Module):
    """A user's parametrization, whose vectors are buffers or frozen parameters."""

    def __init__(self, as_parameters=False):
        super().__init__()
        for name in ("first", "second"):
            if as_parameters:
                self.register_parameter(name, nn.Parameter(torch.randn(8), requires_grad=False))
            else:
                self.register_buffer(name, torch.randn(8))

    def forward(self, weight):
        if self.training:
            with torch.no_grad():
                self.first.copy_(F.normalize(weight.T @ self.second, dim=0))
                self.second.copy_(F.normalize(weight @ self.first, dim=0))
        return weight / (self.second.clone() @ weight @ self.first.clone())


class WithHelper(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)
        self.helper = TwoVectors()

    def forward(self, x):
        return F.linear(x, self.helper(self.weight), self.bias)


def own(**options):
    return parametrize.register_parametrization(nn.Linear(8, 8), "weight", TwoVectors(**options))


SPECTRAL = {
    "parametrization": lambda: parametrizations.spectral_norm(nn.Linear(8, 8)),
    "hook": lambda: nn.utils.spectral_norm(nn.Linear(8, 8)),
    "over weight norm": lambda: parametrizations.spectral_norm(parametrizations.weight_norm(nn.Linear(8, 8))),
    "one vector": OneVector,
    "two vectors": own,
    "in a helper": WithHelper,
    "frozen parameters": lambda: own(as_parameters=True),
}


def spectral_model(kinds=tuple(SPECTRAL)):
    torch.manual_seed(0)
    return nn.Sequential(*(SPECTRAL[kind]() for kind in kinds))


def norms(state, kinds=tuple(SPECTRAL)):
    """The largest singular value of the weight that each layer evaluates with, by SVD. It should be 1."""
    model = spectral_model(kinds).eval()
    model.load_state_dict(state)
    with torch.no_grad():
        return torch.stack(
            [torch.linalg.matrix_norm(layer(torch.eye(8)) - layer.bias, ord=2) for layer in model]
        )


def assert_normalized(state, kinds=tuple(SPECTRAL), tolerance=1e-3):
    torch.testing.assert_close(norms(state, kinds), torch.ones(len(kinds)), atol=tolerance, rtol=0)


def train(model, blocks, steps=12, **options):
    task = Task(model, adamw(lr=0.03))
    return task, fit(task, regression_batches(steps), blocks, ONE, **options)


def test_every_kind_of_spectral_norm_normalizes_the_averaged_weights(tmp_path):
    task, trainer = train(spectral_model(), [Ema(decay=0.9)], val_check_interval=4)
    assert_normalized(task.evaluated[-1])
    name = "0.parametrizations.weight.original"
    shares = 0.9 ** torch.arange(11.0, -1, -1)
    weights = torch.stack([state[name] for state in task.history])
    torch.testing.assert_close(task.evaluated[-1][name], torch.tensordot(shares / shares.sum(), weights, 1))
    assert_same(task.history, train(spectral_model(), [], val_check_interval=4)[0].history)

    trainer.save_checkpoint(tmp_path / "last.ckpt")
    for use in (trainer.test, trainer.predict):
        fresh = Task(spectral_model())
        with warnings.catch_warnings(action="ignore"):
            use(fresh, Batches(ONE), ckpt_path=tmp_path / "last.ckpt")
        assert_same(fresh.evaluated[-1], task.evaluated[-1])
        assert_same(snapshot(fresh.model), task.history[-1])


def test_a_transposed_convolution_is_normalized_along_its_outputs():
    torch.manual_seed(0)
    layer = parametrizations.spectral_norm(nn.ConvTranspose1d(4, 4, 3, padding=1))
    task, _ = train(copy.deepcopy(layer), [Ema(decay=0.9)])
    layer.eval().load_state_dict(task.evaluated[-1])
    matrix = layer.weight.detach().transpose(0, 1).flatten(1)
    assert torch.linalg.matrix_norm(matrix, ord=2) == pytest.approx(1, abs=1e-3)


def test_the_vectors_are_fitted_to_master_weights():
    kinds = ("parametrization", "hook")
    task, _ = train(spectral_model(kinds), [Ema(decay=0.9), Amp(master_weights=True)])
    assert_normalized(task.evaluated[-1], kinds, tolerance=0.02)


def test_vectors_stay_live_if_they_are_excluded_or_their_weight_is():
    kinds = ("parametrization", "hook")
    task, _ = train(spectral_model(kinds), [Ema(decay=0.9, exclude=["*._u", "*._v", "1.weight_orig"])])
    for name in ("0.parametrizations.weight.0._u", "1.weight_u", "1.weight_v"):
        assert_same(task.evaluated[-1][name], task.history[-1][name])


def test_a_unit_vector_that_is_no_singular_vector_stays_live():
    torch.manual_seed(0)
    layer = nn.Linear(8, 8)
    layer.register_buffer("weakest", torch.zeros(8))
    layer.register_forward_pre_hook(
        lambda module, _: setattr(
            module, "weakest", torch.linalg.svd(module.weight.detach()).U[:, -1].clone()
        )
    )
    task, _ = train(layer, [Ema(decay=0.9)])
    assert_same(task.evaluated[-1]["weakest"], task.history[-1]["weakest"])


class Pruning(Task):
    """Prunes by the magnitude of the cached weights, which the latest forward pass has left."""

    def on_train_batch_start(self, batch, index):
        if index % 4 == 0:
            prune.l1_unstructured(self.model[0], "weight", 0.2)
            # Dynamic trivialization: the current value becomes the new base.
            self.model[2].weight = self.model[2].weight.detach()
        self.cached = [*getattr(self, "cached", []), self.model[1].weight.detach().clone()]

    def on_validation_batch_start(self, *_):
        self.seen = [layer.weight.detach().clone() for layer in self.model]

    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.model(batch[0])


def pruned_run(blocks):
    torch.manual_seed(0)
    layers = prune.identity(nn.Linear(8, 8), "weight"), nn.utils.weight_norm(nn.Linear(8, 8))
    task = Pruning(nn.Sequential(*layers, parametrizations.orthogonal(nn.Linear(8, 8))), adamw(lr=0.03))
    fit(task, regression_batches(12), blocks, ONE, val_check_interval=4)
    return task


def assert_pruned_and_orthogonal(task):
    state = task.evaluated[-1]
    assert set(state["0.weight_mask"].unique().tolist()) == {0, 1}
    torch.testing.assert_close(task.seen[0], state["0.weight_orig"] * state["0.weight_mask"])
    torch.testing.assert_close(task.seen[1], state["1.weight_g"] * F.normalize(state["1.weight_v"]))
    torch.testing.assert_close(task.seen[2] @ task.seen[2].T, torch.eye(8), atol=1e-4, rtol=0)


def test_masks_bases_and_cached_weights_follow_the_average_and_never_reach_training():
    task, plain = pruned_run([Ema(decay=0.9)]), pruned_run([])
    assert_pruned_and_orthogonal(task)
    assert not torch.equal(task.seen[1], plain.seen[1])
    assert_same((task.history, task.cached), (plain.history, plain.cached))


class Quantized(Task):
    def validation_step(self, batch, index):
        super().validation_step(batch, index)
        self.model(batch[0])


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("version", [0, 1], ids=["plain", "fused"])
def test_observers_cover_the_averaged_weights_and_keep_them_from_training(version):
    def run(validation):
        torch.manual_seed(0)
        config = quantization.get_default_qat_qconfig("x86", version)
        task = Quantized(nn.Sequential(qat.Linear(8, 8, qconfig=config), config.activation()), adamw(lr=0.03))
        fit(task, regression_batches(12), [Ema(decay=0.9)], validation, val_check_interval=4)
        return task

    task = run(ONE)
    seen, live = task.evaluated[-1], task.history[-1]
    observed = seen["0.weight_fake_quant.activation_post_process.max_val"]
    torch.testing.assert_close(observed, seen["0.weight"].amax(1))
    assert_same([seen["1.scale"], seen["1.zero_point"]], [live["1.scale"], live["1.zero_point"]])
    assert_same(task.history, run(None).history)


CHAINS = {
    "sharding and ema": [Sharding(stage=3), Ema(decay=0.9)],
    "localsgd between averagings": [LocalSgd(k_steps=5)],
    "localsgd at an averaging": [LocalSgd(k_steps=11)],
    "localsgd and ema": [LocalSgd(k_steps=5), Ema(decay=0.9)],
    "a_sync": [ASync(max_staleness=0)],
    "a_sync and ema": [ASync(k_steps=2, max_staleness=0), Ema(decay=0.9)],
}


def on_two_ranks():
    results = {}
    for name, blocks in CHAINS.items():
        task, _ = train(spectral_model(), blocks)
        results[name] = task.evaluated[-1], snapshot(task.model)
    histories = [
        train(spectral_model(), [LocalSgd(k_steps=5)], val_check_interval=every)[0].history
        for every in (3, 12)
    ]
    pruned = pruned_run([LocalSgd(k_steps=5)])
    assert_pruned_and_orthogonal(pruned)
    return results, histories, pruned.history


@pytest.fixture(scope="module")
def ranks():
    return on_ranks(2, on_two_ranks)


@pytest.mark.parametrize("chain", CHAINS)
def test_all_ranks_evaluate_one_normalized_model(ranks, chain):
    (evaluated, final), (other, _) = (result[0][chain] for result in ranks)
    assert_same(evaluated, other)
    # Just after an averaging, a user's vectors are the ranks' mean direction, one update behind the weights.
    tolerance = 1e-2 if chain == "localsgd at an averaging" else 1e-3
    assert_normalized(evaluated, tolerance=tolerance)
    if "ema" not in chain:
        assert_normalized(final, tolerance=tolerance)


def test_validation_does_not_change_what_localsgd_trains(ranks):
    for _, (often, once), _ in ranks:
        assert_same(often, once)


def test_ranks_that_pruned_differently_go_on_with_one_mask(ranks):
    first, second = ([state["0.weight_mask"] for state in result[2]] for result in ranks)
    # They average after the 1st, 6th and 11th update.
    assert not torch.equal(first[9], second[9])
    assert_same([first[10], second[10]], [first[9], first[9]])
