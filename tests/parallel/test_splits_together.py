"""Tensor parallelism, pipelines and sharding, alone and together, against one process on the same batches."""

import pytest

from tests.parallel.harness import RULES, assert_matches, share_of_layers, train, unsplit
from tests.parallel.layouts import train_and_resume
from tests.parallel.models import MODELS
from tests.processes import on_ranks
from trainer.blocks import Clip, Pipeline, Sharding, TensorParallel

pytestmark = pytest.mark.long

# It acts on every step, so a norm that was not global would change the weights.
CLIP = Clip(max=0.2)
TENSOR, PIPELINE, SHARDING = TensorParallel(), Pipeline(), Sharding(degree=2)
LAYOUTS = {
    "tensor_parallel": [TENSOR],
    "pipeline": [PIPELINE],
    "sharding": [SHARDING],
    "tensor_parallel+pipeline": [TENSOR, PIPELINE],
    "tensor_parallel+sharding": [TENSOR, Sharding()],
    "pipeline+sharding": [PIPELINE, Sharding()],
}


def train_all(blocks, cases):
    return [train(model, [*blocks, CLIP], rule) for model, rule in cases]


def assert_all_match(by_rank, cases, most_held):
    for runs in by_rank:
        for run, (model, rule) in zip(runs, cases, strict=True):
            whole = unsplit(model, rule, (CLIP,))
            assert whole["metrics"]["grad_norm"] > CLIP.max
            assert_matches(run, whole)
            assert share_of_layers(run, whole) <= most_held, (model, rule)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_split_and_each_pair_on_four_ranks(layout):
    blocks, cases = LAYOUTS[layout], [(model, rule) for model in MODELS for rule in RULES]
    assert_all_match(on_ranks(4, train_all, blocks, cases), cases, 0.6 ** len(blocks))


def all_three(cases, folder):
    blocks = [TensorParallel(sequence=True), PIPELINE, Sharding()]
    train_and_resume("gpt", blocks, "adam", folder / "saved.ckpt", dropout=0.2)
    return train_all(blocks, cases)


def test_all_three_on_eight_ranks(tmp_path):
    cases = list(zip(MODELS, RULES, strict=True))
    assert_all_match(on_ranks(8, all_three, cases, tmp_path), cases, 0.6**3)


def test_tensor_parallelism_with_hybrid_sharding_on_eight_ranks():
    cases = [("gpt", "lars")]
    assert_all_match(on_ranks(8, train_all, [TENSOR, SHARDING], cases), cases, 0.6**2)
