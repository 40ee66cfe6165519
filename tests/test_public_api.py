"""What version 0.1.0 offered works under its own paths and names, and what docs/public-api.md lists exists.

The names here are written out, so that no change to trainer/compat.py can change what is checked.
"""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path

import pytest
import torch
import yaml

from tests.engine.kit import Run, run_on
from trainer import ChainStrategy, Refused, blocks
from trainer.chain import Block, Context, Needs, Pace, Phase, Runtime, Site, Split, Step

ROOT = Path(__file__).parents[1]

RELEASED_NAMES = {
    "trainer": "ChainStrategy Refused",
    "trainer.app.cli": "main",
    "trainer.blocks.recompute.estimating": "estimate",
    "trainer.chain": "Block Context Needs Pace Phase Plan Refused Runtime Site Split Step resolve",
    "trainer.chain.lazy": "torch",
    "trainer.chain.patterns": "select_modules select_tensors",
    "trainer.chain.runtime": "Layout Runtime Site Step",
    "trainer.chain.service": "Service",
    "trainer.chain.shards": "local",
    "trainer.chain.turns": "Ask Dispatcher Turn",
    "trainer.engine.boundary": "BoundaryCallback",
    "trainer.engine.checkpoint_io": "CheckpointNotWritten SafeCheckpointIO",
    # The targets that saved configs hold.
    "trainer.engine.schedules": "Constant Cosine Linear",
    "trainer.tasks.classification": "Classification",
    "trainer.tasks.model_loss": "ModelLoss",
    "trainer.tasks.regression": "Regression",
    "trainer.tasks.seq2seq": "Seq2Seq",
    "trainer.tasks.data.pairs": "Pairs",
    "trainer.tasks.language_model": "LanguageModel",
    "trainer.tasks.data.idx": "Idx",
    "trainer.tasks.data.image_folder": "ImageFolder",
    "trainer.tasks.data.labelled_text": "LabelledText",
    "trainer.tasks.data.text": "Text",
    "trainer.tasks.models.cnn": "CNN",
    "trainer.tasks.models.gpt": "GPT GPTClassifier",
    "trainer.tasks.models.huggingface": "causal_lm classifier image_classifier seq2seq",
    "trainer.tasks.models.resnet": "ResNet",
    "trainer.tasks.models.timm": "classifier",
}

RELEASED_KEYS = {
    "ASync": "k_steps max_staleness",
    "Amp": "dtype keep_fp32 master_weights init_loss_scaling incr_every_n_steps decr_every_n_nan_or_inf "
    "incr_ratio decr_ratio use_dynamic_loss_scaling",
    "Auto": "memory allow",
    "Clip": "by max",
    "Compile": "backend mode dynamic",
    "Dgc": "sparsity rampup_begin_step rampup_step min_numel",
    "Ema": "decay thres_steps zero_debias begin_step exclude",
    "Fp16Allreduce": "dtype",
    "GradientMerge": "k_steps avg",
    "Lamb": "weight_decay exclude_from_weight_decay always_adapt",
    "Lars": "coeff weight_decay epsilon exclude_from_weight_decay",
    "LocalSgd": "k_steps begin_step adaptive max_k_steps",
    "Recompute": "checkpoints budget offload scratch",
    "Sharding": "stage layers",
}

SYNCHRONOUS_HOOKS = (
    *("forward_context", "loss_scale", "unscale", "conclude", "window", "compressed", "exchange"),
    *("before_backward", "after_backward", "agreed", "transform", "replace_optimizer", "after_update"),
    *("attach", "rehearse", "around_step", "after_batches", "before_update", "weights_changed"),
    *("evaluating", "describe", "metrics", "state_dict", "load_state_dict", "rank_state_dict"),
    *("load_rank_state_dict", "close"),
)
ASYNCHRONOUS_HOOKS = ("begin_turns", "next_turn", "before_turn", "gather", "end_turns")


def missing(module, names):
    return [f"{module}.{name}" for name in names if not hasattr(import_module(module), name)]


def leading_fields(cls, names):
    """Whether ``names`` are the first fields of ``cls``, so that positional arguments keep their meaning."""
    return [field.name for field in dataclasses.fields(cls)][: len(names.split())] == names.split()


def test_the_released_names_import():
    assert [name for module, names in RELEASED_NAMES.items() for name in missing(module, names.split())] == []


