"""Every registered block on the device, against the CPU, and across a resume."""

import os

import pytest
import torch
import torch.distributed as dist
from pytorch_lightning.callbacks import ModelCheckpoint

from tests.blocks.harness import assert_same
from tests.gpu.device import DEVICE, ON_GPU, block, flat, loader, task_for, trainer_on
from tests.processes import on_ranks
from trainer.blocks import BLOCKS
from trainer.chain import Phase
from trainer.chain.ranks import Ranks

CPU = torch.device("cpu")
ALONE = [(name,) for name in sorted(BLOCKS) if BLOCKS[name]().requirements().min_ranks < 2]
ALONE.append(("recompute", "lamb", "dgc", "ema", "amp", "clip"))
EXCHANGES = [(), *((name,) for name in sorted(BLOCKS) if Phase.EXCHANGE in BLOCKS[name].claims)]


def change(names, devices):
    """What training does to the weights, and the devices that they were on."""
    task = task_for(names)
    start = flat(task)
    trainer_on(devices, [block(name, devices[0]) for name in names]).fit(task, loader())
    return flat(task) - start, task.history[-1]["0.0.bias"].device.type


@pytest.mark.parametrize("names", ALONE, ids="+".join)
def test_a_block_moves_the_weights_as_it_does_on_the_cpu(names):
    (got, where), (want, _) = change(names, [DEVICE]), change(names, [CPU])
    assert where == DEVICE.type
    # In 16 bits the devices round differently, and then a few values change places in a top k.
    share = 0.5 if {"amp", "dgc"} <= set(names) else 0.05 if {"amp", "dgc"} & set(names) else 0.01
    assert (got - want).norm() < share * want.norm()


@pytest.mark.parametrize("names", ALONE, ids="+".join)
def test_a_resumed_run_ends_with_the_same_bits(tmp_path, names):
    blocks, whole, resumed = (
        [block(name, DEVICE) for name in names],
        task_for(names, 0.2),
        task_for(names, 0.2),
    )
    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    first = trainer_on([DEVICE], blocks, callbacks=[saving])
    first.fit(whole, loader())
    second = trainer_on([DEVICE], blocks)
    second.fit(resumed, loader(), ckpt_path=tmp_path / "step=3.ckpt")
    assert 2 * len(resumed.history) == len(whole.history)
    assert_same(flat(resumed), flat(whole))
    for name, runtime in first.strategy.chain.runtimes.items():
        averages = getattr(second.strategy.chain.runtimes[name], "averages", {})
        assert_same(averages, getattr(runtime, "averages", {}))


def regroup(backend, folder, rank, size):
    if dist.is_initialized():
        dist.destroy_process_group()
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=size)


def exchange_on_two(folder):
    devices = [DEVICE, DEVICE]
    # NCCL needs a GPU for each rank, so two that share one talk over gloo.
    if torch.cuda.device_count() > 1:
        devices, rank = [torch.device("cuda", index) for index in range(2)], dist.get_rank()
        torch.cuda.set_device(rank)
        regroup("nccl", folder, rank, 2)
    return {names: change(names, devices) for names in EXCHANGES}


@pytest.fixture(scope="module")
def on_two(tmp_path_factory):
    return on_ranks(2, exchange_on_two, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("names", EXCHANGES, ids=lambda names: "+".join(names) or "ddp")
def test_two_ranks_end_with_one_model_that_has_moved_downhill(on_two, names):
    (first, where), (second, _) = (results[names] for results in on_two)
    assert where == DEVICE.type
    assert_same(first, second)
    assert torch.cosine_similarity(first, on_two[0][()][0], dim=0) > 0.1


class Talkative(Ranks):
    def has_company(self):
        return True


def collectives_in_a_group_of_one(folder):
    regroup("nccl" if ON_GPU else "gloo", folder, 0, 1)
    ranks, results = Talkative(host_group=dist.new_group(backend="gloo")), []
    for dtype in (torch.float32, torch.float16, torch.bfloat16, torch.int32):
        values = torch.arange(8, device=DEVICE).to(dtype)
        ranks.copy_from_first_([values])
        results += [ranks.sum_(values.clone()), ranks.gather(values)[0], ranks.start_gather(values)()[0]]
        results.append(ranks.start_deal(values[None])()[0])
    return dist.get_backend(), [result.tolist() for result in results], ranks.combine([2.0])


def test_the_devices_backend_takes_every_collective_and_type_that_blocks_send(tmp_path):
    (result,) = on_ranks(1, collectives_in_a_group_of_one, tmp_path)
    assert result == ("nccl" if ON_GPU else "gloo", [list(range(8))] * 16, [2.0])
