"""The built-in perturbations, and the training script in docs/method.md."""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from s3msd.config.settings import Settings
from s3msd.perturb import hide
from s3msd.perturb.focusing_set import perturb_images
from s3msd.pipeline.preflight import check_detector, validate_method_plugins
from s3msd.utils.images import load_image
from support import tiny_models
from support.factories import build_config, extract_doc_example, make_posts


@pytest.mark.parametrize("name", ["noise", "blur", "mask"])
def test_perturbation_changes_only_box(name, tiny_model, posts):
    validate_method_plugins(
        params := build_config(model=tiny_model(), focus={"perturbation": name})
    )
    post = posts[2]  # Its image already has the model's input size.
    [perturbed] = perturb_images([post], posts, params.focus, params.model, 0, Path()).values()
    image = load_image(post.picture)
    changed = (np.array(image) != np.array(load_image(perturbed.picture))).any(axis=2)
    assert changed[6:58, 6:58].mean() > 0.9
    assert changed.sum() == changed[6:58, 6:58].sum()
    empty_box_inputs = hide.PerturbationInputs(post, posts, image, (0.5, 0.5, 0.5, 0.5), 90, 0)
    assert hide.PERTURBATIONS[name].transform(empty_box_inputs) == image


def test_swap_uses_other_image_without_box(tiny_model, posts):
    params = build_config(model=tiny_model(), focus={"perturbation": "swap"})
    posts = [replace(post, objects=()) for post in posts]
    check_detector(posts, params)
    perturbed = perturb_images(posts, posts, params.focus, params.model, 0, Path("noised"))
    ids_by_pixels = {load_image(post.picture).tobytes(): post.id for post in posts}
    source_ids = {
        post_id: ids_by_pixels[load_image(image.picture).tobytes()]
        for post_id, image in perturbed.items()
    }
    assert len(source_ids) == 6 and len(set(source_ids.values())) > 1
    assert all(post_id != source_id for post_id, source_id in source_ids.items())
    assert perturb_images(posts[:1], posts[:1], params.focus, params.model, 0, Path()) == {}


@pytest.mark.slow
def test_method_doc_example_trains_without_pipeline(tiny_model, tmp_path):
    posts = make_posts("images", 16)
    pd.DataFrame(
        {"image": post.picture, "text": post.text, "label": post.label} for post in posts
    ).to_csv("posts.csv", index=False)
    shutil.copy(posts[0].picture, "rain.jpg")
    defaults = Settings()  # A local directory takes precedence over a Hub name.
    shutil.copytree(tiny_model()["name"], defaults.model.name)
    shutil.copytree(tiny_models.build_detector(tmp_path / "detector"), defaults.focus.local_model)
    assertions = """
import sys
from safetensors.torch import load_file
assert not {"s3msd.pipeline", "dvc", "papermill", "seaborn"} & sys.modules.keys()
assert all(weight.any() for weight in load_file(adapter / "adapter_model.safetensors").values())
assert {"self_training", "calibration", "focusing"} <= {name for row in trained.log for name in row}
"""
    script = extract_doc_example("method.md", "In your own code") + assertions
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search(r"Prediction\(label=[01], .*explanation=.The picture shows", result.stdout)
    assert list(Path(".cache/training").iterdir()) == []
