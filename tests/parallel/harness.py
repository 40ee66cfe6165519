"""Trains a task under any blocks and any number of ranks on the same batches, and compares two such runs.

split = on_ranks(4, train, "llama", [TensorParallel()], "lars")[0]
assert_matches(split, unsplit("llama", "lars"))
"""

import warnings
from collections import Counter
from functools import cache, partial

import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

from tests.engine.kit import make_trainer, notices, world_size
from tests.parallel.models import build, rows
from trainer import ChainStrategy
from trainer.blocks import Lamb, Lars
from trainer.chain import resolve
from trainer.chain.distributed import dtensor

STEPS, BATCH = 5, 8
_SGD = partial(torch.optim.SGD, lr=0.05, momentum=0.9)
# Fused, as on the command line. With the default epsilon, rounding noise in a zero gradient is a whole step.
_ADAMW = partial(torch.optim.AdamW, lr=1e-3, eps=1e-6, fused=True)
RULES = {
    "sgd": (_SGD, []),
    "lars": (_SGD, [Lars(coeff=0.1)]),
    "adam": (_ADAMW, []),
    "lamb": (_ADAMW, [Lamb()]),
}
_ALL_RULES = RULES | {
    "sgd without momentum": (partial(_SGD, momentum=0), []),
    "adafactor": (partial(torch.optim.Adafactor, lr=0.01), []),
}


class Watch(pl.Callback):
    """Notes the whole gradients of the last step, and what this rank holds of each weight and its state."""

    def __init__(self):
        self.gradients, self.held, self.sent_by_step = {}, {}, Counter()

    def on_train_batch_start(self, trainer, *_):
        self.step, self.sent_before = trainer.global_step, trainer.strategy.world.bytes_sent

    def on_train_batch_end(self, trainer, *_):
        self.sent_by_step[self.step] += trainer.strategy.world.bytes_sent - self.sent_before

    def on_before_optimizer_step(self, trainer, module, optimizer):
        grads = {name: p.grad for name, p in module.named_parameters() if p.grad is not None}
        self.gradients = {name: grad.clone() for name, grad in dtensor.gathered(grads).items()}

    def on_train_end(self, trainer, module):
        for name, param in module.named_parameters():
            state = trainer.optimizers[0].state.get(param, {}).values()
            tensors = [dtensor.local(t) for t in (param, *state) if isinstance(t, torch.Tensor)]
            self.held[name] = sum(t.untyped_storage().nbytes() for t in tensors if not t.is_meta)


def train(model, blocks=(), rule="sgd", steps=STEPS, ckpt_path=None, callbacks=(), **settings):
    """Fits ``build(model, **settings)``. The replicas divide each batch of ``BATCH`` rows between them."""
    task, (optimizer, rule_blocks) = build(model, **settings), _ALL_RULES[rule]
    task.configure_optimizers = lambda: optimizer([p for p in task.parameters() if p.requires_grad])
    initial = {name: param.detach().clone() for name, param in task.named_parameters()}
    pl.seed_everything(0, verbose=False)
    strategy, watch = ChainStrategy([*blocks, *rule_blocks], exact_resume=True), Watch()
    trainer = make_trainer(strategy, max_steps=steps, callbacks=[watch, *callbacks], num_sanity_val_steps=0)
    size = BATCH // (world_size() // resolve(blocks).model_parallel_size)
    loaders = DataLoader(rows(STEPS * BATCH), size), DataLoader(rows(BATCH, seed=1), size)
    with notices() as said, warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.fit(task, *loaders, ckpt_path=ckpt_path)
    return {
        "rule": rule,
        "initial": initial,
        "weights": dtensor.gathered({name: param.detach() for name, param in task.named_parameters()}),
        "gradients": watch.gradients,
        "held": watch.held,
        "val_loss": trainer.callback_metrics.get("val_loss"),
        "metrics": strategy.chain.metrics(),
        "bytes_sent": strategy.world.bytes_sent,
        "sent_by_step": watch.sent_by_step,
        "chain": strategy.chain.describe(),
        "said": said,
    }


@cache
def unsplit(model, rule="sgd", blocks=(), **settings):
    """The same run in this process alone."""
    return train(model, blocks, rule, **settings)


def assert_matches(split, whole, atol=1e-5):
    """Compares weights under SGD and LARS. Adam's steps magnify rounding, so there it compares gradients."""
    close = partial(torch.testing.assert_close, rtol=0, atol=atol)
    if whole["rule"] in ("sgd", "lars"):
        assert_weights_match(split, whole, atol)
    else:
        # A stage of a pipeline has only its own.
        assert split["gradients"]
        close(split["gradients"], {name: whole["gradients"][name] for name in split["gradients"]})
    close(split["val_loss"], whole["val_loss"], atol=10 * atol)
    close(split["metrics"], whole["metrics"], rtol=100 * atol)


def assert_weights_match(split, whole, atol):
    torch.testing.assert_close(split["weights"], whole["weights"], rtol=0, atol=atol)
    if atol >= 1e-4:
        # A tolerance that admits 16-bit rounding can be more than a few steps move any weight.
        moved = _distance(whole["initial"], whole["weights"])
        assert _distance(split["weights"], whole["weights"]) <= 0.03 * moved


def _distance(first, second):
    return float(torch.cat([(first[name] - second[name]).flatten() for name in first]).norm())


def share_of_layers(split, whole):
    """The part of the repeated layers' weights and optimizer state that one rank holds."""
    names = [name for name in whole["held"] if any(part.isdigit() for part in name.split("."))]
    return sum(split["held"].get(name, 0) for name in names) / sum(whole["held"][name] for name in names)
