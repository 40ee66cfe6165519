import pytest

from trainer import Refused
from trainer.blocks import Amp, Clip, GradientMerge
from trainer.blocks._trainer_arguments import with_trainer_arguments


@pytest.mark.parametrize(
    ("blocks", "arguments", "expected"),
    [
        ([], {"precision": "16-mixed"}, [Amp(dtype="fp16")]),
        ([Amp(master_weights=True)], {"precision": "bf16-mixed"}, [Amp(dtype="bf16", master_weights=True)]),
        ([], {"precision": "32-true", "gradient_clip_val": 0, "accumulate_grad_batches": 1}, []),
        ([], {"gradient_clip_val": 2}, [Clip(max=2)]),
        ([], {"gradient_clip_val": 2, "gradient_clip_algorithm": "value"}, [Clip(max=2, by="value")]),
        ([GradientMerge(k_steps=4)], {"accumulate_grad_batches": 4}, [GradientMerge(k_steps=4)]),
    ],
)
def test_trainer_arguments_stand_for_blocks(blocks, arguments, expected):
    assert with_trainer_arguments(blocks, **arguments) == expected


@pytest.mark.parametrize(
    ("block", "key", "value"),
    [
        (Amp(dtype="bf16"), "precision", "16-mixed"),
        (Amp(), "precision", "64-true"),
        (Clip(), "gradient_clip_val", 2),
        (Clip(), "gradient_clip_algorithm", "value"),
        (GradientMerge(avg=False), "accumulate_grad_batches", 2),
    ],
)
def test_two_spellings_that_disagree_are_refused(block, key, value):
    with pytest.raises(Refused, match=rf"Trainer\({key}.*disagrees with {type(block).__name__}"):
        with_trainer_arguments([block], **{key: value})
