"""`make gpu-check`, on a CPU and with tiny models."""

import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from s3msd.config.loading import validate_params
from s3msd.gpu_check import random_model
from s3msd.gpu_check.check import PARTS, estimate_hours, estimate_time_per_post
from s3msd.gpu_check.workload import GpuWorkload
from s3msd.model.parity_check import create_synthetic_post, select_execution_path
from s3msd.model.vlm import VLM
from s3msd.pipeline.profiles import merge_configs
from s3msd.pipeline.resources import count_parameters
from s3msd.training.sampler import MicroBatchPlan
from support.factories import (
    PROFILES,
    build_config,
    build_two_process_launcher,
    load_profile_values,
)
from support.project import Project

COMMAND = ("python", "-m", "s3msd.gpu_check")
FAST_PATH_MESSAGE = "Using the fast path"
TINY_LAYERS = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
TINY_TEXT_CONFIG = TINY_LAYERS | {"num_key_value_heads": 1, "vocab_size": 512}
TINY_SHAPE_OVERRIDES = {
    "paper": {
        "text_config": TINY_TEXT_CONFIG,
        "vision_config": TINY_LAYERS | {"image_size": 336, "patch_size": 14},
    },
    "paper-qwen2": {
        "text_config": TINY_TEXT_CONFIG | {"rope_parameters": {"mrope_section": [2, 3, 3]}},
        "vision_config": {"depth": 1, "num_heads": 2, "embed_dim": 32, "hidden_size": 32},
    },
    "paper-metaphor": {
        "text_config": TINY_TEXT_CONFIG | {"ffn_dim": 32, "word_embed_proj_dim": 32},
        "vision_config": TINY_LAYERS,
        "qformer_config": TINY_LAYERS,
    },
    "tweets": {"text_config": TINY_TEXT_CONFIG, "vision_config": TINY_LAYERS},
}
"""Overrides of shapes.yaml's `config`, by profile: LLaVA, Qwen2-VL, BLIP-2 and SmolVLM."""


def load_profile(profile):
    return validate_params(load_profile_values(profile), "")


def write_random_model(params):
    """Write a random-weight copy of `params.model`, and return the copy's settings."""
    random_model.write_config_and_processor(params, Path("model"))
    random_model.write_weights(Path("model"))
    return params.model.model_copy(update={"name": "model", "precision": "float32"})


@pytest.mark.parametrize(
    ("profile", "expected_billions"),
    [
        ("paper", 7.063),
        ("paper-qwen2", 8.291),
        ("paper-qwen2.5", 8.292),
        ("paper-metaphor", 3.745),
        ("tweets", 0.256),
        ("more", 0.507),
    ],
)
def test_shape_has_published_parameter_count(profile, expected_billions):
    params = load_profile(profile)
    random_model.write_config_and_processor(params, Path("model"))
    parameter_counts = count_parameters(params.model.model_copy(update={"name": "model"}))
    assert parameter_counts.weights / 1e9 == pytest.approx(expected_billions, abs=0.001)


def test_shapes_cover_all_profiles():
    model_names = {load_profile_values(profile)["model"]["name"] for profile in PROFILES}
    assert model_names <= random_model.SHAPES.keys()


@pytest.mark.parametrize("profile", TINY_SHAPE_OVERRIDES)
def test_shape_with_synthetic_tokenizer_selects_fast_path(profile, monkeypatch):
    params = load_profile(profile)
    shape = random_model.SHAPES[params.model.name]
    tiny_shape = merge_configs(shape, {"config": TINY_SHAPE_OVERRIDES[profile]})
    monkeypatch.setitem(random_model.SHAPES, params.model.name, tiny_shape)
    vlm = VLM(write_random_model(params), 0)
    assert select_execution_path(vlm).startswith(FAST_PATH_MESSAGE)


