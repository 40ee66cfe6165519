"""What a saved run may call, and that only the user can widen it."""

import json
import os
import shutil
import sys
from pathlib import Path

import pytest
import torch
import yaml

from tests.app.running import Project
from trainer.app.config.saved import SavedConfig
from trainer.app.config.trust import Origin, calls_in, check_saved_calls
from trainer.app.run.folder import RunFolder
from trainer.app.run.resume import primary_config
from trainer.chain import Refused

OWN = f"{__name__}.own_function"


def own_function(part=None, options: torch.Generator | None = None):
    return torch.nn.Identity()


def target(name, **arguments):
    return {"_target_": name, **arguments}


def inside(part):
    return {"model": target(OWN, part=part)}


def check(config, in_place=False, foreign=None):
    local = frozenset(call.name for call in calls_in(config) if in_place)
    check_saved_calls(config, config, Origin(config, local, os.getcwd(), foreign))


def refused_keys(config, **options):
    with pytest.raises(Refused) as refusal:
        check(config, **options)
    assert all("checkpoint.trust=true" in problem for problem in refusal.value.problems)
    return [problem.partition(":")[0] for problem in refusal.value.problems]


@pytest.mark.parametrize("in_place", [False, True])
def test_the_standard_library_is_refused_under_every_key(in_place):
    mkdir = target("os.mkdir", path="mark")
    config = {
        **dict.fromkeys(("data", "task", "optimizer", "scheduler"), mkdir),
        "model": target(OWN, _args_=[[mkdir]], part={"deep": {**mkdir, "_partial_": True}}),
        "strategy": {"mine": mkdir},
        "callbacks": [mkdir],
        "logger": {"one": mkdir},
        "trainer": {"plugins": [mkdir], "profiler": mkdir},
    }
    assert len(set(refused_keys(config, in_place=in_place))) == 11


@pytest.mark.parametrize("in_place", [False, True])
def test_no_detour_leads_to_the_standard_library_or_our_internals(in_place):
    names = [
        "builtins.eval",
        "subprocess.Popen",
        "torch.os.mkdir",
        "torch.sys.path.append",
        "torch.os.environ.update",
        f"{__name__}.shutil.rmtree",
        f"{__name__}.Path.unlink",
        f"{OWN}.__globals__.get",
        "trainer.app.cli.os.mkdir",
        "trainer.engine.checkpoint.files.atomic.write_text",
        "hydra.utils.instantiate",
        "this",
    ]
    parts = [*map(target, names), target("hydra.utils.get_method", path="os.mkdir")]
    parts.append(target("hydra.utils.get_object", _args_=["torch.os.mkdir"]))
    assert len(refused_keys(inside(parts), in_place=in_place)) == len(parts)


def test_our_code_the_users_and_classes_of_the_right_kind_pass():
    hour = target("datetime.timedelta", hours=1)
    parts = [target("torch.nn.GELU"), target("hydra.utils.get_class", path="torch.nn.ReLU")]
    parts.append(target("hydra.utils.get_object", path="torch.float16"))
    check(
        {
            "data": target("trainer.tasks.data.text.Text"),
            "model": target(OWN, part=parts, options=target("torch.Generator")),
            "task": target("trainer.tasks.models.huggingface.causal_lm", trust_remote_code=False),
            "optimizer": target("torch.optim.RMSprop"),
            "scheduler": target("torch.optim.lr_scheduler.ReduceLROnPlateau"),
            "callbacks": {"save": target("pytorch_lightning.callbacks.Timer", duration=hour)},
            "logger": target("pytorch_lightning.loggers.CSVLogger"),
            "trainer": {"profiler": target("pytorch_lightning.profilers.SimpleProfiler")},
        }
    )


def test_other_installed_code_needs_a_folder_that_is_in_place():
    parts = [target("torch.hub.load"), target("torch.Generator"), target("builtins.dict")]
    parts += [{"trust_remote_code": True}, {"weights_only": False}, {"attn_implementation": "some/repo"}]
    config = {**inside(parts), "data": target("torch.nn.Linear")}
    check(config, in_place=True)
    assert len(refused_keys(config)) == len(parts) + 1


def test_code_that_came_with_the_run_is_not_even_imported(tmp_path, monkeypatch):
    (tmp_path / "received").mkdir()
    (tmp_path / "received/net.py").write_text(f"open({str(tmp_path / 'mark')!r}, 'w')")
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    assert refused_keys({"model": target("received.net.Net")}, foreign=str(tmp_path / "received"))
    assert not (tmp_path / "mark").exists()
    # A checkpoint may lie in a folder that also holds the virtual environment.
    check({"model": target("torch.nn.Linear")}, foreign=str(Path(torch.__file__).parents[2]))


def test_a_target_is_the_users_only_if_the_user_wrote_it_out():
    origin = Origin({"model": target(OWN)}, frozenset(), os.getcwd(), None)
    final = {"model": target("os.mkdir")}
    check_saved_calls(final, final, origin)
    with pytest.raises(Refused, match=r"model\._target_"):
        check_saved_calls(final, {"model": target("${data.name}")}, origin)


