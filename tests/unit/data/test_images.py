import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from sfda.api.demo import load_mnist_sample
from sfda.data.augmentation import MILD
from sfda.data.samplers import make_shuffled_batches, sample_batches
from sfda.data.sources.manifest import ImageManifest
from sfda.evaluation.domain import Domain
from sfda.models.digit_cnn import PREPROCESSING


@given(st.integers(1, 70), st.integers(2, 64), st.integers(1, 9))
def test_samplers_cover_every_image_with_full_batches(image_count, batch_size, step_count):
    indices = torch.arange(100, 100 + image_count)
    batches = make_shuffled_batches(indices, batch_size)
    assert batches.unique().equal(indices)
    assert all(len(batch.unique()) == min(image_count, batch_size) for batch in batches)
    use_counts = (sample_batches(indices, batch_size, step_count).flatten() - 100).bincount(minlength=image_count)
    assert use_counts.sum() == step_count * batch_size
    assert use_counts.max() - use_counts.min() <= 1


def test_duplicate_images_get_distinct_views_at_any_thread_count(cpu):
    copies = ImageManifest.from_arrays(
        "copies", np.stack([load_mnist_sample().image_sources[0]] * 64), np.zeros(64, int)
    )
    images, views = Domain.from_manifest(copies, PREPROCESSING, cpu).images, []
    for thread_count in (2, 1):
        torch.set_num_threads(thread_count)
        torch.manual_seed(0)
        views.append(next(images.batches(images.indices()[None], [MILD])).views()[0])
    assert len(views[0].flatten(1).unique(dim=0)) == 64
    assert views[0].equal(views[1])
