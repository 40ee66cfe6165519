"""command=plan, auto, and what an out-of-memory error says."""

import json
import shlex

import pytest
import torch
import yaml

from tests.app.running import TOY

PLAIN = ["model.dropout=0", "data.noise=0", "data.shuffle=false"]
MEDIUM = ["data.size=512", "data.batch_size=256", "model.width=64", "trainer.max_steps=4"]


def planned(project, *arguments, **options):
    result = project.run("command=plan", "hydra.run.dir=plan", *arguments, **options)
    return json.loads((project.path / "plan/plan.json").read_text()), result.text


def test_a_plan_for_seven_billion_parameters_and_absent_devices_allocates_none(project):
    model = [
        "model.layers=35",
        "model.width=4096",
        "model.heads=32",
        "data.batch_size=1",
        "+strategy=[lamb,ema]",
    ]
    plan, text = planned(
        project, *model, "trainer.devices=8", "trainer.num_nodes=4", TOY_MEMORY_CAP=str(1 << 30)
    )
    assert plan["weight_bytes"] / 4 == pytest.approx(12 * 35 * 4096**2, rel=0.01)
    assert plan["optimizer_state_bytes"] == 2 * plan["gradient_bytes"]
    assert plan["bytes_sent_per_step"] == 2 * plan["gradient_bytes"] * 31 / 32
    assert plan["chain"] == ["lamb", "ema"] and "optimizer state" in text
    assert [path.name for path in (project.path / "plan").iterdir()] == ["plan.json"]


@pytest.mark.long
def test_a_plan_shows_what_recompute_trades(project):
    plain, _ = planned(project)
    plan, text = planned(project, "+strategy=recompute")
    assert plan["peak_activation_bytes"] < 0.5 * plain["peak_activation_bytes"]
    assert plain["extra_flops"] == 0 and 0.15 < plan["extra_flops"] < 1 / 3 and "model.blocks.0" in text
    for wrong in ("+strategy=[lamb,lars]", "+strategy=recompute strategy.recompute.budget=0.01"):
        project.run("command=plan", *wrong.split(), code=2)


@pytest.mark.parametrize("chain", ["[]", "[dgc]", "[fp16_allreduce]", "[localsgd]", "[sharding]"])
@pytest.mark.long
def test_planned_traffic_is_what_a_run_sends(project, chain):
    config = [*TOY, f"+strategy={chain}", "model.width=256", "trainer.devices=2", "trainer.max_steps=40"]
    plan, _ = planned(project, *config)
    project.run(*config, "hydra.run.dir=run")
    assert plan["bytes_sent_per_step"] == pytest.approx(
        project.summary("run")["bytes_sent_per_step"], rel=0.1
    )


def test_auto_keeps_the_update_and_is_saved_as_ordinary_config(project):
    project.toy("plain", *MEDIUM, *PLAIN)
    command = [*MEDIUM, *PLAIN, "+strategy=auto", "strategy.auto.memory=300KiB", "resume=auto"]
    assert "gradient_merge: " in project.toy("run", *command, event="2 0 self SIGTERM", code=143).text
    config = yaml.safe_load((project.path / "run/config.yaml").read_text())
    assert config["strategy"].keys() == {"gradient_merge"}
    assert config["data"]["batch_size"] * config["strategy"]["gradient_merge"]["k_steps"] == 256
    text = project.toy("run", *command).text
    assert "auto chose" not in text and "Changed" not in text
    torch.testing.assert_close(*(project.checkpoint(run)["state_dict"] for run in ("plain", "run")))


def test_auto_adds_nothing_that_is_not_needed_or_allowed(project):
    project.toy("run", "+strategy=[auto,ema]", "trainer.max_steps=1", "trainer.devices=2")
    assert project.summary("run")["chain"] == ["ema"]
    assert "nothing fits" in project.toy("no", "+strategy=auto", "strategy.auto.memory=2KiB", code=2).text


def test_auto_compresses_on_a_link_that_is_slow_for_the_model(project):
    allowed = [
        "+strategy=auto",
        "strategy.auto.allow=[fp16_allreduce]",
        "trainer.max_steps=1",
        "model.width=512",
    ]
    assert "left out" in project.toy("alone", *allowed).text
    # One sample a batch needs far less arithmetic than even loopback needs time.
    project.toy("run", *allowed, "trainer.devices=2", "data.batch_size=1")
    assert [project.summary(run)["chain"] for run in ("alone", "run")] == [[], ["fp16_allreduce"]]


def test_auto_shards_when_the_state_does_not_fit(project):
    config = [*TOY, "model.width=512", "trainer.devices=8"]
    plain, _ = planned(project, *config)
    plan, _ = planned(
        project, *config, "+strategy=auto", f"strategy.auto.memory={plain['total_bytes'] * 0.7}"
    )
    assert plan["chain"] == ["sharding"] and plan["total_bytes"] <= plain["total_bytes"] * 0.7


@pytest.mark.long
def test_under_a_memory_cap_the_error_names_what_fits_and_auto_trains(project):
    config = ["data.size=16384", "data.batch_size=16384", "model.width=1024", "trainer.max_steps=1"]
    cap = {"TOY_MEMORY_CAP": str(400 << 20)}
    text = project.toy("plain", *config, code=1, **cap).text
    assert "Out of memory" in text and "Traceback" not in text
    advice = shlex.split(text.partition("would fit: ")[2].partition(" Or let")[0])
    project.toy("advised", *config, *advice, **cap)
    project.toy("auto", *config, "+strategy=auto", **cap)
    assert project.summary("auto")["chain"] == project.summary("advised")["chain"] == ["gradient_merge"]


def test_a_budget_that_cannot_be_met_leaves_the_folder_as_it_was(project):
    tight = ["+strategy=recompute", "strategy.recompute.budget=0.001"]
    project.toy("new", *tight, code=2)
    project.toy("run", "trainer.max_steps=1")
    before = project.summary("run"), (project.path / "run/config.yaml").read_text()
    assert "smallest budget" in project.run("resume=run", "trainer.max_steps=2", *tight, code=2).text
    assert (project.summary("run"), (project.path / "run/config.yaml").read_text()) == before
    assert not (project.path / "new").exists()
