"""The `joint` method, which predicts the answer first and then explains it."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from s3msd import training_sets
from s3msd.data import preparation
from s3msd.data.loading import LoadedDataset
from s3msd.generation.batching import generate_responses
from s3msd.model.chat_template import ChatEncoder
from s3msd.model.kv_cache import DecodeState
from s3msd.training.objective import Objective
from s3msd.utils.errors import InputError
from support import reference
from support.factories import build_config, load_profile_values

JOINT = load_profile_values("tweets-explained")
FOLLOW_UPS = [
    turn | {"max_tokens": 2 + index} for index, turn in enumerate(JOINT["prompt"]["follow_ups"])
]


@pytest.fixture
def joint(load_vlm):
    return load_vlm(prompt={"follow_ups": FOLLOW_UPS}, methods={"joint": JOINT["methods"]["joint"]})


def test_joint_loss_supervises_answer_or_explanation(joint, posts):
    vlm, params = joint
    references = preparation.assign_reference_split([replace(posts[1], explanation="It rains.")])
    examples = training_sets.build_joint_examples(posts[:2], references)
    objective = Objective(vlm, params.get_method_settings("joint"), posts + references)
    losses, metrics = objective(examples)
    assert [list(terms) for terms in metrics] == [["labels"], ["labels"], ["explanation"]]
    assert objective.render_transcript(examples[0], "clean").endswith(
        "sarcastic?<end_of_utterance>\nAssistant:⟦ No⟧"
    )
    assert objective.render_transcript(examples[2], "clean").endswith(
        "really mean?<end_of_utterance>\nAssistant:⟦ It rains.<end_of_utterance>⟧"
    )
    log_probs = reference.compute_log_probs(
        vlm, objective.encode_dialogue(examples[2], "clean"), posts[1].picture
    )[1:]
    assert losses[2].item() == pytest.approx(-0.5 * log_probs.mean().item(), rel=1e-3)


def test_follow_up_depends_on_answer_and_preserves_log_odds(joint, posts, monkeypatch):
    vlm, params = joint
    prompt = params.get_prompt("joint")
    compute_logits = DecodeState.compute_token_logits

    def compute_centered_logits(*args):
        logits = compute_logits(*args)
        return logits - logits.mean(dim=0)

    # Remove the random-weight model's bias, so that the batch contains both answers.
    monkeypatch.setattr(DecodeState, "compute_token_logits", compute_centered_logits)
    responses = generate_responses(vlm, prompt, posts, 6)
    label_only_responses = generate_responses(vlm, params.get_prompt("label-only"), posts, 6)
    expected_log_odds = [response.log_odds for response in label_only_responses]
    assert [response.log_odds for response in responses] == expected_log_odds
    assert {response.answer for response in responses} == {0, 1}

    chat_encoder = ChatEncoder(vlm, prompt)
    for post, response in zip(posts, responses, strict=True):
        assert response.explanation.endswith("is meant as written.") != response.answer
        tokens = chat_encoder.encode_prompt(vlm.features(post.picture, post.digest), post.text)
        tokens += [
            chat_encoder.answer_tokens[response.answer],
            *chat_encoder.encode_follow_up(response.answer, post.text),
        ]
        top_tokens = reference.compute_logits(vlm, tokens, post.picture)[-1].topk(3).indices
        prefix = chat_encoder.encode_assistant_prefix(prompt.follow_ups[response.answer].start)
        candidates = [vlm.tokenizer.decode([*prefix, token]).strip() for token in top_tokens]
        assert any(response.explanation.startswith(text.rstrip("\ufffd")) for text in candidates)


def test_joint_requires_references_and_explained_run():
    methods = {"joint": JOINT["methods"]["joint"]}
    rows = [{"method": "joint", "seed": 0}]
    with pytest.raises(InputError, match=r"needs data\.references and prompt\.follow_ups"):
        build_config(methods=methods, runs={"explained": rows})
    with pytest.raises(InputError, match=r"goes in runs\.explained"):
        build_config(methods=methods, runs={"iterated": rows})


def test_held_out_references_exclude_negative_and_blank(posts):
    rows = [
        ("train", 1, "Learnt."),
        ("valid", None, "Unlabelled."),
        ("test", 1, "Scored."),
        ("test", 0, "Sincere."),
        ("test", 1, " "),
    ]
    dataset = LoadedDataset(SimpleNamespace(root="external"))
    dataset.posts += [
        replace(post, split=split, label=label, explanation=text)
        for post, (split, label, text) in zip(posts, rows, strict=False)
    ]
    references = preparation.select_held_out_references(dataset, None, 0)
    assert [post.explanation for post in references] == ["Unlabelled.", "Scored."]

    del dataset.posts[2]
    with pytest.raises(InputError, match=r"data\.score_references: no test post of external"):
        preparation.select_held_out_references(dataset, None, 0)
