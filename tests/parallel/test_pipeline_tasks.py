"""Users' own tasks under pipeline on two real processes, against the same task in one process."""

from functools import cache, partial

import pytest
import torch

from tests.parallel import pipeline_tasks as tasks
from tests.parallel.pipeline_tasks import batches, fit
from tests.processes import on_ranks
from trainer.blocks import GradientMerge, Pipeline

GPIPE, INTERLEAVED = Pipeline(schedule="gpipe", micro_batches=3), Pipeline(schedule="interleaved")
MERGE = GradientMerge(k_steps=2)


def uneven():
    repeats = iter([3, 3, 1, 1, 1, 1, 1, 1])
    return tasks.Plain(lambda: tasks.Layer(next(repeats)), count=8)


EXACT = {
    "shapes vary, 1f1b": (tasks.Plain, Pipeline()),
    "shapes vary, gpipe": (tasks.Plain, GPIPE),
    "shapes vary, interleaved": (tasks.Plain, INTERLEAVED),
    "weight of tokens": (tasks.Weighted, Pipeline()),
    "weight of tokens, accumulated": (tasks.Weighted, GPIPE, MERGE),
    "mean over tokens without a weight": (tasks.TokenMean, Pipeline()),
    "mean over tokens, accumulated": (tasks.TokenMean, INTERLEAVED, MERGE),
    "sum over rows": (tasks.Summed, Pipeline()),
    "residual in the loop": (tasks.ResidualInLoop, INTERLEAVED),
    "skip from the embedding": (tasks.SkipFromEmbedding, Pipeline()),
    "skips within pairs": (tasks.SkipsInPairs, Pipeline()),
    "weight tied across stages": (tasks.TiedLayers, Pipeline()),
    "frozen first stage": (tasks.FrozenStart, Pipeline()),
    "layers change the shape": (tasks.ChangingShapes, INTERLEAVED),
    "layers return auxiliary losses": (tasks.ReturnedAuxiliaryLoss, INTERLEAVED),
    "logs, metrics, attributes and a skipped batch": (tasks.Bookkeeping, Pipeline()),
    "step that cannot run ahead": (tasks.LateAttribute, Pipeline()),
    "batch norm over whole batches": (tasks.Normalized, Pipeline(micro_batches=1, schedule="interleaved")),
    "layers of unequal cost": (uneven, Pipeline()),
}
REFUSED = {
    "skip": (tasks.Skip, Pipeline(), "before layers.2: a skip connection takes the output of layers.0"),
    "two calls": (tasks.TwoCalls, Pipeline(), "calls layers.0 more than once"),
    "auxiliary loss": (tasks.KeptAuxiliaryLoss, Pipeline(), "layers.0 computes and does not return"),
    "penalty on weights": (tasks.WeightPenalty, Pipeline(), "uses layers.0.linear.weight outside"),
    "rows are compared": (tasks.Contrastive, GPIPE, "set Pipeline(micro_batches=1)"),
    "too few layers": (partial(tasks.Plain, count=3), INTERLEAVED, "needs at least 4 layers"),
    "unknown layers": (tasks.Plain, Pipeline(layers="blocks.*"), "'blocks.*' matches no module"),
}


def run(name, split=True):
    make_task, pipeline, *others = EXACT[name]
    return fit(
        make_task, [pipeline, *others] if split else others, batches(), predict=make_task is tasks.Plain
    )


def run_all():
    results = {name: run(name) for name in EXACT}
    results |= {name: fit(make_task, [block], batches()) for name, (make_task, block, _) in REFUSED.items()}
    results["batch norm"] = fit(tasks.Normalized, [Pipeline()], batches())
    results["ragged batch"] = fit(tasks.Plain, [Pipeline()], [(torch.zeros(4, 3).long(), torch.zeros(3))])
    return results


@cache
def results():
    return on_ranks(2, run_all)


@pytest.mark.parametrize("name", EXACT)
def test_every_stage_ends_with_the_weights_logs_and_predictions_of_the_unsplit_run(name):
    whole = run(name, split=False)["result"]
    for of_rank in results():
        torch.testing.assert_close(of_rank[name].get("result", of_rank[name]), whole, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", REFUSED)
def test_a_model_that_cannot_be_cut_is_refused_by_name_before_any_update(name):
    for of_rank in results():
        assert REFUSED[name][2] in of_rank[name]["refusal"]
        assert of_rank[name]["steps"] == 0


def test_a_batch_whose_tensors_have_other_numbers_of_rows_is_refused():
    assert "batch[0] has 4 rows and batch[1] has 3" in results()[0]["ragged batch"]["refusal"]


def test_stages_are_balanced_by_what_the_layers_compute():
    assert (
        "layers.0 ... layers.1 | layers.2 ... layers.7" in results()[0]["layers of unequal cost"]["chain"][0]
    )


def test_a_step_that_cannot_run_ahead_is_balanced_by_its_weights_and_says_so():
    assert any(
        "balances the stages by their weights" in s
        for s in results()[0]["step that cannot run ahead"]["said"]
    )


def test_batch_norm_over_micro_batches_is_announced_and_its_statistics_are_shared():
    first, second = (of_rank["batch norm"] for of_rank in results())
    assert any("batch norm, as in layers.0.1" in notice for notice in first["said"])
    assert not any("batch norm" in s for s in results()[0]["batch norm over whole batches"]["said"])
    torch.testing.assert_close(first["result"], second["result"], rtol=0, atol=0)
