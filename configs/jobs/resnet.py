"""ResNet-50 (He et al., 2015) with the stride on the 3x3 convolution, named as in torchvision."""

import torch
from torch import nn

_STAGES = [(64, 3, 1), (128, 4, 2), (256, 6, 2), (512, 3, 2)]  # width, blocks, stride
_EXPANSION = 4


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        outputs = width * _EXPANSION
        self.conv1, self.bn1 = _normalised_convolution(inputs, width, 1)
        self.conv2, self.bn2 = _normalised_convolution(width, width, 3, stride)
        self.conv3, self.bn3 = _normalised_convolution(width, outputs, 1)
        self.downsample: nn.Module = nn.Identity()
        if inputs != outputs:
            self.downsample = nn.Sequential(*_normalised_convolution(inputs, outputs, 1, stride))
        nn.init.zeros_(self.bn3.weight)  # a block that starts as the identity trains more steadily

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y = self.bn1(self.conv1(x)).relu_()
        y = self.bn2(self.conv2(y)).relu_()
        return self.bn3(self.conv3(y)).add_(self.downsample(x)).relu_()


class ResNet50(nn.Module):
    def __init__(self, classes: int = 1000) -> None:
        super().__init__()
        self.conv1, self.bn1 = _normalised_convolution(3, 64, 7, 2)
        channels, stages = 64, []
        for width, blocks, stride in _STAGES:
            stages.append(nn.Sequential(Bottleneck(channels, width, stride)))
            channels = width * _EXPANSION
            stages[-1].extend(Bottleneck(channels, width, 1) for _ in range(blocks - 1))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.fc = nn.Linear(channels, classes)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu_(), 3, 2, 1)
        return self.fc(self.layer4(self.layer3(self.layer2(self.layer1(x)))).mean((2, 3)))


def _normalised_convolution(
    inputs: int, outputs: int, side: int, stride: int = 1
) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
    convolution = nn.Conv2d(inputs, outputs, side, stride, side // 2, bias=False)
    nn.init.kaiming_normal_(convolution.weight, mode="fan_out")
    return convolution, nn.BatchNorm2d(outputs)
