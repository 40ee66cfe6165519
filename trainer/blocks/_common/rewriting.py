"""Lets layers compute with a pruned or quantized form of their weights, merged with any adapter."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from trainer.blocks._common.layers import (
    CONVOLUTIONS,
    base_layer,
    is_linear,
    is_transposed,
    named_layers,
    vocabulary_heads,
)
from trainer.blocks._common.tensors import refuse_lazy
from trainer.blocks._common.wrapping import ForwardWrapper, wrappers_of
from trainer.chain import Refused, Runtime, Site, Step
from trainer.chain.patterns import select_tensors
from trainer.chain.runtime import State


@dataclass(frozen=True, eq=False)
class Target:
    """The weight of a linear layer or a convolution."""

    name: str
    """The weight's name in the model without adapters."""
    layer: Any
    """The module whose forward uses it."""
    owner: Any
    """The module that holds it."""
    attribute: str
    inputs: int
    """The size of its input dimension, before any splitting."""

    @property
    def weight(self) -> Tensor:
        """The weight without any adapter's update, with its inputs along dimension 1."""
        return self.oriented(getattr(self.owner, self.attribute))

    def oriented(self, tensor: Tensor) -> Tensor:
        """Converts between the layer's own layout and that of ``weight``."""
        return tensor.T if is_transposed(self.owner) else tensor

    @property
    def has_adapter(self) -> bool:
        return base_layer(self.layer) is not self.layer


def find_targets(
    root: nn.Module, exclude: Sequence[str], key: str, misfit: Callable[[Target], str | None]
) -> tuple[list[Target], dict[str, list[str]]]:
    """Lists the weights of linear layers and convolutions, apart from a language model's output head.

    Args:
        root: The LightningModule.
        exclude: Patterns of what to leave out.
        key: The config key of those patterns.
        misfit: Returns why the block cannot act on a weight, or None.

    Returns:
        The targets, and the names of the weights that do not fit, by reason.

    Raises:
        Refused: If a pattern matches nothing, or no weight is left.
    """
    who = key.rpartition(".")[0]
    refuse_lazy(who, root.named_parameters())
    excluded = set(map(root.get_parameter, select_tensors(root, exclude, key)))
    heads = vocabulary_heads(root)
    targets: list[Target] = []
    misfits: dict[str, list[str]] = {}
    for name, layer in named_layers(root).items():
        for target in () if layer in heads else _targets_in(name, layer):
            own = dict(target.owner.named_parameters(recurse=False))
            held = own.get(target.attribute, own.get("packed"))
            if held in excluded:
                continue
            reason = misfit(target)
            if held is None or (target.attribute in own and not held.is_floating_point()):
                reason = "their weights are not plain floating-point parameters"
            elif target.has_adapter and isinstance(base_layer(layer), nn.MultiheadAttention):
                reason = "they belong to an nn.MultiheadAttention with an adapter"
            if reason:
                misfits.setdefault(reason, []).append(target.name)
            else:
                targets.append(target)
    if not targets:
        reasons = "".join(f" It skips {_abridged(names)}: {reason}." for reason, names in misfits.items())
        raise Refused(
            f"{who} would have no effect: no linear layer or convolution is left for it.{reasons} Change its "
            f"settings, shorten {key}, or remove it."
        )
    return targets, misfits


