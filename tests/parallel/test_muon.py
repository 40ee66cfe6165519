"""muon under each way of dividing the work: the unsplit result, each matrix once, and an exact resume."""

from unittest import mock

import pytest
import torch

from tests.blocks.harness import Scripted, adamw, assert_same, fit, random_tensors
from tests.parallel.harness import STEPS, train
from tests.parallel.layouts import train_and_resume
from tests.processes import on_ranks
from trainer.blocks import LocalSgd, Muon, Pipeline, Sharding, TensorParallel
from trainer.blocks.muon import newton_schulz, team

MUON = Muon(dtype="fp32")
LAYOUTS = {
    "ddp": (2, []),
    "stage_1": (2, [Sharding(stage=1)]),
    "stage_3": (2, [Sharding(offload=True)]),
    "tensor": (2, [TensorParallel()]),
    "pipeline": (2, [Pipeline()]),
    "replicas_by_states": (4, [Sharding(stage=1, degree=2)]),
    "replicas_by_shards": (4, [Sharding(stage=2, degree=2)]),
    "replicas_by_tensor": (4, [TensorParallel()]),
    "tensor_by_shards": (4, [TensorParallel(), Sharding()]),
    "tensor_by_states": (4, [TensorParallel(), Sharding(stage=1)]),
    "pipeline_by_shards": (4, [Pipeline(), Sharding()]),
}


def counted(function, *args):
    """Returns the function's result, and how many matrices this rank has orthogonalized."""
    with mock.patch.object(newton_schulz, "newton_schulz", wraps=newton_schulz.newton_schulz) as spy:
        return function(*args), sum(len(call.args[0]) for call in spy.call_args_list)


def run_layouts(size, folder):
    return {
        name: counted(train_and_resume, "gpt", [MUON, *blocks], "adam", folder / name)
        for name, (ranks, blocks) in LAYOUTS.items()
        if ranks == size
    }


@pytest.mark.long
@pytest.mark.parametrize("size", [2, 4])
def test_any_layout_gives_the_unsplit_weights_and_shares_the_work(size, tmp_path):
    whole, matrices = counted(train, "gpt", [MUON], "adam")
    assert matrices == 8 * STEPS
    results = on_ranks(size, run_layouts, size, tmp_path)
    for name, (split, _) in results[0].items():
        for key, weight in whole["weights"].items():
            if weight.ndim == 2:
                torch.testing.assert_close(
                    split["weights"][key], weight, atol=2e-5, rtol=0, msg=f"{name} {key}"
                )
        counts = [of_rank[name][1] for of_rank in results]
        # The resumed run makes three steps more.
        assert sum(counts) == 8 * (STEPS + 3) and min(counts) > 0, (name, counts)
    torch.testing.assert_close(
        train("gpt", [MUON], "adam", ckpt_path=tmp_path / name)["val_loss"], whole["val_loss"]
    )


SHAPES = {"a": (5, 7), "b": (5, 7), "c": (9, 2, 2, 2), "d": (2, 3, 4), "e": (2, 6), "vector": (3,)}


def scripted(blocks):
    task = Scripted(random_tensors(SHAPES, 0), adamw())
    with mock.patch.object(team, "_ROUND_VALUES", 40):
        _, count = counted(fit, task, [random_tensors(SHAPES, seed) for seed in (1, 2)], [Muon(), *blocks])
    return task.history[-1], count


def scripted_layouts():
    return [scripted(blocks) for blocks in ([], [Sharding()], [LocalSgd(begin_step=0)])]


def test_equal_gradients_give_equal_bits_with_uneven_shards_and_several_rounds():
    want, count = scripted([])
    for by_rank, copies in zip(zip(*on_ranks(2, scripted_layouts), strict=True), (1, 1, 2), strict=True):
        for got, _ in by_rank:
            assert_same(got, want)
        assert sum(own for _, own in by_rank) == copies * count
