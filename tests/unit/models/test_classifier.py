"""`Classifier.copy_to_device` on a CPU, against the original network."""

import pytest
import timm
import torch
import torchvision

from samples import HAS_BF16
from sfda.models.classifier import Classifier
from sfda.models.digit_cnn import PREPROCESSING, build_digit_cnn, build_digit_cnn_small

NETWORKS = {
    "digit-cnn": lambda: build_digit_cnn(3),
    "digit-cnn-small": lambda: build_digit_cnn_small(3),
    "resnet": lambda: torchvision.models.resnet18(num_classes=3),
    "mobilenet": lambda: timm.create_model("mobilenetv2_050", num_classes=3),
    "mobilenet-v3": lambda: torchvision.models.mobilenet_v3_small(num_classes=3),
    "efficientnet": lambda: timm.create_model("test_efficientnet", num_classes=3),
    "convnext": lambda: timm.create_model("convnext_atto", num_classes=3, depths=(1, 1, 1, 1), ls_init_value=1.0),
    "vit": lambda: timm.create_model("vit_tiny_patch16_224", num_classes=3, img_size=32, depth=1),
}


def build_model_and_inputs(name):
    torch.manual_seed(0)
    network, inputs = NETWORKS[name](), torch.randn(8, 3, 32, 32)
    with torch.no_grad():
        for _ in range(20):  # moves BatchNorm's running statistics away from their initial values
            network(inputs)
    return Classifier(network, list("abc"), PREPROCESSING).eval(), inputs


@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_device_copy_predicts_like_the_original(name, cpu):
    model, inputs = build_model_and_inputs(name)
    expected, device_copy = model(inputs), model.copy_to_device(cpu)
    assert (device_copy(inputs) - expected).norm() < 1e-3 * expected.norm()
    if HAS_BF16:
        assert (device_copy(inputs.bfloat16()) - expected).norm() < 0.15 * expected.norm()


@pytest.mark.parametrize("name", ["digit-cnn", "resnet"])
def test_device_copy_has_the_gradients_of_the_original(name, cpu):
    original, inputs = build_model_and_inputs(name)
    gradients = [
        torch.autograd.grad(model(inputs.requires_grad_()).square().sum(), [inputs, *model.parameters()])
        for model in (original.copy_to_device(cpu), original)
    ]
    for actual, expected in zip(*gradients, strict=True):
        assert (actual - expected).norm() <= 0.02 * expected.norm() + 1e-6
