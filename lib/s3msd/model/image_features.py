"""An image as the model's input: cached vision-encoder output, or the processor's tensors."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from s3msd.model.backbones import Backbone
from s3msd.records import DescribedPost, Post, PostWithDemonstration
from s3msd.utils import distributed
from s3msd.utils.images import load_image
from s3msd.utils.io import write_atomically

IMAGE_PLACEHOLDER = -1
"""Stands for one image token in a list of token ids."""


@dataclass(frozen=True, eq=False)
class ImageFeatures:
    digest: str
    embeddings: torch.Tensor
    """One row per image token, with any DeepStack features. Zero-width on the reference path."""
    columns: int
    """Tokens per row of the image if positions depend on it, otherwise 0."""
    demonstration: "tuple[ImageFeatures, Post] | None" = None
    """For `retrieval`: a labeled post that precedes this one."""
    description: str | None = None
    """For `caption-only`: text that replaces the image."""
    token_inputs: dict[str, torch.Tensor] = field(default_factory=dict)
    """Reference path: per-token inputs, with a row per image token and a last row for text."""
    image_inputs: dict[str, Any] = field(default_factory=dict)
    """Reference path: the processor's other outputs, such as `pixel_values`."""

    @property
    def images(self) -> list["ImageFeatures"]:
        """The images in the dialogue, in order."""
        if self.description is not None:
            return []
        return [self.demonstration[0], self] if self.demonstration else [self]


FeatureLoader = Callable[[str, str], ImageFeatures]
"""Takes an image's path and hash."""


def get_post_features(post: Post, load_features: FeatureLoader) -> ImageFeatures:
    """Return the features of a post's image, with a baseline's demonstration or description."""
    if isinstance(post, DescribedPost):
        return ImageFeatures(post.input_hash, torch.empty(0, 0), 0, description=post.description)
    features = load_features(post.picture, post.digest)
    if isinstance(post, PostWithDemonstration):
        demonstration = get_post_features(post.example, load_features), post.example
        return replace(features, digest=post.input_hash, demonstration=demonstration)
    return features


def preprocess_image(
    processor: Any, backbone: Backbone, size: int, image: Image.Image, text: str | None = None
) -> Any:
    """Resize `image` and return the processor's outputs. A listed family is not resized again."""
    image = backbone.resize_image(image, size)
    if backbone.resize_mode == "pad":
        image_mean = getattr(processor, "image_processor", processor).image_mean
        color = tuple(round(255 * value) for value in image_mean)
        image = ImageOps.pad(image, (size, size), color=color)
    options = get_processor_options(backbone, size)
    if text is not None:
        options |= {"text": [text], "add_special_tokens": False}
    return processor(images=[image], return_tensors="pt", **options)


def get_processor_options(backbone: Backbone, size: int) -> dict[str, Any]:
    options: dict[str, Any] = {"do_resize": False} if backbone.chat_format else {}
    if backbone.tiles:
        options |= {"do_image_splitting": False, "max_image_size": {"longest_edge": size}}
    return options


class FeatureCache:
    """One model's features on disk, by image hash. The directory stops growing at `budget_gb`."""

    def __init__(
        self,
        directory: Path,
        budget_gb: float,
        encoder: Callable[[Any], tuple[torch.Tensor, int]],
        load_input: Callable[[str], Any] = load_image,
    ) -> None:
        self.directory = directory
        self.encoder = encoder
        self.load_input = load_input
        paths = directory.glob("[!.]*") if budget_gb else []
        used_bytes = sum(path.stat().st_size for path in paths)
        self.free_bytes = (budget_gb * 1e9 - used_bytes) / distributed.get_world_size()
        self.recent: dict[str, ImageFeatures] = {}
        """The last two entries: a post's views alternate between its clean and perturbed image."""

    def __call__(self, image_path: str, image_hash: str) -> ImageFeatures:
        features = self.recent.pop(image_hash, None) or self._load_or_encode(image_path, image_hash)
        self.recent[image_hash] = features
        if len(self.recent) > 2:
            del self.recent[next(iter(self.recent))]
        return features

    def _load_or_encode(self, image_path: str, image_hash: str) -> ImageFeatures:
        path = self.directory / f"{image_hash}.safetensors"
        if path.exists():
            tensors = load_file(path)
            return ImageFeatures(image_hash, tensors["embeddings"], int(tensors["columns"]))
        embeddings, columns = self.encoder(self.load_input(image_path))
        if embeddings.nbytes <= self.free_bytes:
            tensors = {"embeddings": embeddings, "columns": torch.tensor(columns)}
            with write_atomically(path) as temporary_path:
                save_file(tensors, temporary_path)
            self.free_bytes -= path.stat().st_size
        return ImageFeatures(image_hash, embeddings, columns)
