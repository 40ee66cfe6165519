"""Under compile, large tensors take their update through fused kernels, with the eager path's result."""

import pytest
import torch
from torch import nn

from tests.blocks.harness import Task, adamw, assert_same, fit, regression_batches, sgd, snapshot, trainer_for
from tests.processes import on_ranks
from trainer.blocks import Clip, Compile, Ema, Lamb, Lars, Muon, Sharding
from trainer.chain import Site, kernels
from trainer.chain.distributed.group import Ranks

FEWEST = 64
RUNS = []
"""For each run of a graph of the update, the length of its tensors."""


@torch._dynamo.register_backend(name="recording_updates")
def _recording(graph, inputs):
    def run(*args):
        if not any(isinstance(arg, nn.Parameter) for arg in args):
            RUNS.append(max(arg.numel() for arg in args if isinstance(arg, torch.Tensor)))
        return graph(*args)

    return run


@torch._dynamo.register_backend(name="only_for_models")
def _only_for_models(graph, inputs):
    if not any(isinstance(each, nn.Parameter) for each in inputs):
        raise NotImplementedError("no such kernel")
    return graph


@pytest.fixture(autouse=True)
def _small_tensors_count_as_large(monkeypatch):
    monkeypatch.setitem(kernels._FEWEST_VALUES, "cpu", FEWEST)
    RUNS.clear()


