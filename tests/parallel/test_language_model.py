"""Packing and the chunked head give plain transformers' losses and gradients, under blocks and on ranks."""

import traceback
import warnings
from dataclasses import dataclass
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, DistributedSampler

from tasks.language_model import LanguageModel
from tests.engine.kit import make_trainer, run_on, world_size
from tests.parallel.harness import Watch
from tests.tasks.language_models import assert_same, build, padded_batch
from trainer import ChainStrategy
from trainer.blocks import Compile, Pipeline, Recompute, Sharding
from trainer.blocks.lora import Lora
from trainer.blocks.tensor_parallel import TensorParallel
from trainer.chain import resolve

pytest.importorskip("peft", reason="needs the lora extra")

# Each step has other lengths, and each rank another number of targets.
BATCHES = [padded_batch(lengths, seed) for seed, lengths in enumerate([(13, 4, 22, 9), (6, 22, 17, 12)])]
SGD = partial(torch.optim.SGD, lr=0.1)
COMPILE = Compile(backend="aot_eager")
ADAPTED_HEAD = Lora(rank=2, targets=["lm_head", "q_proj"])


@dataclass(frozen=True)
class Case:
    family: str
    blocks: tuple = ()
    packing: bool = True
    chunked_head: bool = True
    aux_loss: bool = False


class Observed(LanguageModel):
    """Notes each loss, and the largest number of rows and of logits that the model was called with."""

    rows = logits = 0

    def setup(self, stage):
        super().setup(stage)
        self.model.register_forward_hook(self.note, with_kwargs=True)

    @torch.compiler.disable
    def note(self, model, args, kwargs, output):
        self.rows = max(self.rows, len(kwargs["input_ids"]))
        self.logits = max(self.logits, output.logits.numel())

    def configure_optimizers(self):
        return SGD([weight for weight in self.parameters() if weight.requires_grad])


class Examples(pl.LightningDataModule):
    def __init__(self, size):
        super().__init__()
        self.size = size

    def loader(self, batches):
        rows = [{key: value[row] for key, value in batch.items()} for batch in batches for row in range(4)]
        # The sampler that Lightning would add shuffles, which would put other rows in each step.
        replicas = 4 // self.size
        sampler = DistributedSampler(rows, replicas, self.trainer.global_rank % replicas, shuffle=False)
        return DataLoader(rows, self.size, sampler=sampler)

    def train_dataloader(self):
        return self.loader(BATCHES)

    def val_dataloader(self):
        return self.loader(BATCHES[:1])


def train(case):
    """Returns the second step's gradients and the loss after it, and checks that the shortcuts were taken."""
    task, watch = Observed(build(case.family), case.aux_loss, case.chunked_head, case.packing), Watch()
    pl.seed_everything(0, verbose=False)
    strategy = ChainStrategy(case.blocks)
    trainer = make_trainer(strategy, max_epochs=1, callbacks=[watch], num_sanity_val_steps=0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        trainer.fit(task, Examples(4 * resolve(case.blocks).model_parallel_size // world_size()))
    # A pipeline's forward pass ends early on all stages but the last.
    if task.rows:
        assert (task.rows == 1) == case.packing and (task.logits <= 2) == case.chunked_head
    return {"loss": trainer.callback_metrics["val_loss"], **watch.gradients}


def plain(case):
    """The same from transformers alone, or with adapters from one rank that takes no shortcut."""
    if adapters := tuple(block for block in case.blocks if isinstance(block, Lora)):
        return train(Case(case.family, adapters, False, False))
    model = build(case.family)
    optimizer = SGD(model.parameters())
    for batch in BATCHES:
        optimizer.zero_grad()
        model(**batch, **{"output_router_logits": True} if case.aux_loss else {}).loss.backward()
        optimizer.step()
    gradients = {f"model.{name}": weight.grad for name, weight in model.named_parameters()}
    return {"loss": model(**BATCHES[0]).loss.detach(), **gradients}


def train_all(cases):
    results = []
    for case in cases:
        try:
            results.append(train(case))
        except Exception:
            results.append(traceback.format_exc()[-1800:])
    return results


def check(ranks, cases):
    for case, *results in zip(cases, *run_on(ranks, train_all, cases), strict=True):
        for result in results:
            assert not isinstance(result, str), f"{case}\n{result}"
        expected = plain(case)
        # A pipeline's stage has only its own gradients.
        assert set().union(*results) == set(expected), case
        for result in results:
            assert_same(result, {name: expected[name] for name in result}, label=case)


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_three_families_packed_and_padded(ranks):
    families = ("llama", "gpt2", "gemma2")
    check(ranks, [Case(family, packing=packing) for family in families for packing in (True, False)])


def test_with_activation_checkpointing_and_adapters():
    check(1, [Case("gemma2", (Recompute(),)), Case("llama", (Lora(rank=2), Recompute()))])


@pytest.mark.long
def test_with_the_blocks_of_one_rank():
    budget = Recompute(budget=0.8)
    cases = [Case("gemma2", (budget,)), Case("llama", (budget,), packing=False)]
    cases += [Case("gemma2", (COMPILE,)), Case("llama", (COMPILE, Recompute()))]
    cases += [Case("gemma2", (ADAPTED_HEAD,)), Case("llama", (Lora(rank=2), budget))]
    cases += [Case("mixtral", (block,), aux_loss=True) for block in (Recompute(), budget, COMPILE)]
    check(1, cases)


@pytest.mark.long
def test_with_the_blocks_that_split_a_model():
    cases = [Case("gemma2", (Sharding(stage=stage),)) for stage in (1, 2, 3)]
    cases += [Case("gpt_oss", (Sharding(),)), Case("llama", (Sharding(stage=1), Recompute(budget=0.9)))]
    for split in (Sharding(), TensorParallel(), Pipeline(micro_batches=2)):
        cases += [Case("gemma2", (split, Recompute())), Case("llama", (split, Lora(rank=2)))]
        cases += [Case("phi", (split, ADAPTED_HEAD))]
    cases += [Case("llama", (TensorParallel(sequence=True),))]
    cases += [Case("mixtral", (TensorParallel(),), aux_loss=True)]
    check(2, cases)
