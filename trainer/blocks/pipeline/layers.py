"""What a layer does on a rank: it runs, stands in for another stage's layer, or begins or ends a stage.

During a pass of the schedule, the layers of earlier stages return NaN, so that a value which should have been
received can never pass for a result. At any other time, as in validation, all stages call the model together:
each layer's stage computes it and broadcasts the output, and every rank sees the whole model's values.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks._common.wrapping import ForwardWrapper
from trainer.blocks.pipeline.broadcasting import call_on_owner
from trainer.blocks.pipeline.cuts import Cuts
from trainer.blocks.pipeline.stand_ins import StandIns, overwritten
from trainer.blocks.pipeline.survey import Survey
from trainer.blocks.pipeline.values import Call, tensors_in
from trainer.chain import Refused, Site, randomness
from trainer.chain.distributed import stages
from trainer.chain.seeds import derive
from trainer.chain.trees import map_leaves

_RECORDED_VALUES = 1 << 16


class EndOfStage(Exception):
    """Leaves ``training_step`` at the first layer of the next stage."""


class StagePass:
    """The forward pass of one micro-batch through one run of layers.

    Args:
        run: The positions of the layers to compute. The earlier ones are skipped.
        received: The single numbers that earlier layers returned, then the first layer's arguments.
        filler: What the skipped layers return.
    """

    def __init__(self, run: range, received: Iterable[Tensor], filler: float = math.nan) -> None:
        self.run, self.received, self.filler = run, iter(received), filler
        self.next_position = 0
        self.scalars: list[Tensor] = []
        self.outgoing: list[Tensor] | None = None
        """What to send to the next stage, once the pass has reached it."""
        self.buffers: dict[Tensor, Tensor] = {}
        """The values to put back in buffers that the skipped part of the step has changed."""


class Layers:
    """Installs the wrappers and hooks, and holds the state that they share."""

    def __init__(self, site: Site, layers: Mapping[str, nn.Module], cuts: Cuts) -> None:
        self.site, self.cuts, self.ranks = site, cuts, stages.ranks_of(site.mesh)
        self.modules = {name: layers[name] for name in cuts.layers}
        self.survey = Survey()
        self.current: StagePass | None = None
        self.seed: int | None = None
        """That of the micro-batch that is running."""
        self.in_backward = False
        self._record: dict[str, list[Tensor]] | None = None
        self.observer: AbstractContextManager[Any] = nullcontext()
        """Entered around the step itself, without what the engine does before and after it."""
        self._stand_ins = StandIns(site.device)
        self._wrappers = [
            _Layer(layer, self, position).install() for position, layer in enumerate(self.modules.values())
        ]
        self._hooks: list[Any] = []
        self.put_hooks_first()
        site.layout.eager.update(self.modules.values())

    def put_hooks_first(self) -> None:
        """Call it once all blocks have started, so that their hooks see the input that a stage received."""
        for hook in self._hooks:
            hook.remove()
        self._hooks = [
            layer.register_forward_pre_hook(_Hook(self, position), prepend=True, with_kwargs=True)
            for position, layer in enumerate(self.modules.values())
        ]

    def remove(self) -> None:
        for part in (*self._hooks, *self._wrappers):
            part.remove()

    @contextmanager
    def observed_by(self, observer: AbstractContextManager[Any]) -> Iterator[None]:
        """The one step that runs inside also runs inside ``observer``."""
        self.observer = observer
        try:
            yield
        finally:
            self.observer = nullcontext()

    @contextmanager
    def recording(self) -> Iterator[dict[str, list[Tensor]]]:
        """Gives a dict that receives a sample of the output of each layer that this rank computes."""
        self._record = {}
        try:
            yield self._record
        finally:
            self._record = None

    def reseed(self, *position: object) -> None:
        """Makes the random numbers from here on independent of which layers this rank has skipped."""
        if self.seed is not None:
            randomness.reseed(derive(self.seed, position), self.survey.generators, self.site.device)

    def before_call(self, position: int, args: Any, kwargs: Any) -> Any:
        """Ends the stage, or returns the arguments with those that the stage has received in place."""
        name, current = self.cuts.layers[position], self.current
        if self.in_backward:
            raise Refused(_OWN_CHECKPOINTING.format(name))
        if current is None:
            return None
        if position != current.next_position:
            raise Refused(
                f"training_step called {name} out of turn, but pipeline needs every micro-batch to pass each "
                "layer once, in the order of the first batch. Switch off whatever skips or repeats layers, "
                "such as LayerDrop, or remove pipeline."
            )
        current.next_position += 1
        if position not in (current.run.start, current.run.stop) or position == 0:
            return None
        if position == current.run.stop:
            current.outgoing = self.message(position, args, kwargs)
            raise EndOfStage
        for buffer, value in current.buffers.items():
            buffer.data.copy_(value)
        replaced = {}
        for tensor, received in zip(self._carried(position, args, kwargs), current.received, strict=True):
            if received.requires_grad and not torch.is_grad_enabled():
                raise Refused(_OWN_CHECKPOINTING.format(name))
            replaced[id(tensor)] = overwritten(tensor, received)
        return map_leaves((args, kwargs), lambda _, value: replaced.get(id(value), value))

    def message(self, position: int, args: Any, kwargs: Any) -> list[Tensor]:
        """Returns what a stage that begins with this call needs from the layers before it."""
        assert self.current is not None
        return [*self.current.scalars, *self._carried(position, args, kwargs)]

    def _carried(self, position: int, args: Any, kwargs: Any) -> list[Tensor]:
        tensors = tensors_in((args, kwargs))
        return [tensors[path] for path in self.survey.carried[self.cuts.layers[position]]]

    def call(self, layer: "_Layer", args: Any, kwargs: Any) -> Any:
        """Returns the output of ``layer``, whichever stage holds it."""
        current, position = self.current, layer.position
        self.reseed("before", position)
        if current is None:
            output = self._broadcast(layer, args, kwargs)
        elif position < current.run.start:
            output = self._stand_in(layer, current, args, kwargs)
        else:
            output = self._compute(layer, *args, **kwargs)
            if any(slot.is_scalar for slot in self.survey.outputs[self.cuts.layers[position]].slots):
                template, tensors = Call(args, kwargs).describe(output)
                current.scalars += [
                    t for t, slot in zip(tensors, template.slots, strict=True) if slot.is_scalar
                ]
        self.reseed("after", position)
        return output

    def _compute(self, layer: "_Layer", /, *args: Any, **kwargs: Any) -> Any:
        output = layer.inner(*args, **kwargs)
        if self._record is not None:
            self._record[self.cuts.layers[layer.position]] = [*map(_sample_of, tensors_in(output).values())]
        return output

    def _broadcast(self, layer: "_Layer", args: Any, kwargs: Any) -> Any:
        owner = self.cuts.stage_of(layer.position, self.ranks.size)
        compute = partial(self._compute, layer)
        output, computed = call_on_owner(self.ranks, owner, self.site.device, compute, args, kwargs)
        for tensor in computed:
            if tensor.requires_grad:
                tensor.register_hook(partial(_refuse_backward, self.cuts.layers[layer.position]))
        return output

    def _stand_in(self, layer: "_Layer", current: StagePass, args: Any, kwargs: Any) -> Any:
        def next_scalar() -> Tensor:
            current.scalars.append(next(current.received))
            return current.scalars[-1]

        name = self.cuts.layers[layer.position]
        template = self.survey.outputs[name]
        return self._stand_ins.output(
            name, layer.module, template, (args, kwargs), current.filler, next_scalar
        )


_OWN_CHECKPOINTING = (
    "{} runs under the model's own activation checkpointing or without gradients, where the input that a "
    "stage receives would be lost. Use the recompute block instead, or freeze weights with requires_grad."
)


def _sample_of(tensor: Tensor) -> Tensor:
    # An odd step does not keep to the same few columns.
    return tensor.flatten()[:: tensor.numel() // _RECORDED_VALUES | 1].clone()


def _refuse_backward(layer: str, _: Tensor) -> None:
    raise Refused(
        f"A backward pass outside the training step reached {layer}, but pipeline carries gradients between "
        "stages only for the loss of training_step. Compute it in a run without pipeline."
    )


class _Layer(ForwardWrapper):
    """Hands a layer's calls to ``Layers``. In a copy of the model it calls the layer as it is."""

    def __init__(self, module: nn.Module, layers: Layers | None, position: int) -> None:
        super().__init__(module)
        self.layers, self.position = layers, position

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "layers": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.inner(*args, **kwargs) if self.layers is None else self.layers.call(self, args, kwargs)


class _Hook:
    """Calls ``Layers.before_call``. In a copy of the model it does nothing."""

    def __init__(self, layers: Layers | None, position: int) -> None:
        self.layers, self.position = layers, position

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (None, self.position)

    def __call__(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        return None if self.layers is None else self.layers.before_call(self.position, args, kwargs)
