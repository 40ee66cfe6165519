"""A small convolutional network, for images of up to about 64 pixels."""

from typing import Annotated

import torch
from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn

_MAX_FEATURE_MAP_SIZE = 7


class Layer(nn.Module):
    """A 3x3 convolution, 2x2 max pooling if ``halve`` is set, batch norm and ReLU."""

    def __init__(self, inputs: int, outputs: int, halve: bool) -> None:
        super().__init__()
        self.conv = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        # Pooling comes first, so that batch norm and ReLU process a quarter as many values.
        self.pool = nn.MaxPool2d(2, ceil_mode=True) if halve else nn.Identity()
        self.norm = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        # Pooling and convolutions are much faster on a CPU in channels-last memory format.
        x = self.conv(x).contiguous(memory_format=torch.channels_last)
        return self.norm(self.pool(x)).relu()


class CNN(nn.Module):
    """Maps images of shape (batch, channels, height, width) to logits of shape (batch, num_classes).

    Convolutions are followed by two linear layers. After each convolution, max pooling halves the feature
    map if it is still larger than 7 pixels.

    Args:
        num_classes: The number of logits.
        channels: The images' number of channels.
        image_size: The side of a square image, or (height, width).
        widths: The output channels of each 3x3 convolution.
        hidden: The size of the hidden linear layer.
        dropout: The dropout probability before the last layer.
    """

    made_for = "classification"

    @validate_call
    def __init__(
        self,
        num_classes: PositiveInt,
        channels: PositiveInt,
        image_size: PositiveInt | tuple[PositiveInt, PositiveInt],
        widths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (32, 64, 64),
        hidden: PositiveInt = 128,
        dropout: Annotated[float, Field(ge=0, lt=1)] = 0.25,
    ) -> None:
        super().__init__()
        rows, columns = (image_size, image_size) if isinstance(image_size, int) else image_size
        self.blocks = nn.ModuleList()
        for inputs, outputs in zip((channels, *widths), widths, strict=False):
            halve = max(rows, columns) > _MAX_FEATURE_MAP_SIZE
            self.blocks.append(Layer(inputs, outputs, halve))
            if halve:
                rows, columns = -(-rows // 2), -(-columns // 2)
        self.dropout = nn.Dropout(dropout)
        self.hidden = nn.Linear(widths[-1] * rows * columns, hidden)
        self.head = nn.Linear(hidden, num_classes)

    def forward(self, images: Tensor) -> Tensor:
        for block in self.blocks:
            images = block(images)
        return self.head(self.dropout(self.hidden(images.flatten(1)).relu()))
