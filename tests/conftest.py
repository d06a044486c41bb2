import os
import shutil
import sys
import tempfile
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings as hypothesis_settings

from support.factories import build_config, make_posts, make_response
from support.servers import ChatHandler, CloudVisionHandler, run_server

# An export caches its local base model's path in HF_ASSETS_CACHE, which huggingface_hub reads
# at import time.
assert "huggingface_hub.constants" not in sys.modules
ASSETS_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_ASSETS_CACHE"] = ASSETS_CACHE.name

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _change_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _block_default_google_credentials(monkeypatch):
    """Patch `google.auth.default`, which would query the cloud metadata server."""
    import google.auth

    def raise_credentials_error(**_):
        raise google.auth.exceptions.DefaultCredentialsError("none found.")

    monkeypatch.setattr(google.auth, "default", raise_credentials_error)


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A function that builds a tiny float32 model and returns its `model` settings."""

    @cache
    def build_model(model_type="smolvlm"):
        from support import tiny_models

        model_directory = tiny_models.build_vlm(model_type, tmp_path_factory.mktemp(model_type))
        return {
            "name": str(model_directory),
            "picture_size": tiny_models.IMAGE_SIZES[model_type],
            "precision": "float32",
        }

    return build_model


@pytest.fixture(
    params=[
        "smolvlm",
        "smolvlm2",
        "llava",
        "qwen2_vl",
        "qwen2_5_vl",
        "qwen3_vl",
        "internvl",
        "blip2",
    ]
)
def model_type(request):
    return request.param


@pytest.fixture
def posts():
    return make_posts("pictures", 6)


@pytest.fixture
def load_vlm(tiny_model):
    """A function that loads a tiny VLM with config overrides and returns `(vlm, params)`."""

    def load_tiny_vlm(model_type="smolvlm", model=None, **overrides):
        from s3msd.model.vlm import VLM

        params = build_config(model=tiny_model(model_type) | (model or {}), **overrides)
        return VLM(params.model, params.compute.feature_cache_gb), params

    return load_tiny_vlm


@pytest.fixture
def make_examples(posts):
    """A function that builds six examples: two selected, two in all three sets, two ambiguous."""

    def build_examples(params):
        from s3msd.perturb.focusing_set import perturb_images
        from s3msd.training_sets import merge_training_sets

        correct = {post.id: make_response(post.id, post.label) for post in posts}
        pairs = {
            post.id: (correct[post.id], make_response(post.id, 1 - post.label, about="rain"))
            for post in posts[2:]
        }
        perturbed = perturb_images(posts[2:], posts, params.focus, params.model, 0, Path("noised"))
        examples = merge_training_sets({post.id: correct[post.id] for post in posts[:4]}, pairs)
        return [replace(example, noised=perturbed.get(example.right.id)) for example in examples]

    return build_examples


@pytest.fixture
def cloud_vision_server(monkeypatch):
    """A mock Cloud Vision server on loopback. `server.focus` is a config that uses it."""
    monkeypatch.setattr("s3msd.perturb.cloud_vision.INITIAL_BACKOFF_SECONDS", 0.01)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with run_server(CloudVisionHandler) as server:
        focus = {"detector": "cloud-vision", "cloud_endpoint": server.url}
        server.focus = build_config(focus=focus).focus
        yield server


@pytest.fixture
def chat_server(monkeypatch):
    """A mock chat completions server on loopback. `server.row` is its row of `runs.hosted`."""
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("TEST_KEY", "not-a-real-key")
    with run_server(ChatHandler) as server:
        url = f"{server.url}/v1"
        server.row = {"name": "far", "url": url, "model": "big", "key_variable": "TEST_KEY"}
        yield server


@pytest.fixture(scope="session")
def exported_project(tmp_path_factory, tiny_model):
    """A project whose stages have run in this process, on a tiny model."""
    from support.project import Project

    project = Project.create(tmp_path_factory.mktemp("exported"), tiny_model())
    project.run_in_process()
    return project


@pytest.fixture
def exported_model(exported_project):
    return str(shutil.copytree(exported_project.root / "models/tiny", "model"))


@pytest.fixture
def evaluation_table(exported_project):
    """The evaluation stage's predictions, with each post's image path and caption."""
    from s3msd.evaluation.prediction_files import read_predictions
    from s3msd.records import read_posts

    run_directory = exported_project.root / "runs/tiny"
    posts = read_posts(run_directory / "data/evaluation.jsonl")
    posts_by_key = {(post.split, post.id): post for post in posts}
    table = read_predictions(run_directory / "predictions/s3-seed0-iter1.jsonl")
    posts = [posts_by_key[key] for key in zip(table["split"], table["id"], strict=True)]
    return table.assign(
        image=[exported_project.root / post.picture for post in posts],
        text=[post.text for post in posts],
    )


@pytest.fixture(scope="session")
def finished_project(tmp_path_factory, tiny_model):
    """A shared project after `dvc repro`. A test that modifies it must use the copy, `project`."""
    from support.project import Project

    base_directory = tmp_path_factory.getbasetemp()
    if "PYTEST_XDIST_WORKER" in os.environ:
        base_directory = base_directory.parent
    root = base_directory / "finished"
    project = Project(root)
    log_path = root.with_suffix(".log")
    with FileLock(root.with_suffix(".lock")):  # Only the first xdist worker runs the pipeline.
        if not log_path.exists():
            log_path.write_text(Project.create(root, tiny_model()).run("dvc", "repro"))
    project.output = log_path.read_text()
    return project


@pytest.fixture
def project(finished_project, tmp_path):
    return finished_project.copy(tmp_path / "project")


@pytest.fixture
def browser():
    from playwright.sync_api import sync_playwright

    if not shutil.which("chromium"):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))
