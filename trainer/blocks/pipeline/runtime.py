"""The runtime of ``pipeline``: one stage."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from trainer.blocks._common.tensors import refuse_lazy
from trainer.blocks.pipeline import Pipeline, cuts, micro_batches
from trainer.blocks.pipeline.check import Check, announce_state, check_cuts
from trainer.blocks.pipeline.layers import EndOfStage, Layers
from trainer.blocks.pipeline.links import Links, header_length
from trainer.blocks.pipeline.passes import BatchPasses
from trainer.blocks.pipeline.placement import PLACEHOLDERS, Placement, SharedBuffers
from trainer.blocks.pipeline.schedule import Schedule
from trainer.blocks.pipeline.weighing import Reduction, count_targets, find_reduction
from trainer.chain import Refused, Site, Step, deferred, randomness
from trainer.chain.distributed import stages
from trainer.chain.runtime import State
from trainer.chain.scheduling import Passes, Scheduler
from trainer.chain.seeds import derive


class Stage(Scheduler):
    """Splits the model as it starts, runs each training batch, and joins the model again when it closes."""

    def __init__(self, settings: Pipeline, site: Site) -> None:
        refuse_lazy(settings.name, site.weights.items())
        self.settings, self.site, self.ranks = settings, site, stages.ranks_of(site.mesh)
        self.earlier_error = sys.exception()
        """The exception that was being handled at the start. Any other in ``close`` is a failure."""
        found = cuts.find_layers(settings, site.module)
        self.found = list(found)
        saved = cuts.saved_cuts(settings, site, found)
        sample = site.sample_step() if saved is None else None
        self.fewest_rows: int = site.saved_states().get(settings.name, {}).get("fewest_rows", 1)
        survey = None
        if sample is not None:
            fewest = cuts.fewest_rows(settings, site.module, found, sample, site.device)
            self.fewest_rows = site.world.broadcast_object(fewest)
            survey = cuts.measure_ahead(settings, site, found, sample, self.fewest_rows)
        self.cuts = saved or site.world.broadcast_object(cuts.cuts_from(settings, site.module, found, survey))
        with ExitStack() as undo:
            self.layers = Layers(site, found, self.cuts)
            undo.callback(self.layers.remove)
            # torch's fused inference path reads the weights of all layers, and passes nested tensors.
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)
            if sample is not None and survey is not None:
                self.layers.survey = replace(survey, generators=[])
                check_cuts(settings, self.layers, sample, self.fewest_rows)
            self.undo = undo.pop_all()
        private = cuts.private_weights(site.module, self.layers.modules)
        stage_of = {name: self.cuts.stage_of(at, settings.stages) for at, name in enumerate(self.cuts.layers)}
        self.placement = Placement(site, {weight: stage_of[layer] for weight, layer in private.items()})
        self.links = Links(self.ranks, site.device, ring=settings.parts > settings.stages)
        self.schedule: Schedule | None = None
        """It exists once the split has been checked."""
        self.buffers = SharedBuffers(site, {}, ())
        self.reduction: Reduction | None = None
        self.in_step = False
        """Whether the other stages may be waiting for a message from this one."""

    def attach(self, optimizers: Sequence[Optimizer]) -> None:
        self.layers.put_hooks_first()
        if optimizers:
            cuts.refuse_layer_drop(self.site.module)
        current = set(self.site.weights.values())
        held = (p for optimizer in optimizers for group in optimizer.param_groups for p in group["params"])
        if not all(self.ranks.all_gather_object(all(param in current for param in held))):
            raise Refused(
                "pipeline divides the module's parameters among the stages, but the optimizer holds others. "
                "Build it in configure_optimizers, from self.parameters()."
            )

    def around_step(self, run: Callable[[], Any]) -> Any:
        current, output = self.layers.current, None
        with suppress(EndOfStage), self.layers.observer:
            output = run()
        # Other blocks hook what a step returns, to learn when its backward pass begins.
        return output if current is None or current.outgoing is None else current.outgoing

    def run_batch(self, batch: Any, passes: Passes) -> None:
        rows, count = cuts.micro_batch_rows(self.settings, self.site.module, batch, self.fewest_rows)
        count = int(passes.partners.all_reduce_numbers([count], "min")[0])
        ranges = micro_batches.row_ranges(rows, count)

        def rows_of(part: range) -> Any:
            return micro_batches.take(batch, part, rows)

        def dry_forward(part: range) -> Any:
            return passes.dry_forward(rows_of(part))

        # The engine seeds this generator for each batch, alike on the stages of one replica.
        seed = int(torch.randint(1 << 62, (), device="cpu"))
        if self.schedule is None:
            self._check(dry_forward, ranges)
        if self.schedule is None:
            return
        if self.reduction is None and self.settings.micro_batches != 1:
            self.reduction = find_reduction(
                self.settings, self.layers, dry_forward, ranges, self.fewest_rows, passes.weight_of
            )
            if self.reduction is not None:
                announce_state(self.settings, self.layers, passes, lambda: rows_of(ranges[0]))
        factors = [1.0]
        if self.ranks.rank == self.ranks.size - 1 and count > 1:
            factors = (self.reduction or Reduction.ROWS).factors(
                [len(part) for part in ranges],
                lambda: [
                    count_targets(self.layers, derive(seed, number), dry_forward, part)
                    for number, part in enumerate(ranges)
                ],
            )

        def finish(number: int, output: Any) -> Tensor | None:
            return passes.count(output, len(ranges[number]) / rows, factors[number])

        batch_passes = BatchPasses(
            self.layers,
            self.links,
            self.schedule.length,
            seed,
            lambda number, runs_again: passes.forward(rows_of(ranges[number]), runs_again),
            finish,
            self.buffers.outside_layers,
        )
        before = self.buffers.checksums()
        self.in_step = True
        self.schedule.run(count, batch_passes.forward, batch_passes.backward)
        self.links.wait()
        self.in_step = False
        self.buffers.synchronize(before)
        # Each stage has left the step elsewhere, and later hooks must draw the same numbers on all of them.
        randomness.reseed(derive(seed, "end"), self.layers.survey.generators, self.site.device)

    def _check(self, dry_forward: Callable[[range], Any], ranges: Sequence[range]) -> None:
        settings, site = self.settings, self.site
        check = Check(settings, self.layers, lambda: dry_forward(ranges[0]))
        if (survey := check.survey()) is None:
            return
        self.layers.survey = survey
        scalars = sum(slot.is_scalar for template in survey.outputs.values() for slot in template.slots)
        length = header_length(max(map(len, survey.carried.values())), scalars)
        schedule = Schedule(settings, self.ranks, self.links.header_group, length)
        check.compare(schedule, self.links)
        owners = {
            name: self.cuts.stage_of(at, settings.stages) for name, at in survey.buffer_positions.items()
        }
        self.buffers, self.schedule = SharedBuffers(site, owners, self.cuts.layers), schedule
        if len(ranges) > 1 and (names := cuts.batch_norms(site.module)):
            site.say(
                f"pipeline: batch norm, as in {names[0]}, takes its statistics over each micro-batch of "
                f"{len(ranges[0])} rows, so results differ from the unsplit run's. For the whole batch's "
                f"statistics, set {settings.key('micro_batches')}=1."
            )
        if len(ranges) < (settings.micro_batches or settings.stages):
            site.say(
                f"pipeline: the first batch allows only {len(ranges)} micro-batches, so each stage waits for "
                f"{settings.bubble(len(ranges)):.0%} of the time. Raise the batch size."
            )

    def after_backward(self) -> None:
        self.placement.sum_shared_gradients()

    def exchange(self, step: Step) -> None:
        self.placement.refuse_unequal_gradients(step.params)
        self.placement.refuse_changed_frozen_weights()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        # Every stage samples for itself, as in generation, and all must draw the same tokens.
        state = randomness.GlobalState(self.site.device)
        state.states = self.ranks.broadcast_object(state.states)
        state.restore()
        yield

    def describe(self) -> str:
        settings, names = self.settings, self.cuts.layers
        runs = [
            names[run[0]] if len(run) == 1 else f"{names[run[0]]} ... {names[run[-1]]}"
            for run in self.cuts.runs
        ]
        return f"{settings.schedule} over {settings.stages} stages: {' | '.join(runs)}"

    def state_dict(self) -> State:
        reduction = None if self.reduction is None else self.reduction.name
        return {
            "found": self.found,
            "layers": self.cuts.layers,
            "bounds": self.cuts.bounds,
            "reduction": reduction,
            "fewest_rows": self.fewest_rows,
        }

    def load_state_dict(self, state: State) -> None:
        self.reduction = None if state["reduction"] is None else Reduction[state["reduction"]]

    def close(self) -> None:
        self.undo.close()
        error = sys.exception()
        if error is not None and error is not self.earlier_error and "meta" in str(error).lower().split():
            error.add_note(PLACEHOLDERS)
        # After a failure the other stages may be gone, and a broadcast would wait for them.
        failed = error is not self.earlier_error and (self.in_step or not isinstance(error, Refused))
        self.placement.restore(fetch=not failed and not deferred.applies_to(self.site.module))
        if error is self.earlier_error:
            self.links.close()
