"""``sharding.offload`` keeps the optimizer's state on the host, and changes no bit of the result."""

from unittest import mock

import torch
from pytorch_lightning import Callback
from pytorch_lightning.callbacks import ModelCheckpoint
from torch import nn

from tests.blocks.harness import Task, adamw, assert_same, sgd, snapshot
from tests.device import stand_in
from tests.device.training import STEPS, WIDTH, loader, trainer_on
from tests.processes import on_ranks
from trainer.blocks import Lamb, Sharding
from trainer.blocks.sharding import offload

LAYERS = 4


class OwnAdam(torch.optim.Adam):
    """Not one of torch's classes, so it might take statistics across tensors."""


def on_device(optimizer):
    """The number of matrices whose state is not on the host."""
    states = [state for param, state in optimizer.state.items() if param.dim() == 2]
    return sum(any(value.dim() and not value.is_cpu for value in state.values()) for state in states)


class Residency(Callback):
    def __init__(self):
        self.between_updates, self.hook_calls = [], []

    def on_train_start(self, trainer, module):
        trainer.optimizers[0].register_step_post_hook(
            lambda *_: self.hook_calls.append(all(param.grad is not None for param in module.parameters()))
        )

    def on_train_batch_start(self, trainer, *_):
        self.between_updates.append(on_device(trainer.optimizers[0]))


RULES = {
    "adamw": (adamw(), []),
    "sgd": (sgd(), []),
    "lamb": (adamw(), [Lamb()]),
    "own": (lambda model: OwnAdam(model.parameters()), []),
}


def train(device, rule, offloads, **options):
    torch.manual_seed(0)
    optimizer, blocks = RULES[rule]
    task = Task(nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))), optimizer)
    ckpt_path, residency, in_updates = options.pop("ckpt_path", None), Residency(), [0]
    to_host = offload.Offload._to_host

    def counting(self, params):
        in_updates.append(on_device(self.optimizer))
        to_host(self, params)

    callbacks = [residency, *options.pop("callbacks", ())]
    trainer = trainer_on([device], [Sharding(offload=offloads), *blocks], callbacks=callbacks)
    with mock.patch.object(offload.Offload, "_to_host", counting):
        trainer.fit(task, loader(64), ckpt_path=ckpt_path)
    result = {"weights": snapshot(task.cpu()), "metrics": trainer.strategy.chain.metrics()}
    return result, residency, max(in_updates)


def check_rules(device, folder):
    for rule in RULES:
        plain, residency, _ = train(device, rule, offloads=False)
        assert residency.between_updates[-1] == LAYERS
        saving = ModelCheckpoint(folder / rule, "{step}", every_n_train_steps=3, save_top_k=-1)
        with mock.patch.object(offload, "OFFLOAD_BUCKET_BYTES", 4 * WIDTH * (WIDTH + 1)):
            unbroken = train(device, rule, True, callbacks=[saving])
            resumed = train(device, rule, True, ckpt_path=folder / rule / "step=3.ckpt")
        assert unbroken[1].hook_calls == [True] * STEPS
        for result, residency, most_in_an_update in (unbroken, resumed):
            assert_same(result["weights"], plain["weights"])
            torch.testing.assert_close(result["metrics"], plain["metrics"])
            assert set(residency.between_updates) == {0}
            assert most_in_an_update == (LAYERS if rule == "own" else 1)


def on_the_stand_in(folder):
    check_rules(stand_in.install(), folder)


def test_the_state_is_on_the_device_one_bucket_at_a_time(tmp_path):
    on_ranks(1, on_the_stand_in, tmp_path)
