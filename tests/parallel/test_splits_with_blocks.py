"""Each pair of splits beside the other blocks, and one run that moves from layout to layout."""

from functools import partial

import pytest
import torch

from tests.parallel.harness import assert_matches, train, unsplit
from tests.parallel.layouts import SaveOnce, train_and_resume
from tests.parallel.pipeline.running import Cases, assert_as_unsplit, fit
from tests.parallel.pipeline.test_families import TEXTS, built_in_task
from tests.processes import on_ranks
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
    Pipeline,
    Recompute,
    Sharding,
    TensorParallel,
)

pytestmark = pytest.mark.long

TENSOR, SEQUENCE, PIPELINE = TensorParallel(), TensorParallel(sequence=True), Pipeline(micro_batches=2)
PAIRS = {
    "tensor_parallel+pipeline": [SEQUENCE, PIPELINE],
    "tensor_parallel+sharding": [SEQUENCE, Sharding()],
    "pipeline+sharding": [PIPELINE, Sharding()],
}
CLIP, EMA, MERGE = Clip(max=0.05), Ema(decay=0.5), GradientMerge(k_steps=2)
# The model, the rule, the other blocks, and how far the results may be from those of one process.
MIXES = {
    "lora": ("llama", "lars", (Lora(rank=2), Recompute(), CLIP, EMA, MERGE), 1e-5),
    "compile": ("gpt", "sgd", (Compile(backend="aot_eager"), Recompute(), CLIP), 1e-5),
    "bf16": ("gpt", "sgd", (Amp(dtype="bf16", master_weights=True), Recompute(), CLIP, EMA, MERGE), 5e-3),
    "fp16": ("gpt", "sgd", (Amp(dtype="fp16", init_loss_scaling=64), CLIP), 1e-3),
}
PACKED = partial(built_in_task, "llama")


def mixes(blocks, folder):
    runs = {name: train(model, [*blocks, *more], rule, 3) for name, (model, rule, more, _) in MIXES.items()}
    everything = [*blocks, Lora(rank=2, dropout=0.2), *MIXES["bf16"][2]]
    train_and_resume("gpt", everything, "lamb", folder / "saved.ckpt", dropout=0.2, steps=3)
    return runs, fit(PACKED, [*blocks, Recompute()], TEXTS, predict=True)


@pytest.mark.parametrize("pair", PAIRS)
def test_a_pair_with_other_blocks_equals_one_process_and_resumes_bit_for_bit(pair, tmp_path):
    runs, packed = zip(*on_ranks(4, mixes, PAIRS[pair], tmp_path), strict=True)
    for name, (model, rule, more, tolerance) in MIXES.items():
        whole = unsplit(model, rule, more, steps=3)
        for run in (of_rank[name] for of_rank in runs):
            if name == "compile":
                assert run["metrics"]["compiled_calls"] > 0
                run["metrics"]["compiled_calls"] = whole["metrics"]["compiled_calls"]
            assert_matches(run, whole, tolerance)
    assert_as_unsplit(packed, fit(PACKED, [], TEXTS, predict=True))


# It sends every value, so its result does not depend on how the tensors are divided.
DENSE_DGC = Dgc(sparsity=0.0, min_numel=1000)
EXCHANGES = {
    "dgc": (DENSE_DGC, 1e-5),
    "localsgd": (LocalSgd(k_steps=3, begin_step=0), 1e-5),
    "fp16_allreduce": (Fp16Allreduce(), 1e-3),
}


def exchanging(split, name):
    return train("gpt", [*split, EXCHANGES[name][0]], steps=3)


SPLIT_REPLICAS = Cases(8, partial(exchanging, [TENSOR, PIPELINE]), EXCHANGES)
WHOLE_REPLICAS = Cases(2, partial(exchanging, []), EXCHANGES)


@pytest.mark.parametrize("name", EXCHANGES)
def test_replicas_that_are_split_both_ways_synchronize_as_whole_ones_do(name):
    for run in SPLIT_REPLICAS[name]:
        assert_matches(run, WHOLE_REPLICAS[name][0], EXCHANGES[name][1])


THREE_REPLICAS = [
    [TENSOR],
    [TENSOR, Sharding()],
    [TENSOR, LocalSgd(k_steps=2)],
    [PIPELINE],
    [PIPELINE, Sharding(stage=1)],
    [PIPELINE, DENSE_DGC],
    [PIPELINE, LocalSgd(k_steps=2)],
]


def three_replicas():
    """The stages have two layers and one, and the shards of the vocabulary differ in size."""
    return [train("gpt", blocks, steps=2, layers=3)["weights"] for blocks in THREE_REPLICAS]


def test_copies_of_a_weight_keep_the_same_bits_when_the_order_of_a_sum_matters():
    first, *others = on_ranks(6, three_replicas)
    for other in others:
        torch.testing.assert_close(other, first, rtol=0, atol=0)


LAYOUTS = [
    [TENSOR, PIPELINE],
    [TensorParallel(degree=4, sequence=True)],
    [Pipeline(schedule="interleaved", micro_batches=2), Sharding(degree=2)],
    [TENSOR, Sharding(degree=2)],
    [Pipeline(stages=4, micro_batches=2)],
    [],
    [TENSOR, PIPELINE],
]
MOVED = {
    "lars": ("gpt", "lars", (CLIP, EMA)),
    "lora": ("llama", "lamb", (Lora(rank=2), EMA)),
    "dgc": ("gpt", "sgd", (DENSE_DGC,)),
    # On another layout, all replicas would continue from the momentum of the first.
    "localsgd": ("gpt", "sgd without momentum", (LocalSgd(k_steps=1, begin_step=0),)),
}


def one_more_step(name, layout, folder, step):
    model, rule, blocks = MOVED[name]
    saving = SaveOnce(folder / f"{step}.ckpt", step)
    before = folder / f"{step - 1}.ckpt" if step > 1 else None
    return train(model, [*layout, *blocks], rule, step, before, [saving], layers=4)


def through_all_layouts(name, folder):
    for step, layout in enumerate(LAYOUTS, 2):
        one_more_step(name, layout, folder, step)


@pytest.mark.parametrize("name", MOVED)
def test_a_run_that_changes_its_layout_at_every_step_ends_as_one_process_does(name, tmp_path):
    one_more_step(name, [], tmp_path, 1)
    on_ranks(4, through_all_layouts, name, tmp_path)
    steps = len(LAYOUTS) + 2
    moved, whole = one_more_step(name, [], tmp_path, steps), unsplit(*MOVED[name], steps=steps, layers=4)
    for key in ("weights", "val_loss"):
        torch.testing.assert_close(moved[key], whole[key], rtol=0, atol=1e-5)
