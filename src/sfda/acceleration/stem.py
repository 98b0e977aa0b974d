"""A network's first convolution, in a form that cuDNN runs faster.

Tensor cores need channel counts in multiples of 8, and are underutilised with 3. A 7 x 7 convolution with stride 2 on
3 channels equals a 4 x 4 one with stride 1 on 2 x 2 blocks with 16 channels, and likewise for any odd kernel size.
"""

from torch import Tensor, nn
from torch.nn import functional as F

from sfda.kernels.space_to_depth import space_to_depth


def is_stem(layer: nn.Conv2d) -> bool:
    options = (layer.in_channels, layer.stride, layer.dilation, layer.groups)
    is_symmetric = len(set(layer.padding)) == 1 and all(side % 2 for side in layer.kernel_size)
    return options == (3, (2, 2), (1, 1), 1) and is_symmetric


def compute_stem_conv2d(images: Tensor, weight: Tensor, bias: Tensor | None, padding: int) -> Tensor:
    return F.conv2d(space_to_depth(images, padding), space_to_depth(weight, 0), bias)
