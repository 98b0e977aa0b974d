import pytest
import torch
from torch import nn

from sfda.algorithms.target_statistics import copy_with_target_statistics
from sfda.data.images import Images
from sfda.models.classifier import Classifier
from sfda.models.digit_cnn import PREPROCESSING


@pytest.mark.parametrize("call_order", [(0, 1, 2), (2, 1, 0), (0, 2, 1, 2)])
def test_norms_are_updated_by_every_batch(cpu, call_order):
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.norms, self.head = nn.ModuleList(nn.BatchNorm2d(3) for _ in range(3)), nn.Linear(3, 3)

        def forward(self, x):
            for index in call_order:
                x = self.norms[index](x).relu()
            return self.head(x.mean((2, 3)))

    model = Classifier(Network(), list("abc"), PREPROCESSING).copy_to_device(cpu)
    images = Images.from_pixels(torch.randint(256, (12, 32, 32, 3), dtype=torch.uint8), PREPROCESSING, cpu)
    norms = copy_with_target_statistics(model, images, 4).network.norms
    expected = [3 * call_order.count(index) for index in range(3)]
    assert [int(norm.num_batches_tracked) for norm in norms] == expected
