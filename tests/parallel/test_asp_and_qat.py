"""asp and qat under each way of splitting a model, and on replicas that train apart."""

import pytest
import torch

from tests.blocks.test_asp import most_kept
from tests.parallel.harness import assert_matches, train
from tests.parallel.layouts import train_and_resume
from tests.processes import on_ranks
from trainer import Refused
from trainer.blocks import Asp, Ema, LocalSgd, Lora, Pipeline, Qat, Recompute, Sharding, TensorParallel

pytest.importorskip("torchao")
pytest.importorskip("peft")
pytestmark = pytest.mark.long

ASP, QAT = Asp(begin_step=1), Qat(weight_bits=4, activation_bits=None)
CASES = {
    "asp_shards": ("gpt2", [ASP, Ema()], [Sharding()]),
    "asp_tensor": ("gpt", [Asp(begin_step=3)], [TensorParallel(), Recompute()]),
    "both_pipeline": ("gpt", [ASP, QAT], [Pipeline()]),
    "lora_shards": ("llama", [ASP, QAT, Lora(rank=2), Ema()], [Sharding()]),
    "lora_tensor": ("llama", [ASP, QAT, Lora(rank=2)], [TensorParallel()]),
    "inputs_tensor": ("gpt", [Qat(group_size=8)], [TensorParallel()]),
}


def run_all(folder):
    results = {
        name: train_and_resume(model, [*blocks, *split], "sgd", folder / name)
        for name, (model, blocks, split) in CASES.items()
    }
    with pytest.raises(Refused, match="cuts a group in two"):
        train("gpt", [Qat(group_size=32), TensorParallel()])
    return results, train_and_resume(
        "gpt", [Asp(begin_step=2), LocalSgd(k_steps=3)], "adam", folder / "apart"
    )


def test_a_split_run_equals_the_whole_one_and_resumes(tmp_path):
    results, apart = on_ranks(2, run_all, tmp_path)[0]
    for name, (model, blocks, _) in CASES.items():
        # An input that lies between two integers may be rounded the other way.
        tolerance = 2e-4 if name == "inputs_tensor" else 1e-5
        assert_matches(results[name], whole := train(model, blocks), tolerance)
        assert not [notice for notice in results[name]["said"] if "all-gathered" in notice], name
        if name == "asp_shards":
            elsewhere = train(model, blocks, ckpt_path=tmp_path / name)
            torch.testing.assert_close(elsewhere["weights"], whole["weights"])
    assert most_kept(apart["weights"]["model.blocks.0.mlp.0.weight"]) == 2
