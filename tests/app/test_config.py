"""Composing a config, and refusing a bad one."""

import inspect

import pytest
import pytorch_lightning as pl
import yaml

from tests.app.running import TOY
from trainer.app.config.schema import TrainerSettings
from trainer.app.config.validation import MANAGED_TRAINER_ARGUMENTS
from trainer.blocks import BLOCKS


def composed(project, *arguments):
    return yaml.safe_load(project.run(*arguments, "--cfg", "job").text)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("+stratgy=recompute", ["stratgy", "Did you mean strategy?"]),
        ("+strategy=recomptue", ["recomptue", "Did you mean recompute?"]),
        ("optimizer.lrr=1", ["optimizer.lrr", "Did you mean lr?"]),
        ("+optimizer.lrr=1", ["optimizer.lrr", "Did you mean lr?"]),
        ("+model.widht=8 +data.sise=3", ["model.widht", "width", "data.sise", "size"]),
        ("+trainer.max_step=1", ["trainer.max_step", "max_steps"]),
        ("+trainer.strategy=ddp", ["trainer.strategy", "+strategy="]),
        ("+strategy=ema +strategy.ema.decy=0.9", ["strategy.ema.decy", "Did you mean decay?"]),
        ("strategy.ema.decay=0.9", ["+strategy=ema"]),
        ("+strategy=ema strategy.ema=null", ["~strategy.ema"]),
        (
            "+strategy=ema strategy.ema.decay=1.5 trainer.devices=0",
            ["strategy.ema.decay=1.5", "trainer.devices=0"],
        ),
        ("+strategy=[lamb,lars]", ["lamb and lars"]),
        (
            "+strategy=lamb optimizer.weight_decay=0.3",
            ["optimizer.weight_decay", "strategy.lamb.weight_decay"],
        ),
        ("+strategy=recompute strategy.recompute.checkpoints=[layrs]", ["layrs", "Did you mean layers"]),
        ("param_groups=[{match:[bais]}]", ["param_groups.0.match", "Did you mean bias"]),
        ("param_groups=[{match:[bias],lr_scal:2}]", ["lr_scal", "Did you mean lr_scale"]),
        (
            "+strategy=amp strategy.amp.dtype=bf16 trainer.precision=16-mixed",
            ["trainer.precision", "amp.dtype"],
        ),
        ("+strategy=clip trainer.gradient_clip_val=3", ["trainer.gradient_clip_val", "strategy.clip.max"]),
        ("model._target_=tasks.toy.Nett", ["model._target_", "Did you mean Net?"]),
        ("optimizer.lr=-1", ["optimizer.lr=-1"]),
        ("scheduler.warmup=2", ["scheduler.warmup=2"]),
        ("data=text data.path=tasks/toi.py", ["data.path", "tasks/toy.py"]),
        ("data.size=0", ["data"]),
        ("resume=tsks", ["resume", "tasks"]),
        ("resume=tasks", ["no checkpoint"]),
        ("seed=${nope}", ["seed", "nope"]),
        ("lr:0.1", ["lr:0.1", "key=value"]),
    ],
)
def test_bad_input_exits_2_in_a_few_lines_and_leaves_nothing(project, arguments, words):
    text = project.run(*(line for line in TOY if line[:5] != arguments[:5]), *arguments.split(), code=2).text
    assert all(word in text for word in words), text
    assert "Traceback" not in text and len(text.splitlines()) <= 4
    assert not list(project.path.glob("outputs/*"))


@pytest.mark.parametrize("arguments", ["--help", "+stratgy=ema", "+strategy=ema strategy.ema.decay=2"])
def test_help_and_typos_are_answered_without_torch(project, arguments):
    code = 0 if arguments == "--help" else 2
    text = project.run_fresh("-X", "importtime", "-m", "trainer", *arguments.split(), code=code).text
    imported = {line.split("|")[-1].strip() for line in text.splitlines()}
    assert "hydra" in imported and "torch" not in imported
    assert arguments != "--help" or all(word in text for word in (*BLOCKS, "toy", "low_memory"))


def test_every_block_has_a_file_that_brings_its_defaults(project):
    strategy = composed(project, f"+strategy=[{','.join(BLOCKS)}]")["strategy"]
    assert strategy == {name: block().model_dump(mode="json") for name, block in BLOCKS.items()}


@pytest.mark.parametrize("order", ["[gradient_merge,large_batch]", "[large_batch,gradient_merge]"])
def test_a_presets_values_beat_a_blocks_defaults_in_any_order(project, order):
    strategy = composed(project, f"+strategy={order}", "~strategy.clip")["strategy"]
    assert strategy["gradient_merge"]["k_steps"] == 4 and strategy.keys() == {"lamb", "gradient_merge"}


def test_presets_that_disagree_are_refused_unless_settled(project):
    project.write("conf/strategy/mine.yaml", "amp:\ngradient_merge:\n  k_steps: 8\n")
    project.write(
        "conf/strategy/more.yaml", "defaults: [large_batch, _self_]\ngradient_merge: {k_steps: 9}\n"
    )
    text = project.run("+strategy=[mine,large_batch]", code=2).text
    assert all(word in text for word in ("mine", "large_batch", "strategy.gradient_merge.k_steps"))
    strategy = composed(
        project, "+strategy=mine", "+strategy=large_batch", "strategy.gradient_merge.k_steps=3"
    )["strategy"]
    assert strategy["gradient_merge"]["k_steps"] == 3 and strategy["amp"]["dtype"] == "auto"
    assert composed(project, "+strategy=more")["strategy"]["gradient_merge"]["k_steps"] == 9


def test_config_dir_adds_groups(project):
    project.write("elsewhere/optimizer/mine.yaml", "_target_: torch.optim.RMSprop\nlr: 0.125\n")
    project.toy(
        "run", "--config-dir", "elsewhere", "optimizer=mine", "scheduler=constant", "trainer.max_steps=1"
    )
    assert project.history("run")[0]["lr"] == "0.125"


def test_lightnings_spellings_become_blocks(project):
    spellings = ["precision=16-mixed", "gradient_clip_val=0.5", "accumulate_grad_batches=2", "max_steps=2"]
    project.toy("run", *(f"trainer.{line}" for line in spellings))
    assert project.summary("run")["chain"] == ["amp", "gradient_merge", "clip"]
    assert "loss_scale" in project.history("run")[0]


def test_every_trainer_argument_is_known():
    arguments = inspect.signature(pl.Trainer.__init__).parameters.keys() - {"self"}
    assert arguments == TrainerSettings().model_dump().keys() | MANAGED_TRAINER_ARGUMENTS.keys()


def test_the_released_module_of_the_settings_still_validates():
    from trainer.app.settings import Settings, unknown_keys, validate

    config = {key: {"_target_": "a.B"} for key in ("data", "task", "optimizer")}
    assert isinstance(validate(config), Settings) and unknown_keys(config) == []
