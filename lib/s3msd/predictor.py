"""Run an exported model on new posts."""

import html
import os
import re
import tempfile
from bisect import bisect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO, overload

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from s3msd import migrations
from s3msd.config.settings import ModelConfig, PromptConfig
from s3msd.evaluation.attention_maps import AttentionMaps, compute_attention_maps, get_grid_bounds
from s3msd.generation.batching import generate_responses
from s3msd.model.chat_template import ChatEncoder
from s3msd.model.lora import load_model
from s3msd.records import Post, Response, replace_surrogates
from s3msd.utils import hub
from s3msd.utils.errors import InputError
from s3msd.utils.hardware import select_dtype
from s3msd.utils.images import (
    Box,
    encode_data_url,
    load_image,
    normalize_image,
    select_frame,
    validate_image,
)
from s3msd.utils.io import read_adapter_metadata, read_json

ImageInput = str | os.PathLike[str] | Image.Image | NDArray[np.uint8] | bytes | BinaryIO
MAX_CAPTION_TOKENS = 3000
"""Time and memory grow with the square of a caption's length."""
MAX_BATCHED_CAPTION_BYTES = 1000
"""A caption up to this size fits any backbone, and adds little padding to a batch."""


@dataclass(frozen=True)
class Prediction:
    label: int
    """1 for "yes", 0 for "no"."""
    probability: float
    """The probability of "yes"."""
    explanation: str
    note: str = ""
    """Set if the caption was truncated."""
    _header: str = field(default="", repr=False, compare=False)
    _response: Response | None = field(default=None, repr=False, compare=False)

    def _repr_html_(self) -> str:
        answer = f"<b>{('No', 'Yes')[self.label]}</b> (probability of yes: {self.probability:.2f})"
        return (
            f'<div class="tex2jax_ignore mathjax_ignore" style="display:flow-root">{self._header} '
            f"{answer}<br><em>{html.escape(self.explanation)}</em> {self.note}</div>"
        )


class Predictions(list[Prediction]):
    def _repr_html_(self) -> str:
        return "<hr>".join(prediction._repr_html_() for prediction in self)


def _resolve_adapter_directory(path: str | os.PathLike[str]) -> Path:
    """Treat `owner/name` as a Hub repository, unless `owner` exists locally or is `models`."""
    directory = Path(os.path.expanduser(path))
    is_repo_id = isinstance(path, str) and re.fullmatch(r"(?!models/)\w[\w.-]*/[\w.-]+(@.+)?", path)
    if is_repo_id and not Path(directory.parts[0]).exists():
        return hub.download_latest(str(path), ["*.json", "adapter_model.safetensors"])
    return directory


def _resolve_base_model(directory: Path, name: str, revision: str) -> str:
    """Return a local base model's path from this machine's pointer file, or else `name`."""
    pointer = hub.get_local_model_pointer(name, revision)
    if pointer.exists() and Path(read_json(pointer)).is_dir():
        return str(read_json(pointer))
    if len(revision) != hub.COMMIT_DIGITS and not Path(name).is_dir():
        raise InputError(
            f"{directory} was trained on the local model {name}, which is not found. Set "
            f"model.name in {directory / 's3msd.json'} to its directory."
        )
    return name


def _materialize_image(image: Any, path: Path) -> Path:
    """Return the file of `image`, writing it to `path` if it is in memory."""
    if isinstance(image, str | os.PathLike):
        return Path(os.path.expanduser(image))
    if hasattr(image, "getvalue"):  # Unlike `read`, this ignores the stream position.
        image = image.getvalue()
    elif hasattr(image, "read"):
        image = image.read()
    elif isinstance(image, np.ndarray):
        with suppress(TypeError):
            image = Image.fromarray(image)

    if isinstance(image, bytes):
        path.write_bytes(image)
    elif isinstance(image, Image.Image):
        if image.tell() == 0:  # Otherwise the caller has selected a frame.
            frame = select_frame(image)
            image.seek(0)
            image = frame
        normalize_image(image).save(path, "BMP")
    else:
        raise InputError(
            f"This {type(image).__name__} is not an image. Pass a path, a PIL image, a file or its "
            "bytes, or an array of height × width × 3 in uint8."
        )
    return path


