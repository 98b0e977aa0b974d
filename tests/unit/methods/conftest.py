import pytest
import torch

from sfda.evaluation.domain import Domain
from sfda.models.architectures import build_classifier


@pytest.fixture
def untrained_model():
    torch.manual_seed(0)
    return build_classifier("digit-cnn-small", list("0123456789"), False).eval()


@pytest.fixture
def images(untrained_model, target, cpu):
    return Domain.from_manifest(target, untrained_model.preprocessing, cpu).images
