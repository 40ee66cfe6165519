"""Prepares a model for packed examples, once it has been shown to keep them apart."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ..batches import call_options, logits_of
from ..models.gpt import GPT
from .packing import pack
from .probe_models import Unsupported, has_values, is_fake, narrowed, sharing_weights

_PROBE_LENGTHS = (5, 8, 3)
_TOLERANCE = 1e-4
# A larger model would take long on a CPU, and is checked as a narrow one of the same architecture.
_MOST_PARAMETERS = 500_000_000
# Masks are compared at this position, beyond any window.
_FAR = 1_000_003


class Packer:
    """Switches a model's attention to one that takes packed examples, and builds the model's arguments.

    Args:
        model: The built-in GPT or a transformers model. Its weights may be on the meta device.

    Raises:
        Unsupported: If packed examples would not give what padded ones give.
    """

    def __init__(self, model: Any) -> None:
        self.own: str | None = None
        """The attention implementation that a transformers model came with."""
        self.use_kernel = False
        """Whether CUDA's variable-length kernel has passed its check on the run's device."""
        if type(model).forward is not GPT.forward:
            self.own = _own_attention(model)
        try:
            self._check(model)
        except Unsupported:
            raise
        except Exception as error:  # Models that do not follow transformers' conventions fail in many ways.
            raise Unsupported(f"a trial on packed examples failed with {error!r}") from error

    def install(self, model: Any) -> None:
        """Makes the model take packed examples. It still takes all that it took before."""
        if self.own is not None:
            from .transformers_attention import PACKED

            model.set_attn_implementation(PACKED[self.own])
            if model.config._attn_implementation != PACKED[self.own]:
                raise Unsupported("its attention function cannot be replaced")

    def remove(self, model: Any) -> None:
        """Undoes ``install``."""
        if self.own is not None:
            model.set_attn_implementation(self.own)

    def pack(
        self, tokens: Tensor, targets: Tensor, lengths: Sequence[int], size: int = 0
    ) -> tuple[Any, Tensor]:
        """Returns the model's keyword arguments and the targets for a batch, as ``packing.pack`` packs it."""
        tokens, targets, mask, packing = pack(tokens, targets, lengths, size)
        packing = replace(packing, use_kernel=self.use_kernel)
        if self.own is None:
            return {"tokens": tokens, "packing": packing}, targets
        # With a mask, transformers does not search the positions for boundaries, which waits for the device.
        inputs = {"input_ids": tokens, "attention_mask": mask, "position_ids": packing.positions}
        return {**inputs, "packing": packing}, targets

    def _check(self, model: nn.Module) -> None:
        if is_fake(model):
            # Fake tensors serve only to estimate memory, and nothing can be computed on them.
            self.install(sharing_weights(model))
            return
        weights = list(model.parameters())
        is_precise = all(weight.dtype == torch.float32 for weight in weights)
        is_small = sum(weight.numel() for weight in weights) <= _MOST_PARAMETERS
        is_usable = has_values(model) and is_precise and is_small
        if self.own is None and not is_usable:
            # The built-in GPT's own layers keep examples apart by construction.
            return
        probe = sharing_weights(model) if is_usable else narrowed(model)
        with torch.random.fork_rng(devices=[]), torch.inference_mode(False), torch.enable_grad():
            self._compare_with_padded(probe)

    def _compare_with_padded(self, probe: Any) -> None:
        embedding = probe.get_input_embeddings()
        size, device = len(embedding.weight), embedding.weight.device
        lengths = torch.tensor(_PROBE_LENGTHS, device=device)
        mask = torch.arange(max(_PROBE_LENGTHS), device=device) < lengths[:, None]
        # Special tokens are at the ends of a vocabulary.
        tokens = size // 4 + torch.arange(mask.numel(), device=device).view(mask.shape) % (size // 2)
        options = call_options(probe)
        self.remove(probe)
        inputs = tokens if self.own is None else {"input_ids": tokens, "attention_mask": mask.long()}
        with torch.no_grad():
            padded = logits_of(probe, inputs, options)[mask]

        self.install(probe)
        masks = [] if self.own is None else _collect_masks(probe)
        nudge = torch.zeros(1, sum(_PROBE_LENGTHS), 1, device=device, requires_grad=True)
        embedding.register_forward_hook(lambda _, __, output: output + nudge * output.detach().flip(-1))
        packed = logits_of(probe, self.pack(tokens, tokens, _PROBE_LENGTHS)[0], options)[0]

        # A weak influence, as of a newly initialized layer, could pass for rounding. A gradient shows it.
        first, second = _PROBE_LENGTHS[:2]
        (influence,) = torch.autograd.grad(packed[first : first + second].square().sum(), nudge)
        if influence[0, :first].any() or influence[0, first + second :].any():
            raise Unsupported(
                "one example would influence the next, as it does through state-space or convolution layers"
            )
        if not (packed - padded).abs().max() <= _TOLERANCE * padded.abs().max():
            raise Unsupported("its logits for packed examples differ from those for padded ones")
        if not all(map(_is_causal_or_sliding, masks)):
            raise Unsupported("its attention mask is neither causal nor a sliding window")


def _own_attention(model: Any) -> str:
    if not hasattr(model, "set_attn_implementation"):
        raise Unsupported("it is neither the built-in GPT nor a transformers model")
    from .transformers_attention import PACKED

    current = model.config._attn_implementation
    for own, packed in PACKED.items():
        if current in (own, packed):
            return own
    raise Unsupported(f"its attention implementation is {current}, and not sdpa or eager")


def _collect_masks(model: nn.Module) -> list[Any]:
    """Returns a list to which each mask is added that the model's modules will be called with."""
    from .transformers_attention import DeferredMask

    masks: list[Any] = []

    def collect(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        for value in (*args, *kwargs.values()):
            if isinstance(value, DeferredMask) and not any(value is known for known in masks):
                masks.append(value)

    for module in model.modules():
        module.register_forward_pre_hook(collect, with_kwargs=True)
    return masks


def _is_causal_or_sliding(mask: Any) -> bool:
    """Whether the mask is what the variable-length kernel assumes. Short examples cannot show that."""
    keys = torch.arange(_FAR + 2, device=mask.arguments.get("device"))
    seen = mask.arguments["mask_function"](keys[0], keys[0], keys[_FAR], keys)
    return torch.equal(seen, (keys <= _FAR) & (keys > _FAR - (mask.window or _FAR + 1)))
