"""Before the first step: shows that the split model computes what the whole one does.

The whole model's values come from a pass in which each stage computes its own layers and broadcasts every
output, so no rank needs more weights than it holds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks.pipeline import Pipeline, cuts
from trainer.blocks.pipeline.layers import Layers
from trainer.blocks.pipeline.links import Links
from trainer.blocks.pipeline.passes import BatchPasses, run_step
from trainer.blocks.pipeline.schedule import Schedule
from trainer.blocks.pipeline.survey import Survey, Surveyor
from trainer.blocks.pipeline.weighing import Reduction, has_weight, loss_of
from trainer.chain import Refused, Site
from trainer.chain.errors import Problems
from trainer.chain.seeds import derive

_SEED = 0


class Check:
    """All ranks call each method, in the order of their definitions, and all of them refuse together.

    Args:
        settings: The block.
        site: Where it runs.
        layers: The wrapped layers.
        forward: Runs the step, without side effects, on a range of the batch's rows.
        ranges: The rows of each micro-batch.
    """

    def __init__(
        self,
        settings: Pipeline,
        site: Site,
        layers: Layers,
        forward: Callable[[range], Any],
        ranges: Sequence[range],
    ) -> None:
        self.settings, self.site, self.layers = settings, site, layers
        self.forward, self.ranges = forward, ranges
        self.whole: dict[str, list[Tensor]] = {}
        self.output: Any = None

    def _whole_step(self, rows: range, seed: int = _SEED) -> Any:
        return run_step(self.layers, None, derive(seed, 0), lambda: self.forward(rows))

    def _refuse(self, problems: list[str]) -> None:
        found = [problem for of_rank in self.site.world.all_gather_object(problems) for problem in of_rank]
        Problems(found[:1]).refuse()

    def survey(self) -> Survey | None:
        """Returns what all stages together see of the first micro-batch, or None if the step skips it."""
        layers, module = self.layers, self.site.module
        layers.recorded = self.whole
        self.output = self._whole_step(self.ranges[0])
        layers.recorded = None
        if self.site.world.all_reduce_numbers([self.output is None and not self.whole], "max")[0]:
            return None
        surveyor = Surveyor(module, layers.modules, cuts.private_weights(module, layers.modules))
        with layers.observed_by(surveyor.watching()):
            self._whole_step(self.ranges[0])
        own = surveyor.survey
        problems = list(own.problems)
        if own.order != layers.cuts.layers:
            problems.append(
                f"training_step calls the layers in the order {', '.join(own.order)}, but the stages were "
                f"cut for {', '.join(layers.cuts.layers)}. Call each layer once in a fixed order, or name "
                f"those that are in {self.settings.key('layers')}."
            )
        problems += [cuts.cannot_cut(own, cut) for cut in layers.cuts.bounds if cut in own.blocked]
        self._refuse(problems)
        # Only a layer's own stage sees the buffers that it uses.
        positions = layers.ranks.all_gather_object(own.buffer_positions)
        return replace(own, buffer_positions={name: at for seen in positions for name, at in seen.items()})

    def compare(self, schedule: Schedule, links: Links) -> None:
        """Sends the first micro-batch through the stages, and compares each layer's output and the loss."""
        layers, losses = self.layers, []
        split = layers.recorded = {}
        passes = BatchPasses(
            layers,
            links,
            schedule.length,
            _SEED,
            lambda _: self.forward(self.ranges[0]),
            lambda _, output: losses.append(output),
        )
        schedule.run(1, passes.forward, passes.backward)
        links.wait()
        layers.recorded = None
        pairs = [(f"output of {name}", split.get(name, []), whole) for name, whole in self.whole.items()]
        if losses and losses[0] is not None:
            pairs.append(("loss", [loss_of(losses[0])], [loss_of(self.output)]))
        self._refuse(
            [
                f"pipeline: the {what} differs between the split model and the whole one, so a value reaches "
                "it from an earlier stage by another way than a layer's tensor arguments. Pass that value as "
                f"an argument, name larger layers in {self.settings.key('layers')}, or remove pipeline."
                for what, got, wanted in pairs
                if len(got) != len(wanted) or not all(map(self._is_close, got, wanted))
            ]
        )

    def _is_close(self, got: Tensor, wanted: Tensor) -> bool:
        # A GPU may multiply in TF32.
        tolerance = 3e-2 if self.layers.survey.in_16_bits else 1e-4 if wanted.is_cpu else 2e-3
        if got.shape != wanted.shape or not wanted.numel():
            return got.shape == wanted.shape
        scale = float(wanted.double().nan_to_num(0, 0, 0).abs().max())
        return torch.allclose(got.double(), wanted.double(), rtol=0, atol=tolerance * scale, equal_nan=True)

    def reduction(self, count_targets: Callable[[range], float]) -> Reduction | None:
        """Returns how two micro-batches' losses give the loss of their rows together, if this batch shows it.

        Raises:
            Refused: If they do not, as when the loss compares the rows of a batch with each other.
        """
        if self.site.world.all_reduce_numbers([len(self.ranges)], "min")[0] < 2:
            return None
        pair, both = self.ranges[:2], range(self.ranges[0].start, self.ranges[1].stop)
        with _deterministic(self.layers, self.site.module):
            outputs = [self._whole_step(rows) for rows in (*pair, both)]
            outputs.append(self._whole_step(both, seed=_SEED + 1))
        candidates = [Reduction.ROWS, Reduction.SUM]
        targets = []
        if self.layers.survey.means_over_targets == 1 and not has_weight(self.output):
            targets = [count_targets(rows) for rows in pair]
            candidates.insert(0, Reduction.TARGETS)
        fitting = candidates
        if None not in outputs:
            *parts, whole, again = (loss_of(output).double() for output in outputs)

            def fits(reduction: Reduction) -> bool:
                factors = reduction.factors([len(rows) for rows in pair], lambda: targets)
                if has_weight(self.output):
                    factors = Reduction.TARGETS.factors([], lambda: [float(o["weight"]) for o in outputs[:2]])
                joined = math.fsum(f * float(part) for f, part in zip(factors, parts, strict=True) if f)
                return self._is_close(whole.new_tensor(joined).view_as(whole), whole)

            # A step that draws random numbers, such as noise, gives other losses on other rows anyway.
            if whole.isfinite().all() and whole == again:
                fitting = list(filter(fits, candidates))
        everywhere = self.site.world.all_gather_object(fitting)
        if common := [each for each in candidates if all(each in of_rank for of_rank in everywhere)]:
            return common[0]
        raise Refused(
            "pipeline: the losses of micro-batches do not add up to the loss of their rows together, so the "
            'gradient would be wrong. If the loss is a mean over tokens, return {"loss": loss, "weight": '
            "tokens} from training_step. If it compares rows with each other, or the batch's first dimension "
            f"is not its samples, set {self.settings.key('micro_batches')}=1."
        )


@contextmanager
def _deterministic(layers: Layers, module: nn.Module) -> Iterator[None]:
    """Switches off dropout and batch statistics, but leaves the model as a whole in training mode."""
    modes = {part: part.training for part in module.modules()}
    for part in module.modules():
        if part in layers.modules.values() or (
            type(part).__module__.startswith("torch.nn.modules") and not any(part.children())
        ):
            part.eval()
    try:
        yield
    finally:
        for part, training in modes.items():
            part.training = training
