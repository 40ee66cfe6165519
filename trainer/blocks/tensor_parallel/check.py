"""Finds, on a module's first call, the cheapest mode in which it computes what the whole module does."""

import re
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from trainer.blocks._common.wrapping import wrappers_of
from trainer.blocks.tensor_parallel import TensorParallel
from trainer.blocks.tensor_parallel.experts import takes_routing
from trainer.blocks.tensor_parallel.layouts import candidates
from trainer.blocks.tensor_parallel.pairs import Pair
from trainer.blocks.tensor_parallel.plan import SplitPlan
from trainer.blocks.tensor_parallel.regions import (
    Arguments,
    Mode,
    Region,
    hidden_states,
    kind_of,
    replaced,
    token_shares,
)
from trainer.blocks.tensor_parallel.state import TOKENS
from trainer.blocks.tensor_parallel.trial import Mismatch, Trial, isolated
from trainer.chain import Refused

# A projection treats all rows alike, so a few show as much as a batch's logits would.
_SAMPLE_ROWS = 64
MIXED_TENSORS = "mixed torch.Tensor and DTensor"
"""What torch says when code computes with a split weight as if it were whole."""


class Check:
    """Chooses the regions' modes.

    Args:
        settings: The block.
        plan: How the weights are split.
        device: Where the model runs.
        say: Tells the user something.
        trial_class: What tries the modes.
    """

    def __init__(
        self,
        settings: TensorParallel,
        plan: SplitPlan,
        device: torch.device,
        say: Callable[[str], None],
        trial_class: Callable[..., Any] = Trial,
    ) -> None:
        self.trial_class = trial_class
        self.settings, self.plan, self.device, self._say = settings, plan, device, say
        self.said: set[str] = set()
        self.gathered: set[Hashable] = set()
        """The pairs for which no layout has worked, so that the search is not repeated in every layer."""
        self.checkpointed: set[nn.Module] = set()
        """Remembered, because a trial takes their wrappers off while inner regions are checked."""

    def __deepcopy__(self, memo: Any) -> "Check":
        return self

    def __call__(self, region: Region, forward: Callable[..., Any], arguments: Arguments) -> Mode | None:
        """Returns the mode for calls like this one, or None if it has too few tokens to show a fault.

        Raises:
            Refused: If a pair of the user's plan would change the results.
        """
        module = region.module
        style, hidden = self.plan.styles.get(module), hidden_states(arguments)
        is_routed = takes_routing(module, arguments[0]) and module not in self.plan.chosen
        if style == "gather_weights" and not is_routed:
            return Mode(gathers_weights=True)
        if style not in (None, "gather_weights"):
            arguments = self._sample(region, arguments)
        elif hidden is not None and (not hidden.numel() or (hidden.ndim > 2 and hidden.size(TOKENS) == 1)):
            return None
        trial = self.trial_class(region, forward, arguments, self.device)
        checkpointed = self._checkpointed_inside(module)
        return isolated(region, self.device, partial(self._choose, region, trial, checkpointed))

    def _checkpointed_inside(self, root: nn.Module) -> set[nn.Module]:
        """Returns the submodules that run again in backward, when the mode of ``root`` no longer applies."""
        inside = set(root.modules()) - {root}
        self.checkpointed |= {m for m in inside if any(each.runs_in_backward for each in wrappers_of(m))}
        return {part for module in inside & self.checkpointed for part in module.modules()}

    def _sample(self, region: Region, arguments: Arguments) -> Arguments:
        given = next(iter((*arguments[0], *arguments[1].values())))
        if region.module in self.plan.linears:
            return replaced(arguments, given, given.new_zeros(1, _SAMPLE_ROWS, given.size(-1)))
        rows = region.state.splits[region.module, "weight"][1]
        ids = torch.arange(_SAMPLE_ROWS, device=given.device) * (rows - 1) // (_SAMPLE_ROWS - 1)
        return replaced(arguments, given, ids[None])

    def _choose(self, region: Region, trial: Trial, checkpointed: set[nn.Module]) -> Mode:
        try:
            trial.run_whole()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._tell(
                region.name,
                f"cannot be checked, because it fails in fp32 on random weights ({_cause(error)}). Its "
                "weights are all-gathered for each call, which is exact but splits no work.",
            )
            return Mode(gathers_weights=True)
        mode = _attempt(trial, Mode(splits_experts=takes_routing(region.module, trial.arguments[0])))
        if isinstance(mode, Exception):
            self._tell(
                region.name,
                f"needs its weights whole ({_cause(mode)}). They are all-gathered for each call, which is "
                "exact but splits no work.",
            )
            return Mode(gathers_weights=True)
        for pair in region.pairs:
            mode = self._with_pair(region, trial, mode, pair, checkpointed)
        if self.settings.sequence and region.module in self.plan.layers.values():
            if checkpointed:
                raise Refused(
                    f"{self.settings.key('sequence')} splits the tokens for a whole layer, but only a part "
                    f"of {region.name} is recomputed in backward. Checkpoint whole layers, or turn sequence "
                    "off."
                )
            mode = self._with_sequence(region, trial, mode)
        return mode

    def _with_pair(
        self, region: Region, trial: Trial, mode: Mode, pair: Pair, checkpointed: set[nn.Module]
    ) -> Mode:
        owner, plan = region.module, self.plan
        shapes = [(_generic(each.name), each.inputs, each.outputs) for each in (*pair.columns, *pair.rows)]
        description = type(owner), kind_of(trial.arguments), checkpointed.isdisjoint(pair.modules), *shapes
        if description in self.gathered:
            return mode
        others = [m for m in owner.modules() if m is not owner and (m in plan.pairs or m in plan.styles)]
        skipped = {part for other in others for part in other.modules()}
        mismatch = None
        if checkpointed.isdisjoint(pair.modules):
            for layout in candidates(owner, pair, self.settings.degree, skipped):
                result = _attempt(trial, replace(mode, layouts={**mode.layouts, pair: layout}))
                if isinstance(result, Mode):
                    return result
                if isinstance(result, Mismatch):
                    mismatch = mismatch or result
        column, row = pair.columns[0].name, pair.rows[0].name
        if mismatch and self.plan.chosen.issuperset(pair.modules):
            raise Refused(
                f"{self.settings.key('plan')}: with {column} colwise and {row} rowwise, {region.name} "
                f"{mismatch} than the whole module, however its heads are divided. Use colwise_gather_output "
                "and rowwise_split_input for them, or plan=auto."
            )
        self.gathered.add(description)
        self._tell(
            column,
            f"has its output all-gathered, so every rank repeats the work from there to {_generic(row)}. "
            f"To avoid that, the heads must divide by {self.settings.degree}, be independent, and be counted "
            "from the projection's output or from an attribute of the module.",
        )
        return mode

    def _with_sequence(self, region: Region, trial: Trial, mode: Mode) -> Mode:
        hidden = hidden_states(trial.arguments)
        if hidden is not None and hidden.ndim > 2:
            if token_shares(hidden.size(TOKENS), self.settings.degree) is None:
                return replace(mode, is_provisional=True)
            for how in ("scatter", "slice"):
                result = _attempt(trial, replace(mode, sequence=how, for_few_tokens=mode))
                if isinstance(result, Mode):
                    return result
        self._tell(
            region.name,
            "does not treat each token alone outside its attention and MLP, so "
            f"{self.settings.key('sequence')} has no effect on it.",
        )
        return mode

    def tell_of_hook(self, region: Region) -> None:
        """Says why ``region`` runs whole."""
        self._tell(
            region.name,
            "has a hook on one of its modules. So that the hook sees whole activations, its weights are "
            "all-gathered for each call, which is exact but splits no work.",
        )

    def _tell(self, name: str, what: str) -> None:
        """Says it once for all the layers."""
        message = f"tensor_parallel: {_generic(name)} {what}"
        if message not in self.said:
            self.said.add(message)
            self._say(message)


def _attempt(trial: Trial, mode: Mode) -> Mode | Exception:
    """Returns the completed mode, or why it is wrong. All ranks run the same code, and so fail together."""
    try:
        return trial.compare(mode)
    except (Refused, torch.OutOfMemoryError):
        raise
    except Exception as error:
        return error.with_traceback(None)


def _generic(name: str) -> str:
    return re.sub(r"\.\d+\b", ".*", name, count=1)


def _cause(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return f"split, it {error}"
    if MIXED_TENSORS in str(error):
        return "it reads a weight without calling the module that holds it"
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
