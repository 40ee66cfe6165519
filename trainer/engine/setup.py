"""Starts the chain that a Trainer asks for, with the checks that need Lightning to answer."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins.precision import MixedPrecision, Precision
from pytorch_lightning.trainer.states import TrainerFn
from torch import nn
from torch.optim import Optimizer

from trainer.blocks._trainer_arguments import with_trainer_arguments
from trainer.chain import Block, Context, Pace, Phase, Plan, Site, Split, resolve
from trainer.chain.asynchronous.exchange import AsyncChain
from trainer.chain.chain import Chain
from trainer.chain.errors import Problems
from trainer.chain.optimizers import facts_of, move_state_to_parameters, rule_of
from trainer.engine.boundary import BoundaryCallback
from trainer.engine.checkpoint.optimizers.parameter_names import members
from trainer.engine.distributed.process_strategy import ProcessStrategy
from trainer.engine.lightning.internals import clips_itself
from trainer.engine.lightning.packages import adapt, class_like
from trainer.engine.micro_batches.sample import sample_step
from trainer.engine.precision import ChainPrecision
from trainer.engine.scheduler_handover import retarget_schedulers


def start_chain(
    strategy: ProcessStrategy, site: Site, blocks: Sequence[Block], exact_resume: bool, undo: ExitStack
) -> Chain:
    """Starts the blocks and, for a fit, builds the optimizers.

    Args:
        strategy: Receives the optimizers and the precision plugin.
        site: Where the blocks run.
        blocks: Those that the user listed. Trainer arguments such as ``precision`` add more.
        exact_resume: As for ``ChainStrategy``.
        undo: Receives what takes every change back.

    Raises:
        Refused: With every reason why the chain cannot run.
    """
    assert strategy.lightning_module is not None
    trainer, problems = strategy.lightning_module.trainer, Problems()
    plugin, precision = strategy.precision_plugin, strategy.requested_precision
    # Lightning would run bf16 instead.
    fp16_on_cpu = str(precision) in ("16", "16-mixed") and site.device.type == "cpu"
    if blocks or exact_resume or fp16_on_cpu:
        with problems.collect():
            blocks = requested_blocks(trainer, blocks, precision, plugin)
        problems.extend(plugin_problems(plugin, precision))
    plan = resolve(blocks)
    if trainer.state.fn == TrainerFn.FITTING:
        site = replace(site, sample_step=partial(sample_step, trainer, site))
    chain = (AsyncChain if plan.pace is Pace.FREE else Chain)(plan, site, problems)
    undo.callback(chain.close)
    if strategy.splits_weights and not any(block.splits() == Split.WEIGHTS for block in plan.data_exchanges):
        strategy.replicate_split_weights(site.module)

    optimizers: list[Optimizer] = []
    if trainer.state.fn == TrainerFn.FITTING:
        if plan.holders(Phase.ACCUMULATE):
            undo.callback(setattr, trainer, "accumulate_grad_batches", trainer.accumulate_grad_batches)
            trainer.accumulate_grad_batches = chain.batches_per_update
        problems.extend(callback_problems(trainer, exact_resume))
        optimizers = _build_optimizers(strategy, trainer, chain, problems)
        if blocks or exact_resume:
            problems.extend(sparse_gradient_problems(plan, site, optimizers))
    else:
        problems.extend(plan.problems)
        problems.refuse()
    chain.attach(optimizers, problems)
    problems.refuse()

    if plan.holders(Phase.PRECISION):
        undo.callback(setattr, strategy, "precision_plugin", plugin)
        name = chain.precision.precision_name()
        strategy.precision_plugin = adapt(ChainPrecision(chain.precision, name), trainer)
        if fp16_on_cpu:
            site.say("The run uses fp16 as asked, whatever Lightning said about bf16.")
    else:
        strategy.setup_precision_plugin()
    return chain


def _build_optimizers(
    strategy: ProcessStrategy, trainer: pl.Trainer, chain: Chain, problems: Problems
) -> list[Optimizer]:
    """The user's optimizers, or those that a block puts in their place."""
    strategy.setup_optimizers(trainer)
    automatic = trainer.lightning_module.automatic_optimization
    context = Context(tuple(map(facts_of, strategy.optimizers)), automatic, strategy.world_size)
    problems.extend(resolve(chain.plan.blocks, context).problems)
    for name, runtime in chain.runtimes.items():
        if runtime in chain.reevaluating and not automatic:
            problems.append(
                f"{name} evaluates the loss again, which needs automatic optimization. Remove {name}, or set "
                "automatic_optimization = True."
            )
        if runtime in chain.reevaluating and chain.scheduler is not None:
            problems.append(
                f"{name} evaluates the loss again, which the engine cannot do for batches that a block cuts "
                f"into micro-batches. Remove {name}, or that block."
            )
    problems.refuse()
    optimizers = []
    for old in strategy.optimizers:
        move_state_to_parameters(old)
        if chain.plan.blocks:
            _use_rank_zero_order(old, chain.site)
        optimizers.append(new := chain.holder(Phase.UPDATE).replace_optimizer(old))
        if new is not old:
            retarget_schedulers(old, new, strategy.lr_scheduler_configs)
    strategy.optimizers = optimizers
    return optimizers


