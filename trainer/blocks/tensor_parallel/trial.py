"""Runs one region whole and split on the same random weights, and compares results and gradients.

Random weights need no loaded model, and hide no fault as a zero in a real weight could.
"""

import contextvars
import copy
import math
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from trainer.blocks._common.arguments import rebuild
from trainer.blocks._common.wrapping import wrappers_of
from trainer.blocks.tensor_parallel.regions import Arguments, Mode, Region, hidden_states, tensors_in
from trainer.blocks.tensor_parallel.state import Change, Slot, changed, slots_of
from trainer.chain import randomness
from trainer.chain.distributed import dtensor
from trainer.chain.trees import Keys, flatten

# Relative to a tensor's root mean square. Gradients jump where rounding flips a ReLU.
_RESULT_TOLERANCE, _GRADIENT_TOLERANCE = 2e-3, 5e-2
# Rounding may also send a token to another expert, so this share of a tensor's values may be further off.
_OUTLIERS = 0.005
_MODULE_ATTRIBUTES = frozenset(vars(nn.Module()))
_SDPA_DROPOUT_POSITION = 4


class Mismatch(Exception):
    """The split module runs, but computes something else than the whole one."""


class Trial:
    """One call of a region's module, which can be repeated. All ranks of the group use it together.

    Args:
        region: The region.
        forward: The module's own forward.
        arguments: Those of a real call. Hidden states among them are replaced by random ones.
        device: Where the module runs.
    """

    def __init__(
        self, region: Region, forward: Callable[..., Any], arguments: Arguments, device: torch.device
    ) -> None:
        self.region, self.forward, self.arguments, self.device = region, forward, arguments, device
        self.state, self.group = region.state, region.state.group
        self.generator = torch.Generator(device).manual_seed(0)
        self.weights: dict[Slot, Tensor] = {}
        self.inputs: dict[int, Tensor] = {}
        self.results: dict[Keys, Tensor] = {}
        self.gradients: dict[Any, Tensor] = {}

    def run_whole(self) -> None:
        """Computes what ``compare`` expects."""
        by_id: dict[int, Tensor] = {}
        for slot in slots_of(self.region.module):
            if (weight := getattr(*slot)).is_floating_point() and not hasattr(weight, "quant_state"):
                if id(weight) not in by_id:
                    by_id[id(weight)] = self._random_weight(weight.shape)
                self.weights[slot] = by_id[id(weight)]
        hidden = hidden_states(self.arguments)
        for tensor in tensors_in(self.arguments).values():
            # A pipeline passes NaN for what another stage computes.
            if tensor is hidden or (tensor.is_floating_point() and tensor.isnan().any()):
                self.inputs[id(tensor)] = self._random(tensor.shape)
        # Quantized weights have no random counterpart.
        quantized = [slot for slot in slots_of(self.region.module) if slot not in self.weights]
        with changed(self.region.whole_weights(quantized)), self._call(None) as (results, leaves):
            self.gradients = self._gradients(results, leaves)
        self.results = {keys: result.detach() for keys, result in results.items()}

    def compare(self, mode: Mode) -> Mode:
        """Runs the split module, and returns ``mode`` with the gradients that must be summed.

        Raises:
            Mismatch: On all ranks, if a result or a gradient differs from the whole module's.
        """
        mode = replace(mode, summed_weights=(), summed_inputs=())
        with self._call(mode) as (results, leaves):
            dropped = [keys for keys in self.results if self._is_own_attention(keys, results.get(keys))]
            results = {keys: result for keys, result in results.items() if keys not in dropped}
            expected = self.results.keys() - {*dropped, *mode.dropped_outputs}
            equal = (_is_close(results[keys], self.results[keys], _RESULT_TOLERANCE) for keys in expected)
            self._require(results.keys() == expected and all(equal), "gives another result")
            gradients = self._gradients(results, leaves)
        summed = self._compare_gradients(gradients)
        if mode.layouts or mode.sequence:
            self._compare_ranks(mode, dropped)
        return replace(
            mode,
            summed_weights=tuple(key for key in summed if key in self.weights),
            summed_inputs=tuple(key for key in summed if key not in self.weights),
            dropped_outputs=(*mode.dropped_outputs, *dropped),
        )

    def _compare_gradients(self, gradients: dict[Any, Tensor]) -> list[Any]:
        """Returns the weights and arguments of whose gradient each rank has only a part."""
        # A gradient that is zero but for rounding, as that of the keys' bias, is measured against the others.
        floor = 1e-3 * max(map(_rms, self.gradients.values()), default=0)
        summed, equal = [], True
        for key, expected in self.gradients.items():
            found = gradients[key]
            if key in self.state.splits:
                dim, length = self.state.splits[key]
                expected = expected.split(self.group.sizes(length), dim)[self.group.rank]
                found = dtensor.local(found)
            else:
                total = self.group.all_reduce(found)
                if not self._agree(_is_close(found * self.group.size, total, _GRADIENT_TOLERANCE)):
                    found = total
                    summed.append(key)
            equal &= _is_close(found, expected, _GRADIENT_TOLERANCE, floor)
        self._require(equal, "gives other gradients")
        return summed

    def _compare_ranks(self, mode: Mode, dropped: list[Keys]) -> None:
        """With dropout, the results must still be the same on all ranks, or their weights would drift."""
        with torch.no_grad(), self._call(mode, dropout=True) as (results, _):
            floats = [r for keys, r in results.items() if r.is_floating_point() and keys not in dropped]
            means = [self.group.all_reduce(result) / self.group.size for result in floats]
        equal = all(_is_close(*both, _RESULT_TOLERANCE) for both in zip(floats, means, strict=True))
        self._require(equal, "gives each rank another result under dropout")

    def _is_own_attention(self, keys: Keys, result: Tensor | None) -> bool:
        """transformers' attention modules return their probabilities, which are used only on request.

        Some layers pass them on, and so have no ``result`` once their attention module has dropped it.
        """
        whole = self.results[keys]
        return (
            type(self.region.module).__module__.startswith("transformers")
            and not self.arguments[1].get("output_attentions")
            and not getattr(getattr(self.region.module, "config", None), "output_attentions", False)
            and whole.ndim == 4
            and (result is None or whole.shape != result.shape)
            and bool(whole.min() >= 0 and 0 < whole.sum(-1).max() < 1.001)
        )

    def _agree(self, holds: bool) -> bool:
        return bool(self.group.ranks.all_reduce_numbers([holds], "min")[0])

    def _require(self, holds: bool, otherwise: str) -> None:
        if not self._agree(holds):
            raise Mismatch(otherwise)

    def _random(self, shape: torch.Size) -> Tensor:
        return torch.randn(shape, generator=self.generator, dtype=torch.float32, device=self.device)

    def _random_weight(self, shape: torch.Size) -> Tensor:
        values = self._random(shape)
        if len(shape) < 2:
            # Positive, as a norm's gain is.
            return values.mul_(0.3).exp_().mul_(0.5)
        return values.div_(math.sqrt(max(shape)))

    def _gradients(self, results: dict[Keys, Tensor], leaves: dict[Any, Tensor]) -> dict[Any, Tensor]:
        self.generator.manual_seed(1)
        # Only the first result, as those after it may be left out of the comparison.
        first = next((result for result in results.values() if result.requires_grad), None)
        if first is None or not leaves:
            return {}
        seed = self._random(first.shape).to(first.dtype)
        found = torch.autograd.grad(first, list(leaves.values()), seed, allow_unused=True)
        return {
            key: torch.zeros_like(leaf) if grad is None else grad
            for (key, leaf), grad in zip(leaves.items(), found, strict=True)
        }

    @contextmanager
    def _call(
        self, mode: Mode | None, dropout: bool = False
    ) -> Iterator[tuple[dict[Keys, Tensor], dict[Any, Tensor]]]:
        """Runs the module, whole if ``mode`` is None. Gives its results, and the tensors that have gradients.

        What it stores in attributes, buffers and arguments counts as a result, because the task or a later
        layer may use it.
        """
        made: dict[int, Tensor] = {}
        for slot, whole in self.weights.items():
            if id(whole) not in made:
                split = self.state.splits.get(slot) if mode else None
                value = self.group.distribute(whole, split[0], self.device) if split else whole
                made[id(whole)] = value.detach().requires_grad_()
        weights = {slot: made[id(whole)] for slot, whole in self.weights.items()}
        inputs: list[Tensor] = []

        def copy_input(tensor: Tensor) -> Tensor:
            value = self.inputs.get(id(tensor), tensor).detach().clone()
            if not value.is_floating_point():
                return value
            inputs.append(value.float().requires_grad_())
            # The module may write to its input, which a leaf does not allow.
            made[id(value := inputs[-1].clone())] = inputs[-1]
            return value

        arguments = rebuild(self.arguments, Tensor, copy_input, [])
        leaves: dict[Any, Tensor] = dict(weights)
        leaves |= {keys: made[id(t)] for keys, t in tensors_in(arguments).items() if t.is_floating_point()}
        given = _tensors_in_tables(arguments)
        with ExitStack() as stack:
            stored = stack.enter_context(_sandbox(self.region.module, self.device))
            stack.enter_context(changed((*slot, weight) for slot, weight in weights.items()))
            with ExitStack() if dropout else _NoDropout():
                if mode is None:
                    output = self.forward(*arguments[0], **arguments[1])
                else:
                    output = self.region.run(mode, self.forward, arguments)
            added = {keys: t for keys, t in _tensors_in_tables(arguments).items() if t is not given.get(keys)}
            yield tensors_in(output) | stored() | added, leaves


