"""Before the first step: shows that the split model computes what the whole one does, layer by layer.

It takes two checks, and neither needs more than one stage's weights on a device. ``check_cuts`` runs in each
process alone, before the split, and finds any way in which a layer depends on those that its stage skips.
``Check`` runs on the real stages, with the loaded weights, their messages and all other blocks.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn

from trainer.blocks.pipeline import Pipeline, cuts, micro_batches
from trainer.blocks.pipeline.fetching import one_layer_at_a_time
from trainer.blocks.pipeline.layers import Layers, StagePass
from trainer.blocks.pipeline.links import Links
from trainer.blocks.pipeline.passes import BatchPasses, run_step
from trainer.blocks.pipeline.schedule import Schedule
from trainer.blocks.pipeline.survey import Survey, Surveyor
from trainer.blocks.pipeline.values import is_close
from trainer.chain import randomness
from trainer.chain.accumulation import loss_of
from trainer.chain.errors import Problems
from trainer.chain.scheduling import Passes
from trainer.chain.seeds import derive
from trainer.chain.site import SampleStep

Record = dict[str, list[Tensor]]
"""Samples of the outputs of layers, by name. The loss has the empty name."""

_SEED = 0


def check_cuts(settings: Pipeline, layers: Layers, sample: SampleStep, fewest_rows: int) -> None:
    """Compares this stage's layers in a pass of the whole model, and in one that skips the earlier layers."""
    site, runs = layers.site, layers.cuts.runs
    rows, count = cuts.micro_batch_rows(settings, site.module, sample.batch, fewest_rows)
    ranges = micro_batches.row_ranges(rows, count)
    messages: dict[int, list[Tensor]] = {0: []}

    def keep_message(position: int, _: nn.Module, args: Any, kwargs: Any) -> None:
        if position not in messages:
            messages[position] = [tensor.clone() for tensor in layers.message(position, args, kwargs)]

    def recorded(run: range, received: Iterable[Tensor], part: range) -> Record:
        batch = micro_batches.take(sample.batch, part, rows)
        # A stage ends with an exception, and so may a step that needs what only exists once training has
        # begun. If a layer fails, its output is missing from the record.
        with layers.recording() as record, suppress(Exception):
            _add_loss(
                record, run_step(layers, StagePass(run, received), _SEED, lambda: sample.forward(batch))
            )
        return record

    own = [run for run in runs[layers.ranks.rank :: settings.stages] if run.start]
    private = cuts.private_weights(site.module, layers.modules)
    problems: list[str] = []
    with ExitStack() as stack:
        stack.callback(randomness.GlobalState(site.device).restore)
        stack.enter_context(one_layer_at_a_time(site.module, layers.modules, private, site.device))
        for run in own:
            first = layers.modules[layers.cuts.layers[run.start]]
            hook = partial(keep_message, run.start)
            stack.enter_context(first.register_forward_pre_hook(hook, with_kwargs=True))
        if own:
            whole = recorded(range(len(layers.modules)), (), ranges[0])
            # Whatever the skipped layers leave behind now comes from other rows.
            recorded(range(own[-1].start), (), ranges[-1])
        for run in reversed(own):
            names = [*layers.cuts.layers[run.start : run.stop], *([""] if run == runs[-1] else [])]
            split = recorded(run, messages.get(run.start, ()), ranges[0])
            problems[:0] = _differences(settings, layers, split, {n: whole[n] for n in names if n in whole})
    _refuse_together(layers, problems)


