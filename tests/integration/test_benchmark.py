"""The stock recipe is an independent implementation, so it also checks ours."""

import json
import re
import shutil
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest

from support.factories import ROOT
from support.project import PROJECT_FILES, Project

RECIPES = [
    ("stock", "smolvlm"),
    ("tuned", "smolvlm"),
    ("stock", "llava"),
    ("stock", "qwen3_5"),
    ("stock", "gemma3"),
]


@pytest.fixture(autouse=True)
def _import_benchmarks(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr("tuned.FEATURES", {})


def make_training_workload(model):
    train = {"epochs": 2, "batch_size": 4, "learning_rate": 5e-3}
    overrides = {"model": model, "train": train, "compute": {"micro_batch": 2}}
    return import_module("workload").make_workload(8, Path(), **overrides)


def restrict_to_words(model):
    """A random model generates invalid UTF-8, which the stock recipe's text cannot round-trip."""
    from transformers import AutoModelForImageTextToText, AutoTokenizer

    directory = shutil.copytree(model["name"], "only-words")
    network = AutoModelForImageTextToText.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    for token, row in enumerate(network.lm_head.weight.data):
        row *= bool(re.fullmatch(" [A-Za-z]+|Yes|No", tokenizer.decode([token])))
    network.save_pretrained(directory)
    return model | {"name": directory}


@pytest.mark.parametrize(("recipe", "model_type"), RECIPES[:4])
def test_recipes_bootstrap_same_log_odds(recipe, model_type, tiny_model):
    import ours
    from workload import make_workload

    # The recipes use different random numbers, so only greedy decoding is comparable.
    model = restrict_to_words(tiny_model(model_type))
    workload = make_workload(8, Path(), model=model, bootstrap={"top_k": 1})
    log_odds = ours.run_bootstrap(workload)
    assert len(set(log_odds)) == len({post.digest for post in workload.posts}) == 8
    assert log_odds == pytest.approx(import_module(recipe).run_bootstrap(workload), abs=1e-3)


@pytest.mark.parametrize(("recipe", "model_type"), RECIPES)
def test_recipes_have_same_loss_at_every_step(recipe, model_type, tiny_model):
    import ours

    workload = make_training_workload(tiny_model(model_type))
    assert sum(example.noised is not None for example in workload.examples) == 3
    losses = ours.run_training(workload)
    assert len(losses) == 4
    assert losses == pytest.approx(import_module(recipe).run_training(workload), rel=2e-3)


def test_tuned_recipe_caches_features_and_reference_scores(tiny_model):
    import torch

    import tuned

    workload = make_training_workload(tiny_model())
    row_counts = Counter()

    def count_rows(layer, _, output):
        if not torch.is_grad_enabled() and hasattr(output, "last_hidden_state"):
            row_counts[type(layer).__name__] += len(output.last_hidden_state)

    with torch.nn.modules.module.register_module_forward_hook(count_rows):
        tuned.run_training(workload)
    assert (row_counts["Idefics3VisionTransformer"], row_counts["LlamaModel"]) == (8 + 3, 2 * 3)


def test_long_replies_equal_those_of_generate(tiny_model, tmp_path):
    import replies
    from workload import make_workload

    model = restrict_to_words(tiny_model())
    workload = make_workload(4, Path(), model=model, prompt=replies.PROMPT, bootstrap={"top_k": 1})
    assert replies.measure_sampling(workload, 1, tmp_path)["same_replies"] == 4


@pytest.mark.parametrize("losses", [[1.1, 0.4], [1.0, 0.7], [1.0, 0.5, 0.75]])
def test_compare_losses_rejects_disagreement(losses):
    from iteration import compare_losses

    with pytest.raises(SystemExit, match="disagree"):
        compare_losses([1.0, 0.5], losses)


@pytest.mark.slow
def test_profile_benchmark_runs_offline_on_random_weights(tmp_path):
    project = Project.create(tmp_path, {}, [*PROJECT_FILES, "benchmarks"])
    layers = "hidden_size: 32, intermediate_size: 32, num_hidden_layers: 2, num_attention_heads: 2"
    project.replace(
        "lib/s3msd/gpu_check/shapes.yaml",
        "text_config: {model_type: llama, vocab_size: 32064}",
        f"text_config: {{model_type: llama, vocab_size: 500, {layers}}}\n"
        f"    vision_config: {{image_size: 336, patch_size: 56, {layers}}}",
    )
    project.run("python", "benchmarks/iteration.py", "paper", "--posts", "32", "--repeats", "1")
    result = json.loads(Path("results/bench-paper.json").read_text())
    assert result["settings"]["train"]["lora_rank"] == 128
    for recipe in ("stock", "reference", "ours"):
        for phase in ("sampling", "training"):
            assert result[recipe][phase]["posts_per_second"] > 0
            assert result[recipe][phase]["peak_memory_gb"] > 0
