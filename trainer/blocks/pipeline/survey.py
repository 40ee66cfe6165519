"""Watches one forward pass: the order of the layers, their cost, and where the model can be cut."""

import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from trainer.blocks.pipeline.flops import FlopCounter
from trainer.blocks.pipeline.means import Mean, averages_values, caller, counted_by
from trainer.blocks.pipeline.values import Call, Template, tensors_in
from trainer.chain import Refused, randomness
from trainer.chain.trees import Keys

# What writing one value costs, in FLOPs. It stands for the operations that memory bandwidth limits.
_FLOPS_PER_VALUE = 20
# These take only the shape, type or device of a tensor: of their first argument, and of their second.
_DESCRIBES = {
    "zeros_like",
    "ones_like",
    "empty_like",
    "full_like",
    "new_zeros",
    "new_ones",
    "new_empty",
    "new_full",
}
_CONVERTS = {"to", "type_as", "expand_as", "view_as", "reshape_as"}
_SELECTS = {"__getitem__", "masked_select", "index_select"}
_READS_VALUES = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "__setitem__"}


@dataclass
class Survey:
    """What a forward pass has shown. A *cut* before layer ``i`` gives that layer to the next stage."""

    order: list[str] = field(default_factory=list)
    """The layers, in the order of their calls."""
    costs: list[float] = field(default_factory=lambda: [0.0])
    """What comes before the first layer, each layer with what precedes the next, and what comes last."""
    written: list[int] = field(default_factory=lambda: [0])
    """For the same parts, the bytes of the tensors that they create."""
    carried: dict[str, list[Keys]] = field(default_factory=dict)
    """For each layer, the paths of the arguments that come from earlier layers."""
    carried_bytes: dict[str, int] = field(default_factory=dict)
    outputs: dict[str, Template] = field(default_factory=dict)
    blocked: dict[int, str] = field(default_factory=dict)
    """The cuts that are impossible, each with the reason."""
    problems: list[str] = field(default_factory=list)
    """Why no cut is possible."""
    in_16_bits: bool = False
    means: tuple[Mean, ...] = ()
    """The first mean in each term of the loss."""
    generators: list[Any] = field(default_factory=list)
    """The model's own random generators, outside the layers, that the step draws from."""
    buffer_positions: dict[str, int] = field(default_factory=dict)
    """For each buffer, the latest layer that had been called when it was last used."""


@dataclass
class _Origin:
    """Where a tensor that depends on a layer was computed."""

    position: int
    """The latest layer that had been called."""
    inside: bool
    """Whether that layer keeps it to itself."""
    is_view: bool = False
    """Whether it is a view made between layers, so that a stage replaces it as an argument only."""
    means: tuple[Mean, ...] = ()
    """The first mean in each of its terms, since the latest layer."""
    is_selection: bool = False
    """Whether the batch's values decide its size, as in ``losses[mask]``."""
    arguments_of: set[int] = field(default_factory=set)


def _is_checkpointed() -> bool:
    callers = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    return "torch.utils.checkpoint" in callers


