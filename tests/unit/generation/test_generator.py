"""Response generation on the fast path, with its KV, response and feature caches."""

import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from s3msd.bootstrap import generate_rationalizations
from s3msd.config.settings import BootstrapConfig
from s3msd.generation.batching import generate_responses
from s3msd.model.chat_template import ChatEncoder, TokenRole
from s3msd.model.decoder import compute_logits
from s3msd.model.kv_cache import DecodeState
from s3msd.training.objective import Objective
from s3msd.utils.errors import InputError
from support import reference
from support.factories import build_config, write_image

SAMPLING = BootstrapConfig(samples=2, temperature=0.7, top_k=50, rationalise=False)


def count_cached_features():
    return len(list(Path(".cache").rglob("*.safetensors")))


@pytest.mark.parametrize("sampling", [None, SAMPLING])
def test_batched_and_unbatched_responses_agree(load_vlm, posts, sampling):
    vlm, params = load_vlm("qwen2_vl")
    batched = generate_responses(vlm, params.prompt, posts, 12, sampling=sampling)
    unbatched = generate_responses(vlm, params.prompt, posts, 1, sampling=sampling)
    for actual, expected in zip(batched, unbatched, strict=True):
        assert (actual.id, actual.replies) == (expected.id, expected.replies)
        assert actual.log_odds == pytest.approx(expected.log_odds, abs=1e-3)
    assert len({response.replies for response in batched}) > 1


def test_greedy_response_matches_uncached_reference_path(model_type, load_vlm, posts):
    turns = [{"ask": question, "start": "", "max_tokens": 4} for question in ("Look", "{caption}")]
    vlm, params = load_vlm(model_type, prompt={"turns": turns, "one_sentence": False})
    encoder = ChatEncoder(vlm, params.prompt)
    post = posts[1]
    tokenizer = vlm.tokenizer
    texts = [tokenizer.decode([token]) for token in range(len(tokenizer))]
    text_tokens = set(range(len(texts))) - set(tokenizer.added_tokens_decoder)
    visible_tokens = {
        token for token in text_tokens if texts[token].strip() and "\n" not in texts[token]
    }

    tokens = encoder.encode_prompt(vlm.features(post.picture, post.digest), post.text)
    expected_replies = []
    for next_question in (encoder.encode_question(1, post.text), encoder.encode_cue()):
        reply = []
        for _ in range(4):
            logits = reference.compute_logits(vlm, tokens + reply, post.picture)[-1].tolist()
            allowed_tokens = text_tokens | {encoder.end_token} if reply else visible_tokens
            token = max(allowed_tokens, key=logits.__getitem__)
            if token == encoder.end_token:
                break
            reply.append(token)
        expected_replies.append(tokenizer.decode(reply).strip())
        tokens += [*reply, encoder.end_token, *next_question]
    last_logits = reference.compute_logits(vlm, tokens, post.picture)[-1]
    no_logit, yes_logit = last_logits[encoder.answer_tokens]

    actual = generate_responses(vlm, params.prompt, posts, 6)[1]
    assert actual.replies == tuple(expected_replies)
    assert actual.log_odds == pytest.approx(float(yes_logit - no_logit), abs=1e-3)
    assert all(actual.replies)


def test_answer_first_puts_answer_and_explanation_in_one_reply(load_vlm, posts):
    turns = [{"ask": "{caption}", "start": "", "max_tokens": 3}]
    prompt = {"turns": turns, "answer_first": True, "one_sentence": False}
    vlm, params = load_vlm("llava", prompt=prompt, guards={"centre": False})
    encoder = ChatEncoder(vlm, params.prompt)
    post = posts[1]
    image_features = vlm.features(post.picture, post.digest)
    prompt_tokens = encoder.encode_prompt(image_features, post.text)
    last_logits = reference.compute_logits(vlm, prompt_tokens, post.picture)[-1]
    no_logit, yes_logit = last_logits[encoder.answer_tokens]

    response = generate_responses(vlm, params.prompt, posts, 6)[1]
    assert response.log_odds == pytest.approx(float(yes_logit - no_logit), abs=1e-3)
    assert response.answer == (yes_logit > no_logit)
    answer_text = vlm.tokenizer.decode(encoder.answer_tokens[response.answer]).strip()
    assert response.explanation.startswith(answer_text)

    # The dialogue has no cue, and the loss mask covers the entire reply.
    response = replace(response, replies=("Yes it is",), answer=1, cut=())
    dialogue = encoder.encode_dialogue(image_features, post.text, response)
    reply_tokens = encoder.encode_assistant_prefix("Yes it is")
    assert dialogue.tokens == [*prompt_tokens, *reply_tokens, encoder.end_token]
    first_role, *later_roles = dialogue.loss_mask[len(prompt_tokens) :]
    assert first_role is TokenRole.ANSWER
    assert set(later_roles) == {TokenRole.EXPLANATION}

    corrected = encoder.encode_dialogue(image_features, post.text, response.force_answer(0))
    assert corrected.tokens == [*prompt_tokens, encoder.answer_tokens[0]]

    sampling = BootstrapConfig(samples=8, temperature=50)
    samples = generate_responses(vlm, params.prompt, posts, 48, sampling=sampling)
    assert {sample.answer for sample in samples if sample.id == post.id} == {0, 1}


