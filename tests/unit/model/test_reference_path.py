"""The reference path, on every architecture, against the processor and `generate` themselves."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from s3msd.config.settings import BootstrapConfig
from s3msd.generation.batching import generate_responses
from s3msd.method import load, save, train
from s3msd.model.chat_template import ChatEncoder
from s3msd.model.image_features import get_post_features
from s3msd.model.log_probs import compute_log_probs
from s3msd.model.lora import load_model
from s3msd.model.reference_path import build_model_inputs
from s3msd.records import DescribedPost, PostWithDemonstration, Response
from s3msd.training.objective import Objective
from s3msd.utils.errors import InputError
from s3msd.utils.images import load_image
from support import reference
from support.factories import CHOICES, build_config, make_response

NEW_MODEL_TYPES = ["qwen3_5", "gemma3", "gemma4", "internvl"]
ONE_TURN = {"turns": [{"ask": "Is {caption}", "start": "", "max_tokens": 5}], "one_sentence": False}
SAMPLING = BootstrapConfig(samples=2)
parametrize_new_models = pytest.mark.parametrize("model_type", NEW_MODEL_TYPES)


def apply_template(vlm, post, *texts):
    """Return what transformers alone makes of a dialogue, with thinking disabled."""
    messages = [
        {"role": ("user", "assistant")[index % 2], "content": [{"type": "text", "text": text}]}
        for index, text in enumerate(texts)
    ]
    image = vlm.backbone.resize_image(load_image(post.picture), vlm.settings.picture_size)
    messages[0]["content"].insert(0, {"type": "image", "image": image})
    return AutoProcessor.from_pretrained(vlm.directory).apply_chat_template(
        messages,
        add_generation_prompt=True,
        enable_thinking=False,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )


@parametrize_new_models
def test_model_inputs_equal_processor_outputs(model_type, load_vlm, posts):
    vlm, params = load_vlm(model_type, {"fast_path": False}, prompt=ONE_TURN)
    post = posts[1]
    features = vlm.features(post.picture, post.digest)
    response = Response("", 0, 0, ("lovely",), 0, 1)
    texts = [f"Is {post.text}", "lovely", params.prompt.cue]
    if model_type == "qwen3_5":  # Its template drops the empty thinking block from earlier turns.
        response, texts = replace(response, replies=()), texts[:1]
    tokens = ChatEncoder(vlm, params.prompt).encode_history(features, post.text, response)
    actual = build_model_inputs(vlm, [features], [tokens])
    torch.testing.assert_close(dict(actual), dict(apply_template(vlm, post, *texts)))


@parametrize_new_models
def test_batched_greedy_reply_equals_unbatched_generate(model_type, load_vlm, posts):
    vlm, params = load_vlm(model_type, {"fast_path": False}, prompt=ONE_TURN)
    actual = generate_responses(vlm, params.prompt, posts, 6)[1]
    inputs = apply_template(vlm, posts[1], f"Is {posts[1].text}")
    vocabulary = vlm.vocabulary
    end_token = vlm.tokenizer.convert_tokens_to_ids(vlm.chat_format.end)
    special_tokens = vocabulary.is_special.nonzero().flatten().tolist()
    tokens = AutoModelForImageTextToText.from_pretrained(vlm.directory).generate(
        **inputs,
        max_new_tokens=5,
        eos_token_id=end_token,
        suppress_tokens=[token for token in special_tokens if token != end_token],
        begin_suppress_tokens=[end_token, *vocabulary.is_blank.nonzero().flatten().tolist()],
    )[0, inputs.input_ids.shape[1] :]
    assert actual.explanation == vlm.tokenizer.decode(tokens, skip_special_tokens=True).strip()


@parametrize_new_models
def test_scoring_reproduces_generated_log_odds(model_type, load_vlm, posts):
    prompt = {"turns": [{"ask": "{caption}", "start": "", "max_tokens": 2, "fixed": True}]}
    vlm, params = load_vlm(model_type, {"fast_path": False}, prompt=prompt)
    history = [Response(post.id, 0, 0, ("lovely pet",), 0, 0) for post in posts]
    responses = generate_responses(vlm, params.prompt, posts, 6, history=history)
    assert len({response.log_odds for response in responses}) == len(posts)
    encoder = ChatEncoder(vlm, params.prompt)
    features = vlm.features(posts[0].picture, posts[0].digest)
    no, yes = compute_log_probs(
        vlm,
        [
            encoder.encode_dialogue(features, posts[0].text, replace(history[0], answer=a))
            for a in (0, 1)
        ],
    )
    assert float(yes.answer - no.answer) == pytest.approx(responses[0].log_odds, abs=1e-3)


def test_both_paths_give_same_losses_and_samples(model_type, load_vlm, posts, make_examples):
    vlm, params = load_vlm(model_type)
    reference.create_nonzero_adapter(vlm, params)
    assert vlm.is_fast
    results = []
    for path_vlm in (vlm, reference.copy_to_reference_path(vlm)):
        objective = Objective(path_vlm, params.get_method_settings("no-self-focusing"), posts)
        losses, _ = objective(make_examples(params))
        responses = generate_responses(path_vlm, params.prompt, posts, 12, sampling=SAMPLING)
        results.append((losses, responses))
    (fast_losses, fast_responses), (losses, responses) = results
    torch.testing.assert_close(losses, fast_losses, atol=1e-3, rtol=1e-4)
    for response, expected in zip(responses, fast_responses, strict=True):
        assert response.replies == expected.replies
        assert response.log_odds == pytest.approx(expected.log_odds, abs=1e-3)


@pytest.mark.parametrize("model_type", ["smolvlm", "qwen2_vl", "blip2"])
def test_both_paths_score_baseline_inputs_alike(model_type, load_vlm, posts):
    vlm, params = load_vlm(model_type)
    prompt = params.prompt.select_explanation_mode(False)
    fields = ("p", "test", "lovely", 1, posts[0].picture)
    for post in (
        PostWithDemonstration(*fields, example=posts[1]),
        DescribedPost(*fields, description="A pet."),
    ):
        [expected] = generate_responses(vlm, prompt, [post], 1)
        reference_vlm = reference.copy_to_reference_path(vlm)
        assert not get_post_features(post, reference_vlm.features).embeddings.numel()
        [actual] = generate_responses(reference_vlm, prompt, [post], 1)
        assert actual.log_odds == pytest.approx(expected.log_odds, abs=1e-3)


@parametrize_new_models
def test_caption_special_tokens_stay_text(model_type, load_vlm, posts):
    vlm, params = load_vlm(model_type, {"fast_path": False})
    features = vlm.features(posts[0].picture, posts[0].digest)
    encoder = ChatEncoder(vlm, params.prompt)
    caption = " ".join(token for token in vlm.tokenizer.get_added_vocab() if token.strip())
    dialogues = [
        encoder.encode_dialogue(features, text, make_response("p0", 1)) for text in (caption, "pet")
    ]
    actual, expected = (
        [token for token in dialogue.tokens if token < 0 or vlm.vocabulary.is_special[token]]
        for dialogue in dialogues
    )
    assert actual == expected
    assert caption in encoder.render_transcript(dialogues[0])


def test_thinking_is_disabled_in_every_turn(load_vlm, posts):
    vlm, params = load_vlm("qwen3_5")
    features = vlm.features(posts[0].picture, posts[0].digest)
    encoder = ChatEncoder(vlm, params.prompt)
    text = encoder.render_transcript(encoder.encode_dialogue(features, "", make_response("p0", 1)))
    assert text.count("assistant\n<think>\n\n</think>\n\n") == text.count("assistant\n") == 3


@pytest.mark.parametrize("model_type", ["qwen3_5", "gemma3", "gemma4", "smolvlm"])
def test_adapter_keeps_its_training_path(model_type, tiny_model, posts, make_examples):
    model = tiny_model(model_type)
    params = build_config(
        model=model | {"fast_path": False}, compute={"activation_checkpointing": True}
    )
    trained = train(posts, params.get_method_settings("s3"), 1, make_examples(params))
    expected = generate_responses(trained.objective.vlm, params.prompt, posts, 6)
    adapter = save(trained, "adapter")
    assert not load_model(build_config(model=model).model, 0, adapter).is_fast

    predictor = load(adapter)
    predictions = predictor.predict([post.picture for post in posts], [post.text for post in posts])
    assert [prediction.probability for prediction in predictions] == pytest.approx(
        [response.probability for response in expected], abs=1e-3
    )
    untrained = generate_responses(load_model(params.model, 0, None), params.prompt, posts, 6)
    assert [response.log_odds for response in untrained] != pytest.approx(
        [response.log_odds for response in expected], abs=1e-3
    )


def test_choices_are_scored_in_bounded_batches(load_vlm, posts):
    vlm, params = load_vlm("gemma3", prompt=CHOICES)
    batch_sizes = []
    vlm.model.register_forward_hook(lambda *call: batch_sizes.append(len(call[2].logits)))
    generate_responses(vlm, params.prompt, posts, 6)
    assert batch_sizes[-2:] == [16, 8]


def test_model_without_chat_template_is_rejected(tiny_model, load_vlm):
    Path(tiny_model("gemma3")["name"]).copy("base")
    Path("base/chat_template.jinja").unlink()
    with pytest.raises(InputError, match=r"model\.name: base has no chat template"):
        load_vlm("gemma3", {"name": "base"})


def test_bfloat16_log_odds_are_computed_in_float32(load_vlm, posts):
    vlm, params = load_vlm("gemma4", {"precision": "bfloat16"})
    responses = generate_responses(vlm, params.prompt.select_explanation_mode(False), posts, 6)
    # A difference of two bfloat16 logits of this size would be a multiple of 2⁻¹².
    assert sum(response.log_odds * 2**12 % 1 != 0 for response in responses) > 3


def test_checkpointing_computes_no_vision_gradients(load_vlm, posts, make_examples):
    vlm, params = load_vlm("gemma3")
    reference.create_nonzero_adapter(vlm, params).gradient_checkpointing_enable()
    outputs = []
    vlm.model.model.vision_tower.register_forward_hook(lambda *call: outputs.append(call[2]))
    losses, _ = Objective(vlm, params.get_method_settings("star"), posts)(make_examples(params)[:1])
    assert losses.requires_grad
    assert not outputs[0].last_hidden_state.requires_grad


def test_llava_without_llama2_end_token_uses_its_template(tiny_model, load_vlm):
    directory = Path(tiny_model("llava")["name"]).copy("base")
    for path in directory.glob("tokenizer*"):
        path.write_text(path.read_text().replace("</s>", "<eot>"))
    (directory / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.role }}:{% for part in message.content %}"
        "{{ part.text or '<image>' }}{% endfor %}<eot>{% endfor %}assistant:"
    )
    vlm = load_model(load_vlm("llava", {"name": "base"})[1].model, 0, None)
    assert (vlm.is_fast, vlm.chat_format.end) == (False, "<eot>")