def _targets_in(name: str, layer: nn.Module) -> Iterator[Target]:
    base = base_layer(layer)
    if isinstance(base, nn.MultiheadAttention):
        for attribute, weight in base.named_parameters(recurse=False):
            if attribute.endswith("proj_weight"):
                yield Target(f"{name}.{attribute}", layer, base, attribute, weight.size(1))
        yield Target(f"{name}.out_proj.weight", layer, base_layer(base.out_proj), "weight", base.embed_dim)
    elif isinstance(base, CONVOLUTIONS):
        yield Target(f"{name}.weight", layer, base, "weight", base.in_channels // base.groups)
    elif is_linear(base):
        yield Target(
            f"{name}.weight", layer, base, "weight", base.nx if is_transposed(base) else base.in_features
        )


def _abridged(names: Sequence[str]) -> str:
    return names[0] + (f" and {len(names) - 1} more" if len(names) > 1 else "")


@dataclass
class Switch:
    """Whether a block's rewrites apply. It stands apart from the runtime, so that a model can be copied."""

    on: bool = True


class Rewrite:
    """What one block does to one weight, and to its layer's input.

    Args:
        switch: Turns it on and off.
        key: The config key that sets ``group``.
        group: How many consecutive inputs must lie on one rank.
    """

    def __init__(self, switch: Switch, key: str, group: int) -> None:
        self.switch, self.key, self.group = switch, key, group

    @property
    def is_on(self) -> bool:
        return self.switch.on

    def weight(self, weight: Tensor, base: Tensor) -> Tensor:
        """Returns what the layer computes with. ``base`` is ``weight`` without an adapter's update."""
        raise NotImplementedError

    def input(self, x: Tensor) -> Tensor:
        """Returns what the layer takes in place of ``x``."""
        return x


class _Rewritten(ForwardWrapper):
    """Calls the layer with other tensors in place of its weights. All blocks that rewrite it share one."""

    hides_from_compiler = True
    is_discontinuous = True

    def __init__(self, module: nn.Module) -> None:
        super().__init__(module)
        self.rewrites: dict[str, tuple[Target, list[Rewrite]]] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self.bypassed:
            return self.inner(*args, **kwargs)
        if not args:
            args = (kwargs.pop(next(iter(kwargs))),)
        x, weights = args[0], []
        for target, rewrites in self.rewrites.values():
            if is_linear(base_layer(target.layer)):
                _check_split(target, rewrites, x.size(-1))
            if active := [rewrite for rewrite in rewrites if rewrite.is_on]:
                base = target.weight
                weight = _merged(target.layer, base) if target.has_adapter else base
                for rewrite in active:
                    weight, x = rewrite.weight(weight, base), rewrite.input(x)
                weights.append((target, target.oriented(weight.to(base.dtype))))
        if not weights:
            return self.inner(*args, **kwargs)
        result = self._call_with(weights, x, *args[1:], **kwargs)
        return _with_adapter_dropout(self.module, x, result) if weights[0][0].has_adapter else result

    def _call_with(self, weights: list[tuple[Target, Tensor]], /, *args: Any, **kwargs: Any) -> Any:
        before = [target.owner._parameters.get(target.attribute) for target, _ in weights]
        try:
            for target, weight in weights:
                target.owner._parameters[target.attribute] = weight
                if target.has_adapter:
                    # peft's layer then only calls its base.
                    target.layer.merged_adapters = list(target.layer.lora_A)
            return self.inner(*args, **kwargs)
        finally:
            for (target, _), original in zip(weights, before, strict=True):
                if original is None:
                    del target.owner._parameters[target.attribute]
                else:
                    target.owner._parameters[target.attribute] = original
                if target.has_adapter:
                    target.layer.merged_adapters = []


def _check_split(target: Target, rewrites: list[Rewrite], inputs: int) -> None:
    for rewrite in rewrites:
        if inputs < target.inputs and inputs % rewrite.group:
            raise Refused(
                f"{rewrite.key}={rewrite.group}: a rank holds {inputs} of the {target.inputs} inputs of "
                f"{target.name}, which cuts a group in two. Change it or the split, or exclude that layer."
            )


def _merged(layer: Any, base: Tensor) -> Tensor:
    """Returns W + s·B·A."""
    with torch.autocast(base.device.type, enabled=False):
        update = sum(
            layer.lora_B[name].weight.flatten(1) @ down.weight.flatten(1) * layer.scaling[name]
            for name, down in layer.lora_A.items()
        )
    return base + update.view(base.shape)  # type: ignore[union-attr]


def _with_adapter_dropout(layer: Any, x: Tensor, result: Tensor) -> Tensor:
    """A merged weight has no place for the adapter's dropout, so this adds the noise that it would cause."""
    for name, dropout in layer.lora_dropout.items():
        if dropout.training and isinstance(dropout, nn.Dropout):
            down, up = layer.lora_A[name], layer.lora_B[name]
            noise = up(down((dropout(x) - x).to(down.weight.dtype)) * layer.scaling[name])
            result = result + noise.to(result.dtype)
    return result


class RewritingRuntime(Runtime):
    """Applies rewrites in every evaluation, and in training from ``begin_step`` on.

    A block that starts later rewrites first, in the same order as in the export.
    """

    def __init__(self, site: Site, begin_step: int) -> None:
        self.site, self.begin_step = site, begin_step
        self.switch = Switch()
        self.updates = 0
        self.is_training = False
        self.undo = ExitStack()
        # torch's fused inference path reads the weights of a layer's submodules without calling them.
        self.undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)

    def install(self, target: Target, rewrite: Rewrite) -> None:
        wrapper = next((each for each in wrappers_of(target.layer) if isinstance(each, _Rewritten)), None)
        if wrapper is None:
            wrapper = _Rewritten(target.layer).install()
            self.undo.callback(wrapper.remove)
        wrapper.rewrites.setdefault(target.name, (target, []))[1].insert(0, rewrite)

    def announce(self, misfits: dict[str, list[str]]) -> None:
        for reason, names in misfits.items():
            self.site.say(f"{self.site.block_name} skips {_abridged(names)}: {reason}.")

    def attach(self, optimizers: Sequence[Any]) -> None:
        self.is_training = bool(optimizers)
        self._set_switch()

    def _set_switch(self) -> None:
        self.switch.on = not self.is_training or self.updates >= self.begin_step

    def end_step(self, step: Step, skipped: bool) -> None:
        self.updates = max(self.updates, step.index + (not skipped))
        self._set_switch()

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.switch.on = True
        try:
            yield
        finally:
            self._set_switch()

    def state_dict(self) -> State:
        return {"updates": self.updates}

    def load_state_dict(self, state: State) -> None:
        self.updates = state["updates"]
        self._set_switch()

    def close(self) -> None:
        self.undo.close()
