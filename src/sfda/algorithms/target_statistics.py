"""Re-estimation of BatchNorm statistics on the target."""

from sfda.data.augmentation import CLEAN
from sfda.data.images import Images
from sfda.data.samplers import make_shuffled_batches
from sfda.models.classifier import Classifier
from sfda.models.frozen import get_batch_norms
from sfda.training.inference import enable_eval_mode


def copy_with_target_statistics(model: Classifier, images: Images, batch_size: int = 64) -> Classifier:
    """Return a copy of `model` whose BatchNorm layers have the statistics of `images`."""
    adapted = model.clone()
    momenta = {norm: norm.momentum for norm in get_batch_norms(adapted)}
    if not momenta:
        return adapted
    with enable_eval_mode(adapted):
        for batch_count, batch in enumerate(
            images.batches(make_shuffled_batches(images.indices(), batch_size), [CLEAN]), 1
        ):
            for norm in momenta:
                norm.train().momentum = 1 / batch_count  # a cumulative average over the batches
            adapted(batch.views()[0])
    for norm, momentum in momenta.items():
        norm.momentum = momentum
    return adapted
