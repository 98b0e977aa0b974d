"""The two three-layer networks for digits of 32 x 32 pixels."""

from torch import nn

from sfda.data.preprocessing import Preprocessing

PREPROCESSING = Preprocessing(resize=32, size=32, mean=(0.5, 0.5, 0.5), std=(0.5, 0.5, 0.5))


def build_digit_cnn(class_count: int) -> nn.Sequential:
    """Build a network of 5 x 5 convolutions with stride 2."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in [(3, 64), (64, 128), (128, 256)]:
        convolution = nn.Conv2d(in_channels, out_channels, 5, stride=2, padding=2, bias=False)
        layers += [convolution, nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256 * 4 * 4, 256), nn.ReLU(), nn.Linear(256, class_count))


def build_digit_cnn_small(class_count: int) -> nn.Sequential:
    """Build a network of 3 x 3 convolutions with pooling, which is fast on a CPU."""
    layers: list[nn.Module] = []
    for in_channels, out_channels in [(3, 16), (16, 32), (32, 64)]:
        convolution = nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False)
        layers += [convolution, nn.MaxPool2d(2), nn.BatchNorm2d(out_channels), nn.ReLU()]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * 4 * 4, 128), nn.ReLU(), nn.Linear(128, class_count))


DIGIT_BUILDERS = {"digit-cnn": build_digit_cnn, "digit-cnn-small": build_digit_cnn_small}
