"""Users' own tasks under pipeline on real processes, against the same task in one process."""

from functools import partial

import pytest
import torch

from tests.parallel.pipeline import tasks
from tests.parallel.pipeline.running import Cases, assert_as_unsplit, assert_refused, fit
from tests.parallel.pipeline.tasks import batches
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
    "weight that is ignored": (tasks.OtherWeight, Pipeline()),
    "mean over tokens without a weight": (tasks.TokenMean, Pipeline()),
    "mean over tokens, accumulated": (tasks.TokenMean, INTERLEAVED, MERGE),
    "mean over a mask": (tasks.MaskedMean, Pipeline()),
    "mean over a mask whose count is raised to one": (partial(tasks.MaskedMean, least=1), GPIPE),
    "mean over a selection": (tasks.SelectedMean, Pipeline()),
    "view of a weight": (tasks.SlicedPositions, Pipeline()),
    "first batch of one row": (tasks.TokenMean, Pipeline()),
    "sum over rows": (tasks.Summed, Pipeline()),
    "residual in the loop": (tasks.ResidualInLoop, INTERLEAVED),
    "skip from the embedding": (tasks.SkipFromEmbedding, Pipeline()),
    "skips within pairs": (tasks.SkipsInPairs, Pipeline()),
    "weight tied across stages": (tasks.TiedLayers, Pipeline()),
    "frozen first stage": (tasks.FrozenStart, Pipeline()),
    "layers change the shape": (tasks.ChangingShapes, INTERLEAVED),
    "layers return auxiliary losses": (tasks.ReturnedAuxiliaryLoss, INTERLEAVED),
    "logs, metrics, attributes and a skipped batch": (tasks.Bookkeeping, INTERLEAVED),
    "step that cannot run ahead": (tasks.LateAttribute, Pipeline()),
    "batch norm over whole batches": (tasks.Normalized, Pipeline(micro_batches=1, schedule="interleaved")),
    "layers of unequal cost": (uneven, Pipeline()),
}
REFUSED = {
    "skip": (tasks.Skip, Pipeline(), "before layers.2: a skip connection takes the output of layers.0"),
    "two calls": (tasks.TwoCalls, Pipeline(), "calls layers.0 more than once"),
    "auxiliary loss": (tasks.KeptAuxiliaryLoss, Pipeline(), "layers.0 computes and does not return"),
    "penalty on weights": (tasks.WeightPenalty, Pipeline(), "uses layers.0.linear.weight outside"),
    "rows are compared": (tasks.Contrastive, GPIPE, "micro_batches=1"),
    "means over different counts": (tasks.TwoMeans, Pipeline(), "means over different counts"),
    "counter in the layers": (tasks.HiddenState, Pipeline(), "output of layers.2 differs"),
    "number from an earlier layer": (tasks.NumberFromLayer, Pipeline(), "output of layers.3 differs"),
    "number from between layers": (tasks.LateNumber, Pipeline(), "loss differs"),
    "own checkpoints": (tasks.OwnCheckpoints, Pipeline(), "layers.0 runs under the model's own activation"),
    "own clipping": (tasks.OwnClipping, Pipeline(), "Use the clip block instead"),
    "too few layers": (partial(tasks.Plain, count=3), INTERLEAVED, "needs at least 4 layers"),
    "unknown layers": (tasks.Plain, Pipeline(layers="blocks.*"), "'blocks.*' matches no module"),
    "ragged batch": (tasks.Plain, Pipeline(), "batch[0] has 4 rows and batch[1] has 3"),
}
OTHERS = {
    "batch norm": (tasks.Normalized, Pipeline()),
    "own generator": (tasks.Denoising, INTERLEAVED),
    "sum with noise": (tasks.NoisySum, Pipeline()),
}
DEEPER = {
    "three stages": (partial(tasks.ReturnedAuxiliaryLoss), Pipeline(stages=3)),
    "three stages, gpipe": (tasks.TiedLayers, Pipeline(stages=3, schedule="gpipe")),
    "three stages, interleaved": (
        partial(tasks.TokenMean, count=7),
        Pipeline(stages=3, schedule="interleaved"),
    ),
}
DATA = {
    "first batch of one row": batches()[3:] + batches()[:3],
    "ragged batch": [(torch.zeros(4, 3).long(), torch.zeros(3))],
}


def run(name, split=True):
    make_task, pipeline, *others = (EXACT | REFUSED | OTHERS | DEEPER)[name]
    return fit(
        make_task,
        [pipeline] if name in REFUSED else [pipeline, *others] if split else others,
        DATA.get(name, batches()),
        batches(seed=9, count=2, padded=False),
        predict=make_task is tasks.Plain,
        batch_weights=make_task is not tasks.OtherWeight,
    )


QUICK = [
    *("shapes vary, 1f1b", "weight of tokens, accumulated", "mean over a mask", "weight tied across stages"),
    *("logs, metrics, attributes and a skipped batch", "layers of unequal cost", "batch norm"),
    *("own checkpoints", "own clipping", "mean over a selection", "view of a weight", "sum with noise"),
    *("skip", "two calls", "rows are compared", "number from an earlier layer"),
]
ON_TWO, ON_THREE = Cases(2, run, EXACT | REFUSED | OTHERS, QUICK), Cases(3, run, DEEPER)


@pytest.mark.parametrize("name", [*ON_TWO.parameters(EXACT), *ON_THREE.parameters(DEEPER)])
def test_every_stage_ends_with_the_weights_logs_and_predictions_of_the_unsplit_run(name):
    assert_as_unsplit((ON_TWO if name in EXACT else ON_THREE)[name], run(name, split=False))


@pytest.mark.parametrize("name", ON_TWO.parameters(REFUSED))
def test_a_model_that_cannot_be_cut_is_refused_by_name_before_any_update(name):
    assert_refused(ON_TWO[name], REFUSED[name][2])


def test_stages_are_balanced_by_what_the_layers_compute():
    assert "layers.0 ... layers.1 | layers.2 ... layers.7" in ON_TWO["layers of unequal cost"][0]["chain"][0]


@pytest.mark.long
def test_a_step_that_cannot_run_ahead_is_balanced_by_its_weights_and_says_so():
    said = ON_TWO["step that cannot run ahead"][0]["said"]
    assert any("balances the stages by their weights" in notice for notice in said)


def test_batch_norm_over_micro_batches_is_announced_and_its_statistics_are_shared():
    first, second = ON_TWO["batch norm"]
    assert any("batch norm, as in layers.0.1" in notice for notice in first["said"])
    torch.testing.assert_close(first["result"], second["result"], rtol=0, atol=0)


def test_a_sum_is_recognized_through_noise_and_the_run_says_what_it_assumes():
    split, whole = ON_TWO["sum with noise"][0], run("sum with noise", split=False)
    assert any("takes the loss for a sum over rows" in notice for notice in split["said"])
    torch.testing.assert_close(split["result"], whole["result"], rtol=1e-3, atol=1e-4)


@pytest.mark.long
def test_all_stages_draw_the_same_noise_from_a_generator_of_the_task():
    for of_rank in ON_TWO["own generator"]:
        assert [float(each["mismatch"]) for each in of_rank["result"]["logged"]] == [0.0] * 6