def test_every_released_module_imports():
    packages = yaml.safe_load((ROOT / "tests/released_modules.yaml").read_text())
    modules = [f"{package}.{name}" for package, names in packages.items() for name in names.split()]
    assert len(modules) > 150
    failed = []
    for module in modules:
        try:
            import_module(module)
        except ImportError as error:
            failed.append(f"{module}: {error}")
    assert failed == []


def test_the_names_on_the_page_import_and_cover_every_built_in_target():
    page = (ROOT / "docs/public-api.md").read_text(encoding="utf-8").split("## Earlier names")[0]
    rows = {
        module: re.findall(r"`(\w+)`", cells)
        for module, cells in re.findall(r"^\| `(trainer[\w.]*)` \|(.*)", page, re.MULTILINE)
    }
    assert [name for module, names in rows.items() for name in missing(module, names)] == []
    listed = {f"{module}.{name}" for module, names in rows.items() for name in names}
    configs = "\n".join(path.read_text() for path in (ROOT / "conf").rglob("*.yaml"))
    targets = set(re.findall(r"_target_: (trainer\.[\w.]+)", configs))
    assert targets and targets <= listed
    for package in ("trainer", "trainer.chain"):
        assert set(rows[package]) == set(import_module(package).__all__)


@pytest.mark.parametrize("name", RELEASED_KEYS)
def test_a_block_keeps_its_keys(name):
    assert set(RELEASED_KEYS[name].split()) <= getattr(blocks, name).model_fields.keys()


def test_arguments_declarations_and_fields_keep_their_names():
    from trainer.chain.turns import Ask, Turn

    from trainer.blocks.recompute.estimating import Estimate, estimate
    from trainer.chain.costs import Costs
    from trainer.chain.runtime import Layout

    arguments = {"blocks", "exact_resume", "allow_changed_data", "validate_every_n_steps", "pad_evaluation"}
    assert arguments <= inspect.signature(ChainStrategy).parameters.keys()
    assert list(inspect.signature(estimate).parameters)[:4] == [
        *("module", "forward", "settings", "keeps_gradients")
    ]
    refusal = Refused("One.", "Two.")
    assert isinstance(refusal, ValueError) and list(refusal.problems) == ["One.", "Two."]

    declarations = "name claims needs conflicts rule order pace fixed_on_resume"
    methods = "requirements phases conflict splits key forecast start"
    assert [name for name in f"{declarations} {methods}".split() if not hasattr(blocks.Ema, name)] == []
    phases = {"PRECISION", "MODULE", "ACCUMULATE", "EXCHANGE", "GRADIENT", "UPDATE", "AFTER_UPDATE"}
    assert phases <= Phase.__members__.keys()
    assert {"TOGETHER", "APART", "FREE"} <= Pace.__members__.keys()
    assert (Split.NOTHING, Split.STATE, Split.WEIGHTS) == (0, 1, 2)

    assert leading_fields(Site, "module device ranks weights layout")
    assert leading_fields(Layout, "narrow owners eager")
    assert leading_fields(Step, "optimizer index params local loss")
    assert leading_fields(Needs, "rules without_options automatic one_evaluation min_ranks")
    assert leading_fields(Context, "optimizers automatic world_size")
    assert leading_fields(Estimate, "peak_bytes plain_peak_bytes extra_flops description flops")
    assert leading_fields(
        Costs,
        "world_size trainable weights states_per_weight gradients optimizer_state block_state "
        "batches_per_step buffers sent_per_step",
    )
    assert Ask(place=1, not_before=2, wants_meeting=True) == (1, 2, True)
    assert Turn(step=1, known=2, meetings=[3]) == (1, 2, [3])


class ChecksOverflow(Runtime):
    def unscale(self, step):
        super().unscale(step)
        return torch.zeros(())

    def rank_state_dict(self):
        return {**super().rank_state_dict(), "value": 1}


def recording(base, hooks, calls):
    """A subclass of ``base`` that defines each hook, notes its calls, and calls ``super()``."""

    def hook(name):
        def call(self, *args, **kwargs):
            calls.add(name)
            return getattr(super(cls, self), name)(*args, **kwargs)

        return call

    cls = type("Recording", (base,), {name: hook(name) for name in hooks})
    return cls


