"""Tensor parallelism in a Trainer: with the other blocks, across replicas, and resumed."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.utilities import grad_norm
from torch.utils.data import DataLoader

from tests.engine.kit import make_trainer
from tests.parallel.harness import BATCH, assert_matches, assert_weights_match, train, unsplit
from tests.parallel.layouts import train_and_resume
from tests.parallel.models import OwnTask, rows
from tests.processes import on_ranks
from trainer import ChainStrategy, Refused
from trainer.blocks import (
    Amp,
    Clip,
    Compile,
    Dgc,
    Ema,
    Fp16Allreduce,
    GradientMerge,
    LocalSgd,
    Lora,
    Recompute,
    Sharding,
    TensorParallel,
)
from trainer.chain import Context, resolve

AUTO, SEQUENCE = TensorParallel(), TensorParallel(sequence=True)
EXACT = (Recompute(), Clip(max=0.2), Ema(decay=0.5), GradientMerge(k_steps=2))


def differently_seeded():
    """Without exact resume or a seed, each process starts from weights and random numbers of its own."""
    torch.manual_seed(dist.get_rank())
    task = OwnTask(dropout=0.3)
    task.configure_optimizers = lambda: torch.optim.SGD(task.parameters(), 0.05)
    loader = DataLoader(rows(2 * BATCH), BATCH, shuffle=True)
    make_trainer(ChainStrategy([AUTO]), max_steps=3).fit(task, loader)
    return task.state_dict()


class Noisy(OwnTask):
    """As with a kernel that rounds differently on each rank."""

    def on_after_backward(self):
        self.embed.weight.grad += 1e-3 * dist.get_rank()


class Writing(OwnTask):
    """Its hooks do what plain DTensors drop or fail at."""

    def on_before_optimizer_step(self, optimizer):
        norm = grad_norm(self, 2)["grad_2.0_norm_total"]
        self.layers[1].wq.weight.grad = self.layers[1].wq.weight.grad / norm

    def on_train_batch_end(self, *_):
        layer = self.layers[0]
        layer.wo.weight.data = layer.wo.weight.data.clamp(-0.1, 0.1)
        layer.wq.weight.data[20] = 0


def on_two(folder):
    train_and_resume("gpt", [SEQUENCE, *EXACT], "adam", folder / "saved.ckpt", dropout=0.2, steps=3)
    found = {"chain": train("gpt", [AUTO, *EXACT], "lars", steps=3), "seeded": differently_seeded()}
    found["writing"] = train(Writing, [AUTO], steps=2)
    with mock.patch("trainer.blocks.tensor_parallel.runtime._is_deterministic", return_value=False):
        found["noisy"] = train(Noisy, [AUTO], steps=2)["weights"]
    return found


def test_a_chain_equals_one_process_resumes_with_dropout_and_keeps_the_ranks_equal(tmp_path):
    first, second = on_ranks(2, on_two, tmp_path)
    assert_matches(first["chain"], unsplit("gpt", "lars", EXACT, steps=3))
    assert_matches(first["writing"], unsplit(Writing, steps=2))
    for name in ("seeded", "noisy"):
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)


PARTS = Recompute(checkpoints=["mlp", "attention.out"])


def with_parts_recomputed():
    with pytest.raises(Refused, match="Checkpoint whole layers"):
        train("gpt", [SEQUENCE, PARTS], steps=1)
    return train("gpt", [AUTO, PARTS], steps=2)


def test_recomputed_parts_of_a_layer_give_the_whole_result_or_are_refused():
    assert_matches(on_ranks(2, with_parts_recomputed)[0], unsplit("gpt", steps=2))


# With each case, how far the weights may be from those of one process.
WITH_BLOCKS = {
    "bf16": ("llama", (Amp(dtype="bf16"), Recompute()), 5e-3),
    "fp16": ("gpt", (Amp(dtype="fp16"),), 1e-3),
    "master weights": ("gpt", (Amp(dtype="bf16", master_weights=True),), 1e-2),
    "lora": ("llama", (Lora(rank=4), Recompute(), Ema(decay=0.5)), 1e-5),
    "lora on Conv1D": ("gpt2", (Lora(rank=4),), 1e-5),
    "qlora": ("gpt", (Lora(rank=4, quantize="nf4"),), 1e-5),
    "compile": ("gpt", (Compile(backend="aot_eager"), Recompute()), 1e-5),
}


def with_blocks(folder):
    train_and_resume("llama", [AUTO, Lora(dropout=0.2)], "lamb", folder / "saved.ckpt", dropout=0.2)
    return {name: train(model, [SEQUENCE, *blocks]) for name, (model, blocks, _) in WITH_BLOCKS.items()}


@pytest.mark.long
def test_other_blocks_act_on_the_split_model_as_on_the_whole_one(tmp_path):
    runs = on_ranks(2, with_blocks, tmp_path)[0]
    for name, (model, blocks, tolerance) in WITH_BLOCKS.items():
        whole = unsplit(model, "sgd", blocks)
        assert_weights_match(runs[name], whole, tolerance)
        assert not any("needs its weights whole" in line for line in runs[name]["said"]), name
    assert runs["compile"]["metrics"]["compiled_calls"] > 0


DENSE_DGC, LOCAL_SGD = Dgc(sparsity=0.0, min_numel=1000), LocalSgd(k_steps=3, begin_step=0)
ACROSS_REPLICAS = {"dgc": DENSE_DGC, "localsgd": LOCAL_SGD, "fp16_allreduce": Fp16Allreduce()}


def across_replicas(split, folder=None):
    runs = {name: train("own", [*split, block]) for name, block in ACROSS_REPLICAS.items()}
    if split:
        sparse = [*split, Dgc(sparsity=0.9, min_numel=1000)]
        runs["sparse"] = train_and_resume("own", sparse, "sgd", folder / "dgc.ckpt", dropout=0.2)
        train_and_resume("own", [*split, LOCAL_SGD], "adam", folder / "localsgd.ckpt")
        runs["degree 4"] = train("gpt", [TensorParallel(degree=4, sequence=True)])
        for stage in (1, 2):
            runs[stage] = train("gpt", [*split, Sharding(stage=stage), *EXACT], "lars", steps=3)
    return runs


@pytest.mark.long
def test_split_replicas_synchronize_as_whole_ones_do(tmp_path):
    runs, whole = on_ranks(4, across_replicas, [AUTO], tmp_path)[0], on_ranks(2, across_replicas, [])[0]
    for name, tolerance in zip(ACROSS_REPLICAS, (1e-5, 1e-5, 1e-3), strict=True):
        torch.testing.assert_close(runs[name]["weights"], whole[name]["weights"], rtol=0, atol=tolerance)
    assert runs["sparse"]["sent_by_step"][1] < runs["dgc"]["sent_by_step"][1]
    assert_matches(runs["degree 4"], unsplit("gpt"))
    for stage in (1, 2):
        assert_matches(runs[stage], unsplit("gpt", "lars", EXACT, steps=3))


def test_a_budget_for_single_operations_is_refused():
    (problem,) = resolve([AUTO, Recompute(budget=0.5)], Context(world_size=2)).problems
    assert "checkpoints of whole layers work" in problem
