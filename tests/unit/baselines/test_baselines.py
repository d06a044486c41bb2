"""Multi-view CLIP, retrieval and caption-only."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from s3msd import training_sets
from s3msd.baselines import multi_view
from s3msd.baselines.clip_encoder import FrozenClipEncoder
from s3msd.baselines.inputs import prepare_baseline_shard
from s3msd.generation.batching import generate_responses
from s3msd.model.chat_template import ChatEncoder
from s3msd.model.image_features import IMAGE_PLACEHOLDER, get_post_features, preprocess_image
from s3msd.pipeline.preflight import fetch_models
from s3msd.records import DescribedPost
from s3msd.training.objective import Objective
from s3msd.utils import distributed
from s3msd.utils.errors import InputError
from s3msd.utils.images import load_image
from support import reference, tiny_models
from support.factories import build_config

SMALL_CLASSIFIER = {"layers": 1, "width": 64, "epochs": 30, "batch_size": 6}


def build_methods(encoder_type="siglip"):
    encoder = {"encoder": tiny_models.build_clip_encoder(encoder_type, Path(encoder_type))}
    classifier = {"classifier": SMALL_CLASSIFIER, "learning_rate": 0.003}
    return {
        "multi-view": encoder | classifier,
        "retrieval": encoder,
        "caption-only": {"description": {"max_tokens": 3}},
    }


def prepare_posts(method, params, posts, train_posts):
    return [post for _, post in sorted(prepare_baseline_shard(method, params, posts, train_posts))]


def compute_reference_logits(vlm, tokens, paths):
    """Return the last logits of the model's `forward`, for any number of images."""
    image_token = vlm.model.config.image_token_id
    size = vlm.settings.picture_size
    ids = torch.tensor([[image_token if token == IMAGE_PLACEHOLDER else token for token in tokens]])
    images = [
        preprocess_image(vlm.image_processor, vlm.backbone, size, load_image(path))
        for path in paths
    ]
    axis = int(vlm.backbone.tiles)
    names = images[0] if images else []
    inputs = {name: torch.cat([image[name] for image in images], axis) for name in names}
    if vlm.backbone.has_grid_positions:
        inputs["mm_token_type_ids"] = (ids == image_token).int()
    model = vlm.model if paths else getattr(vlm.model, "language_model", vlm.model)
    return model(input_ids=ids, attention_mask=torch.ones_like(ids), **inputs).logits[0, -1]


@pytest.mark.parametrize("method", ["retrieval", "caption-only"])
@pytest.mark.parametrize("model_type", ["smolvlm", "qwen3_vl"])
def test_baseline_matches_reference_forward(method, model_type, load_vlm, posts):
    vlm, params = load_vlm(model_type, methods=build_methods())
    # Two posts share an image, so they may also share a demonstration.
    posts = [*posts[:3], replace(posts[0], id="same-image", text="weather")]
    prepared = prepare_posts(method, params, posts, posts)
    prompt = params.get_prompt(method)
    reference.create_nonzero_adapter(vlm, params)
    losses, _ = Objective(vlm, params.get_method_settings(method), prepared)(
        training_sets.build_supervised_examples(prepared, with_explanations=False)
    )
    chat_encoder = ChatEncoder(vlm, prompt)
    responses = generate_responses(vlm, prompt, prepared, 4)
    for post, loss, response in zip(prepared, losses, responses, strict=True):
        paths = [post.example.picture, post.picture] if method == "retrieval" else []
        tokens = chat_encoder.encode_prompt(get_post_features(post, vlm.features), post.text)
        logits = compute_reference_logits(vlm, tokens, paths)
        no, yes = logits.log_softmax(0)[chat_encoder.answer_tokens].tolist()
        assert loss.item() == pytest.approx(-(yes if post.label else no), abs=1e-3)
        assert response.log_odds == pytest.approx(yes - no, abs=1e-3)


def test_demonstration_precedes_post_and_has_no_loss(load_vlm, posts):
    vlm, params = load_vlm(methods=build_methods())
    [post] = prepare_posts("retrieval", params, posts[:1], posts[:2])
    [example] = training_sets.build_supervised_examples([post], with_explanations=False)
    image = "<fake_token_around_image><global-img>[image]<fake_token_around_image>"
    question = "Is the caption sarcastic?<end_of_utterance>\nAssistant:"
    objective = Objective(vlm, params.get_method_settings("retrieval"), [post])
    assert objective.render_transcript(example, "clean") == (
        f'<|im_start|>User:{image}Caption: "lovely pet great" {question} Yes<end_of_utterance>\n'
        f'User:{image}Caption: "lovely pet" {question}⟦ No⟧'
    )


def test_description_replaces_image_as_plain_text(load_vlm, posts):
    vlm, params = load_vlm()
    post = DescribedPost(
        "p", "train", "Great", 1, "no such file", "its digest", description="An <image>."
    )
    objective = Objective(vlm, params.get_method_settings("caption-only"), [post])
    [example] = training_sets.build_supervised_examples([post], with_explanations=False)
    assert objective.render_transcript(example, "clean") == (
        '<|im_start|>User: An <image>. Caption: "Great" Is the caption sarcastic?'
        "<end_of_utterance>\nAssistant:⟦ Yes⟧"
    )
    assert vlm.model.config.image_token_id not in objective.encode_dialogue(example, "clean").tokens
    prompt = params.get_prompt("caption-only")
    other = replace(post, description="A pet.")
    assert generate_responses(vlm, prompt, [post], 1) != generate_responses(vlm, prompt, [other], 1)