def train_and_resume(tmp_path):
    calls = set()

    class Everything(Block):
        claims = tuple(Phase)
        pace = Pace.APART

        def start(self, site):
            return recording(ChecksOverflow, SYNCHRONOUS_HOOKS, calls)()

    run = Run([Everything()])
    stopped = run.fit(max_steps=2)
    stopped.trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    run.fit(tmp_path / "stopped.ckpt", max_steps=4)
    assert stopped.trainer.strategy.chain.plan.names == ["everything"]
    assert stopped.trainer.strategy.chain.metrics() == {}
    return calls


def test_the_synchronous_hooks_are_called_under_their_released_names(tmp_path):
    # Validation calls after_batches on several ranks only.
    assert run_on(2, train_and_resume, tmp_path)[0] == set(SYNCHRONOUS_HOOKS)
    assert len(SYNCHRONOUS_HOOKS + ASYNCHRONOUS_HOOKS) == 32


class Alternating(Block):
    """An asynchronous block as 0.1.0 had them, on plain ``Runtime``. The workers make alternate steps."""

    claims = (Phase.EXCHANGE,)
    pace = Pace.FREE

    def start(self, site):
        from trainer.chain.turns import Turn

        class Worker(Runtime):
            calls = []

            def begin_turns(self, step, updates, followers):
                self.calls.append("begin_turns")
                super().begin_turns(step, updates, followers)

            def next_turn(self, ask):
                self.calls.append("next_turn")
                mine = ask.place % site.ranks.size == site.ranks.rank
                return Turn(ask.place if mine else None, ask.place, [])

            def before_turn(self):
                self.calls.append("before_turn")
                return super().before_turn()

            def gather(self, saving):
                self.calls.append("gather")
                site.ranks.average_(list(site.weights.values()))
                super().gather(saving)

            def end_turns(self):
                self.calls.append("end_turns")
                super().end_turns()

        return Worker()


def train_asynchronously():
    outcome = Run([Alternating()], validation=None).fit(max_steps=4)
    return outcome.trainer.strategy.chain.runtimes["alternating"].calls, outcome.module.first.weight.detach()


def test_the_asynchronous_hooks_are_called_under_their_released_names():
    (calls, weight), (other_calls, other_weight) = run_on(2, train_asynchronously)
    assert set(calls) == set(ASYNCHRONOUS_HOOKS)
    assert calls.count("before_turn") == other_calls.count("before_turn") == 2
    assert weight.equal(other_weight)


class UsesRanks(Block):
    claims = (Phase.AFTER_UPDATE,)

    def start(self, site):
        ranks, rank = site.ranks, site.ranks.rank

        def own():
            return torch.tensor([rank + 1.0])

        assert ranks.size == 2 and ranks.has_company() and not ranks.alone
        assert ranks.sum_(own()).tolist() == [3]
        assert ranks.gather(own()).tolist() == ranks.start_gather(own())().tolist() == [[1], [2]]
        assert ranks.start_deal(torch.tensor([[0.0], [10.0]]) + rank)().tolist() == [
            [10 * rank],
            [10 * rank + 1],
        ]
        ranks.average_([mean := own()])
        ranks.copy_from_first_([first := own()])
        ranks.copy_from_(1, [second := own()])
        assert (mean.item(), first.item(), second.item()) == (1.5, 1, 2)
        param = torch.nn.Parameter(torch.zeros(1))
        param.grad = own()
        ranks.average_gradients_([param])
        assert param.grad.item() == 1.5
        assert ranks.combine([rank + 1]) == [3] and ranks.combine([rank], "max") == [1]
        assert ranks.share(rank) == 0 and ranks.collect(rank) == [0, 1]
        assert ranks.collect_on_first(rank) == ([] if rank else [0, 1])
        before = ranks.bytes_sent
        ranks.count_all_reduce(100)
        assert ranks.bytes_sent == before + 100 and ranks.timeout.total_seconds() > 0
        torch.distributed.barrier(ranks.host_group)
        with ranks.going_alone(), pytest.raises(Refused):
            ranks.share(0)
        return Runtime()


def use_ranks():
    return Run([UsesRanks()], validation=None).fit(max_steps=1).trainer.strategy.chain.plan.names


def test_the_released_methods_of_site_ranks_work_on_two_ranks():
    assert run_on(2, use_ranks) == [["uses_ranks"]] * 2
