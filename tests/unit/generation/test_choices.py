"""Constrained-choice turns, which determine the answer, and `fixed` turns."""

import math
from collections import Counter
from dataclasses import replace
from itertools import product
from pathlib import Path

import pandas as pd
import pytest
import torch

from s3msd import training_sets
from s3msd.evaluation.prediction_files import (
    build_prediction_table,
    read_predicted_responses,
    write_predictions,
)
from s3msd.generation.batching import generate_responses
from s3msd.generation.choices import (
    center_choice_log_probs,
    resample_choices_for_label,
    sample_choices,
)
from s3msd.losses import compute_self_training_loss
from s3msd.model.chat_template import ChatEncoder, TokenRole
from s3msd.records import ChoiceCombination, Response
from s3msd.training.objective import Objective
from s3msd.utils.errors import InputError
from support import reference
from support.factories import CHOICES, build_config, import_notebook_definitions

FIXED_TURN = {"ask": "Look.", "start": "The main object is", "max_tokens": 3, "fixed": True}
OBJECT_TURN = {"ask": "Which?", "start": "It is", "choices": ["good", "good for nothing", "bad"]}
TONE_TURN = {
    "ask": "{caption}",
    "start": "",
    "choices": ["Praise", "No praise"],
    "yes_needs": "Praise",
}
THREE_TURN_PROMPT = {"turns": [FIXED_TURN, OBJECT_TURN | {"yes_needs": "bad"}, TONE_TURN]}


def make_choice_response(post_id, unpleasant_probability, positive_probability, iteration=1):
    """Return a "No" response to the default prompt, with these probabilities for its choices."""
    probability_pairs = product(
        (1 - unpleasant_probability, unpleasant_probability),
        (positive_probability, 1 - positive_probability),
    )
    log_probs = [math.log(math.prod(pair)) for pair in probability_pairs]
    answers = build_config(prompt=CHOICES).prompt.enumerate_choices()
    options = tuple(map(ChoiceCombination, answers, answers.values(), log_probs, strict=True))
    response = Response(post_id, iteration, 0, ("A pet.", "", ""), 0, 0, options=options)
    return response.force_answer(0)


def build_reason_rows(posts, responses):
    prompt = build_config(prompt=CHOICES).prompt
    return import_notebook_definitions("06_gather").build_reason_rows(prompt, posts, responses)


def build_reasons_table(reason_rows):
    table = import_notebook_definitions("07_report").build_reasons_table(reason_rows)
    return table.set_index("method")


def test_yes_answer_depends_only_on_turns_with_yes_needs():
    prompt = build_config(prompt=CHOICES).prompt
    assert [replies for replies, answer in prompt.enumerate_choices().items() if answer] == [
        ("That is something unpleasant.", "The caption is positive.")
    ]
    prompt = build_config(prompt={"turns": [OBJECT_TURN, TONE_TURN]}).prompt
    assert list(prompt.enumerate_choices().values()) == [1, 0] * 3


@pytest.mark.parametrize(
    ("turns", "message"),
    [
        ([TONE_TURN, FIXED_TURN], "those with `choices` last"),
        ([FIXED_TURN | {"fixed": False}, FIXED_TURN, TONE_TURN], "`fixed` turns first"),
        ([TONE_TURN | {"yes_needs": "praise"}], r"turns\.0: yes_needs must be one of"),
        ([TONE_TURN | {"yes_needs": None}], "give a turn `yes_needs`"),
        ([TONE_TURN | {"choices": ["Praise", "Praise."]}], "all different"),
        ([TONE_TURN | {"choices": ["Praise"]}], "two or more"),
        ([TONE_TURN | {"max_tokens": 3}], "either `choices`, or `max_tokens`"),
        ([{"ask": "{caption}", "start": ""}], "either `choices`, or `max_tokens`"),
        ([TONE_TURN | {"fixed": True}], "cannot be `fixed`"),
    ],
)
def test_invalid_turns_are_rejected_with_cause(turns, message):
    with pytest.raises(InputError, match=message):
        build_config(prompt={"turns": turns})


@pytest.mark.parametrize("model_type", ["smolvlm", "llava"])
def test_yes_probability_matches_reference_path(model_type, load_vlm, posts):
    vlm, params = load_vlm(model_type, prompt=THREE_TURN_PROMPT)
    encoder = ChatEncoder(vlm, params.prompt)
    post = posts[1]
    actual = generate_responses(vlm, params.prompt, posts, 6)[1]
    image_features = vlm.features(post.picture, post.digest)

    def score_last_reply(*replies):
        response = replace(actual, replies=(actual.replies[0], *replies))
        previous = replace(response, replies=response.replies[:-1])
        history = encoder.encode_history(image_features, post.text, previous)
        tokens = encoder.encode_dialogue(image_features, post.text, response).tokens
        assert tokens[: len(history)] == history
        log_probs = reference.compute_logits(vlm, tokens, post.picture).log_softmax(-1)
        positions = range(len(history), len(tokens))
        return sum(log_probs[position - 1, tokens[position]] for position in positions)

    object_scores = [score_last_reply(f"It is {choice}.") for choice in OBJECT_TURN["choices"]]
    tone_scores = [score_last_reply("It is bad.", f"{choice}.") for choice in TONE_TURN["choices"]]
    bad_log_prob = torch.stack(object_scores).log_softmax(0)[2]
    praise_log_prob = torch.stack(tone_scores).log_softmax(0)[0]
    expected_log_prob = float(bad_log_prob + praise_log_prob)
    [yes_option] = (option for option in actual.options if option.answer)
    assert yes_option.log_prob == pytest.approx(expected_log_prob, abs=1e-2)
    assert actual.probability == pytest.approx(math.exp(expected_log_prob), rel=2e-2)
    assert actual.answer == (actual.replies[1:] == ("It is bad.", "Praise."))
    assert actual.answer == (expected_log_prob > -math.log(2))


