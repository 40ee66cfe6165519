"""Recognizes the modules whose matrices can be split."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from trainer.blocks.tensor_parallel.state import Slot

_NF4_BLOCK = 64


@dataclass(frozen=True, eq=False)
class Linear:
    """``nn.Linear``, transformers' ``Conv1D``, or one of them with peft's adapters."""

    name: str
    module: nn.Module
    base: nn.Module
    """The module with the matrix: ``module`` itself, unless that adds adapters."""
    inputs: int
    outputs: int
    by_outputs: dict[Slot, int]
    """The weights that a column-wise split divides, each with the dimension."""
    by_inputs: dict[Slot, int]
    """The same for a row-wise split."""

    def can_split_inputs(self, degree: int) -> bool:
        """A quantized row can be cut only between the blocks that share a scale."""
        return "packed" not in self.base._parameters or not self.inputs % (_NF4_BLOCK * degree)


def as_linear(name: str, module: nn.Module) -> Linear | None:
    """Describes ``module``, if it is a linear layer whose matrix can be split."""
    has_adapters = all(hasattr(module, part) for part in ("base_layer", "lora_A", "lora_B"))
    base = module.get_submodule("base_layer") if has_adapters else module
    is_transposed = any(cls.__name__ == "Conv1D" for cls in type(base).__mro__)
    output_dim, input_dim = (1, 0) if is_transposed else (0, 1)
    if isinstance(base, nn.Linear) and "packed" in base._parameters:
        # QLoRA's matrix, in which a row's codes and scales lie in that row.
        matrix, inputs, outputs = "packed", base.in_features, base.out_features
    elif (is_transposed or isinstance(base, nn.Linear)) and is_matrix(base._parameters.get("weight")):
        shape = base.get_parameter("weight").shape
        matrix, inputs, outputs = "weight", shape[input_dim], shape[output_dim]
    else:
        return None
    by_outputs, by_inputs = {(base, matrix): output_dim}, {(base, matrix): input_dim}
    if base._parameters.get("bias") is not None:
        by_outputs[base, "bias"] = 0
    if has_adapters:
        by_inputs.update({(down, "weight"): 1 for down in module.get_submodule("lora_A").children()})
        by_outputs.update({(up, "weight"): 0 for up in module.get_submodule("lora_B").children()})
    return Linear(name, module, base, inputs, outputs, by_outputs, by_inputs)


def is_matrix(weight: Tensor | None) -> bool:
    """Whether ``weight`` is a dense floating-point matrix. A quantized one is not."""
    if weight is None or nn.parameter.is_lazy(weight) or hasattr(weight, "quant_state"):
        return False
    return weight.ndim == 2 and weight.is_floating_point() and weight.layout == torch.strided


def is_plain_embedding(module: nn.Module) -> bool:
    """Whether ``module`` is an embedding whose lookups neither write to it nor depend on each other."""
    return (
        isinstance(module, nn.Embedding)
        and is_matrix(module._parameters.get("weight"))
        and not (module.sparse or module.scale_grad_by_freq or module.max_norm is not None)
    )
