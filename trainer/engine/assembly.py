"""Which blocks a Trainer asks for, and the checks that need Lightning to answer."""

from collections.abc import Iterator, Sequence
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.plugins.precision import MixedPrecision, Precision
from torch import nn
from torch.optim import Optimizer

from trainer.blocks._spellings import with_spellings
from trainer.chain import Block, Phase, Plan, Site
from trainer.chain.optimizers import rule_of
from trainer.engine.seams.trainer import clips_itself


def requested_blocks(
    trainer: pl.Trainer, blocks: Sequence[Block], precision: Any, plugin: Precision
) -> list[Block]:
    if precision is None and type(plugin) is not Precision:
        precision = (
            plugin.precision if type(plugin) is MixedPrecision else f"{type(plugin).__name__} (a plugin)"
        )
    # A module that does its own clipping is handed Lightning's two arguments to use as it likes.
    clips = not clips_itself(trainer.lightning_module)
    algorithm = trainer.gradient_clip_algorithm
    return with_spellings(
        blocks,
        precision,
        trainer.gradient_clip_val if clips else None,
        algorithm.value if clips and algorithm else None,
        trainer.accumulate_grad_batches if trainer.accumulate_grad_batches > 1 else None,
    )


def precision_name(plan: Plan) -> str:
    """What ``trainer.precision`` reports while a precision block runs."""
    dtype = getattr(plan.holders(Phase.PRECISION)[0], "dtype", None)
    return "16-mixed" if dtype == "fp16" else "bf16-mixed"


def plugin_problems(plan: Plan, plugin: Precision) -> Iterator[str]:
    steps_itself = type(plugin).optimizer_step is not Precision.optimizer_step
    if plan.blocks and steps_itself and type(plugin) is not MixedPrecision:
        yield (
            f"The precision plugin {type(plugin).__name__} steps the optimizer itself, so {plan.names[0]} could "
            "not act. Remove the plugin, and use the amp block."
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
    # An exchange block hands the optimizer dense gradients.
    for optimizer in () if plan.holders(Phase.EXCHANGE) else optimizers:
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
