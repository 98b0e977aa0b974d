"""CSF-UDA's stage 2: synthesis of source-style images from the source model alone (eqs. 5.8, 5.9)."""

import math
from typing import Literal

import torch
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt
from torch import Tensor
from torch.nn import functional as F

from sfda.data.images import Images
from sfda.kernels.roll import roll
from sfda.kernels.total_variation import total_variation
from sfda.models.classifier import Classifier
from sfda.models.frozen import FrozenNetwork
from sfda.runtime.devices import DeviceContext
from sfda.runtime.settings import Settings
from sfda.training.cuda_graph import Step, compute_mean_loss
from sfda.training.optimiser import Optimisation, Optimiser
from sfda.training.run import RunContext

STEPS_PER_REPORT = 50


class Synthesis(Settings):
    per_class: PositiveInt = 32
    """Synthetic images per class (N_h)."""
    start: Literal["target", "noise"] = "target"
    """Start from the most confident target images, or from noise."""
    steps: PositiveInt = 10_000
    """Optimisation steps per image."""
    lr: PositiveFloat = 0.1
    """Adam's learning rate on the normalised pixels, with cosine decay."""
    momentum: tuple[float, float] = (0.9, 0.999)
    """Adam's betas."""
    tv_weight: NonNegativeFloat = 1e-4
    """Weight of the total variation loss."""
    tv_form: Literal["norms", "printed"] = "norms"
    """Form of total variation: the norm of each difference tensor, or the thesis's per-pixel sum, which blurs."""
    bn_weight: NonNegativeFloat = 1e-2
    """Weight of the BatchNorm statistics loss."""
    jitter: NonNegativeInt = 30
    """Maximum circular shift per step, in pixels of a 224-pixel image."""
    max_chunk: int = Field(default=256, ge=2)
    """Maximum number of images optimised together; reduced if they do not fit in memory."""


def compute_pixelwise_total_variation(images: Tensor) -> Tensor:
    dx, dy = images[..., :-1, 1:] - images[..., :-1, :-1], images[..., 1:, :-1] - images[..., :-1, :-1]
    return (dx**2 + dy**2 + 1e-12).sqrt().sum()


class Chunk:
    """A batch of images that are optimised together as normalised pixels, and its optimisation step."""

    def __init__(
        self, network: FrozenNetwork, pixels: Tensor, labels: Tensor, settings: Synthesis, device_context: DeviceContext
    ) -> None:
        self.network, self.labels, self.settings, self.dtype = network, labels, settings, device_context.dtype
        preprocessing = network.model.preprocessing
        self.mean, self.std = (
            torch.tensor(values[: preprocessing.channels], device=pixels.device)[:, None, None]
            for values in (preprocessing.mean, preprocessing.std)
        )
        self.min_value, self.max_value = -self.mean / self.std, (1 - self.mean) / self.std
        pixels = pixels[..., : preprocessing.channels].permute(0, 3, 1, 2) / 255
        self.pixels = ((pixels - self.mean) / self.std).requires_grad_()
        self.jitter = round(settings.jitter * min(preprocessing.shape) / 224)
        self.loss_terms = torch.zeros(3, device=pixels.device)  # of the latest step
        adam = Optimisation(lr=settings.lr, weight_decay=0, schedule="cosine")
        self.optimiser = Optimiser(adam, [self.pixels], [], settings.steps, settings.momentum)

    def step(self) -> Tensor:
        settings, shifts = self.settings, torch.randint(-self.jitter, self.jitter + 1, (2,), device=self.pixels.device)
        logits, bn_loss = self.network(roll(self.pixels, shifts, self.dtype))
        tv_loss = (total_variation if settings.tv_form == "norms" else compute_pixelwise_total_variation)(self.pixels)
        cross_entropy = F.cross_entropy(logits, self.labels)
        loss = self.optimiser.minimise(cross_entropy + settings.tv_weight * tv_loss + settings.bn_weight * bn_loss)
        with torch.no_grad():
            self.pixels.clamp_(self.min_value, self.max_value)
            self.loss_terms.copy_(torch.stack([cross_entropy, tv_loss, bn_loss]))
        return loss

    def run_optimisation(self, stage: str, run: RunContext) -> dict[str, Tensor]:
        """Run all steps, and return the uint8 images under the key "pixels"."""
        total_steps = self.settings.steps
        step, epoch_count = Step(self.step, self.pixels.device, total_steps), math.ceil(total_steps / STEPS_PER_REPORT)
        for epoch in run.epochs(stage, epoch_count, pixels=self.pixels, optimiser=self.optimiser):
            step_count = min(STEPS_PER_REPORT, total_steps - epoch * STEPS_PER_REPORT)
            loss = compute_mean_loss(step() for _ in range(step_count))
            cross_entropy, tv_loss, bn_loss = self.loss_terms.tolist()
            run.report(loss=loss, cross_entropy=cross_entropy, tv=tv_loss, statistics=bn_loss)
        return {"pixels": _to_uint8(self.pixels.detach() * self.std + self.mean)}


