from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from s3msd.model.backbones import detect_backbone
from s3msd.perturb import entities
from s3msd.perturb.detection import detect_objects, find_uncached_images
from s3msd.perturb.focusing_set import perturb_images, sample_key_object
from s3msd.perturb.hide import add_noise
from s3msd.records import DetectedObject
from s3msd.utils import hub
from s3msd.utils.errors import InputError
from s3msd.utils.images import load_image
from support.factories import build_config, make_posts

GRAY_IMAGE = Image.new("RGB", (200, 100), (128, 128, 128))
BOX = (0.25, 0.1, 0.75, 0.6)
needs_nltk_data = pytest.mark.skipif(
    not all(map(entities._is_installed, entities.NLTK_DATA.values())),
    reason="NLTK's tagger and WordNet are not installed",
)


def make_objects(*labels):
    return tuple(DetectedObject(label, BOX) for label in labels)


def test_add_noise_changes_only_box():
    changed = (np.array(add_noise(GRAY_IMAGE, BOX, 60, seed=0)) != 128).any(axis=2)
    assert changed[10:60, 50:150].mean() > 0.999
    changed[10:60, 50:150] = False
    assert not changed.any()
    assert (np.array(GRAY_IMAGE) == 128).all()


def test_add_noise_matches_sigma():
    noise = np.array(add_noise(GRAY_IMAGE, BOX, 20, seed=0))[10:60, 50:150] - 128.0
    assert noise.std() == pytest.approx(20, rel=0.02)
    assert noise.mean() == pytest.approx(0, abs=0.4)


def test_add_noise_clips_without_wraparound():
    white = Image.new("RGB", (50, 50), "white")
    assert np.array(add_noise(white, (0, 0, 1, 1), 10, seed=0)).min() > 190


def test_add_noise_is_deterministic_per_seed():
    first, repeated, other = (add_noise(GRAY_IMAGE, BOX, 30, seed).tobytes() for seed in (1, 1, 2))
    assert first == repeated != other


@pytest.mark.parametrize("box", [(10, 10, 90, 90), (0.6, 0, 0.4, 1), (-0.1, 0, 1, 1)])
def test_add_noise_rejects_invalid_box(box):
    with pytest.raises(ValueError, match="fractions"):
        add_noise(GRAY_IMAGE, box, 30, 0)


def test_sample_key_object_prefers_mentioned_object():
    objects = make_objects("dog", "key", "leaf")

    def sample_objects(caption):
        return {sample_key_object(objects, caption, "stems", seed) for seed in range(30)}

    assert sample_objects("I love #Dogs!") == {(objects[0], True)}
    assert sample_objects("what a day") == {(detected, False) for detected in objects}


@needs_nltk_data
@pytest.mark.parametrize(
    ("caption", "expected"),
    [
        ("my cab is late again", ["car"]),
        ("the puppies ate a traffic light", ["dog", "traffic light"]),
        ("i will train hard", []),
        ("my dog is great", ["dog"]),
        ("thanks to that teacher", ["person"]),
        ("", []),
    ],
)
def test_syntax_matches_nouns_through_wordnet(caption, expected):
    objects = make_objects("car", "dog", "train", "person", "traffic light")
    mentioned = entities.find_mentioned_objects(objects, caption, "syntax")
    assert [detected.label for detected in mentioned] == expected


def test_require_nltk_data_raises_if_download_fails(monkeypatch):
    monkeypatch.setattr("nltk.data.path", [])
    monkeypatch.setattr("nltk.download", lambda *_, **__: False)
    with pytest.raises(InputError, match=r"focus\.entities.*nltk\.downloader"):
        entities.require_nltk_data()


def test_perturbed_image_is_not_resampled(model_type, tiny_model):
    params = build_config(model=tiny_model(model_type))
    posts = make_posts("images", 3)
    posts[2] = replace(posts[2], objects=())
    perturbed = perturb_images(posts, posts, params.focus, params.model, 0, Path("perturbed"))
    assert perturbed.keys() == {"p0", "p1"}

    image_size = params.model.picture_size
    backbone = detect_backbone(hub.download_model(params.model.name), image_size)
    for post in posts[:2]:
        stored = load_image(perturbed[post.id].picture)
        assert backbone.resize_image(stored, image_size).tobytes() == stored.tobytes()
        clean = np.array(backbone.resize_image(load_image(post.picture), image_size))
        assert (np.array(stored)[0] == clean[0]).all()
        assert (np.array(stored) - clean.astype(float)).std() > 40


@pytest.mark.slow
def test_local_detector_finds_and_caches_stop_sign():
    from s3msd.data.scenes import render_scene

    posts = make_posts("images", 1)
    box = [0.5, 0.1, 0.9, 0.5]
    Path(posts[0].picture).write_bytes(render_scene(f'[{{"drawing": "1F6D1", "box": {box}}}]'))
    focus = build_config(focus={"detector": "local", "min_score": 0.1}).focus
    objects = detect_objects(posts, focus)["p0"]
    assert any(detected.box == pytest.approx(box, abs=0.05) for detected in objects)
    assert find_uncached_images(posts, focus) == []


def test_noise_does_not_depend_on_png_encoder(tiny_model, posts):
    params = build_config(model=tiny_model())
    Image.open(posts[0].picture).save("copy.png", compress_level=0)
    copy = replace(posts[0], picture="copy.png", digest="")
    assert copy.digest != posts[0].digest
    first, second = (
        perturb_images([post], posts, params.focus, params.model, 0, Path("perturbed"))
        for post in (posts[0], copy)
    )
    assert first == second
