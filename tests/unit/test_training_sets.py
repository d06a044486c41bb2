import random
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from s3msd.config.settings import Settings
from s3msd.guards import balance_classes, check_label_collapse, sample_answers
from s3msd.records import DetectedObject, Post, Response
from s3msd.training_sets import (
    PerturbedImage,
    build_self_calibration_set,
    build_self_training_set,
    merge_training_sets,
    read_examples,
    training_sets,
    write_examples,
)
from s3msd.utils.errors import InputError
from support.factories import build_config, make_response

LABELS = {"always": 1, "never": 1, "improved": 0, "regressed": 1, "unstable": 0}
ANSWERS = {
    "always": "111",
    "never": "000",
    "improved": "110",
    "regressed": "110",
    "unstable": "010",
}
HISTORY = [
    make_response(post_id, int(answer), iteration)
    for post_id, answers in ANSWERS.items()
    for iteration, answer in enumerate(answers, 1)
]
POSTS = [Post(str(index), "train", "what a fine day", index % 2, "") for index in range(4)]


@pytest.mark.parametrize(
    ("iteration", "expected_ids", "expected_pairs"),
    [
        (1, {"always", "regressed", "unstable"}, {}),
        (2, {"always", "regressed"}, {"unstable": (1, 2)}),
        (
            3,
            {"always", "improved", "unstable"},
            {"improved": (3, 2), "regressed": (2, 3), "unstable": (3, 2)},
        ),
    ],
)
def test_sets_match_fixed_history(iteration, expected_ids, expected_pairs):
    assert build_self_training_set(HISTORY, LABELS, iteration).keys() == expected_ids
    pairs = build_self_calibration_set(HISTORY, LABELS, iteration)
    actual_pairs = {
        post_id: (correct.iteration, incorrect.iteration)
        for post_id, (correct, incorrect) in pairs.items()
    }
    assert actual_pairs == expected_pairs


@pytest.mark.parametrize(
    ("pool", "expected_iterations"),
    [
        (False, {"always": 2, "regressed": 2}),
        (True, {"always": 2, "regressed": 2, "unstable": 1}),
    ],
)
def test_pooling_keeps_latest_earlier_correct_response(pool, expected_iterations):
    posts = [Post(post_id, "train", "a caption", label, "") for post_id, label in LABELS.items()]
    guards = {"balance": False, "min_class_share": 0, "max_alike": 1}
    settings = Settings(bootstrap={"pool": pool}, guards=guards)
    examples = training_sets(posts, settings, 2, HISTORY)
    selected = [example.right for example in examples if example.kept]
    assert {response.id: response.iteration for response in selected} == expected_iterations


def test_pooling_does_not_hide_label_collapse():
    history = [make_response(post.id, post.label, 1) for post in POSTS]
    history += [make_response(post.id, 1, 2) for post in POSTS]
    settings = Settings(bootstrap={"pool": True}, guards={"max_alike": 1})
    with pytest.raises(InputError, match="Label collapse"):
        training_sets(POSTS, settings, 2, history)


@given(
    st.dictionaries(
        st.tuples(st.sampled_from(list(LABELS)), st.integers(1, 4), st.integers(0, 2)),
        st.integers(0, 1),
    ),
    st.integers(1, 4),
)
def test_sets_satisfy_eq_2_and_4(answers, current_iteration):
    history = [
        make_response(post_id, answer, iteration, sample)
        for (post_id, iteration, sample), answer in answers.items()
    ]
    selected = build_self_training_set(history, LABELS, current_iteration)
    pairs = build_self_calibration_set(history, LABELS, current_iteration)

    assert selected.keys() == {
        post_id
        for (post_id, iteration, _), answer in answers.items()
        if iteration == current_iteration and answer == LABELS[post_id]
    }
    for post_id, response in selected.items():
        assert (response.answer, response.iteration) == (LABELS[post_id], current_iteration)
    observed = {
        (post_id, answer)
        for (post_id, iteration, _), answer in answers.items()
        if iteration <= current_iteration
    }
    assert pairs.keys() == {
        post_id for post_id in LABELS if {(post_id, 0), (post_id, 1)} <= observed
    }
    for post_id, (correct, incorrect) in pairs.items():
        assert (correct.answer, incorrect.answer) == (LABELS[post_id], 1 - LABELS[post_id])
        assert selected.get(post_id, correct) == correct
    assert pairs.keys() <= build_self_calibration_set(history, LABELS, current_iteration + 1).keys()