def make_initial_pixels(images: Images, settings: Synthesis) -> Tensor:
    """Return the crops of `images`, or noise, as uint8 [images, height, width, 3] on the CPU."""
    if settings.start == "noise":
        return _to_uint8(0.5 + 0.25 * torch.randn(len(images), 3, *images.preprocessing.shape))
    return images.compute_centre_crops()


def synthesise_images(
    model: Classifier,
    initial_pixels: Tensor,
    labels: Tensor,
    settings: Synthesis,
    device_context: DeviceContext,
    run: RunContext,
) -> Tensor:
    """Optimise `initial_pixels`, sorted by label, in strided chunks: BatchNorm statistics are over all classes."""
    network = FrozenNetwork(model, device_context.dtype)
    # A resumed run reuses its chunk count if the chunks fit in memory, even on another device.
    stage_directories = run.directory.glob("synthesis-1-of-*") if run.directory else []
    min_chunk_count = math.ceil(len(initial_pixels) / compute_chunk_size(network, settings, device_context))
    chunk_count = max([min_chunk_count, *(int(path.name.rpartition("-")[2]) for path in stage_directories)])
    pixels = torch.empty_like(initial_pixels)
    for index in range(chunk_count):
        stage, rows = f"synthesis-{index + 1}-of-{chunk_count}", slice(index, None, chunk_count)

        def synthesise_chunk(run: RunContext, stage: str = stage, rows: slice = rows) -> dict[str, Tensor]:
            chunk_pixels = initial_pixels[rows].to(device_context.device)
            return Chunk(network, chunk_pixels, labels[rows], settings, device_context).run_optimisation(stage, run)

        pixels[rows] = run.stage(stage, synthesise_chunk)["pixels"]
    return pixels


def compute_chunk_size(network: FrozenNetwork, settings: Synthesis, device_context: DeviceContext) -> int:
    """Return how many images' activations fit in a budget of total memory (free memory varies between resumes)."""
    device, preprocessing = device_context.device, network.model.preprocessing

    def measure_activation_bytes(image_count: int) -> int:
        bytes_by_address: dict[int, int] = {}

        def record_size(tensor: Tensor) -> Tensor:
            bytes_by_address[tensor.data_ptr()] = tensor.nbytes
            return tensor.detach()

        shape = (image_count, preprocessing.channels, *preprocessing.shape)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            network(torch.zeros(shape, dtype=device_context.dtype, device=device, requires_grad=True))
        return sum(bytes_by_address.values())

    bytes_per_image = max(1, measure_activation_bytes(3) - measure_activation_bytes(2))
    budget = torch.cuda.get_device_properties(device).total_memory // 4 if device.type == "cuda" else 4 * 2**30
    return max(2, min(settings.max_chunk, budget // bytes_per_image))


def _to_uint8(images: Tensor) -> Tensor:
    return (255 * images).round().clamp(0, 255).to(torch.uint8).expand(-1, 3, -1, -1).permute(0, 2, 3, 1).contiguous()
