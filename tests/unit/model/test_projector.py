"""`train.projector`: LoRA on the projector as well as on the language model."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from s3msd.generation.batching import generate_responses
from s3msd.method import load, save, train
from s3msd.pipeline.preflight import fetch_models
from s3msd.utils.errors import InputError
from support import reference
from support.factories import build_config

TRAIN_CONFIG = {"projector": True, "epochs": 2, "learning_rate": 5e-3, "warmup": 0}


@pytest.mark.parametrize("model_type", ["smolvlm", "smolvlm2", "llava"])
def test_trained_projector_is_saved_and_loaded(model_type, tiny_model, posts, make_examples):
    params = build_config(model=tiny_model(model_type), train=TRAIN_CONFIG)
    examples = make_examples(params)
    trained = train(posts, params.get_method_settings("s3"), 1, examples)
    objective = trained.objective
    vlm = objective.vlm
    assert vlm.is_fast
    weights = load_file(save(trained, "adapter") / "adapter_model.safetensors")
    projector_weights = [weights[name] for name in weights if vlm.backbone.projector in name]
    assert projector_weights
    assert all(weight.any() for weight in projector_weights)

    # Features that were cached before training give the reference path's log-probabilities.
    actual = objective.compute_log_probs(examples[0], "clean")
    dialogue = objective.encode_dialogue(examples[0], "clean")
    expected = reference.compute_log_probs(vlm, dialogue, posts[0].picture)
    torch.testing.assert_close(actual.total, expected.sum().detach(), atol=1e-3, rtol=0)

    responses = generate_responses(vlm, params.prompt, posts, 6)
    predictor = load("adapter")
    predictions = predictor.predict([post.picture for post in posts], [post.text for post in posts])
    assert [prediction.probability for prediction in predictions] == pytest.approx(
        [response.probability for response in responses], abs=1e-4
    )

    frozen_settings = build_config(model=tiny_model(model_type)).get_method_settings("s3")
    with pytest.raises(InputError, match=r"train\.projector: .* Set it to true"):
        train(posts, frozen_settings, 2, examples, Path("adapter"))


def test_preflight_rejects_unsupported_projector(tiny_model):
    params = build_config(model=tiny_model("qwen2_vl"), methods={"s3": {"train": TRAIN_CONFIG}})
    with pytest.raises(InputError, match=r"train\.projector: .*Qwen2-VL.*LLaVA"):
        fetch_models(params)