class Predictor:
    """An exported model, with the prompt and image size that it was trained with."""

    def __init__(self, path: str | os.PathLike[str], batch: int | None = None) -> None:
        if batch is not None and batch < 1:
            raise InputError(f"`batch` must be 1 or more, not {batch}.")
        directory = _resolve_adapter_directory(path)
        metadata = migrations.migrate_inference_config(read_adapter_metadata(directory), directory)
        prompt = PromptConfig.model_validate(metadata["prompt"])
        self._prompt = prompt.select_explanation_mode(metadata.get("explains", True))
        self._batch_size = batch or metadata["generation_batch"]
        model = metadata["model"]
        base_model = _resolve_base_model(directory, model["name"], metadata["base_revision"])
        precision = str(select_dtype(model["precision"])).removeprefix("torch.")
        precision = migrations.migrate_precision(metadata, precision)
        config = ModelConfig(**model | {"name": base_model, "precision": precision})
        self._vlm = load_model(config, 0, directory)

    @property
    def question(self) -> str:
        """The question that `label` answers."""
        return self._prompt.cue

    @overload
    def predict(self, image: ImageInput, text: str) -> Prediction: ...
    @overload
    def predict(self, image: Sequence[ImageInput], text: list[str]) -> Predictions: ...
    def predict(self, image: Any, text: Any) -> Prediction | Predictions:
        """Predict one post, or lists of them. docs/using.md lists the accepted image types."""
        is_array = isinstance(image, np.ndarray) and image.ndim in (2, 3)
        if is_array or isinstance(image, str | bytes) or not hasattr(image, "__len__"):
            if not isinstance(text, str):
                raise InputError("One image takes one caption, as a string; use '' for none.")
            return self.predict([image], [text])[0]
        if isinstance(text, str) or len(image) != len(text):
            raise InputError(f"Pass a list of {len(image)} captions, one for each image.")
        with tempfile.TemporaryDirectory() as directory:
            posts = [
                self._build_post(index, source, caption, Path(directory))
                for index, (source, caption) in enumerate(zip(image, text, strict=True))
            ]
            headers = [self._render_header(post) for post in posts]
            responses = self._generate_responses(posts, Path(directory))
        return Predictions(
            Prediction(
                response.answer, response.probability, response.explanation, note, header, response
            )
            for (response, note), header in zip(responses, headers, strict=True)
        )

    def compute_attention(
        self, image: ImageInput, text: str, prediction: Prediction
    ) -> tuple[AttentionMaps, Box] | None:
        """Return the attention maps of `prediction` and the grid bounds, or None without a grid."""
        if not (self._vlm.has_attention_maps and prediction._response):
            return None
        with tempfile.TemporaryDirectory() as directory:
            post, _ = self._truncate_caption(self._build_post(0, image, text, Path(directory)))
            maps = compute_attention_maps(self._vlm, self._prompt, post, prediction._response)
            return maps, get_grid_bounds(self._vlm, load_image(post.picture))

    def check_caption(self, text: str) -> None:
        encoder = ChatEncoder(self._vlm, self._prompt)
        token_count = len(encoder.encode_text(replace_surrogates(text)))
        if token_count > MAX_CAPTION_TOKENS:
            raise InputError(
                f"the caption {text[:30]!r}… has {token_count:,} tokens, and the limit is "
                f"{MAX_CAPTION_TOKENS:,}; shorten it"
            )

    def _build_post(self, index: int, image: ImageInput, text: str, directory: Path) -> Post:
        if not isinstance(text, str):
            raise InputError(f"Caption {index} is {text!r}. Pass a string; use '' for none.")
        self.check_caption(text)
        path = _materialize_image(image, directory / f"image-{index}")
        validate_image(path)
        return Post(str(index), None, text, None, str(path))

    def _render_header(self, post: Post) -> str:
        url = encode_data_url(load_image(post.picture, 150), 150)
        return (
            f'<img style="float:left;margin-right:1em" alt="" src="{url}">'
            f"“{html.escape(post.text[:1000])}”<br>{html.escape(self._prompt.cue)}"
        )

    def _generate_responses(
        self, posts: list[Post], cache_directory: Path, description: str | None = None
    ) -> list[tuple[Response, str]]:
        """Return `(response, note)` for each post. Long captions are processed unbatched."""
        generate = partial(
            generate_responses, self._vlm, self._prompt, cache_directory=cache_directory
        )
        batched = [post for post in posts if len(post.text.encode()) <= MAX_BATCHED_CAPTION_BYTES]
        responses = generate(batched, self._batch_size, description=description)
        results = {response.id: (response, "") for response in responses}
        for post in posts:
            if post.id not in results:
                truncated, note = self._truncate_caption(post)
                [response] = generate([truncated], 1, description=None)
                results[post.id] = (response, note)
        return [results[post.id] for post in posts]

    def _truncate_caption(self, post: Post) -> tuple[Post, str]:
        """Fit the caption to the context by removing its middle: sarcasm depends on the ends."""
        encoder = ChatEncoder(self._vlm, self._prompt)
        text = post.text
        features = self._vlm.features(post.picture, post.digest)

        def join_ends(length: int) -> str:
            return f"{text[:length]} … {text[len(text) - length :]}"

        def is_too_long(caption: str) -> bool:
            return encoder.compute_max_length(features, caption) > self._vlm.context_length

        if not is_too_long(text):
            return post, ""
        limit = bisect(range(len(text) // 2), False, key=lambda size: is_too_long(join_ends(size)))
        length = max(limit - 1, 0)
        note = f"The caption was truncated to its first and last {length:,} characters."
        return replace(post, text=join_ends(length)), note
