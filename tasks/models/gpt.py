"""A GPT-2-style decoder with rotary positions, and a classifier on the same layers."""

import math
from typing import Annotated

import torch
from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn
from torch.nn import functional

_ROTARY_BASE = 1000.0


def _scale(width: int) -> float:
    # Well above GPT-2's 0.02 in a narrow model. LAMB moves a tensor in proportion to its size.
    return 0.7 / math.sqrt(width)


def rotate(x: Tensor) -> Tensor:
    """Turns pairs of features by angles that grow with the position (RoFormer, Su et al., 2021)."""
    length, size = x.shape[-2:]
    pairs = torch.arange(size // 2, device=x.device)
    angles = torch.arange(length, device=x.device)[:, None] * _ROTARY_BASE ** (-2 * pairs / size)
    cos, sin = angles.cos().repeat(1, 2), torch.cat([-angles.sin(), angles.sin()], 1)
    return x * cos.to(x.dtype) + x.roll(size // 2, -1) * sin.to(x.dtype)


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, rotary: bool) -> None:
        super().__init__()
        self.heads, self.dropout, self.rotary = heads, dropout, rotary
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        if self.rotary:
            query, key = rotate(query), rotate(key)
        dropout = self.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(query, key, value, dropout_p=dropout, is_causal=True)
        return self.out(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float, depth: int, rotary: bool) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads, dropout, rotary)
        self.mlp_norm = nn.LayerNorm(width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.mlp = nn.Sequential(up, nn.GELU(), down)
        self.dropout = nn.Dropout(dropout)
        # What writes to the residual stream starts smaller, so that its variance does not grow with depth.
        for reader, writer in ((self.attention.qkv, self.attention.out), (up, down)):
            for linear, std in ((reader, _scale(width)), (writer, _scale(width) / math.sqrt(2 * depth))):
                nn.init.normal_(linear.weight, std=std)
                nn.init.zeros_(linear.bias)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        return x + self.dropout(self.mlp(self.mlp_norm(x)))


class GPT(nn.Module):
    """Maps token ids of shape (batch, time) to logits. The output layer shares the embedding's weights."""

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
                f"model.width={width} over model.heads={heads} is odd, and rotary positions turn features in "
                "pairs. Change one, or set model.rotary=false."
            )
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(context, width)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(Layer(width, heads, dropout, layers, rotary) for _ in range(layers))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=_scale(width))
        nn.init.normal_(self.positions.weight, std=_scale(width) / (6 if rotary else 1))

    def features(self, tokens: Tensor) -> Tensor:
        length, context = tokens.shape[1], self.positions.num_embeddings
        if length > context:
            raise ValueError(f"A batch has {length} tokens a row, but model.context={context}. Raise it.")
        x = self.dropout(self.tokens(tokens) + self.positions(torch.arange(length, device=tokens.device)))
        for block in self.blocks:
            x = block(x)
        return self.norm(x)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.features(tokens))


class GPTClassifier(GPT):
    """Classifies the mean of a row's features. Padding is on the right, where no real token sees it."""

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
        # A name of its own, so that a language model's weights load into everything else.
        del self.head
        self.classifier = nn.Linear(width, num_classes)

    def forward(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        x = self.features(input_ids)
        if attention_mask is None:
            return self.classifier(x.mean(1))
        shares = attention_mask / attention_mask.sum(1, keepdim=True).clamp(min=1)
        return self.classifier((x * shares.to(x.dtype)[..., None]).sum(1))
