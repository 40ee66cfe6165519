import pickle
import subprocess
import sys

import pydantic
import pytest

from tests.blocks.harness import Task, fit, mlp, regression_batches
from trainer import Refused
from trainer.blocks import BLOCKS, Amp, Dgc, Ema, GradientMerge, Recompute
from trainer.chain import Block, Phase, Runtime


def test_settings_are_checked_without_importing_torch():
    code = (
        "import sys; from trainer.blocks import BLOCKS; from trainer.chain import resolve;"
        "resolve([cls() for cls in BLOCKS.values()]);"
        "print([m for m in ('torch', 'pytorch_lightning', 'hydra', 'trainer.engine') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (Ema, {"decy": 0.9}, "Ema(decy=...): unknown key. Did you mean decay?"),
        (Ema, {"decay": 1}, "Ema(decay=1): it should be less than 1"),
        (Ema, {"decay": float("nan")}, "Ema(decay=nan)"),
        (GradientMerge, {"k_steps": True}, "it should be a number"),
        (GradientMerge, {"k_steps": 2.5}, "GradientMerge(k_steps=2.5)"),
        (Dgc, {"sparsity": [0.5, 99.9]}, "Dgc(sparsity=... 99.9 ...)"),
        (Dgc, {"sparsity": []}, "Dgc(sparsity="),
        (Amp, {"dtype": "fp8"}, "'bf16' or 'fp16'"),
        (Recompute, {"budget": "2 gigs"}, "a size such as 2GiB"),
    ],
)
def test_a_bad_setting_is_refused_by_its_key(cls, settings, message):
    with pytest.raises(Refused) as refusal:
        cls(**settings)
    assert message in str(refusal.value)


@pytest.mark.parametrize("cls", BLOCKS.values())
def test_blocks_are_frozen_and_survive_pickling_and_json(cls):
    block = cls()
    assert pickle.loads(pickle.dumps(block)) == cls(**block.model_dump(mode="json")) == block
    assert set(cls.fixed_on_resume) <= set(cls.model_fields)
    with pytest.raises(pydantic.ValidationError):
        setattr(block, next(iter(cls.model_fields)), None)


def run_own(claimed, runtime):
    class MyOwn(Block):
        claims = claimed

        def start(self, site):
            return runtime

    fit(Task(mlp()), regression_batches(1), [MyOwn()])


def having(**hooks):
    return type("Own", (Runtime,), hooks)()


@pytest.mark.parametrize(
    ("runtime", "message"),
    [
        (None, "MyOwn.start must return a Runtime"),
        (having(transform=print), r"my_own defines transform\(\).*Add Phase.GRADIENT"),
        (having(after_step=print), r"after_step\(\), which is never called. Did you mean after_update"),
    ],
)
def test_a_block_that_would_never_act_is_refused(runtime, message):
    with pytest.raises(Refused, match=message):
        run_own((Phase.AFTER_UPDATE,), runtime)


def test_the_hooks_of_a_step_run_in_the_documented_order():
    calls = []
    hooks = [
        "unscale",
        "compressed",
        "exchange",
        "transform",
        "before_update",
        "after_update",
        "weights_changed",
    ]
    runtime = having(
        **{h: lambda *_, h=h: calls.append(h) or (() if h == "compressed" else None) for h in hooks}
    )
    run_own((Phase.PRECISION, Phase.EXCHANGE, Phase.GRADIENT, Phase.AFTER_UPDATE), runtime)
    assert calls[calls.index("unscale") :] == hooks


def test_a_single_claim_needs_no_tuple():
    calls = []
    run_own(Phase.AFTER_UPDATE, having(after_update=lambda _, step: calls.append(step.index)))
    assert calls == [0]


def test_a_refused_run_leaves_the_model_as_it_was():
    task = Task(mlp())
    with pytest.raises(Refused) as refusal:
        fit(
            task, regression_batches(1), [Recompute(), Amp(keep_fp32="0"), Ema(exclude="x"), Ema(exclude="x")]
        )
    assert len(refusal.value.problems) == 2
    assert not any("forward" in vars(module) for module in task.modules())
