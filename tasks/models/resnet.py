"""A residual network of basic blocks (He et al., 2015). The defaults are ResNet-18."""

from typing import Annotated

from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn

_MAX_SIZE_FOR_SMALL_STEM = 64


class Block(nn.Module):
    """The basic residual block: two 3x3 convolutions and a shortcut."""

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(outputs)
        self.shortcut: nn.Module = nn.Identity()
        if (inputs, stride) != (outputs, 1):
            self.shortcut = nn.Sequential(
                nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)
            )

    def forward(self, x: Tensor) -> Tensor:
        return (self.shortcut(x) + self.norm2(self.conv2(self.norm1(self.conv1(x)).relu()))).relu()


class ResNet(nn.Module):
    """Maps images of shape (batch, channels, height, width) to logits of shape (batch, num_classes).

    Args:
        num_classes: The number of logits.
        channels: The images' number of channels.
        image_size: The side of a square image, or (height, width). Up to 64, the stem does not downsample.
        depths: The number of blocks in each stage. Each stage after the first halves the feature map and
            doubles the channels.
        width: The channels of the first stage.
    """

    made_for = "classification"

    @validate_call
    def __init__(
        self,
        num_classes: PositiveInt,
        channels: PositiveInt,
        image_size: PositiveInt | tuple[PositiveInt, PositiveInt],
        depths: Annotated[tuple[PositiveInt, ...], Field(min_length=1)] = (2, 2, 2, 2),
        width: PositiveInt = 64,
    ) -> None:
        super().__init__()
        # The paper's stem downsamples by a factor of four, which is too much for a small image.
        large = (image_size if isinstance(image_size, int) else min(image_size)) > _MAX_SIZE_FOR_SMALL_STEM
        size, stride = (7, 2) if large else (3, 1)
        self.stem = nn.Sequential(
            nn.Conv2d(channels, width, size, stride, size // 2, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.MaxPool2d(3, 2, 1) if large else nn.Identity(),
        )
        self.blocks, inputs = nn.ModuleList(), width
        for stage, depth in enumerate(depths):
            for index in range(depth):
                outputs = width * 2**stage
                downsample = stage > 0 and index == 0
                self.blocks.append(Block(inputs, outputs, stride=2 if downsample else 1))
                inputs = outputs
        self.head = nn.Linear(inputs, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))
