"""Small files that would expand without end are refused, under a cap on CPU time and memory."""

import json
import resource
from pathlib import Path

import psutil
import pytest
import torch
from omegaconf import OmegaConf

from tests.processes import CONTEXT
from trainer.app.config.saved import SavedConfig
from trainer.app.run.folder import RunFolder
from trainer.app.run.resume import Source, read_record
from trainer.chain import Refused

ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}]\n" for n in range(25))
MERGES = "a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(40))


def levels(first, following):
    """Each level holds the one before it nine times."""
    return {"a0": first, **{f"a{n + 1}": following(f"${{data.a{n}}}") for n in range(12)}}


TEXTS = levels("x" * 10_000, lambda reference: reference * 9)
INTERPOLATIONS = {
    "text": TEXTS,
    "empty text": levels("", lambda reference: reference * 9),
    "lists": levels([0] * 1000, lambda reference: [reference] * 9),
    "select": levels("x" * 10_000, lambda reference: f"${{oc.select:{reference[2:]}" * 9),
    "create": {"text": ALIASES, "made": "${oc.create:${data.text}}"},
}


def _capped(function, arguments, pipe):
    memory = psutil.Process().memory_info().vms + (1 << 30)
    resource.setrlimit(resource.RLIMIT_AS, (memory, memory))
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    try:
        function(*arguments)
        pipe.send("accepted")
    except Refused as refusal:
        pipe.send(str(refusal))


def assert_too_large(function, *arguments):
    reader, writer = CONTEXT.Pipe(duplex=False)
    process = CONTEXT.Process(target=_capped, args=(function, arguments, writer))
    process.start()
    process.join()
    assert process.exitcode == 0
    assert " than " in reader.recv()


def resolve(data):
    SavedConfig.of(OmegaConf.create({"data": data}), {}, "", [])


def reopen(path):
    Source(RunFolder(path), None).saved_config(trust=False).with_references()


@pytest.mark.parametrize("kind", INTERPOLATIONS)
def test_interpolations(kind):
    assert_too_large(resolve, INTERPOLATIONS[kind])


@pytest.mark.parametrize(
    ("config", "origin"),
    [
        (ALIASES, "{}"),
        (MERGES, "{}"),
        (f"a: &a {'x' * 5000}\nb: [{'*a,' * 2000}]", "{}"),
        ("a: " + "[" * 5000 + "]" * 5000, "{}"),
        (f"data: {json.dumps(TEXTS)}", "{}"),
        ("", "[" * 100_000),
        ("a: x\nb: x", json.dumps({"references": [[["b"], "${a}" * 100]] * 200})),
        ("", json.dumps({"overrides": ["x"] * 200_000})),
    ],
    ids=["aliases", "merges", "long text", "depth", "interpolations", "deep json", "references", "long json"],
)
def test_saved_folders(tmp_path, config, origin):
    (tmp_path / "config.yaml").write_text(f"task: {{}}\n{config}")
    (tmp_path / ".recipe.json").write_text(origin)
    assert_too_large(reopen, tmp_path)


def test_a_saved_config_that_never_ends(tmp_path):
    (tmp_path / "config.yaml").symlink_to(Path("/dev/zero"))
    assert_too_large(reopen, tmp_path)


def test_the_copy_in_a_checkpoint(tmp_path):
    shared = ["x"]
    for _ in range(6):
        shared = [shared] * 9
    record = {"recipe": {"config": {"data": shared}}}
    torch.save({"global_step": 1, "epoch": 0, "optimizer_states": [], "run": record}, tmp_path / "a.ckpt")
    assert_too_large(read_record, tmp_path / "a.ckpt", False)


def test_overrides_hydras_own_keys_and_defaults_lists(project):
    for level in range(8):
        entries = ", ".join(f"/chain/level{level + 1}@part{copy}" for copy in range(9))
        project.write(f"conf/chain/level{level}.yaml", f"defaults: [{entries}]")
    project.write("conf/chain/level8.yaml", "a: 1")
    texts = [f"+data.{key}='{value}'" for key, value in TEXTS.items()]
    for arguments in (
        [*texts, "hydra.run.dir=${data.a12}"],
        [*texts, "--cfg", "job", "--resolve"],
        ["-m", "seed=range(1000000000)"],
        ["+chain=level0"],
    ):
        assert "more than" in project.run(*arguments, code=2, TOY_MEMORY_CAP=str(1 << 30)).text