@pytest.mark.parametrize("model_type", ["smolvlm", "qwen2_vl"])
def test_decode_state_skips_inactive_rows_and_resumes_them(model_type, load_vlm, posts):
    vlm, _ = load_vlm(model_type)
    encoder = ChatEncoder(vlm, build_config().prompt)
    posts = posts[:3]
    images = [vlm.features(post.picture, post.digest) for post in posts]
    prompts = [encoder.encode_prompt(image_features, "") for image_features in images]
    state = DecodeState(vlm, images, list(map(list, prompts)))
    batch_sizes = []

    def record_batch_size(_module, _inputs, output):
        batch_sizes.append(len(output.last_hidden_state))

    vlm.decoder.register_forward_hook(record_batch_size)
    for chunks in ([[40], [], [41]], [[], [], [42]], [[], [43], [44]], [[45, 46], [47], [48]]):
        state.append_tokens(chunks)
        prompts = [tokens + chunk for tokens, chunk in zip(prompts, chunks, strict=True)]
    assert batch_sizes == [2, 1, 2, 3]
    expected = [
        reference.compute_logits(vlm, tokens, post.picture)[-1]
        for tokens, post in zip(prompts, posts, strict=True)
    ]
    actual = compute_logits(vlm, state.hidden_states)
    torch.testing.assert_close(actual, torch.stack(expected), atol=1e-4, rtol=1e-3)


def test_truncated_reply_has_masked_end_token(load_vlm, posts):
    vlm, params = load_vlm(prompt={"turns": [{"ask": "{caption}", "start": "", "max_tokens": 1}]})
    encoder = ChatEncoder(vlm, params.prompt)
    image_features = vlm.features(posts[0].picture, "0")
    responses = generate_responses(vlm, params.prompt, posts, 6)
    for response in responses:
        assert response.cut == (() if response.explanation[-1] == "." else (0,))

    truncated = next(response for response in responses if response.cut)
    truncated_transcript, finished_transcript = (
        encoder.render_transcript(encoder.encode_dialogue(image_features, "", response))
        for response in (truncated, replace(truncated, cut=()))
    )
    assert "<end_of_utterance>⟧" not in truncated_transcript
    assert "<end_of_utterance>⟧" in finished_transcript
    assert truncated_transcript.replace("⟧", "") == finished_transcript.replace("⟧", "")


def test_rationalization_is_selected_only_if_its_answer_is_correct(load_vlm, posts):
    vlm, params = load_vlm()
    unhinted_responses = generate_responses(vlm, params.prompt, posts, 6, iteration=2)
    correct_ids = set()
    for post in posts:
        [hinted] = generate_responses(vlm, params.prompt.add_hint(post.label), [post], 1, 2)
        if hinted.answer == post.label:
            correct_ids.add(post.id)
    assert 0 < len(correct_ids) < len(posts)

    rationalizations = generate_rationalizations(posts, params, unhinted_responses)
    assert {response.id for response in rationalizations} == correct_ids
    for response in rationalizations:
        assert (response.iteration, response.sample) == (2, 1)
        assert response.answer == (response.log_odds > 0)


def test_samples_depend_on_seed_iteration_and_sample_index(load_vlm, posts):
    vlm, params = load_vlm()

    def sample_replies(seed, iteration):
        shutil.rmtree(".cache/responses", ignore_errors=True)
        responses = generate_responses(vlm, params.prompt, posts, 6, iteration, SAMPLING, seed)
        return [response.replies for response in responses]

    replies = sample_replies(seed=0, iteration=1)
    assert replies == sample_replies(seed=0, iteration=1)
    assert replies != sample_replies(seed=1, iteration=1)
    assert replies != sample_replies(seed=0, iteration=2)
    assert replies[0] != replies[1]


def test_response_cache_hits_only_for_identical_inputs(load_vlm, posts, monkeypatch):
    def fail_on_cache_miss(patch):
        patch.setattr("s3msd.model.kv_cache.run_decoder", lambda *_: pytest.fail("cache miss"))

    def assert_cache_miss(prompt, input_posts):
        with monkeypatch.context() as patch:
            fail_on_cache_miss(patch)
            with pytest.raises(pytest.fail.Exception, match="cache miss"):
                generate_responses(vlm, prompt, input_posts, 2)

    vlm, params = load_vlm()
    expected = generate_responses(vlm, params.prompt, posts, 2)
    with monkeypatch.context() as patch:
        fail_on_cache_miss(patch)
        assert generate_responses(vlm, params.prompt, posts, 2) == expected

    assert_cache_miss(params.prompt.model_copy(update={"cue": "Ironic?"}), posts)
    assert_cache_miss(params.prompt, [replace(posts[0], text="other"), *posts[1:]])
    with monkeypatch.context() as patch:
        patch.setattr("s3msd.generation.batching.CODE_HASH", "edited code")
        assert_cache_miss(params.prompt, posts)
    reference.create_nonzero_adapter(vlm, params)
    assert_cache_miss(params.prompt, posts)


