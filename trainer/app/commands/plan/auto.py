"""``auto``: the cheapest chain that fits, with the reason for each choice."""

import bisect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import nn

from trainer.app.build.task import build_blocks
from trainer.app.commands.plan.forecast import Forecast, Forecaster
from trainer.app.commands.plan.machine import Machine
from trainer.blocks import BLOCKS, Auto, GradientMerge, Recompute
from trainer.blocks._common.sizes import show_bytes
from trainer.blocks.amp.runtime import is_native
from trainer.chain import Block, Phase, Refused

# Beyond this, batches get so small that recomputing is the faster way.
_MOST_MERGED = 8
# Each compressing block, best first, with the exchange time from which it pays, against a pass's time.
_COMPRESSORS = {"dgc": 2.0, "localsgd": 2.0, "fp16_allreduce": 0.25}


@dataclass
class Choice:
    blocks: list[Block]
    """The whole chain."""
    values: dict[str, Any] = field(default_factory=dict)
    """What changes in the config, by dotted key."""
    reasons: list[str] = field(default_factory=list)
    batch: Any = None

    def adding(self, block: Block, reason: str) -> "Choice":
        blocks = [*(other for other in self.blocks if other.name != block.name), block]
        values = {**self.values, f"strategy.{block.name}": block.model_dump(mode="json")}
        return Choice(blocks, values, [*self.reasons, f"{block.name}: {reason}"], self.batch)

    def has(self, name: str) -> Any:
        return next((block for block in self.blocks if block.name == name), None)

    def overrides(self) -> str:
        """As the command line takes them."""
        added = [key.removeprefix("strategy.") for key in self.values if key.startswith("strategy.")]
        words = [f"'+strategy=[{','.join(added)}]'"] if added else []
        words += [f"{key}={value}" for key, value in self.values.items() if not key.startswith("strategy.")]
        for block in (self.has(name) for name in added):
            words += [f"{block.key(key)}={getattr(block, key)}" for key in sorted(block.model_fields_set)]
        return " ".join(words)


