"""Checkpoint files: a failed write keeps the old one, and a bad file is named."""

import enum
import errno
import functools
import os
import resource
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from omegaconf import OmegaConf

from tests.engine.kit import Net, Run, assert_same, run_on
from tests.processes import on_ranks
from trainer import Refused
from trainer.engine.checkpoint.io import FORMAT_VERSION, CheckpointNotWritten, SafeCheckpointIO

IO = SafeCheckpointIO()


@contextmanager
def room_for(size):
    """Writes beyond ``size`` fail in the kernel, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


def write_to_a_full_disk(path):
    IO.save_checkpoint({"weights": torch.ones(3)}, path)
    for room in (0, 100, 20_000, 40_500):
        with (
            room_for(room),
            pytest.raises(CheckpointNotWritten, match=r"last\.ckpt.*free some space") as error,
        ):
            IO.save_checkpoint({"weights": torch.zeros(10_000)}, path)
        assert error.value.errno == errno.EFBIG


def test_a_full_disk_leaves_the_old_file_and_nothing_else(tmp_path):
    on_ranks(1, write_to_a_full_disk, tmp_path / "last.ckpt")
    assert [path.name for path in tmp_path.iterdir()] == ["last.ckpt"]
    assert_same(IO.load_checkpoint(tmp_path / "last.ckpt"), {"weights": torch.ones(3)})


def save_on_ranks(path):
    trainer = Run().fit(max_steps=1).trainer
    with room_for(100), pytest.raises(CheckpointNotWritten) as error:
        trainer.save_checkpoint(path)
    return str(error.value)


def test_every_rank_learns_that_a_write_failed(tmp_path):
    first, second = run_on(2, save_on_ranks, tmp_path / "last.ckpt")
    assert first == second and "Could not write" in first


def use_without_rights(folder):
    if os.geteuid() == 0:
        # Permissions do not bind the superuser.
        os.seteuid(65534)
    with pytest.raises(CheckpointNotWritten, match="Permission denied"):
        IO.save_checkpoint({}, folder / "last.ckpt")
    with pytest.raises(Refused, match="Fix its permissions"):
        IO.load_checkpoint(folder / "secret.ckpt")
    return os.listdir(folder)


def test_a_read_only_folder_is_an_error():
    with tempfile.TemporaryDirectory() as name:
        IO.save_checkpoint({}, (folder := Path(name)) / "secret.ckpt")
        (folder / "secret.ckpt").chmod(0)
        folder.chmod(0o555)
        assert on_ranks(1, use_without_rights, folder) == [["secret.ckpt"]]


def test_a_file_cut_anywhere_is_named(tmp_path):
    IO.save_checkpoint({"weights": torch.arange(100.0)}, path := tmp_path / "last.ckpt")
    whole = path.read_bytes()
    for length in range(0, len(whole), 7):
        path.write_bytes(whole[:length])
        with pytest.raises(Refused, match=r"last\.ckpt is damaged"):
            IO.load_checkpoint(path)


def test_a_flipped_bit_is_named_or_changes_nothing(tmp_path):
    saved = {"weights": torch.arange(20.0), "step": 3}
    IO.save_checkpoint(saved, path := tmp_path / "last.ckpt")
    whole, refused = path.read_bytes(), 0
    for position in range(len(whole)):
        damaged = bytearray(whole)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            assert_same(IO.load_checkpoint(path), saved, f"byte {position}")
        except Refused as refusal:
            assert "is damaged" in str(refusal)
            refused += 1
    assert refused > 500


def test_files_without_checksums_and_in_the_old_format_load(tmp_path):
    saved = {"weights": torch.ones(2)}
    torch.save(saved, tmp_path / "old.ckpt", _use_new_zipfile_serialization=False)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save(saved, tmp_path / "unchecked.ckpt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert_same([IO.load_checkpoint(tmp_path / name) for name in ("old.ckpt", "unchecked.ckpt")], [saved] * 2)


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"format_version": FORMAT_VERSION + 1}, tmp_path / "last.ckpt")
    with pytest.raises(Refused, match="Upgrade chain-trainer"):
        Run().fit(tmp_path / "last.ckpt")


def test_objects_load_only_when_trusted(tmp_path):
    IO.save_checkpoint({"path": Path("data")}, path := tmp_path / "last.ckpt")
    with pytest.raises(Refused, match=r"PosixPath.*weights_only=False"):
        IO.load_checkpoint(path)
    assert IO.load_checkpoint(path, weights_only=False) == {"path": Path("data")}


def test_what_is_loaded_keeps_its_sharing_and_outlives_the_file(tmp_path):
    base = torch.arange(10_000.0)
    IO.save_checkpoint({"whole": base, "view": base[5::2]}, path := tmp_path / "last.ckpt")
    loaded = IO.load_checkpoint(path)
    path.write_bytes(b"")
    loaded["whole"][5] = -1
    assert loaded["view"][:2].tolist() == [-1, 7]
    assert loaded["whole"][-1] == 9_999


@pytest.mark.parametrize("version", ["v2", None, (1, 0)])
def test_another_programs_format_version_is_left_alone(version, tmp_path):
    torch.save({"format_version": version, "state_dict": {}}, tmp_path / "other.ckpt")
    assert IO.load_checkpoint(tmp_path / "other.ckpt") == {"format_version": version, "state_dict": {}}


class Configured(Net):
    def __init__(self, config):
        super().__init__()
        self.save_hyperparameters(config)


CONFIG = {"width": 8, "nested": {"sizes": [1, "${width}"], "unset": "???"}}


@pytest.mark.parametrize("exact", [False, True])
def test_a_config_as_hyper_parameters_loads_safely(exact, tmp_path):
    run = Run(module=lambda: Configured(OmegaConf.create(CONFIG)), strategy={"exact_resume": exact})
    run.fit(max_steps=4).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    plain = {"width": 8, "nested": {"sizes": [1, 8], "unset": "???"}}
    assert torch.load(path, weights_only=True)["hyper_parameters"] == plain
    assert run.fit(path).trainer.global_step == 8
    assert Configured.load_from_checkpoint(path).hparams.width == 8


LOAD_IN_A_NEW_PROCESS = """
import sys

