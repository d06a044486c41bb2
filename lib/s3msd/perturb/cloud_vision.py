"""The paper's detector: object localization by Google Cloud Vision."""

import io
import time
from collections.abc import Iterable, Iterator
from typing import Any

import google.auth
import requests
from google.api_core import exceptions, retry
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError
from google.auth.transport.requests import Request
from google.cloud import vision
from google.rpc.code_pb2 import (
    DEADLINE_EXCEEDED,
    INTERNAL,
    INVALID_ARGUMENT,
    RESOURCE_EXHAUSTED,
    UNAVAILABLE,
)

from s3msd.records import DetectedObject, Detections, Post
from s3msd.utils.errors import InputError
from s3msd.utils.images import load_image

# The service's limits, which the client does not enforce. Base64 makes 7 MB nearly 10 MB of JSON.
MAX_BATCH_IMAGES = 16
MAX_BATCH_BYTES = 7_000_000
MAX_IMAGE_SIDE = 1600
MAX_ATTEMPTS = 8
INITIAL_BACKOFF_SECONDS = 2.0
"""Doubles on each retry. The total is long enough for a per-minute quota to reset."""

TRANSIENT_CODES = {DEADLINE_EXCEEDED, INTERNAL, RESOURCE_EXHAUSTED, UNAVAILABLE}
TRANSIENT_ERRORS = (exceptions.TooManyRequests, exceptions.ServerError, requests.RequestException)
SETUP_INSTRUCTIONS = """
  1. Enable the Cloud Vision API and billing in a Google Cloud project.
  2. Set GOOGLE_APPLICATION_CREDENTIALS to a key. Or run `gcloud auth application-default login`,
     and then `gcloud auth application-default set-quota-project PROJECT`.
  3. If this machine has no network, run `make fetch DETECT=1` on one that shares this directory.
Or set focus.detector to `local`, which needs no account."""

ImageRequest = tuple[Post, bytes]


def create_client(endpoint: str | None) -> Any:
    """Return a client with verified credentials, or anonymous ones for an `http://` endpoint."""
    credentials: Any = AnonymousCredentials()
    if not (endpoint or "").startswith("http://"):
        try:
            scopes = ["https://www.googleapis.com/auth/cloud-platform"]
            credentials, _ = google.auth.default(scopes=scopes)
            credentials.refresh(Request())
        except GoogleAuthError as error:
            raise InputError(
                f"Cloud Vision has no working credentials: {error}{SETUP_INSTRUCTIONS}"
            ) from None
    return vision.ImageAnnotatorClient(
        credentials=credentials, transport="rest", client_options={"api_endpoint": endpoint}
    )


def localize_objects(client: Any, posts: list[Post]) -> Iterator[tuple[Post, Detections | str]]:
    """Yield each post with its detections, or with the error if its image is rejected."""
    for batch in _iter_batches((post, _encode_jpeg(post)) for post in posts):
        yield from _localize_batch(client, batch)


def _localize_batch(
    client: Any, batch: list[ImageRequest]
) -> Iterator[tuple[Post, Detections | str]]:
    rejected = []
    for attempt in range(MAX_ATTEMPTS):
        time.sleep(INITIAL_BACKOFF_SECONDS * 2 ** (attempt - 1) if attempt else 0)
        failed = []
        for request, response in zip(batch, _send_batch(client, batch), strict=True):
            post, _ = request
            # A per-image error raises nothing, and otherwise looks like an empty result.
            if not response.error.code:
                yield post, list(map(_parse_annotation, response.localized_object_annotations))
            elif response.error.code != INVALID_ARGUMENT:
                failed.append((request, response.error))
            elif len(batch) > 1:
                rejected.append(request)
            else:
                yield post, response.error.message
        batch = [request for request, _ in failed]
        if not failed or any(error.code not in TRANSIENT_CODES for _, error in failed):
            break
    if failed:
        (post, _), error = failed[0]
        raise _build_api_error(f"{post.picture}: {error.message}")
    for request in rejected:  # Within a batch, INVALID_ARGUMENT can be transient.
        yield from _localize_batch(client, [request])


def _send_batch(client: Any, batch: list[ImageRequest]) -> Any:
    feature = vision.Feature(type_=vision.Feature.Type.OBJECT_LOCALIZATION)
    payload = [{"image": {"content": content}, "features": [feature]} for _, content in batch]
    policy = retry.Retry(  # By default, the client retries neither quota nor server errors.
        retry.if_exception_type(*TRANSIENT_ERRORS),
        INITIAL_BACKOFF_SECONDS,
        timeout=INITIAL_BACKOFF_SECONDS * 2**MAX_ATTEMPTS,
    )
    try:
        return client.batch_annotate_images(requests=payload, retry=policy, timeout=120).responses
    except exceptions.GoogleAPIError as error:
        raise _build_api_error(str(error)) from None


def _build_api_error(cause: str) -> InputError:
    return InputError(
        f"Cloud Vision failed: {cause}\nCheck the project's quota, billing and permissions, and "
        "run again. Images with cached results are not sent again."
    )


def _encode_jpeg(post: Post) -> bytes:
    """Encode the EXIF-oriented image, so that the returned boxes match the model's input."""
    image = load_image(post.picture)
    buffer = io.BytesIO()
    image.thumbnail((MAX_IMAGE_SIDE, MAX_IMAGE_SIDE))
    image.save(buffer, "JPEG", quality=90)
    return buffer.getvalue()


def _iter_batches(image_requests: Iterable[ImageRequest]) -> Iterator[list[ImageRequest]]:
    batch: list[ImageRequest] = []
    for request in image_requests:
        byte_count = sum(len(content) for _, content in [*batch, request])
        if len(batch) == MAX_BATCH_IMAGES or byte_count > MAX_BATCH_BYTES:
            yield batch
            batch = []
        batch.append(request)
    if batch:
        yield batch


def _parse_annotation(annotation: Any) -> tuple[DetectedObject, float]:
    corners = annotation.bounding_poly.normalized_vertices
    xs = [min(max(corner.x, 0.0), 1.0) for corner in corners] or [0.0]
    ys = [min(max(corner.y, 0.0), 1.0) for corner in corners] or [0.0]
    return DetectedObject(annotation.name, (min(xs), min(ys), max(xs), max(ys))), annotation.score
