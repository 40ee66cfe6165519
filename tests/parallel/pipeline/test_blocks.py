"""pipeline beside other blocks, against those blocks without it, and across a resume."""

import shutil
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.engine.kit import rank
from tests.parallel.harness import assert_matches, share_of_layers, train, unsplit
from tests.parallel.layouts import train_and_resume
from tests.parallel.pipeline.running import Cases
from trainer.blocks import (
    Amp,
    Clip,
    Compile,
    Dgc,
    Ema,
    Fp16Allreduce,
    GradientMerge,
    LocalSgd,
    Pipeline,
    Recompute,
)
from trainer.blocks.lora import Lora

CLIP, EMA, MERGE = Clip(max=0.05), Ema(decay=0.5), GradientMerge(k_steps=2)
INTERLEAVED = Pipeline(schedule="interleaved")
# The model, the rule, the other blocks, and how far the results may differ.
ONE_REPLICA = {
    "recompute, clip, ema, gradient_merge, lars": ("gpt", "lars", (Recompute(), CLIP, EMA, MERGE), 1e-5),
    "lamb": ("gpt", "lamb", (), 1e-5),
    "lora": ("llama", "sgd", (Lora(rank=2), Recompute(), CLIP), 1e-5),
    "compile": ("gpt", "sgd", (Compile(backend="aot_eager"), Recompute()), 1e-5),
    "bf16": ("gpt", "sgd", (Amp(dtype="bf16"),), 5e-3),
    "master weights": ("gpt", "sgd", (Amp(dtype="bf16", master_weights=True), EMA, MERGE), 5e-3),
    "fp16": ("gpt", "sgd", (Amp(dtype="fp16", init_loss_scaling=64), CLIP), 1e-3),
}
TWO_REPLICAS = {
    "dgc": ("sgd", (Dgc(min_numel=64, sparsity=0.5, rampup_begin_step=1), CLIP), 1e-4),
    "fp16_allreduce": ("sgd", (Fp16Allreduce(), MERGE), 1e-4),
    "localsgd": ("sgd", (LocalSgd(k_steps=3), EMA), 1e-5),
}
RESUMED = {
    "resume": ("lamb", [Pipeline(), Recompute(), EMA, CLIP]),
    "resume, interleaved": ("adam", [INTERLEAVED, Amp(dtype="bf16", master_weights=True), Lora(rank=2)]),
}


def resumed(blocks, rule, **settings):
    folder = [tempfile.mkdtemp() if rank() == 0 else None]
    dist.broadcast_object_list(folder)
    result = train_and_resume("gpt", blocks, rule, Path(folder[0], "saved"), **settings)
    dist.barrier()
    if rank() == 0:
        shutil.rmtree(folder[0])
    return result


def run_on_two(name):
    if name in RESUMED:
        rule, blocks = RESUMED[name]
        return resumed(blocks, rule, layers=4, dropout=0.2)
    if name in TWO_REPLICAS:
        return train("gpt", TWO_REPLICAS[name][1], TWO_REPLICAS[name][0])
    model, rule, blocks, _ = ONE_REPLICA[name]
    return train(model, [Pipeline(micro_batches=2), *blocks], rule)


def run_on_four(name):
    return resumed([Pipeline(micro_batches=2), *TWO_REPLICAS[name][1]], TWO_REPLICAS[name][0])


QUICK = ["recompute, clip, ema, gradient_merge, lars", "resume"]
ON_TWO = Cases(2, run_on_two, ONE_REPLICA | RESUMED | TWO_REPLICAS, QUICK)
ON_FOUR = Cases(4, run_on_four, TWO_REPLICAS)


@pytest.mark.parametrize("name", ON_TWO.parameters(ONE_REPLICA))
def test_two_stages_match_one_process_and_each_holds_half_of_the_layers(name):
    model, rule, blocks, tolerance = ONE_REPLICA[name]
    whole = unsplit(model, rule, blocks)
    for split in ON_TWO[name]:
        if "compiled_calls" in split["metrics"]:
            assert split["metrics"]["compiled_calls"] > 0
            split["metrics"]["compiled_calls"] = whole["metrics"]["compiled_calls"]
        assert_matches(split, whole, tolerance)
        assert share_of_layers(split, whole) == 0.5


@pytest.mark.parametrize("name", ON_TWO.parameters(RESUMED))
def test_a_run_with_dropout_resumes_bit_for_bit_and_the_stages_agree(name):
    first, second = ON_TWO[name]
    torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)


@pytest.mark.parametrize("name", ON_FOUR.parameters(TWO_REPLICAS))
def test_an_exchange_between_two_pipelines_matches_that_between_two_whole_models_and_resumes(name):
    for number, split in enumerate(ON_FOUR[name]):
        whole = ON_TWO[name][number // 2]
        if name == "dgc":
            # Each rank reports the residuals that it holds.
            assert 0 < split["metrics"]["residual_norm"] < whole["metrics"]["residual_norm"]
            split["metrics"]["residual_norm"] = whole["metrics"]["residual_norm"]
        assert_matches(split, whole, TWO_REPLICAS[name][2])