@pytest.mark.parametrize(
    ("positive_count", "correct_counts", "expected_counts"),
    [
        (50, (17, 3), (3, 3)),
        (10, (90, 10), (90, 10)),
        (10, (90, 4), (36, 4)),
        (10, (45, 10), (45, 5)),
    ],
)
def test_balance_classes_matches_label_proportions(positive_count, correct_counts, expected_counts):
    labels = {str(index): int(index < positive_count) for index in range(100)}
    indices = [
        *range(positive_count, positive_count + correct_counts[0]),
        *range(correct_counts[1]),
    ]
    selected = {post_id: make_response(post_id, labels[post_id]) for post_id in map(str, indices)}
    balanced = balance_classes(selected, labels, seed=0)
    answers = sorted(response.answer for response in balanced.values())
    assert answers == [0] * expected_counts[0] + [1] * expected_counts[1]
    assert balanced == balance_classes(dict(reversed(selected.items())), labels, seed=0)
    depends_on_seed = balanced != balance_classes(selected, labels, seed=1)
    assert depends_on_seed == (correct_counts != expected_counts)


@pytest.mark.parametrize(
    ("center", "hint"), [(False, r"Enable guards\.centre,"), (True, "Raise bootstrap")]
)
def test_label_collapse_raises_unless_disabled(center, hint):
    selected = {"improved": make_response("improved", 0)}
    with pytest.raises(InputError, match=f'1 of 2 "no" posts and 0 of 3 "yes".*{hint}'):
        check_label_collapse(selected, LABELS, build_config(guards={"centre": center}).guards)
    check_label_collapse(selected, LABELS, build_config(guards={"min_class_share": 0}).guards)


def test_examples_round_trip():
    target = DetectedObject("dog", (0, 0.1, 0.5, 1))
    perturbed = {"regressed": PerturbedImage("a.png", "abc", target, True)}
    selected = build_self_training_set(HISTORY, LABELS, 3)
    examples = merge_training_sets(selected, build_self_calibration_set(HISTORY, LABELS, 3))
    examples = [replace(example, noised=perturbed.get(example.right.id)) for example in examples]
    memberships = [
        (example.right.id, example.kept, bool(example.wrong), bool(example.noised))
        for example in examples
    ]
    assert memberships == [
        ("always", True, False, False),
        ("improved", True, True, False),
        ("regressed", False, True, True),
        ("unstable", True, True, False),
    ]
    write_examples(Path("examples.jsonl"), examples)
    assert read_examples(Path("examples.jsonl")) == examples


@pytest.fixture
def negative_responses():
    rng = random.Random(0)
    return [make_response(str(index), 0, log_odds=rng.gauss(-9, 1)) for index in range(2000)]


@pytest.mark.parametrize(
    ("sample", "center", "expected_rate"),
    [(False, False, 0), (True, False, 0), (False, True, 0.3), (True, True, 0.3)],
)
def test_centering_restores_positive_rate(negative_responses, sample, center, expected_rate):
    guards = build_config(guards={"sample": sample, "centre": center}).guards
    sampled = sample_answers(negative_responses, 0.3, guards, seed=0)
    positive_rate = sum(response.answer for response in sampled) / 2000
    assert positive_rate == pytest.approx(expected_rate, abs=0.025)
    expected_log_odds = [response.log_odds for response in negative_responses]
    assert [response.log_odds for response in sampled] == expected_log_odds


def test_sample_answers_depends_on_seed_not_order(negative_responses):
    guards = build_config().guards
    sampled = sample_answers(negative_responses, 0.5, guards, seed=0)
    assert sampled == sample_answers(negative_responses[::-1], 0.5, guards, seed=0)[::-1]
    assert sampled != sample_answers(negative_responses, 0.5, guards, seed=1)


@pytest.mark.parametrize("guards", [{"filters": ["finished"]}, {"max_copied": 0.3}])
def test_filters_ignore_fixed_turn(guards):
    caption = POSTS[0].text
    description = "A long description that copies no word at all."
    history = [
        Response("0", 1, 0, (caption, "glad of it"), 0, 0, cut=(0,)),
        Response("1", 1, 0, (caption, "sad now"), 0, 1, cut=(0,)),
        Response("2", 1, 0, (description, caption), 0, 0, cut=(1,)),
    ]
    examples = training_sets(POSTS, Settings(guards=guards | {"balance": False}), 1, history)
    assert [example.right.id for example in examples] == ["0", "1"]


def test_collapse_check_ignores_hinted_responses():
    sampled = [Response(post.id, 1, 0, ("A pet.", f"reason {post.id}"), 0, 0) for post in POSTS]
    hinted = [replace(sampled[index], sample=1, answer=1) for index in (1, 3)]
    with pytest.raises(InputError, match=r'Label collapse.* 0 of 2 "yes"'):
        training_sets(POSTS, Settings(), 1, sampled + hinted)
