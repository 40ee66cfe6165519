"""A residual network of basic blocks (He et al., 2015). The defaults are ResNet-18."""

from typing import Annotated

from pydantic import Field, PositiveInt, validate_call
from torch import Tensor, nn

_LARGEST_SMALL_IMAGE = 64


class Block(nn.Module):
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
    """``depths`` counts the blocks of each stage. A stage halves the image and doubles the width."""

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
        # The paper's stem shrinks an image four times, which would leave little of a small one.
        large = (image_size if isinstance(image_size, int) else min(image_size)) > _LARGEST_SMALL_IMAGE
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
                self.blocks.append(Block(inputs, width << stage, 2 if stage and not index else 1))
                inputs = width << stage
        self.head = nn.Linear(inputs, num_classes)
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, images: Tensor) -> Tensor:
        x = self.stem(images)
        for block in self.blocks:
            x = block(x)
        return self.head(x.mean((2, 3)))