def test_choice_dialogue_trains_on_description_and_choices_without_cue(load_vlm, posts):
    vlm, params = load_vlm(prompt=CHOICES)
    correct = make_choice_response("p0", 0.9, 0.9).force_answer(1)
    correct = replace(correct, replies=("The main object is a pet.", *correct.replies[1:]), cut=())
    example = training_sets.Example(correct, True, wrong=correct.force_answer(0))
    objective = Objective(vlm, params.get_method_settings("s3"), posts)
    for view in ("clean", "corrected"):
        transcript = objective.render_transcript(example, view)
        target_spans = [span.partition("⟧")[0] for span in transcript.split("⟦")[1:]]
        assert target_spans == [" pet.<end_of_utterance>", " unpleasant.", " positive."]
        assert params.prompt.cue not in transcript
    assert "something pleasant." in transcript

    actual = objective.compute_log_probs(example, "clean")
    dialogue = objective.encode_dialogue(example, "clean")
    expected = reference.compute_log_probs(vlm, dialogue, posts[0].picture)
    assert dialogue.loss_mask.count(TokenRole.ANSWER) > len(actual.answer) == 2
    assert float(actual.total) == pytest.approx(float(expected.sum()), abs=1e-2)


def test_mean_loss_weights_choices_and_description_equally():
    description = torch.tensor([-1.0, -2.0, -6.0])
    choices = torch.tensor([-1.0, -5.0])
    assert compute_self_training_loss(description, choices, True, "mean") == 3
    assert compute_self_training_loss(description[:0], choices[:1], True, "mean") == 1


@pytest.mark.parametrize(
    "last_turn", [TONE_TURN, {"ask": "{caption}", "start": "", "max_tokens": 3}]
)
def test_fixed_turn_is_greedy_and_reused_from_history(load_vlm, posts, last_turn):
    vlm, params = load_vlm(prompt={"turns": [FIXED_TURN, last_turn]}, bootstrap={"temperature": 5})

    def run_bootstrap(iteration, sampling=params.bootstrap, history=()):
        return generate_responses(
            vlm, params.prompt, posts, 4, iteration, sampling, history=history
        )

    def get_fixed_replies(responses):
        return [(response.replies[0], 0 in response.cut) for response in responses]

    history = run_bootstrap(1)
    expected = get_fixed_replies(history)
    assert get_fixed_replies(run_bootstrap(1, sampling=None)) == expected
    reference.create_nonzero_adapter(vlm, params)
    assert get_fixed_replies(run_bootstrap(2)) != expected
    assert get_fixed_replies(run_bootstrap(2, history=history)) == expected
    assert {len(response.replies) for response in run_bootstrap(2, history=history)} == {2}


@pytest.mark.parametrize(("is_fixed", "directory_count"), [(True, 1), (False, 2)])
def test_seeds_share_response_cache_unless_reply_is_sampled(
    load_vlm, posts, tmp_path, is_fixed, directory_count
):
    vlm, params = load_vlm(prompt={"turns": [FIXED_TURN | {"fixed": is_fixed}, TONE_TURN]})
    cache_directory = tmp_path / "responses"
    for seed in (0, 1):
        generate_responses(
            vlm, params.prompt, posts, 4, 1, params.bootstrap, seed, cache_directory=cache_directory
        )
    assert len(list(cache_directory.iterdir())) == directory_count


def test_centering_balances_choices_in_first_iteration_only():
    biased_responses = [
        make_choice_response(str(index), 0.001 * (index + 1), 0.99 - 0.001 * (index % 4))
        for index in range(8)
    ]
    # The last two options are "unpleasant", with a positive and then a negative caption.
    unpleasant_log_probs = [
        [option.log_prob for option in response.options[2:]]
        for response in center_choice_log_probs(biased_responses)
    ]
    is_unpleasant = [sum(map(math.exp, log_probs)) > 0.5 for log_probs in unpleasant_log_probs]
    is_positive = [positive > negative for positive, negative in unpleasant_log_probs]
    assert is_unpleasant == [False] * 4 + [True] * 4
    assert is_positive == [True, True, False, False] * 2

    greedy_guards = build_config(guards={"sample": False}).guards
    later_responses = [replace(response, iteration=2) for response in biased_responses]
    assert sample_choices(later_responses, greedy_guards, 0, 1) == later_responses