def _use_rank_zero_order(optimizer: Optimizer, site: Site) -> None:
    """Blocks send tensors in the optimizer's order, which differs between ranks if it came from a set."""
    [own] = members([optimizer], site.weights)
    on_rank_zero = site.world.broadcast_object(own)
    for group, names, wanted in zip(optimizer.param_groups, own, on_rank_zero, strict=False):
        if names != wanted and sorted(names) == sorted(wanted) and "" not in names:
            group["params"][:] = [site.weights[name] for name in wanted]


def requested_blocks(
    trainer: pl.Trainer, blocks: Sequence[Block], precision: Any, plugin: Precision
) -> list[Block]:
    """``blocks``, and those that the Trainer's precision, clipping and accumulation arguments stand for."""
    if precision is None and type(plugin) is not class_like(Precision, plugin):
        is_mixed = type(plugin) is class_like(MixedPrecision, plugin)
        precision = plugin.precision if is_mixed else f"{type(plugin).__name__} (a plugin)"
    # A module that does its own clipping is handed Lightning's two arguments to use as it likes.
    clips = not clips_itself(trainer.lightning_module)
    algorithm = trainer.gradient_clip_algorithm
    return with_trainer_arguments(
        blocks,
        precision,
        trainer.gradient_clip_val if clips else None,
        algorithm.value if clips and algorithm else None,
        trainer.accumulate_grad_batches if trainer.accumulate_grad_batches > 1 else None,
    )


def plugin_problems(plugin: Precision, precision: Any) -> Iterator[str]:
    """Why a precision plugin cannot run beside blocks."""
    if type(plugin) is class_like(MixedPrecision, plugin):
        if precision is None and plugin.scaler is not None:
            yield (
                "The MixedPrecision plugin's loss scaler would not be used, because the amp block does the "
                'scaling. Remove the plugin, and use Amp(dtype="fp16").'
            )
    elif type(plugin).optimizer_step is not class_like(Precision, plugin).optimizer_step:
        yield (
            f"The precision plugin {type(plugin).__name__} steps the optimizer itself, so no block could "
            "act. Remove the plugin, and use the amp block."
        )


def callback_problems(trainer: pl.Trainer, exact_resume: bool) -> Iterator[str]:
    """Names the callbacks whose hook would never run."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, BoundaryCallback) and not exact_resume:
            yield (
                f"{type(callback).__name__}.on_boundary would never be called. "
                "Pass exact_resume=True to ChainStrategy."
            )


def sparse_gradient_problems(plan: Plan, site: Site, optimizers: Sequence[Optimizer]) -> Iterator[str]:
    """Names the embeddings that would fail in the first step."""
    tables = {
        module.weight: name
        for name, module in site.module.named_modules()
        if isinstance(module, nn.Embedding | nn.EmbeddingBag)
        and module.sparse
        and module.weight.requires_grad
    }
    # A block that synchronizes gradients hands the optimizer dense ones.
    if plan.data_exchanges:
        return
    for optimizer in optimizers:
        rule = rule_of(optimizer)
        for group in optimizer.param_groups:
            for name in (tables[param] for param in group["params"] if param in tables):
                if site.ranks.size > 1 and site.device.type == "cuda":
                    cause = "NCCL cannot average"
                elif rule in ("adam", "adamw") and not group.get("l1"):
                    cause = f"{rule} cannot use"
                elif rule == "sgd" and group["weight_decay"] and not group.get("l1"):
                    cause = "sgd with weight decay cannot use"
                else:
                    continue
                yield f"{name}.weight has sparse gradients, which {cause}. Build {name} with sparse=False."
