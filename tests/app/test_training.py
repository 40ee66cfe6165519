"""What a run does and leaves."""

import json
import math
import re
import runpy
from collections import Counter
from pydoc_data.topics import topics

import pytest
import torch
import yaml

from tests.app.running import TOY

SMALL_GPT = ["model.layers=2", "model.width=32", "data.context=16", "data.val_fraction=0.01"]
PLAIN = ["model.dropout=0", "data.noise=0", "data.shuffle=false", "scheduler=constant"]


def unigram_entropy():
    counts = Counter("".join(topics.values()).encode())
    return -sum(n / counts.total() * math.log(n / counts.total()) for n in counts.values())


def test_the_default_task_learns_and_leaves_a_whole_folder(project):
    result = project.run(
        "+strategy=recompute",
        *SMALL_GPT,
        "trainer.max_steps=250",
        "optimizer.lr=1e-2",
        "data.val_fraction=0.05",
    )
    (folder,) = (project.path / "outputs").iterdir()
    summary = project.summary(folder)
    assert summary["metrics"]["val_loss"] < unigram_entropy() - 0.4
    assert (summary["status"], summary["step"], summary["chain"]) == ("finished", 250, ["recompute"])
    assert min(summary[key] for key in ("seconds", "samples_per_second", "peak_memory_bytes")) > 0
    assert [row["step"] for row in project.history(folder) if row["val_loss"]] == ["100", "200", "250"]
    assert yaml.safe_load((folder / "config.yaml").read_text())["strategy"]["recompute"]["checkpoints"] == []
    assert json.loads((folder / "environment.json").read_text())["packages"]["torch"] == torch.__version__
    assert "recompute" in (folder / "train.log").read_text()
    assert f"resume=outputs/{folder.name}" in result.text
    assert "model.blocks.0.mlp.0.weight" in project.checkpoint(folder, "best")["state_dict"]


def test_a_progress_line_shows_the_loss_of_its_own_step(project):
    steps = ["trainer.max_steps=6", "trainer.val_check_interval=2", "trainer.log_every_n_steps=1"]
    text = project.toy("run", *steps, "checkpoint.every_n_steps=100").text
    shown = dict(re.findall(r"step (\d+)/6  loss (\S+)", text))
    logged = {row["step"]: row["train_loss_step"] for row in project.history("run") if row["train_loss_step"]}
    assert shown == {step: f"{float(logged[step]):.4f}" for step in ("2", "4", "6")}


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_five_blocks_learn_on_two_ranks_and_resume(project, dtype):
    blocks = [
        "+strategy=[recompute,lamb,dgc,ema,amp]",
        f"strategy.amp.dtype={dtype}",
        "strategy.ema.decay=0.8",
    ]
    sparse = ["strategy.dgc.min_numel=1024", "strategy.dgc.sparsity=[0.9]"]
    run = ["trainer.devices=2", "trainer.max_steps=20", "optimizer.lr=0.05", "hydra.run.dir=run"]
    project.run(*blocks, *sparse, *run, *SMALL_GPT, "data.val_fraction=0.002", "data.batch_size=4")
    first = project.summary("run")
    project.run("resume=run", "trainer.max_steps=40")
    assert project.summary("run")["metrics"]["val_loss"] < first["metrics"]["val_loss"] < math.log(256) - 0.3
    assert first["world_size"] == 2
    assert {"residual_norm", "trust_ratio_mean", "skipped_steps", "lr"} <= project.history("run")[0].keys()


def test_groups_and_schedule_equal_a_plain_loop(project):
    groups = "[{match:[first],frozen:true},{match:[bias],weight_decay:0,lr_scale:2},{match:[last],l1:0.01}]"
    options = [
        "optimizer=momentum",
        "optimizer.weight_decay=0.1",
        f"param_groups={groups}",
        "scheduler=linear",
    ]
    project.toy("run", *PLAIN[:3], *options, "scheduler.warmup=0.25", "trainer.max_steps=8")

    toy = runpy.run_path(project.path / "tasks/toy.py")
    data = toy["Noisy"](24, 1, 0.0)
    torch.manual_seed(0)
    net = toy["Net"](8, 16, 0.0)
    params = {name: param for name, param in net.named_parameters() if not name.startswith("first")}
    velocities = dict.fromkeys(params, 0.0)
    for step in range(8):
        x = data.x[step % 6 * 4 :][:4]
        grads = torch.autograd.grad((net(x) - x.sum(1).sin()).square().mean(), list(params.values()))
        rate = 0.1 * ((step + 1) / 2 if step < 2 else 1 - (step - 2) / 6)
        for (name, param), grad in zip(params.items(), grads, strict=True):
            is_bias, weight = name.endswith("bias"), param.data
            penalty = 0 if is_bias else 0.1 * weight + 0.01 * weight.sign() * (name == "last.weight")
            velocities[name] = 0.9 * velocities[name] + grad + penalty
            weight -= rate * (2 if is_bias else 1) * velocities[name]
    expected = {f"model.{name}": value for name, value in net.state_dict().items()}
    torch.testing.assert_close(dict(project.checkpoint("run")["state_dict"]), expected)


