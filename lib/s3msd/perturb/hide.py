"""Perturbations that remove the key content of an image. The paper's is noise in a box."""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageFilter

from s3msd.records import Post
from s3msd.utils.images import Box, load_image
from s3msd.utils.plugins import resolve_plugin


class PerturbationInputs(NamedTuple):
    post: Post
    posts: list[Post]
    """All the training posts, or for Eq. 8 the validation posts."""
    image: Image.Image
    """The post's image, at the model's input size."""
    box: Box
    """The key object's box, or the full image without `needs_box`."""
    sigma: float
    seed: int


PerturbationFunction = Callable[[PerturbationInputs], Image.Image | None]
"""Returning None excludes the post from the self-focusing set."""


class Perturbation(NamedTuple):
    transform: PerturbationFunction
    needs_box: bool


def perturbation(needs_box: bool) -> Callable[[PerturbationFunction], Perturbation]:
    """Declare a function as a value of `focus.perturbation`. A detector runs if it `needs_box`."""
    return lambda transform: Perturbation(transform, needs_box)


def add_noise(image: Image.Image, box: Box, sigma: float, seed: int) -> Image.Image:
    """Return an RGB copy of `image` with N(0, σ²) added inside `box`, clipped to 0-255.

    `box` is (left, top, right, bottom) in fractions of the image; `sigma` is on the 0-255 scale.
    """
    left, top, right, bottom = box
    if not (0 <= left <= right <= 1 and 0 <= top <= bottom <= 1):
        raise ValueError(f"box must be (left, top, right, bottom) fractions from 0 to 1, not {box}")
    if not (math.isfinite(sigma) and sigma >= 0):
        raise ValueError(f"sigma must be 0 or more, not {sigma}")
    pixels = np.array(image.convert("RGB"))
    region = pixels[get_box_slices(box, image)]
    samples = np.random.default_rng(seed).normal(0, sigma, region.shape)
    region[...] = (region + samples).round().clip(0, 255)
    return Image.fromarray(pixels)


@perturbation(needs_box=True)
def noise(inputs: PerturbationInputs) -> Image.Image:
    return add_noise(inputs.image, inputs.box, inputs.sigma, inputs.seed)


@perturbation(needs_box=True)
def blur(inputs: PerturbationInputs) -> Image.Image:
    """Blur by an eighth of the box's longer side, which removes shapes and preserves colors."""
    pixels = np.array(inputs.image)
    region = pixels[get_box_slices(inputs.box, inputs.image)]
    if region.size:
        radius = max(region.shape) / 8
        region[...] = Image.fromarray(region).filter(ImageFilter.GaussianBlur(radius))
    return Image.fromarray(pixels)


@perturbation(needs_box=True)
def mask(inputs: PerturbationInputs) -> Image.Image:
    """Fill the box with gray."""
    pixels = np.array(inputs.image)
    pixels[get_box_slices(inputs.box, inputs.image)] = 128
    return Image.fromarray(pixels)


@perturbation(needs_box=False)
def swap(inputs: PerturbationInputs) -> Image.Image | None:
    """Return another post's image."""
    others = [post for post in inputs.posts if post.digest != inputs.post.digest]
    return load_image(random.Random(inputs.seed).choice(others).picture) if others else None


PERTURBATIONS = {"noise": noise, "blur": blur, "mask": mask, "swap": swap}
"""The built-in values of `focus.perturbation`."""


def get_perturbation(name: str, code: str | None = None) -> Perturbation:
    return resolve_plugin(name, PERTURBATIONS, code, "focus.perturbation")


def get_box_slices(box: Box, image: Image.Image) -> tuple[slice, slice]:
    """Return the rows and columns that `box` covers."""
    left, top, right, bottom = box
    return _get_pixel_slice(top, bottom, image.height), _get_pixel_slice(left, right, image.width)


def _get_pixel_slice(start: float, end: float, size: int) -> slice:
    """Return the pixels between two fractions: at least one, unless the interval is empty."""
    first = min(round(start * size), size - 1)
    return slice(first, max(round(end * size), first + 1) if end > start else first)