class Surveyor(TorchFunctionMode):
    """Follows every tensor that depends on a layer, and so would not exist on a later stage.

    Args:
        module: The LightningModule.
        layers: The layers, by name.
        private: The name of the layer that alone holds a parameter, for each such parameter's name.
    """

    def __init__(
        self, module: nn.Module, layers: Mapping[str, nn.Module], private: Mapping[str, str]
    ) -> None:
        super().__init__()
        self.module, self.layers, self.survey = module, layers, Survey()
        self._weights = {
            id(p): (name, private[name]) for name, p in module.named_parameters() if name in private
        }
        self._buffers = {id(buffer): name for name, buffer in module.named_buffers()}
        self._origins = WeakTensorKeyDictionary()
        self._running: tuple[str, Call] | None = None
        self._flops = FlopCounter()
        self._is_paused = False
        self._uncounted = 0.0
        """The cost that the FLOP counter does not see."""
        self._charged = self._cost_at_last_exit = 0.0
        self._written_at_last_exit = 0

    @contextmanager
    def watching(self) -> Iterator[Survey]:
        """Fills the survey from the forward pass that runs inside."""
        with ExitStack() as stack:
            for name, layer in self.layers.items():
                before = layer.register_forward_pre_hook(
                    partial(self._enter, name), prepend=True, with_kwargs=True
                )
                stack.enter_context(before)
                stack.enter_context(layer.register_forward_hook(self._leave))
            stack.callback(self._finish)
            stack.callback(self._note_generators, self._generator_states())
            stack.enter_context(self._flops)
            stack.enter_context(self)
            yield self.survey

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Inside, operations are not the model's."""
        self._is_paused = True
        try:
            yield
        finally:
            self._is_paused = False

    def _generator_states(self) -> dict[Any, str]:
        inside = {part for layer in self.layers.values() for part in layer.modules()}
        values = (v for part in self.module.modules() if part not in inside for v in vars(part).values())
        states = {value: randomness.get_state(value) for value in values if randomness.is_generator(value)}
        return {each: repr(s.tolist() if isinstance(s, Tensor) else s) for each, s in states.items()}

    def _note_generators(self, before: dict[Any, str]) -> None:
        now = self._generator_states()
        self.survey.generators = [each for each, state in before.items() if now.get(each, state) != state]

    @property
    def _position(self) -> int:
        return len(self.survey.order) - 1

    def _cost(self) -> float:
        return self._flops.total + self._uncounted

    def _charge(self, until: float) -> None:
        self.survey.costs[-1] += until - self._charged
        self.survey.costs.append(0.0)
        self.survey.written.append(0)
        self._charged = until

    def _finish(self) -> None:
        self._charge(self._cost_at_last_exit)
        self.survey.costs[-1] = self._cost() - self._charged
        self.survey.written[-2:] = (
            self._written_at_last_exit,
            self.survey.written[-2] - self._written_at_last_exit,
        )

    def _enter(self, name: str, layer: nn.Module, args: Any, kwargs: Any) -> None:
        survey = self.survey
        if name in survey.order:
            survey.problems.append(
                f"training_step calls {name} more than once, but a micro-batch passes each stage once. "
                "Join the inputs into one batch and call the model once, or remove pipeline."
            )
        if _is_checkpointed():
            survey.problems.append(
                f"{name} runs under the model's own activation checkpointing, which would run it again "
                "without the input that its stage received. Switch that off, and use the recompute block."
            )
        self._charge(self._cost())
        survey.order.append(name)
        call = Call(args, kwargs)
        self._running = name, call
        carried = {path: tensor for path, tensor in call.tensors.items() if tensor in self._origins}
        survey.carried[name] = list(carried)
        survey.carried_bytes[name] = sum(tensor.nbytes for tensor in carried.values())
        for tensor in carried.values():
            self._origins[tensor].arguments_of.add(self._position)
            self._use(tensor)

    def _leave(self, layer: nn.Module, args: Any, output: Any) -> None:
        if self._running is None:
            return
        name, call = self._running
        template, tensors = call.describe(output)
        self.survey.outputs[name] = template
        self._running = None
        for tensor in call.tensors.values():
            if (origin := self._origins.get(tensor)) is not None and origin.is_view:
                origin.arguments_of.discard(self._position)
        for slot, tensor in zip(template.slots, tensors, strict=True):
            self.survey.in_16_bits |= slot.dtype in (torch.float16, torch.bfloat16)
            if slot.is_scalar:
                # These are sent on to every later stage.
                self._origins.pop(tensor, None)
            elif not slot.passed_on:
                self._origins[tensor] = _Origin(self._position, inside=False)
        self._cost_at_last_exit, self._written_at_last_exit = self._cost(), self.survey.written[-1]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.autograd.grad and any(each in self._origins for each in tensors_in(args).values()):
            raise Refused(
                "training_step takes a gradient through the layers, as for a gradient penalty, but pipeline "
                "carries only that of the loss between stages. Use sharding or tensor_parallel instead."
            )
        result = func(*args, **(kwargs or {}))
        name = getattr(func, "__name__", "")
        outputs = [args[0]] if name == "__setitem__" else list(tensors_in(result).values())
        if self._is_paused or (not outputs and name not in _READS_VALUES):
            return result
        inputs = list(tensors_in(args[:1] if name in _CONVERTS else (args, kwargs)).values())
        if name in _DESCRIBES:
            inputs = []
        self._note_cost(func, inputs, outputs)
        depends_on_layer = [self._use(tensor) for tensor in inputs]
        if self._running is not None or any(depends_on_layer):
            is_selection = self._is_selection(name, inputs)
            means = tuple(dict.fromkeys(mean for tensor in inputs for mean in self.means_behind(tensor)))
            if not means and self._running is None and outputs and not outputs[0].dim():
                means = self._mean(func, args, kwargs or {}, is_selection)
            for tensor in outputs:
                # Conversions such as float() may return their argument, which they have not changed.
                if name.endswith("_") or not any(tensor is each for each in inputs):
                    inside, is_view = self._running is not None, tensor._base is not None
                    self._origins[tensor] = _Origin(self._position, inside, is_view, means, is_selection)
        return result

    def means_behind(self, tensor: Tensor) -> tuple[Mean, ...]:
        """Returns the first mean in each of the terms that ``tensor`` was computed from."""
        return self._origins[tensor].means if tensor in self._origins else ()

    def _is_selection(self, name: str, inputs: list[Tensor]) -> bool:
        """Whether this call picks values by indices that need no layer, or computes with such values."""
        if name in _SELECTS and inputs[1:]:
            return not any(index in self._origins for index in inputs[1:])
        return any(self._origins[tensor].is_selection for tensor in inputs if tensor in self._origins)

    def _mean(self, func: Callable[..., Any], args: Any, kwargs: Any, is_selection: bool) -> tuple[Mean, ...]:
        """This call, if it is a mean whose count a stage can find without any layer."""
        if (counted := counted_by(func, args, kwargs)) is not None:
            return () if isinstance(counted, Tensor) and counted in self._origins else (caller(),)
        if averages_values(func, args, kwargs):
            return (caller() if is_selection else None,)
        return ()

    def _note_cost(self, func: Callable[..., Any], inputs: list[Tensor], outputs: list[Tensor]) -> None:
        self.survey.in_16_bits |= torch.is_autocast_enabled(inputs[0].device.type) if inputs else False
        for tensor in outputs:
            if tensor._base is None and not any(tensor is each for each in inputs):
                self._uncounted += _FLOPS_PER_VALUE * tensor.numel()
                self.survey.written[-1] += tensor.numel() * tensor.element_size()
        if func is functional.scaled_dot_product_attention and inputs[0].is_cpu:
            # torch counts no FLOPs for its CPU kernel.
            self._uncounted += 4 * inputs[0].numel() * inputs[1].shape[-2]

    def _use(self, tensor: Tensor) -> bool:
        """Notes what a use of ``tensor`` at this point rules out. Returns whether it depends on a layer."""
        survey, here = self.survey, self._position
        if id(tensor) in self._buffers:
            survey.buffer_positions[self._buffers[id(tensor)]] = here
        if id(tensor) in self._weights:
            weight, layer = self._weights[id(tensor)]
            if self._running is None or self._running[0] != layer:
                survey.problems.append(
                    f"training_step uses {weight} outside a call of {layer}, but only one stage holds that "
                    "weight. Use the optimizer's weight decay for a penalty on weights, or remove pipeline."
                )
            return False
        if (origin := self._origins.get(tensor)) is None:
            return False
        if origin.inside and self._running is None:
            # In validation every stage runs the whole step, and only the layer's own would have this value.
            survey.problems.append(
                f"pipeline cannot split the model: {self._reason(origin)}, or remove pipeline."
            )
        for cut in range(origin.position + 1, here + 1):
            if cut not in origin.arguments_of:
                survey.blocked.setdefault(cut, self._reason(origin))
        return True

    def _reason(self, origin: _Origin) -> str:
        source, here = self.survey.order[origin.position], self.survey.order[-1]
        place = f"in {here}" if self._running else f"after {here}"
        if origin.inside:
            return (
                f"a value that {source} computes and does not return, such as an auxiliary loss, is used "
                f"{place}. Leave it out of the loss, have the layer return it as a single number"
            )
        return (
            f"a skip connection takes the output of {source} past the layers that follow, and uses it "
            f"{place}. Name larger layers, which contain their skips, in strategy.pipeline.layers"
        )
