"""Tests of attention maps, input ablations and explanation metrics."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from s3msd.data.loading import load_dataset
from s3msd.evaluation.attention_maps import (
    compute_attention_maps,
    compute_box_attention,
    get_grid_bounds,
)
from s3msd.generation.batching import generate_responses
from s3msd.guards import compute_bigram_overlap
from s3msd.model.chat_template import ChatEncoder, TokenRole
from s3msd.model.image_features import IMAGE_PLACEHOLDER
from s3msd.perturb.focusing_set import perturb_images
from s3msd.perturb.hide import add_noise, get_box_slices
from s3msd.records import DetectedObject
from s3msd.utils.errors import InputError
from s3msd.utils.images import load_image
from support import tiny_models
from support.factories import (
    SHARED_DATA,
    build_config,
    import_notebook_definitions,
    requires_shared_data,
    skip_without_nltk_data,
)
from support.reference import run_forward

probe = import_notebook_definitions("experiments/probe")
explanation_scores = import_notebook_definitions("experiments/score_explanations")
report = import_notebook_definitions("07_report")


def test_attention_maps_match_reference_mean_over_heads(model_type, load_vlm, posts):
    vlm, params = load_vlm(model_type)
    post = posts[1]
    [response] = generate_responses(vlm, params.prompt, [post], 1)
    if model_type == "blip2":
        with pytest.raises(InputError, match="image tokens that form a grid"):
            compute_attention_maps(vlm, params.prompt, post, response)
        return
    maps = compute_attention_maps(vlm, params.prompt, post, response)
    assert vlm.decoder.config._attn_implementation == "sdpa"
    # The image's height is four times its width, and only Qwen's grid preserves the aspect ratio.
    assert (maps.shape[1] > maps.shape[2]) == model_type.startswith("qwen")

    image_features = vlm.features(post.picture, post.digest)
    dialogue = ChatEncoder(vlm, params.prompt).encode_dialogue(image_features, post.text, response)
    vlm.model.set_attn_implementation("eager")
    output = run_forward(vlm, dialogue.tokens, post.picture, output_attentions=True)
    attentions = torch.cat(output.attentions)
    query_positions = [
        index - 1 for index, role in enumerate(dialogue.loss_mask) if role is not TokenRole.PROMPT
    ]
    is_image_token = torch.tensor(dialogue.tokens) == IMAGE_PLACEHOLDER
    expected = attentions[:, :, query_positions][..., is_image_token].mean(dim=(1, 2))
    np.testing.assert_allclose(maps.reshape(len(expected), -1), expected, atol=1e-5)


def test_box_attention_handles_partial_cells_and_padding(load_vlm):
    maps = np.array([[[3, 1], [0, 0]]], dtype=np.float32)
    assert compute_box_attention(maps, (0, 0, 1, 1), (0.25, 0, 1, 0.5)) == pytest.approx(2.5 / 4)
    assert get_grid_bounds(load_vlm("llava")[0], Image.new("RGB", (200, 100))) == (0, -0.5, 1, 1.5)


def test_add_noise_outside_box_covers_equal_disjoint_area():
    image = Image.new("RGB", (60, 40), "gray")
    box = (0.1, 0.2, 0.7, 0.9)
    inside_mask, outside_mask = (
        (np.array(perturb(image, box, 90, 0)) != 128).any(axis=2)
        for perturb in (add_noise, probe.add_noise_outside_box)
    )
    assert inside_mask.sum() == outside_mask.sum() == 36 * 28
    assert not (inside_mask & outside_mask).any()
    assert probe.add_noise_outside_box(image, (0, 0, 0.9, 0.9), 90, 0) is None


def test_build_probe_posts_changes_one_input_per_probe(posts, tiny_model):
    params = build_config(model=tiny_model())
    box = (0.1, 0.2, 0.6, 0.7)
    posts = [replace(post, objects=(DetectedObject("pet", box),)) for post in posts]
    perturbed_images = perturb_images(
        posts[:3], posts, params.focus, params.model, 0, Path("noised")
    )
    posts_by_probe = probe.build_probe_posts(posts, perturbed_images, 90, Path("probes"))
    for probe_name in ("picture swapped", "picture blank"):
        for original, modified in zip(posts, posts_by_probe[probe_name], strict=True):
            assert modified.text == original.text
            assert modified.digest != original.digest
    assert posts_by_probe["caption removed"] == [replace(post, text="") for post in posts]

    for probe_name, is_inside_box in (("key object noised", True), ("equal area noised", False)):
        for original, modified in zip(posts[:3], posts_by_probe[probe_name], strict=True):
            probe_image = load_image(modified.picture)
            clean_image = load_image(original.picture)
            clean_image = clean_image.resize(probe_image.size, Image.Resampling.LANCZOS)
            changed_mask = (np.array(probe_image) != np.array(clean_image)).any(axis=2)
            box_region = changed_mask[get_box_slices(box, probe_image)]
            assert (modified.id, modified.text) == (original.id, original.text)
            assert changed_mask.sum() == pytest.approx(box_region.size, rel=0.02)
            assert box_region.sum() == (changed_mask.sum() if is_inside_box else 0)


def test_explanation_swap_changes_probability_only_if_text_differs(load_vlm, posts):
    vlm, params = load_vlm()
    responses = generate_responses(vlm, params.prompt, posts, 6)
    identical_responses = [
        replace(response, replies=responses[0].replies) for response in responses
    ]
    identical_rows = probe.measure_explanations(vlm, params.prompt, posts, identical_responses)
    distinct_rows = probe.measure_explanations(vlm, params.prompt, posts, responses)
    assert {row["probability moves if swapped"] for row in identical_rows} == {0}
    assert sum(row["distinct"] for row in identical_rows) == pytest.approx(1)
    assert max(row["probability moves if swapped"] for row in distinct_rows) > 1e-3


def test_word_metrics_detect_copies_objects_and_contrasts():
    assert compute_bigram_overlap("It says lovely weather today", "Lovely weather today!") == 0.5
    assert compute_bigram_overlap("", "") == 0
    assert probe.has_object_mention("Two Bears.", "present: teddy bear")
    assert not probe.has_object_mention("A present in a cart.", "present: car")
    assert probe.has_contrast("Rain, yet praise.")
    assert not probe.has_contrast("A button.")
    assert probe.has_contrast("That does not match.")
    assert probe.has_contrast("The weather wasn't great.")
    assert not probe.has_contrast("That note matches the knot.")


def test_bleu_from_stored_counts_matches_pycocoevalcap(tmp_path):
    from pycocoevalcap.bleu.bleu import Bleu

    skip_without_nltk_data()
    hypotheses = ["The author hates the long queue .", "it is not a nice day at all", ""]
    references = ["the author hates the long queue .", "it is not a sunny day", "so bad"]
    model_directory = str(tiny_models.build_text_encoder(tmp_path))
    table = explanation_scores.compute_sentence_scores(hypotheses, references, model_directory, 1)
    references_by_index, hypotheses_by_index = (
        {index: [text.lower()] for index, text in enumerate(texts)}
        for texts in (references, hypotheses)
    )
    expected_bleu, _ = Bleu().compute_score(references_by_index, hypotheses_by_index, verbose=0)
    assert report.compute_bleu(report.build_bleu_counts(table)) == 100 * expected_bleu[3]
    assert table["rouge_l"][[0, 2]].tolist() == [1, 0]
    assert table["meteor"][0] > 0.99 > table["meteor"][1] > table["meteor"][2] == 0
    bertscores = explanation_scores.compute_bertscore(["a b", ""], ["a b", "c"], model_directory, 1)
    assert bertscores == pytest.approx([1, 0])


def test_compute_bertscore_is_independent_of_chunk_size(tmp_path, monkeypatch):
    model_directory = str(tiny_models.build_text_encoder(tmp_path))
    hypotheses = ["a", "a b a b b", "b a", "b b", "a a"]
    references = ["b a b", "a", "a b", "a", "b"]
    expected = explanation_scores.compute_bertscore(hypotheses, references, model_directory, 1)
    assert len({round(score, 4) for score in expected}) == 5
    monkeypatch.setattr(explanation_scores, "BERTSCORE_CHUNK_SIZE", 2)
    actual = explanation_scores.compute_bertscore(hypotheses, references, model_directory, 1)
    assert actual == pytest.approx(expected)


@requires_shared_data
def test_caption_baseline_scores_22_bleu_on_more(monkeypatch):
    skip_without_nltk_data()
    monkeypatch.setattr(explanation_scores, "compute_bertscore", lambda *_: None)
    posts = load_dataset(str(SHARED_DATA / "more/test_df.tsv"), Path()).posts
    captions = [post.text for post in posts]
    references = [post.explanation for post in posts]
    table = explanation_scores.compute_sentence_scores(captions, references, "", 0)
    assert report.compute_bleu(report.build_bleu_counts(table)) == pytest.approx(22, abs=1)
