"""Applies an adapter that peft's format holds to a model, for ``init_from``."""

import re
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from peft.utils.other import get_pattern_key
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from trainer.blocks._common.layers import transformers_models
from trainer.blocks.lora import Lora
from trainer.blocks.lora.converting import adapter_layers, untie_if_apart
from trainer.blocks.lora.files import CONFIG, PREFIX, TOKEN_ROWS, WEIGHTS
from trainer.blocks.lora.layers import ADAPTER
from trainer.blocks.lora.selection import Conv1D, select
from trainer.chain import Refused, deferred

_FACTOR = re.compile(r"(?P<layer>.+)\.lora_(?:embedding_)?(?P<factor>[AB])(?:\.weight)?")
_MERGE_WITH_PEFT = "Merge it with peft's merge_and_unload, and start from the merged model."
# The other initializations change the base model, so that the adapter does not fit the original one.
_PLAIN_INITIALIZATIONS = (True, False, "gaussian", "eva", "orthogonal")


class SavedAdapter:
    """A LoRA adapter's files, checked against the model that is to take them.

    Args:
        folder: Holds the adapter's config and weights.
        model: The model, which no block has converted yet.

    Raises:
        Refused: If the files cannot be read, are not plain LoRA, or do not fit the model.
    """

    def __init__(self, folder: Path, model: nn.Module) -> None:
        self.folder, self.model = folder, model
        try:
            self.config: Any = PeftConfig.from_pretrained(str(folder))
            tensors = load_file(folder / WEIGHTS)
        except (KeyError, OSError, SafetensorError, TypeError, ValueError) as error:
            raise Refused(
                f"init_from: the adapter in {folder} cannot be read: {error}. It needs {CONFIG} and "
                f"{WEIGHTS}, as peft's save_pretrained writes them."
            ) from error
        self.factors: dict[str, dict[str, Tensor]] = {}
        """For each adapted layer, its A and B."""
        self.rows: dict[str, Tensor] = {}
        """For each layer with trained tokens, their rows."""
        self.whole: dict[str, Tensor] = {}
        """The tensors that replace the model's own."""
        for key, tensor in tensors.items():
            name = key.removeprefix(PREFIX).replace(".base_layer", "")
            if match := _FACTOR.fullmatch(name):
                self.factors.setdefault(match["layer"], {})[match["factor"]] = tensor
            elif name.endswith(TOKEN_ROWS):
                self.rows[name.removesuffix(f".{TOKEN_ROWS}")] = tensor
            else:
                self.whole[name.replace(".token_adapter", "")] = tensor
        self._check_kind()
        self._check_shapes()

    def _check_kind(self) -> None:
        config = self.config
        is_plain = (
            config.peft_type == "LORA"
            and config.init_lora_weights in _PLAIN_INITIALIZATIONS
            and not (config.target_parameters or config.alora_invocation_tokens or config.layer_replication)
            and not any(".lora_" in name for name in self.whole)
        )
        if not is_plain:
            raise Refused(f"init_from: the adapter in {self.folder} is not plain LoRA. {_MERGE_WITH_PEFT}")

    def _check_shapes(self) -> None:
        own = {name: value.shape for name, value in self.model.state_dict().items() if torch.is_tensor(value)}
        misfits = [name for name, tensor in self.whole.items() if own.get(name) != tensor.shape]
        for name, factors in self.factors.items():
            shape = own.get(self._weight_name(name))
            if shape is None or len(factors) < 2:
                misfits.append(name)
                continue
            sizes = (len(factors["B"]), factors["A"][0].numel())
            if (shape[0], shape[1:].numel()) != (sizes[::-1] if self._is_transposed(name) else sizes):
                misfits.append(name)
        for name, rows in self.rows.items():
            shape = own.get(f"{name}.weight")
            if shape is None or shape[0] <= max(self._token_ids(name)) or shape[1:] != rows.shape[1:]:
                misfits.append(name)
        if misfits:
            base = self.config.base_model_name_or_path
            raise Refused(
                f"init_from: the adapter in {self.folder} does not fit the model: its {misfits[0]} has no "
                f"place of that name and shape there. Choose the model{f', {base},' if base else ''} and the "
                "added tokens and labels that it was trained with."
            )

    def _layer(self, name: str) -> nn.Module | None:
        try:
            return self.model.get_submodule(name)
        except AttributeError:
            return None

    def _weight_name(self, name: str) -> str:
        return f"{name}.{'in_proj_' if isinstance(self._layer(name), nn.MultiheadAttention) else ''}weight"

    def _is_transposed(self, name: str) -> bool:
        return isinstance(self._layer(name), Conv1D | nn.Embedding)

    def _token_ids(self, name: str) -> list[int]:
        indices = self.config.trainable_token_indices
        if not isinstance(indices, dict):
            return indices
        return next(ids for tail, ids in indices.items() if f".{name}".endswith(f".{tail}"))

    def _scaling(self, name: str) -> float:
        rank, alphas = len(self.factors[name]["A"]), self.config.alpha_pattern or {}
        alpha = alphas.get(get_pattern_key(alphas.keys(), name), self.config.lora_alpha)
        return alpha / (rank**0.5 if self.config.use_rslora else rank)

    @torch.no_grad()
    def load_whole_tensors(self) -> None:
        """Copies what the adapter holds beside its low-rank updates into the model."""
        by_parameter: dict[Tensor, Tensor] = {}
        for name, own in self.model.named_parameters(remove_duplicate=False):
            saved = self.whole.get(name, by_parameter.get(own))
            if saved is not None and not by_parameter.setdefault(own, saved).equal(saved):
                raise Refused(
                    f"init_from: the adapter in {self.folder} has trained {name} apart from the weight that "
                    f"the model ties it to. {_MERGE_WITH_PEFT}"
                )
        self.model.load_state_dict(self.whole, strict=False)
        for name, rows in self.rows.items():
            weight = self.model.get_parameter(f"{name}.weight")
            weight.index_copy_(0, torch.tensor(self._token_ids(name)), rows.to(weight.dtype))

    def fits(self, task: nn.Module, block: Lora) -> bool:
        """Whether ``block`` will put an adapter of the same rank on each of this adapter's layers."""
        adapted = {part for layer in select(task, block).adapted.values() for part in layer.modules()}
        return all(
            self._layer(name) in adapted and len(factors["A"]) == block.rank
            for name, factors in self.factors.items()
        )

    @torch.no_grad()
    def load_into_adapters(self) -> None:
        """Fills the adapters that the model has been given since. B makes up for another alpha."""
        layers = {
            name.replace(".base_layer", ""): layer for name, layer in adapter_layers(self.model).items()
        }
        for name, factors in self.factors.items():
            layer = layers[name]
            if layer.lora_embedding_A:
                down, up = layer.lora_embedding_A[ADAPTER], layer.lora_embedding_B[ADAPTER]
            else:
                down, up = layer.lora_A[ADAPTER].weight, layer.lora_B[ADAPTER].weight
            down.copy_(factors["A"])
            up.copy_(factors["B"].to(up.dtype) * (self._scaling(name) / layer.scaling[ADAPTER]))
        # Before the conversion, these may have been rounded to the type of a 16-bit model.
        for name, param in self.model.named_parameters(remove_duplicate=False):
            saved = self.whole.get(name, self.rows.get(name.removesuffix(".parametrizations.weight.0.rows")))
            if saved is not None and param.requires_grad and saved.shape == param.shape:
                param.copy_(saved)

    @torch.no_grad()
    def merge(self) -> None:
        """Adds the low-rank updates to the model's weights."""
        for name, factors in self.factors.items():
            key = self._weight_name(name)
            weight = self.model.get_parameter(key)
            # As tensors of the weight's kind, so that a weight without memory stays without.
            down, up = (_like(weight, factors[factor].flatten(1)) for factor in "AB")
            update = up @ down * self._scaling(name)
            merged = weight + (update.T if self._is_transposed(name) else update).reshape(weight.shape)
            # A new parameter, so that a weight that is tied to this one stays as it is.
            new = nn.Parameter(merged.to(weight.dtype), weight.requires_grad)
            setattr(self.model.get_submodule(name), key.rpartition(".")[2], new)
        for _, model in transformers_models(self.model):
            untie_if_apart(model)


def _like(weight: Tensor, factor: Tensor) -> Tensor:
    values = factor.float().contiguous()
    if not deferred.is_deferred(weight):
        return values.to(weight.device)
    return deferred.stored(
        values.shape, values.dtype, lambda start, stop: values.view(-1)[start:stop].clone()
    )
