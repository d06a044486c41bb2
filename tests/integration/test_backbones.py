"""Other backbones in the whole pipeline, and both execution paths on real weights."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import s3msd
from s3msd.config.settings import ModelConfig, Settings
from s3msd.data.loading import load_dataset
from s3msd.evaluation.prediction_files import read_predictions
from s3msd.generation.batching import generate_responses
from s3msd.model.lora import load_model
from s3msd.perturb.focusing_set import perturb
from s3msd.training.objective import Objective
from s3msd.training_sets import Example
from support import reference
from support.factories import FREE_FORM, ROOT, SHARED_DATA, requires_shared_data
from support.project import Project

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("model_type", "prompt"),
    [("qwen3_5", FREE_FORM), ("gemma3", {}), ("gemma4", FREE_FORM), ("internvl", {})],
)
def test_pipeline_needs_only_name_and_size(model_type, prompt, tiny_model, tmp_path, capsys):
    model = {key: tiny_model(model_type)[key] for key in ("name", "picture_size")}
    project = Project.create(tmp_path, model)
    run = {"method": "s3", "seed": 0}
    matched = [
        {"method": method, "seed": 0, "of": "s3"} for method in ("label-only", "caption-only")
    ]
    project.edit(prompt=prompt, runs={"matched": matched, "probed": [run]}, train={"epochs": 1})
    project.run_in_process()

    is_fast = model_type == "internvl"
    output = capsys.readouterr().out
    assert ("Using the fast path" in output) == is_fast
    assert ("Attention maps are not available" in output) != is_fast
    assert json.loads(Path("models/tiny/s3msd.json").read_text())["fast_path"] == is_fast
    predictions = read_predictions(Path("runs/tiny/predictions/s3-seed0-iter1.jsonl"))
    expected = predictions.query("id == 'images/40.png'")["probability"].item()
    actual = s3msd.load("models/tiny").predict("data/mine/images/40.png", "<b>pet</b> 40")
    assert actual.probability == pytest.approx(expected, abs=0.02)  # It may be in bfloat16.


@requires_shared_data
def test_real_smolvlm_gives_same_results_on_both_paths(tmp_path):
    (ROOT / "data/make_sarcnet.py").copy_into(tmp_path)
    Project(tmp_path).run("python", "make_sarcnet.py", SHARED_DATA / "sarcnet_full")
    posts = load_dataset("sarcnet_english/posts.csv", tmp_path).posts[:20]
    model = ModelConfig(picture_size=256, precision="float32")
    settings = Settings(model=model, focus={"perturbation": "swap"})
    vlm = load_model(model, 1, None)
    assert vlm.is_fast
    reference_vlm = reference.copy_to_reference_path(vlm)
    expected, actual = (
        generate_responses(path_vlm, settings.prompt, posts, 20)
        for path_vlm in (vlm, reference_vlm)
    )
    assert [(r.replies, r.answer) for r in actual] == [(r.replies, r.answer) for r in expected]
    log_odds_error = max(
        abs(a.log_odds - b.log_odds) for a, b in zip(actual, expected, strict=True)
    )
    assert log_odds_error < 1e-3

    examples = [Example(r, True, replace(r, answer=1 - r.answer)) for r in expected]
    examples = perturb(posts, settings, 1, examples)
    objectives = [Objective(path_vlm, settings, posts) for path_vlm in (vlm, reference_vlm)]
    for objective in objectives:  # With a constant π_ref, the DPO loss depends on both views.
        objective.reference_log_probs = {post.id: {"clean": 0.0, "noised": 0.0} for post in posts}
    with torch.no_grad():
        (expected_losses, expected_metrics), (losses, metrics) = (
            objective(examples) for objective in objectives
        )
    torch.testing.assert_close(metrics, expected_metrics, atol=1e-2, rtol=1e-4)
    loss_error = (losses / expected_losses - 1).abs().max()
    print(f"Largest differences: {log_odds_error:.1e} in log-odds, {loss_error:.1e} of a loss.")
