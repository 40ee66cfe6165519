import copy
import logging
import pickle

import pytest
import torch
from torch import nn

from tests.blocks.harness import Task, adamw, assert_same, fit, regression_batches, sgd
from trainer import Refused
from trainer.blocks import Amp, Compile, Ema, Recompute
from trainer.chain import resolve

SEEN = {"graphs": [], "runs": 0}


@torch._dynamo.register_backend(name="recording_for_tests")
def _recording(graph, inputs):
    SEEN["graphs"].append(graph)

    def run(*args):
        SEEN["runs"] += 1
        return graph(*args)

    return run


RECORDED = Compile(backend="recording_for_tests")


@pytest.fixture(autouse=True)
def _nothing_seen():
    SEEN.update(graphs=[], runs=0)


def model():
    torch.manual_seed(0)
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout(0.2)) for _ in range(3))
    )


def trained(blocks, task=Task, build=model, batches=None):
    task = task(build(), adamw(eps=1e-3))
    return task, fit(task, batches or regression_batches(3), blocks, [0])


@pytest.mark.parametrize(
    ("others", "runs"),
    [([], 3), ([Ema(), Amp(master_weights=True, keep_fp32="1.0")], 9), ([Recompute()], 18)],
    ids=["alone", "amp and ema", "recompute"],
)
def test_graphs_run_give_the_same_bits_under_the_same_names_and_leave_no_trace(others, runs):
    task, trainer = trained([RECORDED, *others])
    plain, _ = trained(others)
    assert_same((task.history, task.evaluated), (plain.history, plain.evaluated))
    assert SEEN["runs"] >= runs
    assert trainer.strategy.chain.runtimes["compile"].graphs == len(SEEN["graphs"]) > 0
    assert trainer.strategy.chain.metrics()["compiled_calls"] > 0
    assert not any("forward" in vars(module) for module in task.modules())


def test_inductor_trains_as_eager_does():
    def small():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(8, 8), nn.Dropout(0.2))

    task, trainer = trained([Compile()], build=small)
    torch.testing.assert_close(task.history, trained([], build=small)[0].history, rtol=0, atol=1e-5)
    assert trainer.strategy.chain.metrics() == {"compiled_calls": 1}


class CallingParts(Task):
    def training_step(self, batch, index):
        self.twin = [pickle.loads(pickle.dumps(copy.deepcopy(self.model)))]
        return self.model[0](batch[0]).sum()


def test_a_task_may_call_parts_of_the_model_and_copy_it():
    task, _ = trained([RECORDED], CallingParts)
    assert SEEN["runs"] == 3
    assert task.twin[0](torch.ones(2, 8)).shape == (2, 8)
    assert SEEN["runs"] == 3


def test_each_shape_has_its_own_graph_unless_dynamic(caplog):
    batches = [regression_batches(1, size)[0] for size in range(2, 10)]
    with caplog.at_level(logging.WARNING, "trainer"):
        trained([RECORDED], build=lambda: nn.Linear(8, 8), batches=batches)
    assert len(SEEN["graphs"]) == 8
    assert "set Compile(dynamic=True)" in caplog.text
    trained([RECORDED.model_copy(update={"dynamic": True})], build=lambda: nn.Linear(8, 8), batches=batches)
    assert len(SEEN["graphs"]) <= 10


@torch._dynamo.register_backend(name="failing_for_tests")
def _failing(graph, inputs):
    raise NotImplementedError("no such kernel")


class CallingNothing(Task):
    def training_step(self, batch, index):
        return self.model[0][0].weight.sum()


@pytest.mark.parametrize(
    ("settings", "task", "message"),
    [
        ({"backend": "inducter"}, Task, "unknown backend. Did you mean inductor"),
        ({"mode": "max_autotune"}, Task, "unknown mode. Did you mean max-autotune"),
        ({"backend": "eager", "mode": "default"}, Task, "only the inductor backend has modes"),
        ({"backend": "failing_for_tests"}, Task, "no such kernel"),
        ({"backend": "eager"}, CallingNothing, "would have no effect"),
        ({}, Task, r"needs a C\+\+ compiler"),
    ],
)
def test_what_cannot_be_compiled_is_refused_before_any_weight_moves(settings, task, message):
    task = task(model())
    machine = torch._inductor.config.patch({} if settings else {"cpp.cxx": ("/no/such/c++",)})
    with machine, pytest.raises(Refused, match=message):
        fit(task, regression_batches(1), [Compile(**settings)])
    assert_same(list(task.parameters()), list(model().parameters()))


@pytest.mark.parametrize("settings", [{"budget": 0.5}, {"offload": "disk"}])
def test_the_planner_is_refused(settings):
    assert "dispatch mode" in resolve([Compile(), Recompute(**settings)]).problems[0]


class Attending(nn.Module):
    """One causal attention, and one with a mask, a scale and grouped queries."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.qkv = nn.Linear(8, 24)

    def forward(self, x):
        attend = nn.functional.scaled_dot_product_attention
        query, key, value = self.qkv(x).view(2, -1, 3, 2, 4).permute(2, 0, 3, 1, 4)
        mask = x.new_ones(query.shape[2], query.shape[2], dtype=torch.bool).triu()
        mixed = attend(query, key, value, is_causal=True)
        mixed = mixed + attend(query, key[:, :1], value[:, :1], mask, scale=0.3, enable_gqa=True)
        return mixed.transpose(1, 2).reshape(-1, 8)


@pytest.mark.long
def test_short_attention_in_bf16_goes_backward_in_fp32_on_a_cpu(monkeypatch):
    def gradients(blocks):
        task = Task(Attending(), sgd(lr=1.0))
        fit(task, regression_batches(1, size=12), blocks)
        return (task.model.qkv.weight - Attending().qkv.weight).detach()

    monkeypatch.setattr("trainer.blocks.compile.torch_internals.has_amx", lambda: False)
    expected = gradients([])
    with torch.profiler.profile() as profile:
        found = gradients([Compile(), Amp(dtype="bf16")])
    assert (found - expected).norm() < 0.02 * expected.norm()
    assert sum(event.name == "chain_trainer::attention_backward" for event in profile.events()) >= 2