def test_a_saved_config_chooses_neither_trust_nor_the_command_nor_a_host():
    checkpoint = {"trust": False}
    config = {
        "command": "predict",
        "predict": {"output": "notes.txt"},
        "checkpoint": {"trust": True},
        "cluster": {"address": "elsewhere"},
        "data": {"yes": True, "alias": checkpoint, "key": "x", "name": "oc.env"},
    }
    always_true = "${oc.select:data.yes,${hydra:runtime.output_dir}}"
    references = [
        (["checkpoint", "trust"], always_true),
        (["data", "alias"], "${checkpoint}"),
        (["data", "alias", "trust"], always_true),
        (["data", "key"], "${hydra:runtime.output_dir}${oc.env:HOME}"),
        (["data", "key"], "${hydra:runtime.output_dir}${${data.name}:HOME}"),
    ]
    primary, _ = primary_config(SavedConfig(config, references), [], [], in_place=False)
    assert primary["checkpoint"] == checkpoint and primary["cluster"]["address"] is None
    assert primary["command"] == "train" and "predict" not in primary and primary["data"]["key"] == "x"


def test_a_recorded_choice_of_auto_cannot_name_a_target():
    for key in ("strategy.mine", "model.part"):
        with pytest.raises(Refused, match="damaged"):
            SavedConfig.from_saved({"config": {}, "automatic": {"values": {key: target("os.mkdir")}}}, "run")


def test_a_released_folder_is_in_place_only_where_its_log_says(tmp_path):
    shutil.copytree(Path(__file__).parent / "released/format-1", tmp_path / "format-1")
    folder = RunFolder(tmp_path / "format-1/stopped")
    assert not folder.is_in_place()
    origin = json.loads(folder.origin.read_text())
    folder.origin.write_text(json.dumps({**origin, "working_folder": str(tmp_path)}))
    assert folder.is_in_place()
    assert not RunFolder(folder.path.rename(tmp_path / "format-1/renamed")).is_in_place()


def test_a_received_folder_cannot_claim_its_place_read_the_environment_or_write_elsewhere(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    folder = RunFolder(tmp_path / "run")
    folder.path.mkdir()
    for claim in ("run", "/proc/self/cwd/run", "//proc/self/cwd/run", "/tmp/../proc/self/cwd/run"):
        folder.origin.write_text(json.dumps({"folder": claim}))
        assert not folder.is_in_place()
    folder.config.write_text("task: {key: '${oc.env:HOME}'}")
    with pytest.raises(Refused, match=r"task\.key calls a resolver"):
        folder.read_saved_config()
    folder.log.symlink_to(tmp_path / "profile")
    with pytest.raises(Refused, match="is a link"), folder.claimed():
        pass


class MakesAFolder:
    def __reduce__(self):
        return os.makedirs, ("mark", 0o777, True)


def edit_config(folder, **sections):
    config = yaml.safe_load((folder / "config.yaml").read_text())
    (folder / "config.yaml").write_text(yaml.safe_dump(config | sections))


def test_no_command_runs_what_a_received_run_names(project):
    project.toy("run", "trainer.max_steps=1")
    mkdir, checkpoint = target("os.mkdir", path="mark"), project.checkpoint("run")
    shutil.copytree(project.path / "run", project.path / "pickled")
    edit_config(project.path / "pickled", checkpoint={"trust": True})
    torch.save({**checkpoint, "extra": MakesAFolder()}, project.path / "pickled/checkpoints/last.ckpt")
    checkpoint["run"]["recipe"]["config"]["model"]["width"] = (mkdir,)
    torch.save(checkpoint, project.path / "sent.ckpt")
    edit_config(project.path / "run", model=mkdir)
    for command in (
        "resume=sent.ckpt",
        "-m resume=sent.ckpt optimizer.lr=0.1,0.2",
        "command=plan run=run",
        "command=export run=run",
        "command=eval run=pickled",
    ):
        assert "checkpoint.trust=true" in project.run(*command.split(), code=2).text
    assert not (project.path / "mark").exists()
    project.run("command=eval", "run=pickled", "checkpoint.trust=true")
    assert (project.path / "mark").exists()


def test_a_runs_project_is_imported_only_in_place_or_with_trust(project, tmp_path):
    project.write("own_net.py", "from tasks.toy import Net\nclass Own(Net): ...")
    project.toy("run", "trainer.max_steps=1", "model._target_=own_net.Own")
    elsewhere = Project(tmp_path)
    elsewhere.run("command=eval", "run=project/run")
    (project.path / "run").rename(tmp_path / "moved")
    assert "checkpoint.trust=true" in elsewhere.run("command=eval", "run=moved", code=2).text
    elsewhere.run("command=eval", "run=moved", "checkpoint.trust=true")
