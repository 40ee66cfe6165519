"""A GPT-2-style decoder with rotary position embeddings, and a classifier on the same layers."""

import math
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn
from torch.nn import functional

from ..language.packing import Packing
from ..padding import move_padding

_ROTARY_BASE = 1000.0


def _init_std(width: int) -> float:
    # In a narrow model this is well above GPT-2's 0.02. LAMB's step is proportional to a tensor's norm, so
    # small initial weights would learn slowly.
    return 0.7 / math.sqrt(width)


def rotate(x: Tensor, start: int = 0, positions: Tensor | None = None) -> Tensor:
    """Applies rotary position embeddings (RoFormer, Su et al., 2021).

    Args:
        x: Queries or keys, of shape (..., tokens, head size).
        start: The position of the first token.
        positions: The position of each token, if they do not follow each other from ``start``.

    Returns:
        ``x`` with each pair of features rotated by an angle that is proportional to the token's position.
    """
    length, size = x.shape[-2:]
    pairs = torch.arange(size // 2, device=x.device)
    if positions is None:
        positions = torch.arange(start, start + length, device=x.device)
    angles = positions[:, None] * _ROTARY_BASE ** (-2 * pairs / size)
    cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
    return x * cos.to(x.dtype) + x.roll(size // 2, -1) * sin.to(x.dtype)


class KeyValueCache:
    """The keys and values of the tokens so far, so that generation computes each token once.

    Attributes:
        length: The number of tokens that have passed through the whole model.
    """

    def __init__(self) -> None:
        self.length = 0
        self._layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def extend(self, layer: nn.Module, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Appends new tokens' keys and values to those of ``layer``, and returns all of them."""
        if layer in self._layers:
            keys, values = self._layers[layer]
            key, value = torch.cat([keys, key], -2), torch.cat([values, value], -2)
        self._layers[layer] = key, value
        return key, value


def _given(**arguments: Any) -> dict[str, Any]:
    """The arguments that are not None. A subclass or a replaced layer need not take the others."""
    return {name: value for name, value in arguments.items() if value is not None}


class Attention(nn.Module):
    """Causal multi-head self-attention."""

    def __init__(self, width: int, heads: int, dropout: float, rotary: bool) -> None:
        super().__init__()
        self.heads, self.dropout, self.rotary = heads, dropout, rotary
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(
        self, x: Tensor, cache: KeyValueCache | None = None, packing: Packing | None = None
    ) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        start, mask = 0 if cache is None else cache.length, None
        if self.rotary:
            positions = None if packing is None else packing.positions[0]
            query, key = rotate(query, start, positions), rotate(key, start, positions)
        dropout = self.dropout if self.training else 0.0
        if packing is not None:
            # This imports torch's compiler, which takes a while.
            from ..language.attention import causal_attention

            return self.out(causal_attention(query, key, value, packing, dropout).flatten(2))
        if cache is not None:
            key, value = cache.extend(self, key, value)
        if start:
            # is_causal would line the first new token up with the first cached one.
            mask = query.new_ones(query.shape[-2], key.shape[-2], dtype=torch.bool).tril(start)
        mixed = functional.scaled_dot_product_attention(query, key, value, mask, dropout, is_causal=not start)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """A pre-norm transformer layer. ``depth`` is the model's number of layers."""

    def __init__(self, width: int, heads: int, dropout: float, depth: int, rotary: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads, dropout, rotary)
        self.mlp_norm = nn.LayerNorm(width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(up, nn.GELU(), down)
        self.dropout = nn.Dropout(dropout)
        # Output projections start smaller, so that the residual stream's variance does not grow with depth.
        output_std = _init_std(width) / math.sqrt(2 * depth)
        for linear in (self.attention.qkv, self.attention.out, up, down):
            is_output = linear in (self.attention.out, down)
            nn.init.normal_(linear.weight, std=output_std if is_output else _init_std(width))
            nn.init.zeros_(linear.bias)

    def forward(
        self, x: Tensor, cache: KeyValueCache | None = None, packing: Packing | None = None
    ) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), **_given(cache=cache, packing=packing)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    """Maps token ids of shape (batch, tokens) to logits of shape (batch, tokens, vocab_size).

    The output layer's weights are tied to the token embedding.

    Args:
        vocab_size: The size of the vocabulary.
        context: The maximum sequence length.
        layers: The number of transformer layers.
        width: The hidden size.
        heads: The number of attention heads.
        dropout: The dropout probability for embeddings, attention weights and residual branches.
        rotary: Whether to use rotary position embeddings as well as the learned ones.
    """

    made_for = "language_model"

    @validate_call
    def __init__(
        self,
        vocab_size: PositiveInt,
        context: PositiveInt,
        layers: PositiveInt = 4,
        width: PositiveInt = 128,
        heads: PositiveInt = 4,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0,
        rotary: bool = True,
    ) -> None:
        super().__init__()
        if width % heads:
            raise ValueError(f"model.width={width} is not a multiple of model.heads={heads}. Change one.")
        if rotary and width // heads % 2:
            raise ValueError(
                f"model.width={width} divided by model.heads={heads} is odd, but rotary position embeddings "
                "need an even head size. Change one, or set model.rotary=false."
            )
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Layer(width, heads, dropout, layers, rotary) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=_init_std(width))
        nn.init.normal_(self.positions.weight, std=_init_std(width) / (6 if rotary else 1))

    def get_input_embeddings(self) -> nn.Module:
        """Returns the token embedding, as a transformers model does."""
        return self.tokens

    def get_output_embeddings(self) -> nn.Module | None:
        """Returns the output layer, as a transformers model does. A classifier has none."""
        return getattr(self, "head", None)

    def features(
        self, tokens: Tensor, cache: KeyValueCache | None = None, packing: Packing | None = None
    ) -> Tensor:
        """Returns the last hidden states, of shape (batch, tokens, width), for token ids.

        With a ``cache``, the tokens continue those that it holds, and are added to it. With ``packing``, they
        are one row of several examples, which do not attend to each other.
        """
        start = 0 if cache is None else cache.length
        length = start + tokens.shape[1]
        if packing is None and length > (context := self.positions.num_embeddings):
            raise ValueError(f"A batch has {length} tokens per row, but model.context={context}. Raise it.")
        positions = (
            torch.arange(start, length, device=tokens.device) if packing is None else packing.positions
        )
        x = self.dropout(self.tokens(tokens) + self.positions(positions))
        for block in self.blocks:
            x = block(x, **_given(cache=cache, packing=packing))
        if cache is not None:
            cache.length = length
        return self.norm(x)

    def forward(
        self, tokens: Tensor, cache: KeyValueCache | None = None, packing: Packing | None = None
    ) -> Tensor:
        return self.head(self.features(tokens, **_given(cache=cache, packing=packing)))


class GPTClassifier(GPT):
    """Maps ``input_ids`` and ``attention_mask`` to logits of shape (batch, num_classes).

    A linear layer classifies the mean of the hidden states of each row's tokens, without its padding.

    Args:
        vocab_size: The size of the vocabulary.
        context: The maximum sequence length.
        num_classes: The number of logits.
        layers: The number of transformer layers.
        width: The hidden size.
        heads: The number of attention heads.
        dropout: The dropout probability for embeddings, attention weights and residual branches.
        rotary: Whether to use rotary position embeddings as well as the learned ones.
    """

    made_for = "classification"

    @validate_call
    def __init__(
        self,
        vocab_size: PositiveInt,
        context: PositiveInt,
        num_classes: PositiveInt,
        layers: PositiveInt = 2,
        width: PositiveInt = 128,
        heads: PositiveInt = 4,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1,
        rotary: bool = True,
    ) -> None:
        super().__init__(vocab_size, context, layers, width, heads, dropout, rotary)
        # The new layer has another name, so that a language model's checkpoint can initialize the rest.
        del self.head
        self.classifier = nn.Linear(width, num_classes)

    def forward(  # type: ignore[override]
        self, input_ids: Tensor, attention_mask: Tensor | None = None
    ) -> Tensor:
        if attention_mask is None:
            return self.classifier(self.features(input_ids).mean(1))
        # Under causal attention, no token attends to padding on its right.
        inputs = move_padding({"input_ids": input_ids, "attention_mask": attention_mask}, "right")
        x, mask = self.features(inputs["input_ids"]), inputs["attention_mask"]
        weights = mask / mask.sum(1, keepdim=True).clamp(min=1)
        return self.classifier((x * weights.to(x.dtype)[..., None]).sum(1))
