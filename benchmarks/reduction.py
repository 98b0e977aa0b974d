"""Settings that reduce a suite's size for a short trial run: `--set suite.NAME=VALUE`."""

from pydantic import Field

from sfda.data.preprocessing import Preprocessing
from sfda.models.architectures import get_recipe_tags
from sfda.runtime.errors import InputError
from sfda.runtime.settings import Settings


class Reduction(Settings):
    size: int | None = Field(default=None, ge=8)
    """Side length of the network's input, in pixels. The stored image size is scaled in proportion."""
    images: int | None = Field(default=None, ge=4)
    """Maximum number of images from each split of a domain."""

    def reduce_limits(self, limits: list[int]) -> list[int]:
        if not self.images:
            return limits
        return [min([self.images, *limits[split : split + 1]]) for split in (0, 1)]

    def reduce_preprocessing(self, preprocessing: Preprocessing, arch: str) -> Preprocessing:
        if self.size and "digits" in get_recipe_tags(arch):
            raise InputError(f"suite.size={self.size} is not supported: {arch} has only one size. Use suite.images.")
        return preprocessing.apply_user_overrides({"size": self.size}) if self.size else preprocessing