def test_sampled_choices_follow_probabilities_and_determine_answer():
    responses = [make_choice_response(str(index), 0.6, 0.5, iteration=2) for index in range(2000)]
    guards = build_config().guards
    samples = sample_choices(responses, guards, seed=0, temperature=1)
    counts = Counter((response.replies[1:], response.answer) for response in samples)
    fractions = [counts[option.replies, option.answer] / 2000 for option in responses[0].options]
    assert fractions == pytest.approx([0.2, 0.2, 0.3, 0.3], abs=0.03)
    assert sum(fractions) == pytest.approx(1)

    samples = sample_choices(responses, guards, seed=0, temperature=0.01)
    assert {response.replies[1] for response in samples} == {"That is something unpleasant."}


def test_fit_label_adds_correct_response_for_misclassified_post():
    responses = [
        make_choice_response(str(index), 0.9, 0.75).force_answer(1) for index in range(1001)
    ]
    labels = {response.id: int(response.id == "0") for response in responses}
    resampled = resample_choices_for_label(responses, labels, seed=0)
    selected = training_sets.build_self_training_set(responses + resampled, labels, 1)
    pairs = training_sets.build_self_calibration_set(responses + resampled, labels, 1)
    assert selected.keys() == labels.keys()
    assert pairs.keys() == labels.keys() - {"0"}
    for correct, incorrect in pairs.values():
        assert correct.replies[1:] != incorrect.replies[1:]

    # "Unpleasant" with "negative" has probability 0.225, and all "No" options together 0.325.
    unpleasant_negative = responses[0].options[3].replies
    match_count = sum(response.replies[1:] == unpleasant_negative for response in resampled)
    assert match_count / 1000 == pytest.approx(0.225 / 0.325, abs=0.04)

    free_form_responses = [replace(response, options=()) for response in responses]
    assert resample_choices_for_label(free_form_responses, labels, seed=0) == []


def test_reason_rows_grade_only_choices_that_match_prompt(posts):
    true_choices = [("unpleasant", "positive"), ("pleasant", "positive"), ("big", "small"), ()]
    posts = [replace(posts[index], choices=choices) for index, choices in enumerate(true_choices)]
    responses = [make_choice_response(post.id, 0.9, 0.9).force_answer(1) for post in posts]
    reason_rows = build_reason_rows(posts, responses)
    columns = ["1. pleasant or unpleasant", "2. positive or negative", "every choice"]
    grades = reason_rows[columns].fillna(-1).to_numpy().tolist()
    assert grades == [[1, 1, 1], [0, 1, 0], [-1, -1, -1], [-1, -1, -1]]
    assert list(reason_rows["picture"]) == [0, 1, 2, 3]
    assert set(reason_rows["description"]) == {0}


@pytest.mark.parametrize(("yes_if", "answers"), [("all", [0, 0, 1, 0]), ("any", [1, 0, 1, 1])])
def test_yes_if_requires_all_or_any_choices(yes_if, answers):
    # The order is pleasant and then unpleasant, each with a positive and then a negative caption.
    prompt = build_config(prompt=CHOICES | {"yes_if": yes_if}).prompt
    assert list(prompt.enumerate_choices().values()) == answers


def test_reasons_table_has_auc_on_positive_posts_and_label_copy_baseline(posts):
    true_choices = ["unpleasant", "unpleasant", "pleasant", "pleasant", "pleasant"]
    labels = [1, 1, 1, 1, 0]
    probabilities = [0.9, 0.3, 0.4, 0.2, 0.99]
    posts = [
        replace(posts[index], label=label, split="test", choices=(choice, "positive"))
        for index, (label, choice) in enumerate(zip(labels, true_choices, strict=True))
    ]
    responses = [
        make_choice_response(post.id, probability, 0.9)
        for post, probability in zip(posts, probabilities, strict=True)
    ]
    predictions_path = Path("predictions.jsonl")
    write_predictions(predictions_path, build_prediction_table(posts, responses), "float32")
    reason_rows = build_reason_rows(posts, read_predicted_responses(predictions_path, "test"))
    assert list(reason_rows["probability 1"]) == pytest.approx(probabilities)

    table = build_reasons_table(reason_rows.assign(method="zero-shot", seed=0))
    assert table["AUC of 1"].to_dict() == {"label-copy": "50.0", "zero-shot": "75.0"}
    assert "AUC of 2" not in table  # Every caption is positive.
    baseline_scores = table.loc["label-copy", ["1. pleasant or unpleasant", "every choice"]]
    assert list(baseline_scores) == ["60.0", "60.0"]

    # Predictions from release 0.1.0 have no probabilities of choices.
    legacy_rows = reason_rows.drop(columns=reason_rows.filter(regex="truth|probability").columns)
    runs = [
        reason_rows.assign(method="s3", seed=0),
        reason_rows.assign(method="star", seed=0),
        legacy_rows.assign(method="zero-shot", seed=0),
        legacy_rows.assign(method="s3", seed=1),
    ]
    table = build_reasons_table(pd.concat(runs, ignore_index=True))
    assert table["AUC of 1"].to_dict() == {"s3": "", "star": "75.0", "zero-shot": ""}