import torch
from omegaconf import DictConfig

import trainer.app.commands.train

assert DictConfig not in torch.serialization.get_safe_globals()

from tests.engine.kit import Net
from trainer import ChainStrategy

ChainStrategy().connect(Net())
assert isinstance(torch.load(sys.argv[1], weights_only=True)["hyper_parameters"], DictConfig)
"""


def test_the_command_line_allows_no_configs_but_a_strategy_in_its_process_does(tmp_path):
    run = Run(module=lambda: Configured(OmegaConf.create(CONFIG)))
    run.fit(max_steps=1).trainer.save_checkpoint(path := tmp_path / "last.ckpt")
    command = [sys.executable, "-c", LOAD_IN_A_NEW_PROCESS, path]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


class Mode(enum.Enum):
    FAST = "fast"


def test_under_exact_resume_objects_among_hyper_parameters_are_named(tmp_path):
    config = {"optimizer": functools.partial(torch.optim.SGD), "mode": Mode.FAST, "folder": Path("data")}
    Run(module=lambda: Configured(config)).fit(max_steps=1).trainer.save_checkpoint(tmp_path / "last.ckpt")
    saved = torch.load(tmp_path / "last.ckpt", weights_only=True)["hyper_parameters"]
    assert saved == {"optimizer": "<partial>", "mode": "fast", "folder": "data"}


def test_a_small_file_that_would_take_forever_to_walk_is_refused(tmp_path):
    nested, endless, row = [0], [], [0.0] * 100
    for _ in range(12):
        nested = [nested] * 9
    endless.append(endless)
    for value in (nested, endless):
        torch.save({"value": value}, tmp_path / "odd.ckpt")
        with pytest.raises(Refused, match=r"odd\.ckpt is not a usable checkpoint"):
            IO.load_checkpoint(tmp_path / "odd.ckpt")
    torch.save({"value": [row] * 100}, tmp_path / "fine.ckpt")
    assert IO.load_checkpoint(tmp_path / "fine.ckpt") == {"value": [row] * 100}
