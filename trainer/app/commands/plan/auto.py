"""The policy of ``auto``: chooses the cheapest chain that fits in memory, and gives its reasons."""

import bisect
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch import nn

from trainer.app.commands.plan.forecast import Forecast, Forecaster, data_parallel_size
from trainer.app.commands.plan.machine import Machine
from trainer.blocks import BLOCKS, Auto, GradientMerge, Recompute
from trainer.blocks._common.sizes import show_bytes
from trainer.blocks.amp.runtime import is_native
from trainer.chain import Block, Refused, resolve

# With more micro-batches than this, they get so small that activation checkpointing is faster.
_MAX_MICRO_BATCHES = 8
# The blocks that reduce communication, best first. Each is worth adding once gradient synchronization takes
# this multiple of the compute time.
_COMPRESSORS = {"dgc": 2.0, "localsgd": 2.0, "fp16_allreduce": 0.25}


@dataclass
class Choice:
    """A candidate chain, with the changes to the config that produce it."""

    blocks: list[Block]
    """The whole chain."""
    values: dict[str, Any] = field(default_factory=dict)
    """What changes in the config, by dotted key."""
    reasons: list[str] = field(default_factory=list)
    """One line for the user about each decision."""
    batch: Any = None
    """The micro-batch to forecast on, or None for the config's own batch."""

    def adding(self, block: Block, reason: str) -> "Choice":
        """Returns a copy with ``block``, which replaces any block of the same name."""
        blocks = [*(other for other in self.blocks if other.name != block.name), block]
        values = {**self.values, f"strategy.{block.name}": block.model_dump(mode="json")}
        return Choice(blocks, values, [*self.reasons, f"{block.name}: {reason}"], self.batch)

    def has(self, name: str) -> bool:
        return any(block.name == name for block in self.blocks)

    @property
    def accumulation(self) -> GradientMerge:
        """The chain's gradient accumulation. Without one, an update has a single batch."""
        merges = (block for block in self.blocks if isinstance(block, GradientMerge))
        return next(merges, GradientMerge(k_steps=1))

    def overrides(self) -> str:
        """Returns the changes as command-line overrides."""
        added = [key.removeprefix("strategy.") for key in self.values if key.startswith("strategy.")]
        words = [f"'+strategy=[{','.join(added)}]'"] if added else []
        words += [f"{key}={value}" for key, value in self.values.items() if not key.startswith("strategy.")]
        by_name = {block.name: block for block in self.blocks}
        for name in added:
            block = by_name[name]
            words += [f"{block.key(key)}={getattr(block, key)}" for key in sorted(block.model_fields_set)]
        return " ".join(words)


