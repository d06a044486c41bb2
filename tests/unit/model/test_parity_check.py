"""A checkpoint uses the fast path only if that matches the reference path."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from s3msd.model import backbones, packing
from s3msd.model.backbones import Backbone
from s3msd.model.lora import load_model
from s3msd.model.parity_check import select_execution_path
from s3msd.model.vlm import VLM
from s3msd.utils.errors import InputError
from support.factories import build_config

LOGIT_MISMATCH = "failed its check, since its logits differ"


@pytest.fixture
def copy_model(tiny_model):
    return lambda model_type: shutil.copytree(tiny_model(model_type)["name"], Path("copy"))


@pytest.mark.parametrize(
    "overrides", [{}, {"precision": "bfloat16"}, {"precision": "float16", "quantisation": "nf4"}]
)
def test_listed_backbone_passes_and_result_is_cached(model_type, load_vlm, overrides):
    message = select_execution_path(load_vlm(model_type, overrides)[0])
    assert message.startswith("Using the fast path")
    vlm, _ = load_vlm(model_type, overrides)
    assert select_execution_path(vlm) == message
    assert vlm.is_fast
    assert "model" not in vars(vlm)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_dropped_deepstack_features_select_reference_path(load_vlm, precision):
    vlm, params = load_vlm("qwen3_vl", {"precision": precision})
    encode = vlm.features.encoder
    vlm.features.encoder = lambda image: (encode(image)[0][:, :32].clone(), encode(image)[1])
    assert LOGIT_MISMATCH in select_execution_path(vlm)
    assert not vlm.is_fast
    assert not load_model(params.model, 0, None).is_fast


def test_incorrect_positions_select_reference_path(load_vlm, monkeypatch):
    def build_flat_positions(tokens, _):
        return torch.arange(len(tokens))[:, None].repeat(1, 3)

    monkeypatch.setattr(packing, "build_position_ids", build_flat_positions)
    assert LOGIT_MISMATCH in select_execution_path(load_vlm("qwen2_vl")[0])


def test_gemma3_row_fails_without_bidirectional_image_attention(load_vlm, monkeypatch):
    chat_format = load_vlm("gemma3")[0].chat_format
    row = Backbone("Gemma 3", chat_format, "\n\n\n<start_of_image>", "<end_of_image>\n\n")
    monkeypatch.setitem(backbones.BACKBONES, "gemma3", row)
    assert LOGIT_MISMATCH in select_execution_path(load_vlm("gemma3")[0])


def test_qwen3_5_row_fails_on_linear_attention(load_vlm, monkeypatch):
    chat_format = load_vlm("qwen3_5")[0].chat_format
    row = replace(backbones.BACKBONES["qwen3_vl"], chat_format=chat_format)
    monkeypatch.setitem(backbones.BACKBONES, "qwen3_5", row)
    assert "failed its check" in select_execution_path(load_vlm("qwen3_5")[0])


def test_non_finite_logits_raise(load_vlm):
    vlm, _ = load_vlm()
    vlm.decoder.norm.weight.fill_(torch.inf)
    with pytest.raises(InputError, match=r"model\.precision: .* not finite"):
        select_execution_path(vlm)
    assert not Path(".cache/checks").exists()


def test_edited_chat_template_selects_reference_path(load_vlm, copy_model):
    template_path = copy_model("qwen2_vl") / "chat_template.jinja"
    template_path.write_text(template_path.read_text().replace("helpful", "lovely"))
    vlm, _ = load_vlm("qwen2_vl", {"name": "copy"})
    assert "gives other tokens" in select_execution_path(vlm)
    assert "lovely assistant" in vlm.chat_format.before_image


def test_checkpoint_without_template_uses_its_familys_format(load_vlm, copy_model):
    (copy_model("smolvlm") / "chat_template.jinja").unlink()
    assert "Using the fast path" in select_execution_path(load_vlm("smolvlm", {"name": "copy"})[0])


def test_early_blip2_revision_passes(load_vlm, copy_model):
    directory = copy_model("blip2")
    config = json.loads((directory / "config.json").read_text()) | {"image_token_index": None}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "chat_template.jinja").write_text("{{ 'Question: ' + messages[0].content }}")
    assert "Using the fast path" in select_execution_path(load_vlm("blip2", {"name": "copy"})[0])


@pytest.mark.parametrize(
    ("pattern", "component"),
    [("tokenizer*", "tokenizer"), ("processor*", "image processor"), ("*.safetensors", "weights")],
)
def test_missing_component_is_named(load_vlm, copy_model, pattern, component):
    for path in copy_model("llava").glob(pattern):
        path.unlink()
    with pytest.raises(InputError, match=f"copy has no {component}"):
        load_vlm("llava", {"name": "copy"})


def test_missing_projector_weights_raise(load_vlm, copy_model):
    weights = load_file(path := copy_model("llava") / "model.safetensors")
    save_file({name: weights[name].clone() for name in weights if "projector" not in name}, path)
    with pytest.raises(InputError, match=r"lacks 4 of its weights, such as \S*projector"):
        select_execution_path(load_vlm("llava", {"name": "copy"})[0])


@pytest.mark.parametrize("config_type", ["llava", "llava_llama"])
def test_original_llava_format_is_named(config_type):
    Path("config.json").write_text(json.dumps({"model_type": config_type, "mm_vision_tower": "x"}))
    with pytest.raises(InputError, match="original format"):
        backbones.detect_backbone(Path(), 336)


def test_copied_backbone_row_gives_same_features(load_vlm, posts, monkeypatch):
    expected = load_vlm()[0].features(posts[0].picture, "first").embeddings
    monkeypatch.setitem(backbones.BACKBONES, "idefics3", replace(backbones.SMOLVLM, name="Copy"))
    assert torch.equal(load_vlm()[0].features(posts[0].picture, "second").embeddings, expected)


def test_2b_smolvlm_accepts_its_own_sizes():
    vision_config = {"image_size": 384, "patch_size": 14}
    config = {"model_type": "smolvlm", "scale_factor": 3, "vision_config": vision_config}
    Path("config.json").write_text(json.dumps(config))
    assert [backbones.detect_backbone(Path(), size).name for size in (384, 252)] == ["SmolVLM2"] * 2
    with pytest.raises(InputError, match="takes 384, or a multiple of 42"):
        backbones.detect_backbone(Path(), 512)


@pytest.mark.slow
def test_real_smolvlm_passes():
    vlm = VLM(build_config(model={"picture_size": 256}).model, 0)
    assert "Using the fast path" in select_execution_path(vlm)