@pytest.mark.parametrize(
    ("model_type", "expected_message"),
    [
        ("llava", FAST_PATH_MESSAGE),
        ("qwen2_vl", FAST_PATH_MESSAGE),
        ("blip2", FAST_PATH_MESSAGE),
        ("gemma3", "Using the reference path: model has no fast path"),
    ],
)
def test_random_weight_copy_generates_and_trains(
    model_type, expected_message, tiny_model, tmp_path
):
    params = build_config(model=tiny_model(model_type), train={"batch_size": 1})
    params = params.model_copy(update={"model": write_random_model(params)})
    workload = GpuWorkload(params, [create_synthetic_post(tmp_path, 999, "w1 w2")], tmp_path)
    assert workload.run_bootstrap()["path"].startswith(expected_message)
    assert workload.train_until_sigterm()["posts_per_second"] > 0


@pytest.mark.parametrize(
    ("part", "run", "pass_count"),
    [
        ("bootstrap", "s3-seed0", 3),  # One pass in each iteration.
        ("bootstrap", "label-only-seed0", 0),
        ("train_plain", "star-seed0", 6),  # Three iterations of two epochs.
        ("train_plain", "retrieval-seed0", 12),
        ("train_and_stop", "star-seed0", 0),
        ("predict", "v-star-seed0", 5),  # One pass for each candidate.
    ],
)
def test_estimate_hours_counts_passes_over_posts(part, run, pass_count):
    # A pass of `part` over 3,600 posts takes one hour, and the other parts take no time.
    parts = {name: {"posts_per_second": 1 if name == part else math.inf} for name in PARTS}
    hours_by_run = estimate_hours(load_profile("paper"), parts, 1, 3600, 3600)
    assert hours_by_run[run] == pytest.approx(pass_count)


@pytest.mark.parametrize("ambiguous_fraction", [0.15, 0.3, 0.37, 0.5])
def test_time_per_post_includes_load_imbalance(ambiguous_fraction):
    def estimate_time(world_size):
        plan = MicroBatchPlan.create(32, world_size, 2)
        return estimate_time_per_post(ambiguous_fraction, 1, 2.4, plan)

    mean_cost = 1 - ambiguous_fraction + 2.4 * ambiguous_fraction
    assert estimate_time(world_size=1) == pytest.approx(mean_cost, abs=0.01)
    assert 1.05 < estimate_time(world_size=8) / mean_cost < 1.25


@pytest.mark.slow
def test_gpu_check_skips_pipeline_imports_and_reports_missing_gpu(tmp_path):
    script = "import sys, s3msd.gpu_check.check; print(*sys.modules)"
    imported_modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    excluded_modules = {"dvc", "papermill", "IPython", "matplotlib", "nltk", "openai"}
    excluded_modules |= {"google.cloud", "openpyxl", "resvg_py", "seaborn", "dvclive"}
    assert not excluded_modules.intersection(imported_modules)
    project = Project.create(tmp_path, {})
    output = project.run("env", "CUDA_VISIBLE_DEVICES=", *COMMAND, "tiny", expect_failure=True)
    assert output == "There is no GPU here, so nothing was checked.\n"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="DeepSpeed is installed on Linux only")
@pytest.mark.skipif(torch.cuda.is_available(), reason="it expects the CPU as its device")
def test_gpu_check_runs_all_parts_in_two_processes(tiny_model, tmp_path):
    project = Project.create(tmp_path, tiny_model("llava") | {"quantisation": "nf4"})
    project.edit(compute={"launcher": build_two_process_launcher()})
    output = project.run(*COMMAND, "tiny", "--cpu", "--posts", "1000", "100")
    assert "Resuming from step 3" in output
    assert "Passed on 2 × cpu" in output
    assert "Traceback" not in output
    result = json.loads(Path("runs/tiny/gpu-check.json").read_text())
    steps = result["parts"]["resume"]["steps"]
    assert len(steps) == 4
    assert all({"self_training", "calibration", "focusing"} <= step.keys() for step in steps)
    assert result["hours"] > 0
    assert result["peak_memory_gb"] > 0
    assert not list(Path(".cache").rglob("*.safetensors"))