class Chooser:
    """Adds blocks to those of a config: first the allowed ones that save time, then ones that save memory."""

    def __init__(self, forecaster: Forecaster, machine: Machine, auto: Auto) -> None:
        self.forecaster = forecaster
        self.machine = machine
        self.allow = auto.allow
        self.memory = min(size for size in (auto.memory_bytes, machine.memory) if size is not None)
        """The bytes that one rank may use."""

    def choose(self) -> Choice:
        """Returns the chosen chain.

        Raises:
            Refused: If no chain fits in memory.
        """
        choice = self._choose_blocks()
        if self.machine.device.type == "cpu" and self.forecaster.settings.checkpoint.background:
            forecast = self._forecast(choice)
            if forecast.total_bytes + forecast.costs.resident > self.memory:
                choice.values["checkpoint.background"] = False
                choice.reasons.append("checkpoints: training waits for them, as there is no room for a copy")
        return choice

    def _choose_blocks(self) -> Choice:
        choice = self._with_compression(self._with_amp(Choice(self.forecaster.blocks)))
        plain = self._forecast(choice)
        needs = (
            f"the run needs {show_bytes(plain.total_bytes)} of the {show_bytes(self.memory)} that a rank has"
        )
        if plain.total_bytes <= self.memory:
            choice.reasons.append(f"memory: {needs}, so nothing is added for it")
            return choice
        choice.reasons.append(f"memory: as given, {needs}")
        least = plain.total_bytes
        for sharded in self._shardings(choice):
            costs = self.forecaster.costs(sharded.blocks)[0]
            least = min(least, round(costs.resident + costs.gradients))
            if costs.resident + costs.gradients >= self.memory:
                continue
            if found := self._fit(sharded):
                total = self._forecast(found).total_bytes
                found.reasons.append(f"memory: with these it needs {show_bytes(total)}")
                return found
        raise Refused(
            f"strategy.auto.memory: nothing fits in the {show_bytes(self.memory)} that a rank has. Weights, "
            f"gradients and state alone take {show_bytes(least)}. Give it more memory or more processes, "
            "allow amp, or choose a smaller model or input."
        )

    def _forecast(self, choice: Choice) -> Forecast:
        return self.forecaster.forecast(choice.blocks, choice.batch)

    def _fits(self, choice: Choice) -> bool:
        with suppress(Refused):
            return self._forecast(choice).total_bytes <= self.memory
        return False

    def _with_amp(self, choice: Choice) -> Choice:
        if "amp" not in self.allow or choice.has("amp") or self.forecaster.settings.trainer.precision:
            return choice
        device = self.machine.device
        if device.type == "cuda" or _has_fast_bf16(device):
            return choice.adding(BLOCKS["amp"](), "allowed, and this hardware computes faster in 16 bits")
        choice.reasons.append("amp: left out, because this processor only emulates 16 bits")
        return choice

    def _replicas(self, choice: Choice) -> int:
        return data_parallel_size(resolve(choice.blocks), self.forecaster.world_size)

    def _with_compression(self, choice: Choice) -> Choice:
        """Adds the best allowed block that reduces communication, if the link is slow for this model."""
        allowed = [name for name in _COMPRESSORS if name in self.allow]
        if not allowed:
            return choice
        link_speed, compute_speed = self.machine.link_bytes_per_second, self.machine.flops_per_second
        if holders := resolve(choice.blocks).data_exchanges:
            reason = f"{holders[0].name} synchronizes the gradients"
        elif self._replicas(choice) == 1:
            reason = "a single replica of the model synchronizes no gradients"
        elif not link_speed or not compute_speed:
            reason = "the other ranks are not running, so the link to them cannot be measured"
        else:
            forecast = self._forecast(choice)
            sending = forecast.costs.sent_per_step / link_speed
            computing = forecast.training_pass.flops / compute_speed * choice.accumulation.k_steps
            reason = timing = (
                f"at {show_bytes(link_speed)}/s gradient synchronization takes {sending:.2g} s, "
                f"the compute {computing:.2g} s"
            )
            for name in allowed:
                if sending > _COMPRESSORS[name] * computing:
                    candidate = choice.adding(BLOCKS[name](), f"allowed, and {timing}")
                    problems = self.forecaster.problems(candidate.blocks)
                    if not problems:
                        return candidate
                    reason += f"; {name} would be refused: {problems[0]}"
        choice.reasons.append(f"{', '.join(allowed)}: left out: {reason}")
        return choice

    def _shardings(self, choice: Choice) -> Iterator[Choice]:
        """Yields ``choice`` itself, and then with each stage of sharding that can run, lowest first."""
        yield choice
        if self._replicas(choice) > 1 and not choice.has("sharding"):
            for stage in (1, 2, 3):
                reason = f"stage {stage} is the lowest at which the weights and their state leave room"
                candidate = choice.adding(BLOCKS["sharding"](stage=stage), reason)
                if not self.forecaster.problems(candidate.blocks):
                    yield candidate

    def _fit(self, choice: Choice) -> Choice | None:
        """Returns ``choice`` with what makes its activations fit, or None if nothing does.

        Gradient accumulation adds no compute, so it comes first. Then comes activation checkpointing of whole
        layers, and last a memory budget.
        """
        counts = self._micro_batch_counts()
        if found := self._fewest_micro_batches(
            choice, [count for count in counts if count <= _MAX_MICRO_BATCHES]
        ):
            return found
        if choice.has(Recompute.name):
            return self._fewest_micro_batches(choice, counts)
        reason = "the activations do not fit otherwise"
        for candidate in (choice.adding(Recompute(), reason), choice):
            if found := self._fewest_micro_batches(candidate, counts):
                return found
        smallest = self._with_micro_batches(choice, counts[-1])
        budget = int(self.memory - self.forecaster.costs(smallest.blocks)[0].resident) // 1024
        candidate = smallest.adding(Recompute(budget=f"{max(budget, 1)}KiB"), reason)
        return candidate if self._fits(candidate) else None

    def _fewest_micro_batches(self, choice: Choice, counts: list[int]) -> Choice | None:
        """Returns ``choice`` with the first of ``counts`` that fits, or None. ``counts`` rises from 1."""
        if self._fits(choice):
            return choice
        position = bisect.bisect_left(
            counts, True, lo=1, key=lambda count: self._fits(self._with_micro_batches(choice, count))
        )
        return self._with_micro_batches(choice, counts[position]) if position < len(counts) else None

    def _micro_batch_counts(self) -> list[int]:
        """Returns the numbers of equal micro-batches that give the same update as one batch."""
        forecaster, trainer = self.forecaster, self.forecaster.settings.trainer
        size = forecaster.settings.data.get("batch_size")
        lengths: list[torch.Size] = []
        apply_to_collection(
            forecaster.batch, torch.Tensor, lambda t: lengths.append(t.shape[:1]), allow_frozen=True
        )
        has_batch_norm = any(
            isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
            for module in forecaster.task.modules()
        )
        counts_batches = trainer.accumulate_grad_batches or type(trainer.limit_train_batches) is int
        if type(size) is not int or (size,) not in lengths or counts_batches:
            return [1]
        if has_batch_norm and GradientMerge.name not in self.allow:
            return [1]
        # Batch normalization needs at least two samples.
        most = size // 2 if has_batch_norm else size
        return [count for count in range(1, most + 1) if size % count == 0] or [1]

    def _with_micro_batches(self, choice: Choice, count: int) -> Choice:
        """Returns ``choice`` with each batch divided into ``count``, whose gradients are accumulated."""
        if count == 1 or not choice.accumulation.avg:
            return choice
        size = self.forecaster.settings.data["batch_size"]
        reason = (
            f"batches of {size // count} in place of {size}, merged so that each update sees as many samples"
        )
        result = choice.adding(GradientMerge(k_steps=count * choice.accumulation.k_steps), reason)
        result.values["data.batch_size"] = size // count
        result.batch = apply_to_collection(
            self.forecaster.batch,
            torch.Tensor,
            lambda tensor: tensor[: size // count].clone() if tensor.shape[:1] == (size,) else tensor,
            allow_frozen=True,
        )
        return result


def _has_fast_bf16(device: torch.device) -> bool:
    """Whether the CPU computes in bf16 natively. torch can only tell for x86 processors."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and is_native("bf16", device)
