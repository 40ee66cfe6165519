"""Fake quantization, by the same functions of torchao that the exported model runs."""

import torch
from torch import Tensor, nn
from torchao.quantization import MappingType, choose_qparams_affine, dequantize_affine, quantize_affine

from trainer.blocks._common.rewriting import Rewrite, RewritingRuntime, Switch, Target
from trainer.blocks.qat import Qat
from trainer.blocks.qat.quantizing import WEIGHT_MAPPING, targets_of, weight_block
from trainer.chain import Site
from trainer.chain.distributed.group import Ranks
from trainer.chain.distributed.mesh import TENSOR_PARALLEL


def fake_quantize(
    x: Tensor, block: tuple[int, ...], bits: int, mapping: MappingType, sharers: Ranks | None = None
) -> Tensor:
    """Returns ``x`` rounded to integers and scaled back, with the gradient of the identity.

    Args:
        x: The values.
        block: The shape of the values that share a scale.
        bits: The width of the integers.
        mapping: Whether the range is symmetric around zero.
        sharers: The ranks that each hold a part of the last dimension, if one scale spans all of it.
    """
    if not x.numel():
        return x
    values = x.detach().float().contiguous()
    limits = {"quant_min": -(2 ** (bits - 1)), "quant_max": 2 ** (bits - 1) - 1}
    sample, sample_block = values, block
    if sharers is not None:
        extremes = sharers.all_gather(torch.stack(values.aminmax(dim=-1), -1))
        sample = extremes.movedim(0, -2).flatten(-2).contiguous()
        sample_block = (*block[:-1], sample.size(-1))
    scale, zero = choose_qparams_affine(
        sample, mapping, sample_block, torch.int8, zero_point_dtype=torch.int8, **limits
    )
    integers = quantize_affine(values, block, scale, zero, torch.int8, **limits)
    rounded = dequantize_affine(integers, block, scale, zero, torch.int8, **limits)
    return rounded.to(x.dtype) + (x - x.detach())


class _FakeQuantize(Rewrite):
    def __init__(self, switch: Switch, settings: Qat, target: Target, tensor_group: Ranks) -> None:
        super().__init__(switch, settings.key("group_size"), settings.group_size or 1)
        self.bits, self.group_size = settings.weight_bits, settings.group_size
        self.is_linear = isinstance(target.owner, nn.Linear)
        self.input_bits = settings.activation_bits if self.is_linear else None
        self.inputs, self.tensor_group = target.inputs, tensor_group

    def _sharers(self, tensor: Tensor) -> Ranks | None:
        return self.tensor_group if self.is_linear and tensor.size(-1) < self.inputs else None

    def weight(self, weight: Tensor, base: Tensor) -> Tensor:
        sharers = None if self.group_size else self._sharers(weight)
        block = weight_block(weight, self.group_size)
        return fake_quantize(weight, block, self.bits, WEIGHT_MAPPING, sharers)

    def input(self, x: Tensor) -> Tensor:
        if self.input_bits is None:
            return x
        per_token = (*[1] * (x.ndim - 1), x.size(-1))
        return fake_quantize(x, per_token, self.input_bits, MappingType.ASYMMETRIC, self._sharers(x))


class QatRuntime(RewritingRuntime):
    """The runtime of ``qat``. Ranges come from the present values, so it keeps no statistics."""

    def __init__(self, settings: Qat, site: Site) -> None:
        targets, misfits = targets_of(site.module, settings)
        super().__init__(site, settings.begin_step)
        self.announce(misfits)
        self.summary = settings.summary(len(targets))
        group = site.mesh[(TENSOR_PARALLEL,) if TENSOR_PARALLEL in site.mesh.shape else ()]
        for target in targets:
            self.install(target, _FakeQuantize(self.switch, settings, target, group))

    def describe(self) -> str:
        return self.summary
