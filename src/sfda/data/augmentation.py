"""Random augmentation, sampled for a whole epoch at once as the transforms that the view kernel applies."""

import math

import torch
from pydantic import Field
from torch import Tensor

from sfda.data.preprocessing import Preprocessing
from sfda.kernels.views import TransformSteps, pack_transforms
from sfda.runtime.settings import Settings

LUMA = (0.299, 0.587, 0.114)


class Augmentation(Settings):
    """The defaults apply no augmentation: they give the centre crop that inference uses."""

    min_area: float = Field(default=1.0, gt=0, le=1)
    """Minimum crop area, as a fraction of the centre crop's area."""
    max_area: float = Field(default=1.0, ge=1)
    """Maximum crop area, in the same unit. Above 1 the view zooms out and replicates the border pixels."""
    max_aspect: float = Field(default=1.0, ge=1)
    """Maximum aspect ratio of a crop. The minimum is its inverse."""
    shift: bool = False
    """Crop at a random position in the stored image instead of its centre."""
    rotation: float = Field(default=0.0, ge=0, le=180)
    """Maximum rotation, in degrees."""
    flip: bool = False
    """Flip views horizontally with probability 0.5."""
    blur: float = Field(default=0.0, ge=0, le=1)
    """Probability of a light Gaussian blur."""
    colour: float = Field(default=0.0, ge=0, le=1.25)
    """Strength of the brightness, contrast, saturation and hue jitter, which is applied to 80% of views."""
    grey: float = Field(default=0.0, ge=0, le=1)
    """Probability of conversion to greyscale."""
    # Zero is not serialised, so that the digests of stored runs stay valid.
    invert: float = Field(default=0.0, ge=0, le=1, exclude_if=lambda probability: not probability)
    """Probability of colour inversion."""

    @property
    def required_ops(self) -> TransformSteps:
        geometry = self.min_area, self.max_area, self.max_aspect, self.shift, self.rotation, self.flip
        changes_colour = self.colour > 0 or self.grey > 0 or self.invert > 0
        return TransformSteps(geometry != (1, 1, 1, False, 0, False), self.blur > 0, changes_colour)

    def sample_transforms(self, view_count: int, preprocessing: Preprocessing, device: torch.device) -> Tensor:
        """Sample transforms for `view_count` views from torch's global generator."""
        geometry, blur, colour = torch.rand(14, view_count, device=device).split([6, 2, 6])
        affine = self._make_affine(geometry, preprocessing)
        return pack_transforms(affine, self._make_blur_weights(blur), *self._make_colour_map(colour))

    def _make_affine(self, uniform: Tensor, preprocessing: Preprocessing) -> Tensor:
        area, aspect, x_fraction, y_fraction, angle_fraction, flip_sample = uniform
        stored_size, size = uniform.new_tensor([preprocessing.stored_shape, preprocessing.shape]).flip(1)  # x, then y
        scale = (self.max_area - area * (self.max_area - self.min_area)).sqrt()
        stretch = self.max_aspect ** (aspect - 0.5)
        max_scales = (stored_size / size).clamp_min(math.sqrt(self.max_area))
        scales = torch.stack([scale * stretch, scale / stretch], 1).clamp_max(max_scales)
        margins = stored_size - size * scales
        corner = margins * torch.stack([x_fraction, y_fraction], 1) if self.shift else (margins / 2).round()
        centre = corner + (size * scales - 1) / 2
        angle = (2 * angle_fraction - 1) * math.radians(self.rotation)
        sign = 1 - 2 * (flip_sample < 0.5 * self.flip).float()
        rotation = torch.stack([sign * angle.cos(), -angle.sin(), sign * angle.sin(), angle.cos()], 1)
        linear = scales[:, :, None] * rotation.view(-1, 2, 2)
        return torch.cat([linear, (centre - (linear * (size - 1) / 2).sum(2))[:, :, None]], 2)

    def _make_blur_weights(self, uniform: Tensor) -> Tensor:
        apply_sample, sigma_fraction = uniform
        edge_weight = torch.exp(-0.5 / (0.1 + 0.9 * sigma_fraction) ** 2)  # sigma from 0.1 to 1 pixel
        return torch.where(apply_sample < self.blur, edge_weight / (1 + 2 * edge_weight), 0)

    def _make_colour_map(self, uniform: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Build colour jitter with SimCLR's ranges as one linear map. Hue rotates RGB about the grey axis."""
        apply_sample, grey_sample, jitter_samples = uniform[0], uniform[1], uniform[2:, :, None, None]
        jitter = (2 * jitter_samples - 1) * self.colour * (apply_sample < 0.8)[:, None, None]
        brightness, contrast, saturation = 1 + 0.8 * jitter[:3]
        hue = 0.2 * 2 * math.pi * jitter[3]
        identity = torch.eye(3, device=uniform.device)
        cross = (identity.roll(1, 0) - identity.roll(-1, 0)) / math.sqrt(3)
        hue_matrix = hue.cos() * identity + hue.sin() * cross + (1 - hue.cos()) / 3
        saturation = saturation * (grey_sample >= self.grey)[:, None, None]
        saturation_matrix = saturation * identity + (1 - saturation) * uniform.new_tensor(LUMA)
        colour_matrix = (saturation_matrix[:, :, :, None] * hue_matrix[:, None]).sum(2)
        inverted = torch.rand_like(contrast) < self.invert if self.invert else torch.zeros_like(contrast)
        gain = brightness * (1 - 2 * inverted.float())
        return gain * contrast * colour_matrix, (gain * (1 - contrast)).flatten(), (brightness * inverted).flatten()


CLEAN = Augmentation()
MILD = Augmentation(min_area=0.7, max_aspect=4 / 3, shift=True, flip=True)