class Chooser:
    def __init__(self, forecaster: Forecaster, machine: Machine, auto: Auto) -> None:
        self.forecaster, self.machine, self.allow = forecaster, machine, auto.allow
        self.room = min(size for size in (auto.memory_bytes, machine.memory) if size is not None)

    def choose(self) -> Choice:
        choice = self._blocks()
        if self.machine.device.type == "cpu" and self.forecaster.settings.checkpoint.background:
            forecast = self._forecast(choice)
            if forecast.total_bytes + forecast.costs.resident > self.room:
                choice.values["checkpoint.background"] = False
                choice.reasons.append("checkpoints: training waits for them, as there is no room for a copy")
        return choice

    def _blocks(self) -> Choice:
        blocks = [block for block in build_blocks(self.forecaster.settings) if block.name != Auto.name]
        choice = self._with_compression(self._with_amp(Choice(blocks)))
        plain = self._forecast(choice)
        needs = (
            f"the run needs {show_bytes(plain.total_bytes)} of the {show_bytes(self.room)} that a rank has"
        )
        if plain.total_bytes <= self.room:
            choice.reasons.append(f"memory: {needs}, so nothing is added for it")
            return choice
        choice.reasons.append(f"memory: as given, {needs}")
        least = plain.total_bytes
        for sharded in self._shardings(choice):
            costs = self.forecaster.costs(sharded.blocks)[0]
            least = min(least, round(costs.resident + costs.gradients))
            if costs.resident + costs.gradients < self.room and (found := self._fit(sharded)):
                found.reasons.append(
                    f"memory: with these it needs {show_bytes(self._forecast(found).total_bytes)}"
                )
                return found
        raise Refused(
            f"strategy.auto.memory: nothing fits in the {show_bytes(self.room)} that a rank has. Weights, "
            f"gradients and state alone take {show_bytes(least)}. Give it more memory or more processes, "
            "allow amp, or choose a smaller model or input."
        )

    def _forecast(self, choice: Choice) -> Forecast:
        return self.forecaster.forecast(choice.blocks, choice.batch)

    def _fits(self, choice: Choice) -> bool:
        with suppress(Refused):
            return self._forecast(choice).total_bytes <= self.room
        return False

    def _with_amp(self, choice: Choice) -> Choice:
        if "amp" not in self.allow or choice.has("amp") or self.forecaster.settings.trainer.precision:
            return choice
        device = self.machine.device
        if device.type == "cuda" or _has_fast_bf16(device):
            return choice.adding(BLOCKS["amp"](), "allowed, and this hardware computes faster in 16 bits")
        choice.reasons.append("amp: left out, because this processor only emulates 16 bits")
        return choice

    def _with_compression(self, choice: Choice) -> Choice:
        allowed = [name for name in _COMPRESSORS if name in self.allow]
        link, arithmetic = self.machine.link_bytes_per_second, self.machine.flops_per_second
        if not allowed:
            return choice
        if holder := next((block for block in choice.blocks if Phase.EXCHANGE in block.phases()), None):
            choice.reasons.append(f"{', '.join(allowed)}: left out: {holder.name} synchronizes the gradients")
            return choice
        why = (
            "one process exchanges nothing" if self.forecaster.world_size == 1 else "no link is here to probe"
        )
        refusals = []
        if link and arithmetic:
            forecast, merge = self._forecast(choice), choice.has(GradientMerge.name)
            sending = forecast.costs.sent_per_step / link
            computing = forecast.training_pass.flops / arithmetic * (merge.k_steps if merge else 1)
            why = f"at {show_bytes(link)}/s the exchange takes {sending:.2g} s, the compute {computing:.2g} s"
            for name in allowed:
                candidate = choice.adding(BLOCKS[name](), f"allowed, and {why}")
                if sending > _COMPRESSORS[name] * computing:
                    if not (problems := self.forecaster.problems(candidate.blocks)):
                        return candidate
                    refusals.append(f"{name} would be refused: {problems[0]}")
        why = "; ".join([why, *refusals])
        choice.reasons.append(f"{', '.join(allowed)}: left out: {why}")
        return choice

    def _shardings(self, choice: Choice) -> Iterator[Choice]:
        yield choice
        if self.forecaster.world_size > 1 and not choice.has("sharding"):
            for stage in (1, 2, 3):
                reason = f"stage {stage} is the lowest at which the weights and their state leave room"
                candidate = choice.adding(BLOCKS["sharding"](stage=stage), reason)
                if not self.forecaster.problems(candidate.blocks):
                    yield candidate

    def _fit(self, choice: Choice) -> Choice | None:
        """Smaller batches cost no arithmetic, so they come first, then whole layers, then a budget."""
        counts = self._splits()
        if found := self._fewest_splits(choice, [count for count in counts if count <= _MOST_MERGED]):
            return found
        if choice.has(Recompute.name):
            return self._fewest_splits(choice, counts)
        reason = "the activations do not fit otherwise"
        for candidate in (choice.adding(Recompute(), reason), choice):
            if found := self._fewest_splits(candidate, counts):
                return found
        smallest = self._split(choice, counts[-1])
        budget = int(self.room - self.forecaster.costs(smallest.blocks)[0].resident) // 1024
        candidate = smallest.adding(Recompute(budget=f"{max(budget, 1)}KiB"), reason)
        return candidate if self._fits(candidate) else None

    def _fewest_splits(self, choice: Choice, counts: list[int]) -> Choice | None:
        if self._fits(choice):
            return choice
        position = bisect.bisect_left(
            counts, True, lo=1, key=lambda count: self._fits(self._split(choice, count))
        )
        return self._split(choice, counts[position]) if position < len(counts) else None

    def _splits(self) -> list[int]:
        """Into how many equal parts a batch can be cut, with the same update as a result."""
        forecaster, trainer = self.forecaster, self.forecaster.settings.trainer
        size = forecaster.settings.data.get("batch_size")
        lengths: list[Any] = []
        apply_to_collection(
            forecaster.batch, torch.Tensor, lambda t: lengths.append(t.shape[:1]), allow_frozen=True
        )
        mixes_samples = any(
            isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
            for module in forecaster.task.modules()
        )
        counts_batches = trainer.accumulate_grad_batches or type(trainer.limit_train_batches) is int
        if type(size) is not int or (size,) not in lengths or counts_batches:
            return [1]
        if mixes_samples and GradientMerge.name not in self.allow:
            return [1]
        return [count for count in range(1, size // (1 + mixes_samples) + 1) if size % count == 0] or [1]

    def _split(self, choice: Choice, count: int) -> Choice:
        merge = choice.has(GradientMerge.name)
        if count == 1 or (merge and not merge.avg):
            return choice
        size = self.forecaster.settings.data["batch_size"]
        reason = (
            f"batches of {size // count} in place of {size}, merged so that each update sees as many samples"
        )
        result = choice.adding(GradientMerge(k_steps=count * (merge.k_steps if merge else 1)), reason)
        result.values["data.batch_size"] = size // count
        result.batch = apply_to_collection(
            self.forecaster.batch,
            torch.Tensor,
            lambda tensor: tensor[: size // count].clone() if tensor.shape[:1] == (size,) else tensor,
            allow_frozen=True,
        )
        return result


def _has_fast_bf16(device: torch.device) -> bool:
    """torch can only tell for x86 processors."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and is_native("bf16", device)
