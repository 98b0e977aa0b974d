"""Estimates of a job's total duration, from a few timed steps, and of its remaining time."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Self

import torch

from sfda.data.augmentation import MILD
from sfda.data.images import Images
from sfda.data.preprocessing import Preprocessing
from sfda.data.samplers import count_batches, sample_batches
from sfda.models.classifier import Classifier
from sfda.runtime.devices import DeviceContext
from sfda.training.cuda_graph import WARM_UP_STEPS, Step
from sfda.training.inference import run_inference
from sfda.training.optimiser import Optimisation, Optimiser
from sfda.training.run import Epoch

MIN_TIMING_SECONDS = 0.15


@dataclass(frozen=True)
class StageWorkload:
    """The number of images that a stage passes through the network."""

    training_images: float = 0  # forward and backward
    inference_images: float = 0  # forward only
    batch_size: int = 32

    @classmethod
    def from_epochs(cls, image_count: int, epochs: float, batch_size: int, inference_passes: float = 0) -> Self:
        """Return the workload of `epochs` training epochs and `inference_passes` passes over `image_count` images."""
        training_images = epochs * count_batches(image_count, batch_size) * min(image_count, batch_size)
        return cls(training_images, inference_passes * image_count, batch_size)


def make_random_images(image_count: int, preprocessing: Preprocessing, device_context: DeviceContext) -> Images:
    """Return random images for timing, which does not depend on image content."""
    pixels = torch.randint(256, (min(image_count, 64), *preprocessing.stored_shape, 3), dtype=torch.uint8)
    indices = torch.arange(image_count, device=device_context.device) % len(pixels)
    return Images.from_pixels(pixels, preprocessing, device_context)[indices]


def _time_function(function: Callable[[], object], device: torch.device) -> float:
    """Return the mean seconds per call of `function`, after one warm-up call."""
    function()
    call_count, start_time = 0, time.perf_counter()
    while not call_count or time.perf_counter() - start_time < MIN_TIMING_SECONDS:
        function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        call_count += 1
    return (time.perf_counter() - start_time) / call_count


def measure_inference_seconds(model: torch.nn.Module, images: Images) -> float:
    """Return the steady-state inference time of `model`, in seconds per image."""
    batch_fraction = 0.25 if images.device.type == "cpu" else 1  # a CPU has nearly full throughput on a partial batch
    batch_size = math.ceil(batch_fraction * images.inference_batch_size)
    batch = make_random_images(batch_size, images.preprocessing, images.device_context)
    return _time_function(lambda: run_inference(model, batch), images.device) / len(batch)


def estimate_stage_seconds(
    model: Classifier, stages: Mapping[str, StageWorkload], device_context: DeviceContext
) -> dict[str, float]:
    inference_time = measure_inference_seconds(model, make_random_images(1, model.preprocessing, device_context))
    largest_stage, training_time = max(stages.values(), key=lambda workload: workload.training_images), 0.0
    if largest_stage.training_images:  # a slow network is timed on a partial batch
        batch_size = max(2, min(largest_stage.batch_size, math.ceil(0.5 / inference_time)))
        training_time = _measure_training_seconds(model, batch_size, device_context)
    return {
        name: stage.training_images * training_time + stage.inference_images * inference_time
        for name, stage in stages.items()
    }


def _measure_training_seconds(model: Classifier, batch_size: int, device_context: DeviceContext) -> float:
    """Return the training time of `model`, in seconds per image."""
    model, images = model.clone().train(), make_random_images(batch_size, model.preprocessing, device_context)
    optimiser = Optimiser(Optimisation(), list(model.parameters()), [], 1)
    step = Step(
        lambda batch: optimiser.minimise(model.compute_loss(batch.views()[0], batch.index % 2, 0)), images.device
    )
    (batch,) = images.batches(sample_batches(images.indices(), batch_size, 1), [MILD])
    for _ in range(WARM_UP_STEPS if step.recorder else 0):
        step(batch)
    return _time_function(lambda: step(batch), images.device) / batch_size


class Countdown:
    """An observer that sets `seconds_left` from the current stage's speed and the later stages' `stage_estimates`."""

    def __init__(self, observer: Callable[[Epoch], None], stage_estimates: Mapping[str, float] | None = None) -> None:
        self.observer, self.stage_estimates = observer, stage_estimates or {}
        self.stage, self.first_epoch = "", 0
        self.start_time = self.previous_time = time.perf_counter()

    def __call__(self, epoch: Epoch) -> None:
        now = time.perf_counter()
        if epoch.stage != self.stage:  # a stage's first epoch may include other work, so timing starts after it
            self.stage, self.first_epoch, self.start_time = epoch.stage, epoch.number, now
            epoch_seconds = self.stage_estimates.get(epoch.stage, epoch.of * (now - self.previous_time)) / epoch.of
        else:
            epoch_seconds = (now - self.start_time) / (epoch.number - self.first_epoch)
        stages = list(self.stage_estimates)
        stage_index = next((index for index, name in enumerate(stages) if epoch.stage.startswith(name)), len(stages))
        later_seconds = sum(self.stage_estimates[name] for name in stages[stage_index + 1 :])
        self.previous_time = now
        self.observer(replace(epoch, seconds_left=epoch_seconds * (epoch.of - epoch.number) + later_seconds))