@pytest.mark.parametrize("chain", ["[]", "[lamb]", "[dgc]"])
def test_a_group_keeps_its_own_decay_and_rate(project, chain):
    """With all gradients zeroed, only decay moves a weight."""
    zero = ["+strategy.zero._target_=tasks.toy.Zeroing", f"+strategy={chain}", "optimizer.lr=0.1", *PLAIN]
    if chain == "[dgc]":
        zero.append("strategy.dgc.min_numel=100")
    groups = "[{match:[layers.0],weight_decay:0},{match:[layers.1],weight_decay:0.5,lr_scale:2}]"
    project.toy("run", *zero, f"param_groups={groups}", "trainer.max_steps=2", "checkpoint.every_n_steps=1")
    before, after = (project.checkpoint("run", f"step-{step}")["state_dict"] for step in (1, 2))
    # LAMB's trust ratio cancels the size of the decay.
    for name, shrink in (("layers.0.0", 0), ("layers.1.0", 0.2 if chain == "[lamb]" else 0.1)):
        torch.testing.assert_close(
            after[f"model.{name}.weight"], before[f"model.{name}.weight"] * (1 - shrink)
        )
    assert "zero" in project.summary("run")["chain"]


def test_the_tasks_own_optimizer_needs_asking_for(project):
    own = ["task._target_=tasks.toy.TaskWithOptimizer", "trainer.max_steps=3", "+strategy=lamb"]
    assert "optimizer=own" in project.toy("run", *own, code=2).text
    assert "scheduler" in project.toy("run", *own, "optimizer=own", "scheduler=linear", code=2).text
    project.toy("run", *own, "optimizer=own")
    assert [float(row["lr"]) for row in project.history("run")] == [0.5, 0.25, 0.125]


def test_a_plateau_scheduler_follows_each_validation(project):
    plateau = (
        "_target_: torch.optim.lr_scheduler.ReduceLROnPlateau\npatience: 0\nfactor: 0.5\nmonitor: val_step"
    )
    project.write("conf/scheduler/plateau.yaml", plateau)
    project.toy(
        "run", "scheduler=plateau", "optimizer.lr=1", "trainer.val_check_interval=2", "trainer.max_steps=8"
    )
    assert [float(row["lr"]) for row in project.history("run")] == [1, 1, 1, 1, 0.5, 0.5, 0.25, 0.25]


@pytest.mark.parametrize(
    ("limits", "validated"),
    [
        (["trainer.max_epochs=2"], [6, 12]),
        (["trainer.max_epochs=3", "trainer.check_val_every_n_epoch=2"], [12, 18]),
        (["trainer.max_steps=1e1", "trainer.val_check_interval=4"], [4, 8, 10]),
        (
            ["trainer.max_steps=5", "trainer.val_check_interval=2", "trainer.accumulate_grad_batches=4"],
            [2, 4, 5],
        ),
        (["trainer.max_time={milliseconds:0.001}"], [1]),
    ],
)
def test_a_finished_run_ends_with_a_validation(project, limits, validated):
    project.toy("run", *limits)
    assert [int(row["step"]) for row in project.history("run") if row["val_loss"]] == validated
    assert project.summary("run")["metrics"]["val_step"] == validated[-1]
    assert project.checkpoint("run")["global_step"] == validated[-1]


def test_callbacks_and_loggers_come_from_the_config(project):
    stop = "{_target_:pytorch_lightning.callbacks.EarlyStopping,monitor:val_step,patience:1}"
    logger = r"{_target_:pytorch_lightning.loggers.CSVLogger,save_dir:${hydra:runtime.output_dir}}"
    project.toy(
        "run",
        f"callbacks.stop={stop}".replace("callbacks", "+callbacks", 1),
        f"logger={logger}",
        "trainer.max_epochs=9",
    )
    assert project.summary("run")["step"] == 12
    project.toy("steps", f"+callbacks.stop={stop}", "trainer.val_check_interval=8")
    assert project.summary("steps")["step"] == 16
    assert list((project.path / "run").glob("lightning_logs/*/metrics.csv"))


def test_runs_started_together_get_their_own_folders(project):
    processes = [project.start(*TOY, "trainer.max_steps=1")[0] for _ in range(2)]
    for process in processes:
        process.join()
    assert [project.summary(folder)["status"] for folder in (project.path / "outputs").iterdir()] == [
        "finished"
    ] * 2


def test_a_lazy_layer_trains(project):
    project.write("conf/model/lazy.yaml", "_target_: torch.nn.LazyLinear\nout_features: 1\n")
    project.run("task=toy", "data=toy", "model=lazy", "trainer.max_steps=2", "hydra.run.dir=run")
    assert project.checkpoint("run")["state_dict"]["model.weight"].shape == (1, 8)
