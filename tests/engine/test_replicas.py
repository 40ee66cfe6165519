"""Replicas that drift apart fail the run, and signals are handled on all ranks together."""

import os
import signal
import time

import pytest
import torch

from tests.engine.kit import Net, Run, SaveAtBoundaries, assert_same, rank, run_on
from tests.lightning.package import environments, pl
from trainer.blocks import Clip, Dgc, Ema, Sharding
from trainer.engine.distributed.replica_check import ReplicasDiffer


class Changing(pl.Callback):
    """Changes a weight on rank 1 after step 2, in a way that keeps its sum or nearly its value."""

    def __init__(self, how):
        self.how = how

    def on_train_batch_end(self, trainer, module, *_):
        if (trainer.global_step, rank()) == (2, 1):
            weight = module.first.weight.data
            weight.copy_(weight.flip(0) if self.how == "reorder" else weight.nextafter(weight + 1))


class OwnWeight(Net):
    _ddp_params_and_buffers_to_ignore = ["first.weight"]


def outcomes(folder):
    def outcome(run, *callbacks):
        try:
            return " ".join(run.fit(callbacks=callbacks, max_steps=3).said)
        except ReplicasDiffer as error:
            return f"failed: {error}"

    found = {
        "at a save": outcome(Run(), Changing("reorder"), SaveAtBoundaries(folder)),
        "at the end": outcome(Run([Clip()], strategy={"exact_resume": False}), Changing("last bit")),
        "under dgc": outcome(Run([Dgc(min_numel=1)]), Changing("last bit")),
        "its own": outcome(Run(module=OwnWeight), Changing("reorder")),
        "sharded": outcome(Run([Sharding()]), SaveAtBoundaries(folder / "sharded")),
    }
    torch.set_num_threads(1 + rank())
    found["other threads, rounding"] = outcome(Run(), Changing("last bit"))
    found["other threads"] = outcome(Run(), Changing("reorder"))
    return found


def test_replicas_that_differ_fail_on_every_rank_before_anything_is_saved(tmp_path):
    first, second = run_on(2, outcomes, tmp_path)
    for found in (first, second):
        failed = {
            case for case, text in found.items() if text.startswith("failed") and "first.weight" in text
        }
        assert failed == {"at a save", "at the end", "under dgc", "other threads"}
    assert "differ by rounding" in first["other threads, rounding"]
    assert [path.name for path in tmp_path.glob("*.ckpt")] == ["1.ckpt"]


class Signalled(pl.Callback):
    """Rank 0 gets the signal inside step 2, while rank 1 already waits for it in a collective."""

    def __init__(self, number):
        self.number = number

    def on_before_backward(self, trainer, module, loss):
        if (trainer.global_step, rank()) == (1, 0):
            time.sleep(0.2)
            os.kill(os.getpid(), self.number)


def requeued_and_resumed(folder, exact):
    os.environ.update(SLURM_JOB_ID="7", SLURM_PROCID=str(rank()), SLURM_LOCALID=str(rank()), SLURM_NODEID="0")
    os.environ.update(SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", PATH=f"{folder}:{os.environ['PATH']}")
    strategy = {"cluster_environment": environments.SLURMEnvironment(), "exact_resume": exact}
    run = Run([Dgc(min_numel=1), Ema()], strategy=strategy, trainer={"default_root_dir": folder})
    whole = run.fit(callbacks=[Signalled(signal.SIGUSR1)])
    if exact:
        resumed = run.fit(folder / "hpc_ckpt_1.ckpt")
        assert_same(resumed.state(), whole.state())
    with pytest.raises(pl.utilities.exceptions.SIGTERMException):
        run.fit(callbacks=[Signalled(signal.SIGTERM)], default_root_dir=folder / "other")


@pytest.mark.parametrize("exact", [False, True])
def test_lightnings_requeue_and_sigterm_wait_for_the_end_of_the_update(tmp_path, exact):
    (tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "$@" >> {tmp_path}/requeued\n')
    (tmp_path / "scontrol").chmod(0o755)
    run_on(2, requeued_and_resumed, tmp_path, exact)
    assert torch.load(tmp_path / "hpc_ckpt_1.ckpt")["global_step"] == 2
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"


def in_each_ranks_own_order():
    def optimizer(params):
        return torch.optim.SGD(list(params)[:: -1 if rank() else 1], lr=0.1)

    for block in (Dgc(min_numel=1), Sharding(stage=1)):
        differing = Run([block], lambda: Net(optimizer)).fit(max_steps=2)
        same = Run([block], lambda: Net(lambda params: torch.optim.SGD(params, lr=0.1))).fit(max_steps=2)
        assert_same(list(differing.module.parameters()), list(same.module.parameters()))


def test_ranks_whose_optimizers_list_the_parameters_in_other_orders_train_one_model():
    run_on(2, in_each_ranks_own_order)
