"""The simplest guided baseline: train the network on nearest-centroid pseudo-labels of the guide's features."""

from torch import Tensor

from sfda.data.images import Images
from sfda.methods import nel
from sfda.methods.base import Adapted, Guided, Method
from sfda.methods.colearn import compute_centroid_cosines
from sfda.models.classifier import Classifier
from sfda.runtime.settings import Recipe, merge_recipes
from sfda.training.inference import extract_features
from sfda.training.run import RunContext
from sfda.training.supervised import Training, fit_classifier
from sfda.training.time_estimate import StageWorkload


class Centroids(Guided):
    final: Training = Training()


def adapt(
    model: Classifier, images: Images, settings: Centroids, run: RunContext, guide: Tensor | None = None
) -> Adapted:
    model_features, logits = extract_features(model, images)
    labels = compute_centroid_cosines(model_features if guide is None else guide, logits.softmax(1)).argmax(1)
    model = model.clone()
    fit_classifier(model, images, labels, settings.final, run, "final")
    return Adapted(model, labels, guided=guide is not None)


def estimate_work(settings: Centroids, image_count: int, model: Classifier) -> dict[str, StageWorkload]:
    return {"final": StageWorkload.from_epochs(image_count, settings.final.epochs, settings.final.batch_size, 1)}


_FINAL_TRAINING: Recipe = {
    tag: {name: value for name, value in nel.FAST[tag].items() if name.startswith("final.")}
    for tag in ("all", "digits", "digit-cnn", "digit-cnn-small")
}
_OBJECTS = {"guide": "dinov2-base", "final.epochs": 5, "final.optimiser.lr": 1e-4, "final.optimiser.head_lr": 1e-3}
RECIPE = merge_recipes(_FINAL_TRAINING, {"objects": _OBJECTS})

METHOD = Method(Centroids, {"fast": RECIPE, "paper": RECIPE}, adapt, work=estimate_work)
