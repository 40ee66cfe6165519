"""Each rank's own state reaches the one checkpoint file whole, and costs rank 0 no memory for each rank."""

import ctypes
import errno
import os
import re
import socket
import sys
import zipfile
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

from tests.blocks.harness import assert_same, rank
from tests.engine.kit import make_trainer
from tests.engine.test_checkpoint_io import room_for
from tests.lightning.package import pl
from tests.processes import on_ranks
from trainer import ChainStrategy
from trainer.blocks import Dgc, Ema, LocalSgd
from trainer.chain.distributed.group import Ranks
from trainer.engine.checkpoint.async_writer import AsyncWriter
from trainer.engine.checkpoint.io import CheckpointNotWritten, SafeCheckpointIO
from trainer.engine.checkpoint.ranks import gather
from trainer.engine.checkpoint.ranks.gather import gather_for_checkpoint
from trainer.engine.checkpoint.ranks.means import mean_of, mean_over_ranks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

LAYERS, LAYER_BYTES = 8, 1 << 21
CHAINS = {"dgc": [Dgc(sparsity=0.999)], "localsgd": [LocalSgd(k_steps=3), Ema()]}


class Heavy(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(LAYER_BYTES // 4) for _ in range(LAYERS))

    def training_step(self, batch, index):
        return sum(weight[:4096].square().sum() for weight in self.weights) * (1 + rank())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01, momentum=0.9)


def status(name):
    return int(re.search(rf"{name}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


@contextmanager
def measuring(results, name):
    """How far resident memory, mapped files included, rises above what it was."""
    Path("/proc/self/clear_refs").write_text("5")
    before = status("VmRSS")
    yield
    results[name] = status("VmHWM") - before


def peaks(folder):
    # With a fixed threshold, malloc gives every large block back at once.
    ctypes.CDLL(None).mallopt(-3, 1 << 18)
    results = {}
    for name, blocks in CHAINS.items():
        path = folder / f"{name}.ckpt"
        trainer = make_trainer(ChainStrategy(blocks, exact_resume=True), max_steps=2)
        with measuring(results, (name, "fit")):
            trainer.fit(Heavy(), DataLoader(range(32)))
        with measuring(results, (name, "blocking")):
            trainer.save_checkpoint(path)
        trainer.strategy.writer = writer = AsyncWriter(lambda: 1 << 40)
        with measuring(results, (name, "background")):
            with writer.deferring():
                trainer.save_checkpoint(folder / f"{name}-background.ckpt")
            writer.finish()
        resumed = make_trainer(ChainStrategy(blocks, exact_resume=True), max_steps=3)
        with measuring(results, (name, "resume")):
            resumed.fit(Heavy(), DataLoader(range(32)), ckpt_path=path)
    return results


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = {size: tmp_path_factory.mktemp("ranks") for size in (2, 4)}
    yield {size: (on_ranks(size, peaks, folder)[0], folder) for size, folder in folders.items()}
    for path in (path for folder in folders.values() for path in folder.iterdir()):
        path.unlink()


@pytest.mark.parametrize("stage", ["fit", "blocking", "background", "resume"])
@pytest.mark.parametrize("chain", CHAINS)
@pytest.mark.long
def test_rank_0_needs_no_more_memory_at_four_ranks_than_at_two(runs, chain, stage):
    two, four = (runs[size][0][chain, stage] for size in (2, 4))
    # Two more ranks' state is at least eight times this margin.
    assert four < two + LAYERS * LAYER_BYTES // 2


@pytest.mark.parametrize(("chain", "key"), [("dgc", "ranks"), ("localsgd", "replicas")])
@pytest.mark.long
def test_it_is_one_file_that_plain_torch_opens(runs, chain, key):
    folder = runs[4][1]
    assert all(path.suffix == ".ckpt" for path in folder.iterdir())
    tensors = []
    for path in (folder / f"{chain}.ckpt", folder / f"{chain}-background.ckpt"):
        with zipfile.ZipFile(path) as archive:
            assert archive.testzip() is None
        shares = torch.load(path, weights_only=True, mmap=True)["chain"][key]
        if chain == "dgc":
            tensors.append([share["blocks"]["dgc"]["weights.7"]["residual"] for share in shares])
        else:
            tensors.append([share["weights"]["weights.7"] for share in shares])
    assert_same(*tensors)
    assert len({float(tensor.double().sum()) for tensor in tensors[0]}) == 4


def own_ranks():
    return Ranks(rank(), dist.get_world_size(), dist.new_group(backend="gloo"))


def awkward_state(seed):
    """Tensors of random sizes and types, so that they straddle the chunks in every way."""
    generator = torch.Generator().manual_seed(seed)
    if seed % 5 == 2:
        return {"small": torch.rand(3, generator=generator)}
    sizes = torch.randint(0, 5000, (12,), generator=generator).tolist()
    dtypes = [torch.float32, torch.bfloat16, torch.uint8, torch.complex128] * 3
    base = torch.rand(4, 5, 32, 32, generator=generator).to(memory_format=torch.channels_last)
    return {
        "list": [(9 * torch.rand(n, generator=generator)).to(d) for n, d in zip(sizes, dtypes, strict=True)],
        "tied": (base, base[1].mT),
        "odd": [base[0, 0].to_sparse(), torch.tensor(seed), torch.empty(0, 2), torch.ones(1024), seed, None],
    }


def gather_awkward(folder):
    ranks, gather._CHUNK_BYTES = own_ranks(), 4096
    for seed in range(0, 30, 3):
        states = gather_for_checkpoint(awkward_state(seed + rank()), ranks, str(folder / "last.ckpt"))
        if rank() != 0:
            assert states == []
            continue
        SafeCheckpointIO().save_checkpoint({"states": states}, folder / "last.ckpt")
        loaded = torch.load(folder / "last.ckpt", weights_only=True)["states"]
        assert_same(loaded, [awkward_state(seed + other) for other in range(3)])
        for whole, view in (state["tied"] for state in loaded if "tied" in state):
            assert whole.is_contiguous(memory_format=torch.channels_last)
            assert whole.untyped_storage().data_ptr() == view.untyped_storage().data_ptr()

    def block_state(seed):
        state = {"differs": torch.full((2, 3), 2.0**seed), "equal": torch.tensor(0.1), "count": seed}
        return state | {"resized": torch.ones(1 + seed), "nested": {f"only {seed % 2}": torch.ones(1) * seed}}

    expected = block_state(0) | {"differs": torch.full((2, 3), 7 / 3), "nested": {"only 0": torch.ones(1)}}
    torch.testing.assert_close(mean := mean_over_ranks(block_state(rank()), ranks), expected)
    assert_same(mean, mean_of([block_state(other) for other in range(3)]))
    assert_same(mean["equal"], torch.tensor(0.1))
    with mock.patch.object(dist, "broadcast", wraps=dist.broadcast) as broadcast:
        mean_over_ranks({"equal": torch.ones(100), "differs": torch.ones(2) * rank()}, ranks)
    assert [call.args[0].nbytes for call in broadcast.call_args_list] == [8] * 3


def test_values_layouts_ties_and_means_survive_being_gathered(tmp_path):
    on_ranks(3, gather_awkward, tmp_path)


def fail_to_gather(path):
    ranks, state, errors = own_ranks(), {"large": torch.ones(1 << 21)}, []
    for room in (0, 9 << 20):
        with room_for(room), pytest.raises(CheckpointNotWritten, match="Earlier checkpoints") as error:
            gather_for_checkpoint(state, ranks, str(path))
        assert error.value.errno == errno.EFBIG
        errors.append(str(error.value))
    # The ranks are still in step.
    assert len(gather_for_checkpoint(state, ranks, str(path))) == (0 if rank() else 3)
    if rank() == 1:
        send = dist.send

        def send_then_hang_up(*args, **kwargs):
            send(*args, **kwargs)
            raise SystemExit

        dist.send = send_then_hang_up
        with pytest.raises(SystemExit):
            gather_for_checkpoint(state, ranks, str(path))
        shut_down_sockets()
        return errors
    with pytest.raises(RuntimeError, match=r"last\.ckpt: rank 1 has stopped.*Earlier checkpoints are intact"):
        gather_for_checkpoint(state, ranks, str(path))
    return errors


def shut_down_sockets():
    """To the other ranks this is the process's death, but it can still report to the test."""
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            if connection.family in (socket.AF_INET, socket.AF_INET6) and connection.getpeername():
                connection.shutdown(socket.SHUT_RDWR)


def test_a_full_disk_and_a_lost_rank_are_named_on_every_rank(tmp_path):
    (path := tmp_path / "last.ckpt").write_bytes(b"earlier")
    first, *others = on_ranks(3, fail_to_gather, path)
    assert others == [first, first]
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"earlier"
