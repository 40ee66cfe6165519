"""A frozen linear layer in 4-bit NormalFloat, on the kernels of bitsandbytes.

The ``Linear4bit`` of bitsandbytes keeps its scales outside the module's tensors, where sharding, tensor
parallelism and ``load_state_dict`` do not reach them. Here codes and scales lie in one ordinary parameter.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from bitsandbytes.functional import QuantState, dequantize_4bit, quantize_4bit
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.nn import functional

from trainer.chain import deferred

BLOCK = 64
"""How many consecutive weights of a row share one scale."""
_CODE_BYTES = BLOCK // 2
_BLOCK_BYTES = _CODE_BYTES + 4


def pack(weight: Tensor) -> Tensor:
    """Quantizes a matrix. Each row of the result has its blocks in order: 32 bytes of codes, then a scale."""
    if isinstance(weight, deferred.Deferred):
        return _deferred_by_rows(pack, weight, -(-weight.shape[1] // BLOCK) * _BLOCK_BYTES, torch.uint8)
    padded = functional.pad(weight.float(), (0, -weight.shape[1] % BLOCK)).contiguous()
    codes, state = quantize_4bit(padded, blocksize=BLOCK, quant_type="nf4")
    blocks = [codes.view(-1, _CODE_BYTES), state.absmax.view(-1, 1).view(torch.uint8)]
    return torch.cat(blocks, 1).view(len(weight), -1)


def unpack(packed: Tensor, columns: int, dtype: torch.dtype) -> Tensor:
    """Returns the matrix with ``columns`` columns that ``packed`` stands for. A DTensor gives a DTensor."""
    if isinstance(packed, DTensor):
        shard = unpack(packed.to_local(), columns, dtype)
        return DTensor.from_local(
            shard, packed.device_mesh, packed.placements, shape=torch.Size((len(packed), columns)),
            stride=(columns, 1),
        )  # fmt: skip
    if isinstance(packed, deferred.Deferred):
        return _deferred_by_rows(partial(unpack, columns=columns, dtype=dtype), packed, columns, dtype)
    blocks = packed.reshape(-1, _BLOCK_BYTES)
    codes = blocks[:, :_CODE_BYTES].reshape(-1, 1).contiguous()
    scales = blocks[:, _CODE_BYTES:].flatten().clone().view(torch.float32)
    shape = torch.Size((len(packed), len(blocks) * BLOCK // len(packed)))
    state = QuantState(scales, shape, blocksize=BLOCK, quant_type="nf4", dtype=dtype)
    return dequantize_4bit(codes, state).view(shape)[:, :columns]


def _deferred_by_rows(
    function: Callable[[Tensor], Tensor], matrix: deferred.Deferred, width: int, dtype: torch.dtype
) -> Tensor:
    """Returns ``function(matrix)`` without memory, so that a rank converts only the rows that it keeps."""
    source = deferred.Deferred(matrix.snapshot())

    def read_range(start: int, stop: int) -> Tensor:
        if start == stop:
            return torch.zeros(0, dtype=dtype)
        first = start // width
        rows = function(deferred.read(source[first : -(-stop // width)]))
        return rows.flatten()[start - first * width : stop - first * width].clone()

    return deferred.stored((len(matrix), width), dtype, read_range)


class Nf4Linear(nn.Linear):
    """Stands in for a frozen linear layer, and keeps only the 4-bit weight for backward.

    ``packed`` can be split by rows, or between blocks by columns, just as the weight could.

    Args:
        layer: An ``nn.Linear`` or GPT-2's ``Conv1D``. It gives up its weight, until ``restored``.
    """

    def __init__(self, layer: Any) -> None:
        nn.Module.__init__(self)
        self.transposed = not isinstance(layer, nn.Linear)
        weight = layer.weight.detach().T if self.transposed else layer.weight.detach()
        self.out_features, self.in_features = weight.shape
        self.packed = nn.Parameter(pack(weight), requires_grad=False)
        self.register_parameter("bias", layer.bias)
        self.weight_dtype = weight.dtype
        layer.weight = None
        # In a tuple, so that it does not become a submodule.
        self.replaced = (layer,)

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """The dequantized weight, for a model that reads it directly."""
        return unpack(self.packed, self.in_features, self.weight_dtype)

    def forward(self, x: Tensor) -> Tensor:
        if "weight" in self._parameters:
            # Another block has put a pruned or quantized matrix in place for this call.
            return functional.linear(x, self._parameters["weight"], self.bias)  # type: ignore[arg-type]
        if torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        result = _Product.apply(x, self.packed, self.in_features)
        return result if self.bias is None else result + self.bias.to(result.dtype)

    def restored(self) -> nn.Module:
        """Returns the original layer, with the dequantized weight."""
        (layer,) = self.replaced
        weight = self.weight.T if self.transposed else self.weight
        layer.weight, layer.bias = nn.Parameter(weight.contiguous()), self.bias
        return layer


class _Product(torch.autograd.Function):
    """x·Wᵀ, which dequantizes W again in backward."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, packed: Tensor, columns: int) -> Tensor:
        ctx.save_for_backward(packed)
        ctx.columns = columns
        return functional.linear(x, unpack(packed, columns, x.dtype))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad @ unpack(ctx.saved_tensors[0], ctx.columns, grad.dtype), None, None
