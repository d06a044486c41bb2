"""Constrained choices, our variant for small models: the answer is computed from the choices."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import torch
from scipy.special import log_softmax, logsumexp, softmax

from s3msd.config.settings import GuardConfig
from s3msd.model.chat_template import ChatEncoder
from s3msd.model.image_features import ImageFeatures
from s3msd.model.log_probs import compute_log_probs
from s3msd.model.vlm import VLM
from s3msd.records import ChoiceCombination, Response, compute_log_odds
from s3msd.utils.hashing import derive_seed


@torch.inference_mode()
def score_choices(
    vlm: VLM,
    chat_encoder: ChatEncoder,
    inputs: list[tuple[ImageFeatures, str]],
    responses: list[Response],
) -> list[Response]:
    """Complete each response with the most probable choices for the more probable answer."""
    prompt = chat_encoder.prompt
    answers = prompt.enumerate_choices()
    completed = []
    dialogues = []
    for (image_features, caption), response in zip(inputs, responses, strict=True):
        generated = response.replies[: len(prompt.generated_turns)]
        variants = [replace(response, replies=generated + choices) for choices in answers]
        for variant in variants:
            dialogues.append(chat_encoder.encode_dialogue(image_features, caption, variant))
        completed.append(variants[0])

    # One axis for the post, one for each turn's choice, and a last one for the scored turn.
    choice_counts = [len(turn.choices) for turn in prompt.choice_turns]
    scores = torch.stack([log_probs.answer for log_probs in compute_log_probs(vlm, dialogues)])
    scores = scores.view(len(responses), *choice_counts, -1)
    by_turn = [scores[..., turn].log_softmax(dim=1 + turn) for turn in range(len(choice_counts))]
    joint_log_probs = torch.stack(by_turn).sum(dim=0).flatten(1).tolist()

    scored = []
    for response, log_probs in zip(completed, joint_log_probs, strict=True):
        options = tuple(map(ChoiceCombination, answers, answers.values(), log_probs))
        log_odds = compute_log_odds(options)
        response = replace(response, options=options, log_odds=log_odds)
        scored.append(response.force_answer(int(log_odds > 0)))
    return scored


def sample_choices(
    responses: list[Response], guards: GuardConfig, seed: int, temperature: float
) -> list[Response]:
    """Apply `guards.centre` and `guards.sample` to the choices."""
    if guards.centre and responses[0].iteration == 1:
        responses = center_choice_log_probs(responses)
    if guards.sample:
        return [
            _sample_combination(response, response.options, seed, temperature)
            for response in responses
        ]
    return [
        response.force_answer(int(compute_log_odds(response.options) > 0)) for response in responses
    ]


def center_choice_log_probs(responses: list[Response]) -> list[Response]:
    """`guards.centre`: subtract each choice's median log-probability, so that every choice occurs.

    It is for the untrained model only, since the true choices need not be equally frequent.
    """
    replies_by_turn = zip(*(option.replies for option in responses[0].options), strict=True)
    choice_counts = [len(set(replies)) for replies in replies_by_turn]
    log_probs = [[option.log_prob for option in response.options] for response in responses]
    joint = np.reshape(log_probs, (-1, *choice_counts))
    centered = np.zeros_like(joint)
    for axis in range(1, joint.ndim):  # Each turn, conditional on the earlier choices.
        marginal = logsumexp(joint, axis=tuple(range(axis + 1, joint.ndim)), keepdims=True)
        conditional = log_softmax(marginal, axis)
        median = np.median(conditional, tuple(range(axis)), keepdims=True)
        centered += log_softmax(conditional - median, axis)

    result = []
    for response, row in zip(responses, centered.reshape(len(responses), -1).tolist(), strict=True):
        pairs = zip(response.options, row, strict=True)
        options = tuple(option._replace(log_prob=log_prob) for option, log_prob in pairs)
        result.append(replace(response, options=options))
    return result


def resample_choices_for_label(
    responses: list[Response], labels: Mapping[str, int], seed: int, temperature: float = 1
) -> list[Response]:
    """`guards.fit_label`: for each post with no correct response, sample among correct choices."""
    correct_ids = {response.id for response in responses if response.answer == labels[response.id]}
    last_responses = {response.id: response for response in responses if response.options}
    resampled = []
    for post_id, response in last_responses.items():
        if post_id not in correct_ids:
            options = [option for option in response.options if option.answer == labels[post_id]]
            response = replace(response, sample=response.sample + 1)
            resampled.append(_sample_combination(response, options, seed, temperature))
    return resampled


def _sample_combination(
    response: Response, options: Sequence[ChoiceCombination], seed: int, temperature: float
) -> Response:
    sample_key = response.iteration, response.id, response.sample
    rng = random.Random(derive_seed("choices", seed, *sample_key))
    weights = softmax([option.log_prob / temperature for option in options])
    [option] = rng.choices(options, weights)
    return response.apply_combination(option)