class Check:
    """All ranks call ``survey`` and then ``compare``, and all of them refuse together.

    The whole model's values come from a pass in which each stage broadcasts the outputs of its own layers.

    Args:
        settings: The block.
        layers: The wrapped layers.
        forward: Runs the step on the first micro-batch, without side effects.
    """

    def __init__(self, settings: Pipeline, layers: Layers, forward: Callable[[], Any]) -> None:
        self.settings, self.layers, self.forward = settings, layers, forward
        self.whole: Record = {}

    def _whole_step(self) -> Any:
        return run_step(self.layers, None, derive(_SEED, 0), self.forward)

    def _record_whole(self) -> Any:
        with self.layers.recording() as self.whole:
            output = self._whole_step()
        if self.layers.ranks.rank == self.layers.ranks.size - 1:
            _add_loss(self.whole, output)
        return output

    def survey(self) -> Survey | None:
        """Returns what all stages together see of the first micro-batch, or None if the step skips it."""
        layers, site = self.layers, self.layers.site
        output = self._record_whole()
        if site.world.all_reduce_numbers([output is None and not self.whole], "max")[0]:
            return None
        surveyor = Surveyor(site.module, layers.modules, cuts.private_weights(site.module, layers.modules))
        with layers.observed_by(surveyor.watching()):
            output = self._whole_step()
        own = surveyor.survey
        problems = list(own.problems)
        if own.order != layers.cuts.layers:
            problems.append(
                f"training_step calls the layers in the order {', '.join(own.order)}, but the stages were "
                f"cut for {', '.join(layers.cuts.layers)}. Call each layer once in a fixed order, or name "
                f"those that are in {self.settings.key('layers')}."
            )
        problems += [cuts.cannot_cut(own, cut) for cut in layers.cuts.bounds if cut in own.blocked]
        _refuse_together(layers, problems)
        # Only a layer's own stage sees the buffers that it uses.
        positions = layers.ranks.all_gather_object(own.buffer_positions)
        return replace(
            own,
            buffer_positions={name: at for seen in positions for name, at in seen.items()},
            means=() if output is None else surveyor.means_behind(loss_of(output)),
        )

    def compare(self, schedule: Schedule, links: Links) -> None:
        """Sends the first micro-batch through the stages, and compares each layer's output and the loss."""
        layers = self.layers
        if layers.survey.generators:
            # The survey has only now found them, and from here on each pass seeds them.
            self._record_whole()
        with layers.recording() as split:
            passes = BatchPasses(
                layers,
                links,
                schedule.length,
                _SEED,
                lambda *_: self.forward(),
                lambda _, output: _add_loss(split, output),
            )
            schedule.run(1, passes.forward, passes.backward)
            links.wait()
        _refuse_together(layers, _differences(self.settings, layers, split, self.whole))


def announce_state(
    settings: Pipeline, layers: Layers, passes: Passes, micro_batch: Callable[[], Any]
) -> None:
    """Says so if the loss depends on what earlier calls of the step have left in the module."""
    with passes.leaving_no_trace():
        outputs = [run_step(layers, None, _SEED, lambda: passes.forward(micro_batch())) for _ in range(2)]
    losses = [loss_of(output) for output in outputs if output is not None]
    differs = len(losses) == 2 and not is_close(losses[0], losses[1], in_16_bits=False)
    if layers.site.world.all_reduce_numbers([differs], "max")[0]:
        layers.site.say(
            "pipeline: training_step changes something that its loss depends on, such as a counter, a "
            "running mean or a spectral norm's vectors. That happens for each micro-batch, so results differ "
            "from the unsplit run's. Count with self.global_step, make the change in on_train_batch_end, or "
            f"set {settings.key('micro_batches')}=1."
        )


def _add_loss(record: Record, output: Any) -> None:
    if output is not None:
        record[""] = [loss_of(output)]


def _differences(
    settings: Pipeline, layers: Layers, split: Record, whole: Mapping[str, Sequence[Tensor]]
) -> list[str]:
    def agree(got: Sequence[Tensor], wanted: Sequence[Tensor]) -> bool:
        close = partial(is_close, in_16_bits=layers.survey.in_16_bits)
        return len(got) == len(wanted) and all(map(close, got, wanted))

    return [
        f"pipeline: the {f'output of {name}' if name else 'loss'} differs between the split model and the "
        "whole one, so a value reaches it from an earlier stage by another way than a layer's tensor "
        f"arguments. Pass that value as an argument, name larger layers in {settings.key('layers')}, or "
        "remove pipeline."
        for name, wanted in whole.items()
        if not agree(split.get(name, []), wanted)
    ]


def _refuse_together(layers: Layers, problems: list[str]) -> None:
    found = [problem for of_rank in layers.site.world.all_gather_object(problems) for problem in of_rank]
    Problems(found[:1]).refuse()