@pytest.mark.parametrize(("budget_gb", "file_count"), [(1, 6), (0, 0)])
def test_feature_cache_stays_within_budget(load_vlm, posts, budget_gb, file_count):
    vlm, _ = load_vlm(compute={"feature_cache_gb": budget_gb})
    expected = [vlm.features(post.picture, post.digest).embeddings for post in posts]
    actual = [vlm.features(post.picture, post.digest).embeddings for post in posts]
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert count_cached_features() == file_count


def test_feature_cache_budget_ignores_other_models(load_vlm, posts):
    Path(".cache/features/other").mkdir(parents=True)
    Path(".cache/features/other/0.safetensors").write_bytes(bytes(30_000))
    vlm, _ = load_vlm(compute={"feature_cache_gb": 20_000e-9})
    for post in posts:
        vlm.features(post.picture, post.digest)
    assert count_cached_features() == 7


def test_uncached_image_is_encoded_once_for_all_views(load_vlm, posts, make_examples):
    vlm, params = load_vlm(compute={"feature_cache_gb": 0})
    encoder = vlm.features.encoder = Mock(wraps=vlm.features.encoder)
    objective = Objective(vlm, params.get_method_settings("text-dpo"), posts)
    objective.compute_reference_log_probs(make_examples(params)[2:4])
    assert encoder.call_count == 4  # Two posts, each with a clean and a perturbed image.


@pytest.mark.parametrize(
    ("model_type", "one_sentence", "is_legacy", "expected_reply"),
    [
        ("qwen2_vl", True, False, "The pet."),
        ("qwen2_vl", False, False, "The pet.\n lovely"),
        ("qwen2_vl", False, True, "The pet"),
        ("blip2", False, False, "The pet."),  # Its end-of-turn token is a newline.
    ],
)
def test_token_with_newline_keeps_text_unless_legacy(
    load_vlm, posts, monkeypatch, model_type, one_sentence, is_legacy, expected_reply
):
    turns = [{"ask": "{caption}", "start": "", "max_tokens": 9}]
    vlm, params = load_vlm(model_type, prompt={"turns": turns, "one_sentence": one_sentence})
    vlm.chat_format = replace(vlm.chat_format, is_legacy=is_legacy)
    vlm.tokenizer.add_tokens([".\n"])  # As in Qwen's vocabulary.
    forced_tokens = iter(vlm.tokenizer.encode(f"The pet.\n lovely{vlm.chat_format.end}"))
    monkeypatch.setattr(
        "s3msd.generation.generator._sample_next_tokens", lambda *_: [next(forced_tokens, 0)]
    )
    assert generate_responses(vlm, params.prompt, posts[:1], 1)[0].replies == (expected_reply,)


def test_vocabulary_is_decoded_once(load_vlm, posts, monkeypatch):
    vlm, params = load_vlm()
    generate_responses(vlm, params.prompt, posts[:1], 1)
    monkeypatch.setattr(type(vlm.tokenizer), "batch_decode", lambda *_: pytest.fail("decoded"))
    assert generate_responses(vlm, params.prompt, posts[1:2], 1)[0].id == "p1"


@pytest.mark.parametrize("image_size", [(2048, 9), (20, 20), (4000, 3000)])
@pytest.mark.parametrize("model_type", ["smolvlm", "llava", "qwen2_vl"])
def test_extreme_image_sizes_are_encoded(model_type, load_vlm, image_size):
    vlm, _ = load_vlm(model_type)
    image_path = write_image("extreme.jpg", size=image_size)
    embeddings = vlm.features(str(image_path), "extreme").embeddings
    assert 1 <= len(embeddings) <= 16
    assert embeddings.isfinite().all()


def test_unsupported_model_error_names_supported_models(load_vlm):
    Path("gpt").mkdir()
    Path("gpt/config.json").write_text('{"model_type": "gpt2"}')
    message = r"model\.name: .*gpt is not a supported model.*decoder-only.*ImageTextToText"
    with pytest.raises(InputError, match=message):
        load_vlm(model={"name": "gpt"})


def test_invalid_image_size_error_names_parameter(model_type, load_vlm):
    with pytest.raises(InputError, match=r"model\.picture_size"):
        load_vlm(model_type, model={"picture_size": 100})
