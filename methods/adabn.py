"""AdaBN: re-estimate the BatchNorm statistics on the whole target set. The weights do not change."""

from pydantic import Field

from sfda.algorithms.target_statistics import copy_with_target_statistics
from sfda.data.images import Images
from sfda.methods.base import Adapted, Method
from sfda.models.classifier import Classifier
from sfda.runtime.settings import Settings
from sfda.training.run import RunContext


class AdaBn(Settings):
    batch_size: int = Field(default=64, ge=2)
    """Images per batch while the statistics are estimated."""


def adapt(model: Classifier, images: Images, settings: AdaBn, run: RunContext) -> Adapted:
    run.seed_rng("statistics")
    return Adapted(copy_with_target_statistics(model, images, settings.batch_size))


METHOD = Method(AdaBn, {"fast": {}, "paper": {}}, adapt, needs_batch_norm=True)
