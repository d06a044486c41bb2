"""Run the real client against a loopback mock of the Cloud Vision REST API."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from s3msd.perturb.detection import detect_objects, find_uncached_images
from s3msd.pipeline.preflight import check_detector
from s3msd.records import DetectedObject
from s3msd.utils.errors import InputError
from support.factories import build_config, make_posts

DOG = (DetectedObject("Dog", (0, 0, 0.5, 0.75)),)


def test_detect_objects_logs_and_sends_images_once(cloud_vision_server, capsys):
    posts = make_posts("images", 20)
    first_posts = [*posts[:18], replace(posts[0], id="copy")]
    detections = detect_objects(first_posts, cloud_vision_server.focus)
    assert detections == {post.id: DOG for post in first_posts}
    assert detect_objects(posts, cloud_vision_server.focus) == {post.id: DOG for post in posts}
    assert len(cloud_vision_server.request_log) == 20
    output = capsys.readouterr().out
    assert "Sending 18 images" in output
    assert "Sending 2 images" in output


def test_request_applies_exif_and_size_limit(cloud_vision_server):
    exif = Image.Exif()
    exif[0x0112] = 6
    noise = np.random.default_rng(0).integers(0, 256, (1200, 1600, 3), dtype=np.uint8)
    Image.fromarray(noise).save("noise.jpg", quality=95, exif=exif)
    posts = [replace(post, picture="noise.jpg") for post in make_posts("images", 8)]
    detect_objects(posts, cloud_vision_server.focus)
    assert cloud_vision_server.request_log == [(1200, 1600)] * 8


def test_transient_errors_are_retried(cloud_vision_server):
    posts = make_posts("images", 3)
    cloud_vision_server.script = [429, 500, 504, {1: 8}, {0: 13}]
    assert detect_objects(posts, cloud_vision_server.focus) == {post.id: DOG for post in posts}
    assert cloud_vision_server.script == []
    assert len(cloud_vision_server.request_log) == 3


def test_rejected_image_is_cached_and_always_logged(cloud_vision_server, capsys):
    posts = make_posts("images", 2)
    cloud_vision_server.script = [{0: 3}, {0: 3}]
    for _ in range(2):
        assert detect_objects(posts, cloud_vision_server.focus) == {"p0": (), "p1": DOG}
        assert "rejected images/0.png" in capsys.readouterr().out
    assert len(cloud_vision_server.request_log) == 1


@pytest.mark.parametrize(
    "script", [[{}, 403], [{}] + [429] * 999, [{}, {1: 7}], [{}] + [{0: 8}] * 9]
)
def test_persistent_error_raises_and_preserves_cache(cloud_vision_server, script):
    posts = make_posts("images", 18)
    cloud_vision_server.script = list(script)
    with pytest.raises(InputError, match="Cloud Vision failed"):
        detect_objects(posts, cloud_vision_server.focus)
    cloud_vision_server.script = []
    assert detect_objects(posts, cloud_vision_server.focus) == {post.id: DOG for post in posts}
    assert len(cloud_vision_server.request_log) == 18


def fill_google_cache(server, posts):
    """Detect objects with the mock `server`, and move the results to Google's cache directory."""
    detect_objects(posts, server.focus)
    [directory] = Path(".cache/detections").iterdir()
    directory.rename(directory.with_name("cloud-vision"))


def test_invalid_argument_in_batch_is_retried_alone(cloud_vision_server):
    posts = make_posts("images", 3)
    cloud_vision_server.script = [{1: 3}]
    assert detect_objects(posts, cloud_vision_server.focus) == {post.id: DOG for post in posts}
    assert len(cloud_vision_server.request_log) == 3


@pytest.mark.parametrize("endpoint", [None, "eu-vision.googleapis.com"])
def test_detection_cache_separates_mock_from_google(cloud_vision_server, endpoint):
    posts = make_posts("images", 2)
    google_config = cloud_vision_server.focus.model_copy(update={"cloud_endpoint": endpoint})
    detect_objects(posts, cloud_vision_server.focus)
    assert find_uncached_images(posts, google_config) == posts
    fill_google_cache(cloud_vision_server, posts)
    assert find_uncached_images(posts, google_config) == []


def test_check_detector_requires_credentials_unless_cached(cloud_vision_server):
    posts = make_posts("images", 2)
    params = build_config(focus={"detector": "cloud-vision"})
    with pytest.raises(InputError, match="gcloud auth application-default login"):
        check_detector(posts, params)
    fill_google_cache(cloud_vision_server, posts)
    check_detector(posts, params)


def test_check_detector_sends_and_caches_one_image(cloud_vision_server):
    posts = make_posts("images", 3)
    params = build_config(focus=cloud_vision_server.focus.model_dump())
    cloud_vision_server.script = [403]  # As when the API is disabled, or billing is missing.
    with pytest.raises(InputError, match="billing"):
        check_detector(posts, params)
    check_detector(posts, params)
    assert len(cloud_vision_server.request_log) == 1
    detect_objects(posts, cloud_vision_server.focus)
    assert len(cloud_vision_server.request_log) == 3