class Net(nn.Module):
    """Three tensors of 64, 108 and 96 values, one of them channels-last, and smaller ones."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.last = nn.Linear(8, 8), nn.Linear(12, 8)
        self.conv = nn.Conv2d(2, 6, 3, padding=1).to(memory_format=torch.channels_last)

    def forward(self, x):
        x = self.first(x.to(self.first.weight.dtype)).tanh().view(-1, 2, 2, 2)
        return self.last(self.conv(x).mean(2).flatten(1))


class Scheduled(Task):
    def on_train_batch_start(self, batch, index):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.05 / (1 + index)


# The blocks, the optimizer, and the kernels that run on the three tensors in each step.
CASES = {
    "lamb": ([Lamb(exclude_from_weight_decay="first.weight")], adamw(), 3),
    "lars": ([Lars(coeff=0.1, exclude_from_weight_decay="first.weight")], sgd(), 5),
    "nesterov": ([Lars(coeff=0.1)], sgd(nesterov=True), 6),
    "muon": ([Muon(dtype="fp32")], adamw(), 4),
    "global_norm": ([Clip(max=0.1)], sgd(), 3),
    "value": ([Clip(by="value", max=0.01)], sgd(), 6),
    "ema": ([Ema(decay=0.5)], sgd(), 3),
    "together": ([Lamb(), Clip(by="norm", max=0.1), Ema(decay=0.5)], adamw(), 9),
}


def train(blocks, optimizer, dtype=torch.float32):
    task = Scheduled(Net().to(dtype), optimizer)
    chain = fit(task, regression_batches(4), blocks, [0]).strategy.chain
    metrics = {name: value for name, value in chain.metrics().items() if name != "compiled_calls"}
    return (task.history, task.evaluated, metrics), chain.runtimes.get("compile")


@pytest.mark.parametrize("case", [case for case in CASES if case != "together"])
def test_each_formula_is_compiled_once_for_all_tensors_and_steps_and_gives_the_eager_result(case):
    blocks, optimizer, calls = CASES[case]
    found, runtime = train([Compile(backend="recording_updates"), *blocks], optimizer)
    torch.testing.assert_close(found, train(blocks, optimizer)[0], rtol=1e-5, atol=1e-6)
    lengths = [length for length in RUNS if length < 1000]
    # Muon leaves the output head to AdamW.
    assert (len(lengths), set(lengths)) == (4 * calls, {64, 108} if case == "muon" else {64, 96, 108})
    assert runtime.other_graphs == len(runtime.updates.kernels) <= 2


@pytest.mark.long
@pytest.mark.parametrize(
    ("case", "dtype", "tolerance"),
    [
        *((case, torch.float32, 1e-5) for case in ("together", "lars", "muon", "value")),
        ("together", torch.bfloat16, 0.03),
    ],
)
def test_inductors_kernels_give_the_eager_result(case, dtype, tolerance):
    blocks, optimizer, _ = CASES[case]
    found, runtime = train([Compile(), *blocks], optimizer, dtype)
    expected, _ = train(blocks, optimizer, dtype)
    torch.testing.assert_close(found[:2], expected[:2], rtol=tolerance, atol=tolerance)
    assert runtime.updates.kernels


@pytest.mark.long
def test_inductor_compiles_one_sum_for_all_large_tensors():
    site = Site(nn.Identity(), torch.device("cpu"), Ranks(), {})
    runtime = Compile().start(site)
    for length in (1 << 18, 300_001, 5_000_000):
        assert site.kernels.run(kernels.sum_of_squares, [torch.ones(length)]) == length
    assert runtime.other_graphs == 1
    runtime.close()


def test_a_formula_that_the_backend_fails_on_runs_uncompiled_and_says_so(caplog):
    found, _ = train([Compile(backend="only_for_models"), Lamb()], adamw())
    torch.testing.assert_close(found, train([Lamb()], adamw())[0], rtol=1e-5, atol=1e-6)
    assert caplog.text.count("the update runs uncompiled") == 1 and "no such kernel" in caplog.text


def _add(total, part, factor):
    total.add_(part * factor)


def test_tensors_of_other_layouts_are_matched_by_position_and_only_written_if_the_formula_writes():
    values = torch.arange(12.0).view(3, 4)
    for total in (torch.ones(4, 3).T, torch.ones(3, 8)[:, ::2]):
        for part in (values, values[0].expand(3, 4)):
            expected = total + 2 * part
            kernels.Kernels().run(_add, [total, part], kernels.coefficients(total, 2))
            assert_same(total, expected)


class Saving(Task):
    path = None

    def on_train_batch_end(self, outputs, batch, index):
        if self.path and index == 1:
            self.trainer.save_checkpoint(self.path)


def resumable(backend, save=None, resume=None):
    task = Saving(Net(), adamw())
    task.path = save
    trainer = trainer_for([Compile(backend=backend), *CASES["together"][0]], limit_val_batches=0)
    trainer.strategy.exact_resume = True
    data = torch.utils.data.TensorDataset(*regression_batches(1, size=20)[0])
    trainer.fit(task, torch.utils.data.DataLoader(data, batch_size=4), ckpt_path=resume)
    return snapshot(task), trainer.strategy.chain.runtimes["ema"].averages


@pytest.mark.long
def test_a_resumed_run_has_the_same_bits(tmp_path):
    whole = resumable("inductor", save=tmp_path / "2.ckpt")
    assert_same(resumable("inductor", resume=tmp_path / "2.ckpt"), whole)


def test_a_run_that_began_with_only_its_model_compiled_goes_on_so(tmp_path, monkeypatch):
    with monkeypatch.context() as as_released:
        as_released.setitem(kernels._FEWEST_VALUES, "cpu", 1 << 30)
        as_released.setattr("trainer.blocks.compile.runtime.CompileRuntime.state_dict", lambda _: {})
        whole = resumable("recording_updates", save=tmp_path / "2.ckpt")
    assert_same(resumable("recording_updates", resume=tmp_path / "2.ckpt"), whole)
    assert not RUNS


def sharded_and_not():
    kernels._FEWEST_VALUES["cpu"] = FEWEST
    results = []
    for blocks, optimizer, _ in (CASES["together"], CASES["nesterov"]):
        for others in ([], [Compile(backend="aot_eager"), Sharding(stage=3)]):
            torch.manual_seed(0)
            # The second rank's shard of the middle weight is empty.
            layers = nn.Linear(8, 70), nn.Linear(70, 1), nn.Linear(1, 9), nn.Linear(9, 8)
            task = Task(nn.Sequential(*layers), optimizer)
            runtimes = fit(task, regression_batches(3), [*blocks, *others], [0]).strategy.chain.runtimes
            results.append((task.history, task.evaluated))
        assert runtimes["compile"].other_graphs
    return results


@pytest.mark.long
def test_shards_take_the_norms_of_their_whole_tensors():
    for results in on_ranks(2, sharded_and_not):
        torch.testing.assert_close(results[1::2], results[::2], rtol=1e-5, atol=1e-5)
