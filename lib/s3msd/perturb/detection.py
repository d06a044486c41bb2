"""Visual entities: the objects in an image, from one of three detectors."""

import re
from collections.abc import Iterator
from pathlib import Path

from pydantic import TypeAdapter

from s3msd.config.settings import FocusConfig
from s3msd.records import DetectedObject, Detections, Post
from s3msd.utils import hub
from s3msd.utils.code_hash import hash_module_with_imports
from s3msd.utils.hashing import hash_values
from s3msd.utils.images import load_image
from s3msd.utils.io import CACHE_DIRECTORY, read_versioned_json, write_versioned_json
from s3msd.utils.progress import create_progress_bar, log_status

CODE_HASH = hash_module_with_imports(__name__)
DETECTIONS = TypeAdapter(Detections)
GOOGLE_ENDPOINT = re.compile(r"(https://)?([\w-]+\.)+googleapis\.com(:443)?/?")
"""All of Google's regional endpoints share one cache. Any other endpoint may be a mock."""


def detect_objects(
    posts: list[Post], settings: FocusConfig, on_cpu: bool = False
) -> dict[str, tuple[DetectedObject, ...]]:
    """Return E_v by post id. Detections are cached by image hash.

    A notebook that will launch processes passes `on_cpu`, or it would hold memory on GPU 0.
    """
    if settings.detector == "supplied" or not posts:
        return {post.id: post.objects for post in posts}
    directory = _get_cache_directory(settings)
    if missing := find_uncached_images(posts, settings):
        results: Iterator[tuple[Post, Detections | str]]
        if settings.detector == "cloud-vision":
            from s3msd.perturb import cloud_vision

            client = cloud_vision.create_client(settings.cloud_endpoint)
            log_status(f"Sending {len(missing)} images to Cloud Vision, which bills for each.")
            results = cloud_vision.localize_objects(client, missing)
        else:
            results = _run_local_detector(missing, settings.local_model, on_cpu)
        with create_progress_bar("Detecting objects", len(missing)) as progress_bar:
            for post, result in results:
                entry = {"refused": result} if isinstance(result, str) else {"objects": result}
                write_versioned_json(directory / f"{post.digest}.json", "detections", entry)
                progress_bar.update()
    return {post.id: _read_cached_objects(directory, post, settings.min_score) for post in posts}


def find_uncached_images(posts: list[Post], settings: FocusConfig) -> list[Post]:
    """Return one post for each image without cached detections."""
    directory = _get_cache_directory(settings)
    uncached = {
        post.digest: post for post in posts if not (directory / f"{post.digest}.json").exists()
    }
    return list(uncached.values())


def _read_cached_objects(
    directory: Path, post: Post, min_score: float
) -> tuple[DetectedObject, ...]:
    entry = read_versioned_json(directory / f"{post.digest}.json", "detections")
    if "refused" in entry:
        log_status(f"The detector rejected {post.picture}, so it is skipped: {entry['refused']}")
    detections = DETECTIONS.validate_python(entry.get("objects", []))
    return tuple(detected for detected, score in detections if score >= min_score)


def _get_cache_directory(settings: FocusConfig) -> Path:
    if settings.detector == "cloud-vision":
        # Billed, so not keyed by `CODE_HASH`: a code edit must not resend the images.
        endpoint = settings.cloud_endpoint
        is_google = not endpoint or GOOGLE_ENDPOINT.fullmatch(endpoint)
        suffix = "" if is_google else f"-{hash_values(endpoint)}"
        return CACHE_DIRECTORY / "detections" / f"cloud-vision{suffix}"
    revision = hub.get_model_revision(hub.download_model(settings.local_model))
    return CACHE_DIRECTORY / "detections" / hash_values(revision, CODE_HASH)


def _run_local_detector(
    posts: list[Post], model_name: str, on_cpu: bool
) -> Iterator[tuple[Post, Detections]]:
    import torch
    import transformers

    from s3msd.utils.hardware import init_device

    transformers.logging.disable_progress_bar()
    directory = hub.download_model(model_name)
    processor = transformers.AutoImageProcessor.from_pretrained(directory)
    model = transformers.AutoModelForObjectDetection.from_pretrained(directory, use_kernels=False)
    model.to("cpu" if on_cpu else init_device())
    for post in posts:
        image = load_image(post.picture)
        # Upscaling a small image to DETR's usual 800 px costs time and adds no detail.
        image.thumbnail((800, 800))
        image = image.resize((max(image.width, 32), max(image.height, 32)))
        inputs = processor(images=image, do_resize=False, return_tensors="pt").to(model.device)
        with torch.inference_mode():
            result = processor.post_process_object_detection(model(**inputs), threshold=0.05)[0]
        labels = [model.config.id2label[label] for label in result["labels"].tolist()]
        objects = map(DetectedObject, labels, map(tuple, result["boxes"].clamp(0, 1).tolist()))
        yield post, list(zip(objects, result["scores"].tolist(), strict=True))