def _tensors_in_tables(arguments: Arguments) -> dict[Keys, Tensor]:
    """Also looks into a ``UserDict``, in which transformers hands keys and values to later layers."""
    leaves = flatten(arguments).items()
    return tensors_in({"arguments": {k: v.data if isinstance(v, UserDict) else v for k, v in leaves}})


def _rms(tensor: Tensor) -> float:
    return float(tensor.square().mean().sqrt()) if tensor.numel() else 0.0


@torch.no_grad()
def _is_close(found: Tensor, expected: Tensor, tolerance: float, floor: float = 0.0) -> bool:
    if found.shape != expected.shape:
        return False
    found, expected = found.float().nan_to_num(0, 0, 0), expected.float().nan_to_num(0, 0, 0)
    outliers = ((found - expected).abs() > tolerance * max(_rms(expected), floor)).sum()
    return bool(outliers <= _OUTLIERS * expected.numel())


class _NoDropout(TorchFunctionMode):
    """Turns dropout off, and leaves the rest of a module's training mode on."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is functional.dropout:
            return args[0]
        if function is functional.scaled_dot_product_attention:
            position = _SDPA_DROPOUT_POSITION
            if len(args) > position:
                args = (*args[:position], 0.0, *args[position + 1 :])
            kwargs = {name: value for name, value in kwargs.items() if name != "dropout_p"}
        return function(*args, **kwargs)


@contextmanager
def _sandbox(root: nn.Module, device: torch.device) -> Iterator[Callable[[], dict[Keys, Tensor]]]:
    """Inside, ``root`` trains on copies of its attributes and buffers, with fixed random numbers.

    It gives a function that returns the tensors that have been written to attributes and buffers since.
    """
    saved = {module: dict(vars(module)) for module in root.modules()}
    # The check of an inner module may run inside that of its layer.
    bypassed = {wrapper: wrapper.bypassed for module in saved for wrapper in wrappers_of(module)}

    def attributes() -> dict[Keys, Tensor]:
        own = [{k: v for k, v in vars(module).items() if k not in _MODULE_ATTRIBUTES} for module in saved]
        return tensors_in({"attributes": own, "buffers": [module._buffers for module in saved]})

    def written() -> dict[Keys, Tensor]:
        return {keys: t for keys, t in attributes().items() if versions.get(t, -1) != _version_of(t)}

    try:
        for module, original in saved.items():
            own = vars(module)
            for name in original.keys() - _MODULE_ATTRIBUTES:
                if type(original[name]) in (list, dict, set):
                    own[name] = copy.copy(original[name])
            own["_buffers"] = {name: _fp32_copy(buffer, device) for name, buffer in module._buffers.items()}
            own["training"] = True
            for wrapper in wrappers_of(module):
                if wrapper.runs_in_backward and module is not root:
                    own["forward"] = wrapper.inner
                wrapper.bypassed = wrapper.is_discontinuous
        randomness.reseed(0, device=device)
        versions = {tensor: _version_of(tensor) for tensor in attributes().values()}
        yield written
    finally:
        for module, original in saved.items():
            vars(module).clear()
            vars(module).update(original)
        for wrapper, was_bypassed in bypassed.items():
            wrapper.bypassed = was_bypassed


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _fp32_copy(buffer: Tensor | None, device: torch.device) -> Tensor | None:
    if buffer is None:
        return None
    return buffer.to(device, torch.float32 if buffer.is_floating_point() else None, copy=True)


def isolated(region: Region, device: torch.device, run: Callable[[], Any]) -> Any:
    """Calls ``run`` in fp32 and with autograd, whatever pass is under way, and leaves no trace in it."""
    state = region.state
    fresh: list[Change] = [
        (state, "checking", True),
        *((state, name, None) for name in ("tokens", "scatter", "shared_random")),
        *((state, name, {}) for name in ("layouts", "inputs")),
    ]
    with ExitStack() as stack:
        stack.callback(randomness.GlobalState(device).restore)
        stack.callback(setattr, state.group.ranks, "bytes_sent", state.group.ranks.bytes_sent)
        stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        stack.enter_context(changed(fresh))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Activation checkpointing would count the saved tensors among its own.
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        # transformers records modules' outputs through a context variable.
        return contextvars.Context().run(run)
