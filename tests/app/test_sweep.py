"""Sweeps: one folder a job, isolation, and going on."""

import pytest
import yaml

from tests.app.running import TOY

SWEEP = ["-m", *TOY, "hydra.sweep.dir=sweep", "trainer.max_steps=5"]


def jobs(project):
    return sorted(path.name for path in (project.path / "sweep").iterdir() if path.is_dir())


def test_a_two_rank_sweep_leaves_one_folder_a_job(project):
    text = project.run(*SWEEP, "+strategy=[],[amp,lamb]", "optimizer.lr=1e-3,3e-3", "trainer.devices=2").text
    assert jobs(project) == ["0", "1", "2", "3"] and not (project.path / "outputs").exists()
    assert [project.summary(f"sweep/{job}")["chain"] for job in jobs(project)] == [
        [],
        [],
        *[["amp", "lamb"]] * 2,
    ]
    assert f"3    finished  {project.summary('sweep/3')['metrics']['val_loss']:.4f}" in text
    project.toy(
        "alone", "+strategy=[amp,lamb]", "optimizer.lr=3e-3", "trainer.devices=2", "trainer.max_steps=5"
    )
    project.assert_same_run("alone", "sweep/3")


def test_a_sweep_over_chains_takes_a_key_of_their_blocks(project):
    refused = project.run(*SWEEP, "+strategy=[ema],[lamb]", "strategy.ema.decay=0.5", code=2)
    assert "ema is not in the chain" in refused.text
    project.run(*SWEEP, "+strategy=[ema],[ema,lamb]", "strategy.ema.decay=0.5")
    for job in "01":
        config = yaml.safe_load((project.path / "sweep" / job / "config.yaml").read_text())
        assert config["strategy"]["ema"]["decay"] == 0.5


def test_a_job_that_fails_on_one_rank_is_recorded_and_the_rest_go_on(project):
    project.run(*SWEEP, "trainer.devices=2", "task.fail_on_rank=0,1,null", code=1)
    for rank in (0, 1):
        assert project.summary(f"sweep/{rank}")["error"] == f"rank {rank}: KeyError: 'the toy task broke'"
        assert "in training_step" in (project.path / f"sweep/{rank}/train.log").read_text()
    project.toy("alone", "trainer.devices=2", "trainer.max_steps=5")
    project.assert_same_run("alone", "sweep/2")


def test_diverged_and_refused_jobs_are_recorded(project):
    project.run(*SWEEP, "task.nan_from=2,null", "optimizer.lr=-1,0.01", code=1)
    assert [project.summary(f"sweep/{job}")["status"] for job in jobs(project)] == ["failed"] * 3 + [
        "finished"
    ]
    assert "optimizer.lr" in (project.path / "sweep/0/train.log").read_text()


def test_a_sweep_can_stop_at_its_first_failure(project):
    project.run(*SWEEP, "task.fail_on_rank=0,null", "sweep.stop_on_failure=true", code=1)
    assert jobs(project) == ["0"]


def test_a_typo_is_refused_before_the_first_job(project):
    assert "Did you mean recompute" in project.run(*SWEEP, "+strategy=ema,recomput", code=2).text
    assert not list(project.path.glob("sweep/*/"))


@pytest.mark.long
def test_a_stopped_sweep_goes_on_with_a_larger_grid(project):
    project.run(*SWEEP, "trainer.max_steps=2,5,6", event="4 0 launcher SIGTERM", code=143)
    assert [project.summary(f"sweep/{job}")["status"] for job in jobs(project)] == ["finished", "interrupted"]
    finished = project.files("sweep/0")
    assert "resume=auto" in project.run(*SWEEP, "trainer.max_steps=2,5,6", code=2).text

    assert "at step 4" in project.run(*SWEEP, "trainer.max_steps=3,5,2,6", "resume=auto").text
    configs = [
        yaml.safe_load((project.path / f"sweep/{job}/config.yaml").read_text()) for job in jobs(project)
    ]
    assert [config["trainer"]["max_steps"] for config in configs] == [2, 5, 3, 6]
    assert project.files("sweep/0") == finished
    project.toy("alone", "trainer.max_steps=5")
    project.assert_same_run("alone", "sweep/1")