def test_description_ignores_caption(load_vlm, posts):
    _, params = load_vlm(methods=build_methods())
    expected = [post.description for post in prepare_posts("caption-only", params, posts, [])]
    recaptioned = [replace(post, text="weather") for post in reversed(posts)]
    actual = [post.description for post in prepare_posts("caption-only", params, recaptioned, [])]
    assert actual == expected[::-1]
    assert len(set(expected)) > 1


@pytest.mark.parametrize("encoder", ["clip", "siglip"])
def test_retrieval_selects_nearest_non_duplicate(encoder, load_vlm, posts):
    _, params = load_vlm(methods=build_methods(encoder))
    model = FrozenClipEncoder(params, "retrieval")

    @torch.no_grad()
    def compute_similarity(first, second):
        texts = [first.text, second.text]
        ids = model.tokenizer(texts, padding="max_length", max_length=16, return_tensors="pt")
        images = [load_image(post.picture) for post in (first, second)]
        output = model.model(ids.input_ids, **model.processor(images, return_tensors="pt"))
        return torch.dot(*output.text_embeds) + torch.dot(*output.image_embeds)

    train_posts = posts + [replace(post, id=f"again {post.id}") for post in posts]
    for post, paired in zip(
        posts, prepare_posts("retrieval", params, posts, train_posts), strict=True
    ):
        others = [other for other in posts if other != post]
        best = max(others, key=lambda other: compute_similarity(post, other))
        assert paired.example.digest == best.digest
    with pytest.raises(InputError, match="all training posts are the same"):
        prepare_posts("retrieval", params, posts[:1], posts[:1])


@pytest.mark.parametrize("encoder", ["clip", "siglip"])
def test_multi_view_trains_all_views_and_sums_probabilities(encoder, load_vlm, posts):
    _, params = load_vlm(methods=build_methods(encoder))
    posts = [replace(post, text=["lovely pet", "weather"][post.label] * 9) for post in posts]
    log = multi_view.train_classifier(params, "multi-view", 0, posts, Path("saved"))
    assert len(log) == 30
    assert all(log[-1][view] < log[0][view] - 0.1 for view in multi_view.VIEWS)
    assert log == multi_view.train_classifier(params, "multi-view", 0, posts, Path("again"))

    results = multi_view.classify_shard(params, "multi-view", Path("saved"), {"valid": posts})
    assert [response.answer for _, response, _ in results] == [post.label for post in posts]
    logits = multi_view.load_classifier(Path("saved"))(
        [*map(FrozenClipEncoder(params, "multi-view"), posts)]
    )
    assert [response.probability for _, response, _ in results] == pytest.approx(
        logits.softmax(dim=1)[:, 1].mean(dim=1).tolist(), abs=1e-5
    )


def test_multi_view_separates_modalities_and_masks_padding(load_vlm, posts):
    _, params = load_vlm(methods=build_methods())
    short, long = map(FrozenClipEncoder(params, "multi-view"), [posts[0], posts[4]])
    assert len(short[0]) < len(long[0])
    model = multi_view.MultiViewClassifier([16, 16], params.methods["multi-view"].classifier).eval()
    logits = model([short, [long[0], short[1]], [short[0], long[1]]])
    torch.testing.assert_close(logits[:1], model([short]))
    changed = ~torch.isclose(logits[1:], logits[0], atol=1e-5).all(dim=1)
    assert changed.tolist() == [[True, False, True], [False, True, True]]


@pytest.mark.parametrize("method", ["retrieval", "caption-only"])
def test_baseline_shards_match_single_process(method, load_vlm, posts, monkeypatch):
    _, params = load_vlm(methods=build_methods(), compute={"generation_batch": 2})
    posts = [*posts, replace(posts[0], id="same-image", text="weather")]
    expected = prepare_baseline_shard(method, params, posts, posts)
    monkeypatch.setenv(distributed.WORKER_VARIABLE, "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    shards = []
    for rank in "01":
        monkeypatch.setenv("RANK", rank)
        shards.append(prepare_baseline_shard(method, params, posts, posts))
    assert all(shards)
    assert sorted(shards[0] + shards[1]) == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"encoder": None}, "set `encoder`"),
        ({"classifier": SMALL_CLASSIFIER}, "only one of"),
        ({"explains": True}, "explains: false"),
        ({"losses": {"focusing": 1}}, "only loss"),
    ],
)
def test_method_config_rejects_invalid_baseline(change, message):
    with pytest.raises(InputError, match=rf"methods\.retrieval.*{message}"):
        build_config(methods={"retrieval": change})


def test_fetch_models_rejects_unsupported_encoder(tiny_model):
    params = build_config(
        model=tiny_model(),
        methods={"retrieval": {"encoder": tiny_model()["name"]}},
        runs={"matched": [{"method": "retrieval", "seed": 0, "of": "s3"}]},
    )
    with pytest.raises(InputError, match="neither a CLIP nor a SigLIP"):
        fetch_models(params)
