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
from trainer.app.commands.plan.layouts import Layout, model_layouts, shardings
from trainer.app.commands.plan.machine import Machine
from trainer.blocks import BLOCKS, Auto, GradientMerge, Pipeline, Recompute, Sharding, TensorParallel
from trainer.blocks._common.sizes import show_bytes
from trainer.blocks.amp.runtime import is_native
from trainer.chain import Block, Refused, resolve
from trainer.chain.errors import Problems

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
        self.per_node = machine.per_node or forecaster.world_size
        self._batches: dict[int, Any] = {}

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
        Problems(self.forecaster.problems(choice.blocks)).refuse()
        # Tracing a large model takes seconds, so it is skipped where the weights and state rule a chain out.
        least = needed = self._state_bytes(choice)
        if needed <= self.memory:
            needed = self._forecast(choice).total_bytes
            needs = f"the run needs {show_bytes(needed)}"
        else:
            needs = f"weights, gradients and state alone need {show_bytes(needed)}"
        needs += f" of the {show_bytes(self.memory)} that a rank has"
        if needed <= self.memory:
            choice.reasons.append(f"memory: {needs}, so nothing is added for it")
            return choice
        choice.reasons.append(f"memory: as given, {needs}")
        for split in self._splits(choice):
            try:
                needed = self._state_bytes(split)
            except Refused:
                # This model cannot be split so.
                continue
            least = min(least, needed)
            if needed < self.memory and (found := self._fit(split)):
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

    def _state_bytes(self, choice: Choice) -> int:
        """Returns what a rank holds apart from activations."""
        costs = self.forecaster.costs(choice.blocks, choice.batch)[0]
        return round(costs.resident + costs.gradients)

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

    def _splits(self, choice: Choice) -> Iterator[Choice]:
        """Yields ``choice`` itself, with sharding, with a split of the model, and with optimizer offload."""
        yield from self._shardings(choice)
        if self._may_split_model(choice):
            for layout in model_layouts(self.forecaster.world_size, self.per_node):
                split = self._with_layout(choice, layout)
                if not self.forecaster.problems(split.blocks):
                    yield from self._shardings(split)
        if self.machine.device.type == "cuda" and not choice.has(Sharding.name):
            yield choice.adding(Sharding(offload=True), "the optimizer's state fits only in host memory")

    def _may_split_model(self, choice: Choice) -> bool:
        """Whether the user has left the layout open, and some layout may fit."""
        if any(map(choice.has, (TensorParallel.name, Pipeline.name))) or not self._can_resize_batches():
            return False
        costs = self.forecaster.costs(choice.blocks)[0]
        whole = costs.shards * (costs.weights + costs.gradients + costs.optimizer_state)
        return whole / self.forecaster.world_size < self.memory

    def _shardings(self, choice: Choice) -> Iterator[Choice]:
        """Yields ``choice`` itself, and then with each kind of sharding that can run."""
        yield choice
        replicas = self._replicas(choice)
        if replicas > 1 and not choice.has(Sharding.name):
            ranks = self.forecaster.world_size // replicas
            per_node = self.per_node // ranks if self.per_node % ranks == 0 else 1
            for block, reason in shardings(replicas, per_node):
                candidate = choice.adding(block, reason)
                if not self.forecaster.problems(candidate.blocks):
                    yield candidate

    def _with_layout(self, choice: Choice, layout: Layout) -> Choice:
        """Returns ``choice`` with the model split, and with as many samples in an update as before.

        It takes the smallest micro-batches, because even those did not fit on fewer ranks.
        """
        # Fewer ranks now see different batches, so each of them takes more samples.
        size = self._batch_size(choice) * layout.ranks
        result = self._with_batch_size(choice, size)
        result.reasons.append(f"batches: {size} samples for each replica, so that an update sees as many")
        if layout.tensor > 1:
            reason = f"groups of {layout.tensor} inside a node, as nothing fits with fewer ranks to a replica"
            result = result.adding(TensorParallel(degree=layout.tensor), reason)
        if layout.stages == 1:
            return self._with_micro_batches(result, self._micro_batch_counts(result)[-1])
        reason = f"{layout.stages} stages, as nothing fits with fewer ranks to a replica"
        return result.adding(Pipeline(stages=layout.stages, micro_batches=size), reason)

    def _fit(self, choice: Choice) -> Choice | None:
        """Returns ``choice`` with what makes its activations fit, or None if nothing does.

        Gradient accumulation adds no compute, so it comes first. Then comes activation checkpointing of whole
        layers, and last a memory budget.
        """
        counts = self._micro_batch_counts(choice)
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
        budget = int(self.memory - self.forecaster.costs(smallest.blocks, smallest.batch)[0].resident) // 1024
        candidate = smallest.adding(Recompute(budget=f"{max(budget, 1)}KiB"), reason)
        return candidate if self._fits(candidate) else None

    def _fewest_micro_batches(self, choice: Choice, counts: list[int]) -> Choice | None:
        """Returns ``choice`` with the first of ``counts`` that fits, or None. ``counts`` rises from 1."""

        def fits(count: int) -> bool:
            return self._fits(self._with_micro_batches(choice, count))

        # A large model is slow to trace and has room for few samples, so the smallest batches come first.
        if not fits(counts[-1]):
            return None
        position = len(counts) - 1
        if position and fits(counts[-2]):
            position = bisect.bisect_left(counts, True, hi=position - 1, key=fits)
        return self._with_micro_batches(choice, counts[position])

    def _has_batch_norm(self) -> bool:
        return any(
            isinstance(module, nn.modules.batchnorm._BatchNorm) and module.training
            for module in self.forecaster.task.modules()
        )

    def _can_resize_batches(self) -> bool:
        """Whether another ``data.batch_size`` can give the same update, or the user allows the difference."""
        forecaster, trainer = self.forecaster, self.forecaster.settings.trainer
        size = forecaster.settings.data.get("batch_size")
        lengths: list[torch.Size] = []
        apply_to_collection(
            forecaster.batch, torch.Tensor, lambda t: lengths.append(t.shape[:1]), allow_frozen=True
        )
        counts_batches = trainer.accumulate_grad_batches or type(trainer.limit_train_batches) is int
        if type(size) is not int or (size,) not in lengths or counts_batches:
            return False
        return GradientMerge.name in self.allow or not self._has_batch_norm()

    def _batch_size(self, choice: Choice) -> int:
        return choice.values.get("data.batch_size") or self.forecaster.settings.data["batch_size"]

    def _micro_batch_counts(self, choice: Choice) -> list[int]:
        """Returns the numbers of equal micro-batches that give the same update as one batch."""
        # A pipeline cuts the batch itself, and a smaller one would only widen its bubble.
        if not self._can_resize_batches() or f"strategy.{Pipeline.name}" in choice.values:
            return [1]
        size = self._batch_size(choice)
        # Batch normalization needs at least two samples.
        most = size // 2 if self._has_batch_norm() else size
        return [count for count in range(1, most + 1) if size % count == 0] or [1]

    def _with_micro_batches(self, choice: Choice, count: int) -> Choice:
        """Returns ``choice`` with each batch divided into ``count``, whose gradients are accumulated."""
        if count == 1 or not choice.accumulation.avg:
            return choice
        size = self._batch_size(choice)
        reason = (
            f"batches of {size // count} in place of {size}, merged so that each update sees as many samples"
        )
        merged = choice.adding(GradientMerge(k_steps=count * choice.accumulation.k_steps), reason)
        return self._with_batch_size(merged, size // count)

    def _with_batch_size(self, choice: Choice, size: int) -> Choice:
        """Returns a copy of ``choice`` whose batch has ``size`` rows, which repeat if there are too few."""
        if size not in self._batches:
            given = self.forecaster.settings.data["batch_size"]
            self._batches[size] = apply_to_collection(
                self.forecaster.batch,
                torch.Tensor,
                lambda tensor: tensor[torch.arange(size) % given] if tensor.shape[:1] == (given,) else tensor,
                allow_frozen=True,
            )
        values = {**choice.values, "data.batch_size": size}
        return Choice(choice.blocks, values, list(choice.reasons), self._batches[size])


def _has_fast_bf16(device: torch.device) -> bool:
    """Whether the CPU computes in bf16 natively. torch can only tell for x86 processors."""
    return torch.backends.cpu.get_cpu_capability().startswith("AVX") and is_native("bf16", device)
