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
from trainer.blocks.pipeline.cuts import Cuts
from trainer.blocks.pipeline.survey import Survey
from trainer.blocks.pipeline.values import Call, Template, tensors_in
from trainer.chain import Refused, Site, randomness
from trainer.chain.distributed import stages
from trainer.chain.seeds import derive
from trainer.chain.trees import map_leaves


class EndOfStage(Exception):
    """Leaves ``training_step`` at the first layer of the next stage."""


class StagePass:
    """The forward pass of one micro-batch through one run of layers.

    Args:
        run: The positions of the layers to compute. The earlier ones are skipped.
        received: The single numbers that earlier layers returned, then the first layer's arguments.
    """

    def __init__(self, run: range, received: Iterable[Tensor]) -> None:
        self.run, self.received = run, iter(received)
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
        self.recorded: dict[str, list[Tensor]] | None = None
        """If set, it receives the outputs of this stage's layers."""
        self.observer: AbstractContextManager[Any] = nullcontext()
        """Entered around the step itself, without what the engine does before and after it."""
        self._inferred: dict[tuple[Any, ...], Template] = {}
        self._wrappers = [
            _Layer(layer, self, position).install() for position, layer in enumerate(self.modules.values())
        ]
        self._hooks: list[Any] = []
        site.layout.eager.update(self.modules.values())

    def add_hooks(self) -> None:
        """Call it once all blocks have started, so that their hooks see the input that a stage received."""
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

    def reseed(self, *position: object) -> None:
        """Makes the random numbers from here on independent of which layers this rank has skipped."""
        if self.seed is not None:
            randomness.reseed(derive(self.seed, position), device=self.site.device)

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
        tensors = tensors_in((args, kwargs))
        carried = [tensors[path] for path in self.survey.carried[name]]
        if position == current.run.stop:
            current.outgoing = [*current.scalars, *carried]
            raise EndOfStage
        for buffer, value in current.buffers.items():
            buffer.data.copy_(value)
        replaced = {id(tensor): _overwritten(name, tensor, next(current.received)) for tensor in carried}
        return map_leaves((args, kwargs), lambda _, value: replaced.get(id(value), value))

    def call(self, layer: "_Layer", args: Any, kwargs: Any) -> Any:
        """Returns the output of ``layer``, whichever stage holds it."""
        current, position = self.current, layer.position
        self.reseed("before", position)
        if current is None:
            output = self._broadcast(layer, args, kwargs)
        elif position < current.run.start:
            output = self._stand_in(layer, current, args, kwargs)
        else:
            output = self._compute(layer, args, kwargs)
            if any(slot.is_scalar for slot in self.survey.outputs[self.cuts.layers[position]].slots):
                template, tensors = Call(args, kwargs).describe(output)
                current.scalars += [
                    t for t, slot in zip(tensors, template.slots, strict=True) if slot.is_scalar
                ]
        self.reseed("after", position)
        return output

    def _compute(self, layer: "_Layer", args: Any, kwargs: Any) -> Any:
        output = layer.inner(*args, **kwargs)
        if self.recorded is not None:
            self.recorded[self.cuts.layers[layer.position]] = [t.clone() for t in tensors_in(output).values()]
        return output

    def _broadcast(self, layer: "_Layer", args: Any, kwargs: Any) -> Any:
        owner, call = self.cuts.stage_of(layer.position, self.ranks.size), Call(args, kwargs)
        if owner == self.ranks.rank:
            output = self._compute(layer, args, kwargs)
            template, tensors = call.describe(output)
            self.ranks.all_gather_object(template)
        else:
            template = self.ranks.all_gather_object(None)[owner]
            tensors = [
                call.tensors[slot.like]
                if slot.passed_on
                else torch.empty(slot.shape, dtype=slot.dtype, device=self.site.device)
                for slot in template.slots
            ]
            output = template.fill(tensors.__getitem__)
        computed = [t for t, slot in zip(tensors, template.slots, strict=True) if not slot.passed_on]
        self.ranks.broadcast_from_(owner, [tensor for tensor in computed if tensor.numel()])
        for tensor in computed:
            if tensor.requires_grad:
                tensor.register_hook(partial(_refuse_backward, self.cuts.layers[layer.position]))
        return output

    def _stand_in(self, layer: "_Layer", current: StagePass, args: Any, kwargs: Any) -> Any:
        """Returns NaN in the shapes of the layer's output, but its single numbers as they were received."""
        arguments = tensors_in((args, kwargs))
        template = self.survey.outputs[self.cuts.layers[layer.position]]
        keeps_shapes = all(s.is_scalar or s.passed_on or s.like in arguments for s in template.slots)
        shapes = None if keeps_shapes else self._infer(layer, args, kwargs).slots

        def tensor_for(number: int) -> Tensor | None:
            slot = template.slots[number]
            if slot.passed_on:
                return arguments.get(slot.like or ())
            if slot.is_scalar:
                current.scalars.append(next(current.received))
                return current.scalars[-1].clone()
            shape = arguments[slot.like or ()].shape if shapes is None else shapes[number].shape
            value = math.nan if slot.dtype.is_floating_point else 0
            return torch.full(shape, value, dtype=slot.dtype, device=self.site.device)

        return template.fill(tensor_for)

    def _infer(self, layer: "_Layer", args: Any, kwargs: Any) -> Template:
        """Finds the shapes of a layer that changes them, by running it on meta tensors."""
        key = layer.position, *((path, t.shape) for path, t in tensors_in((args, kwargs)).items())
        if key not in self._inferred:
            try:
                self._inferred[key] = Call((), {}).describe(_on_meta(layer.module, args, kwargs))[0]
            except (RuntimeError, NotImplementedError) as error:
                raise Refused(
                    f"{self.cuts.layers[layer.position]} changes its input's shape, and a later stage cannot "
                    f"tell how without running it: {error}. Leave it out of strategy.pipeline.layers."
                ) from error
        return self._inferred[key]


_OWN_CHECKPOINTING = (
    "{} runs under the model's own activation checkpointing or without gradients, where the input that a "
    "stage receives would be lost. Use the recompute block instead, or freeze weights with requires_grad."
)


def _overwritten(layer: str, stand_in: Tensor, received: Tensor) -> Tensor:
    """Returns ``received`` as a tensor that the layer may change in place.

    If it can, that is ``stand_in`` itself, which the caller may use again, as in ``x = x + layer(x)``.
    """
    if received.requires_grad and not torch.is_grad_enabled():
        raise Refused(_OWN_CHECKPOINTING.format(layer))
    if stand_in._base is not None:
        return received.clone()
    stand_in.detach_()
    stand_in.data = torch.empty_like(received)
    return stand_in.copy_(received)


class _Forward(nn.Module):
    """Calls a layer's own ``forward``, without its hooks and wrappers."""

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.layer).forward(self.layer, *args, **kwargs)


@torch.no_grad()
def _on_meta(layer: nn.Module, args: Any, kwargs: Any) -> Any:
    def meta(_: Any, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return torch.empty(
            value.shape, dtype=torch.float32 if value.is_floating_point() else value.dtype, device="meta"
        )

    bare = _Forward(layer)
    state = map_leaves(dict([*bare.named_parameters(), *bare.named_buffers()]), meta)
    return torch.func.functional_call(bare, state, *map_leaves((args, kwargs), meta))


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
