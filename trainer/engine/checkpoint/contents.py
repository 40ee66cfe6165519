"""What the strategy adds to a Lightning checkpoint, and takes from one."""

import copy
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl
from pytorch_lightning.utilities.model_helpers import is_overridden

from trainer.chain import Refused, Split
from trainer.chain.runtime import State
from trainer.engine.checkpoint import block_state, optimizer_state, serialize
from trainer.engine.checkpoint.io import FORMAT_VERSION
from trainer.engine.checkpoint.rank_states import gather_for_checkpoint
from trainer.engine.checkpoint.sharded.load import for_optimizers

if TYPE_CHECKING:
    from trainer.engine.strategy import ChainStrategy

_STANDARD_KEYS = {"state_dict", "optimizer_states", "lr_schedulers", "callbacks", "loops", "chain"}


def add_to(checkpoint: State, strategy: "ChainStrategy", path: str, shared: State, own: State | None) -> None:
    """``shared`` and ``own`` are the blocks' state. Without ``own``, no rank's share is saved."""
    checkpoint["format_version"] = FORMAT_VERSION
    checkpoint["chain"] = chain = dict(shared)
    if own is not None and "optimizer_states" in checkpoint:
        chain |= {
            "built": strategy.built,
            "members": optimizer_state.members(strategy.optimizers, strategy.weights),
        }
        share = {"blocks": own}
        if strategy.resume_state is not None:
            chain["seed"], share["continuation"] = strategy.seed, strategy.resume_state.state_dict(path)
        if strategy.splits != Split.NOTHING:
            # Each rank writes its own share into the folder.
            chain["ranks"] = [share]
        elif own or strategy.resume_state is not None:
            chain["ranks"] = gather_for_checkpoint(share, strategy.ranks, path)
    for prefix in ("", "datamodule_"):
        if (key := f"{prefix}hyper_parameters") in checkpoint:
            checkpoint[key] = serialize.plain(checkpoint[key], keep_objects=not strategy.exact_resume)
            if f"{prefix}hparams_type" in checkpoint:
                # A class cannot be loaded safely. Given any name, Lightning makes an AttributeDict.
                checkpoint[f"{prefix}hparams_type"] = "AttributeDict"


def for_second_load(checkpoint: State, module: pl.LightningModule) -> State | None:
    """A copy for ``on_load_checkpoint``, if the module keeps state there that an epoch's start may change."""
    if not (is_overridden("on_load_checkpoint", module) and is_overridden("on_train_epoch_start", module)):
        return None
    return {
        key: copy.copy(value) if key in _STANDARD_KEYS else copy.deepcopy(value)
        for key, value in checkpoint.items()
    }


def take_seed(strategy: "ChainStrategy", checkpoint: Mapping[str, Any]) -> None:
    saved = checkpoint.get("chain", {}).get("seed", strategy.seed)
    if saved != strategy.seed and "PL_GLOBAL_SEED" in os.environ:
        strategy.ranks_say(
            f"The run goes on with the checkpoint's seed, {saved}, and not with {strategy.seed}."
        )
    strategy.seed = saved


def load_blocks(strategy: "ChainStrategy", checkpoint: Mapping[str, Any], fitting: bool) -> None:
    chain = strategy.chain
    steps = [checkpoint.get("global_step", 0) // len(chain.updates) for _ in chain.updates]
    saved = checkpoint.get("chain") or block_state.no_state(steps)
    if fitting:
        block_state.check_changes(chain, saved)
    else:
        block_state.say_what_evaluation_lacks(chain, saved)
    block_state.load_shared_state(chain, saved)


def load_optimizers(strategy: "ChainStrategy", checkpoint: State) -> None:
    chain, saved = strategy.chain, checkpoint.get("chain", {})
    optimizers, schedulers = strategy.optimizers, strategy.lr_scheduler_configs
    if not strategy.is_stock and len(checkpoint["optimizer_states"]) < len(optimizers):
        raise Refused(
            "This checkpoint lacks an optimizer's state, so the run cannot go on from it. "
            "Load its weights into the module, and start a new run."
        )
    if strategy.replica_states is not None:
        strategy.replica_states.load(checkpoint)
    if "built" in saved:
        optimizer_state.regroup(optimizers, saved, strategy.built, strategy.weights)
    states = checkpoint["optimizer_states"]
    checkpoint["optimizer_states"] = for_optimizers(states, optimizers, saved, chain.site)
    if "built" in saved and not strategy.is_stock:
        if changes := optimizer_state.restore(optimizers, schedulers, checkpoint, strategy.built):
            chain.site.say(f"The optimizer goes on under new settings: {'; '.join(changes)}.")
    else:
        for optimizer, state in zip(optimizers, checkpoint["optimizer_states"], strict=False):
            optimizer.load_state_dict(state)
        if "built" not in saved or not optimizer_state.same_settings(saved["built"], strategy.built):
            chain.site.say(
                "As in plain Lightning, the optimizer's rate, schedule and options come from the checkpoint."
            )
    if "ranks" in saved:
        block_state.load_own_state(chain, [share["blocks"] for share in saved["ranks"]])
