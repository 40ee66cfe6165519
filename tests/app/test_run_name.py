"""The folder that ``resume=auto`` finds under SLURM."""

import json

from tests.app.running import TOY
from trainer.app.config.compose import get_args_parser
from trainer.app.run.name import new_run_name


def name(*overrides):
    return new_run_name(get_args_parser().parse_args([]), ["resume=auto", *overrides], resumes_itself=True)


def test_each_command_of_a_job_has_one_folder_on_all_nodes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    assert name("optimizer.lr=1") == name("optimizer.lr=1", "cluster.node_rank=1") != name("optimizer.lr=2")
    assert name().startswith("slurm-7-")


def test_a_job_that_an_earlier_release_began_finds_its_folder(project, monkeypatch):
    monkeypatch.chdir(project.path)
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    saved = {"overrides": ["+strategy=ema", *TOY, "resume=auto"]}
    project.write("outputs/slurm-7/.recipe.json", json.dumps(saved))
    assert name(*TOY, "+strategy=ema") == "slurm-7" != name(*TOY)
