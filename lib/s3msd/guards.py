"""Additions to the paper's method, which keep a small model from collapsing to one answer.

A docstring starts with the key of `guards` that the function implements. `weight_answer` is part
of Eq. 3 in `losses.py`, and the guards for choices are in `generation/choices.py`. Sampling
(`sample`) is the paper's, and is here because `centre` applies just before it.
"""

import math
import random
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from itertools import pairwise

from scipy.optimize import brentq
from scipy.special import expit

from s3msd.config.settings import GuardConfig, PromptConfig, Settings
from s3msd.records import Post, Response, tokenize_words
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import derive_seed
from s3msd.utils.plugins import resolve_plugin

TOP_EXPLANATION_COUNT = 10
"""Count duplicates of only this many explanations, so that a large set is not penalized."""


def sample_answers(
    responses: list[Response], positive_rate: float, guards: GuardConfig, seed: int
) -> list[Response]:
    """`sample`, `centre`: sample the answers to the cue. With both off, they stay greedy."""
    log_odds = [response.log_odds for response in responses]
    bias = 0.0
    if guards.centre and guards.sample:
        bias = compute_logit_bias(log_odds, positive_rate)
    elif guards.centre:
        negative_count = min(max(round(len(log_odds) * (1 - positive_rate)), 1), len(log_odds))
        bias = -sorted(log_odds)[negative_count - 1]

    def sample_answer(response: Response) -> Response:
        answer_seed = derive_seed("answer", seed, response.iteration, response.id, response.sample)
        threshold = random.Random(answer_seed).random() if guards.sample else 0.5
        return replace(response, answer=int(expit(response.log_odds + bias) > threshold))

    return [sample_answer(response) for response in responses]


def compute_logit_bias(log_odds: list[float], positive_rate: float) -> float:
    """`centre`: solve for the bias on `log_odds` at which the mean P("yes") is `positive_rate`."""
    target = math.log(positive_rate / (1 - positive_rate))
    low = target - max(log_odds) - 1
    high = target - min(log_odds) + 1

    def compute_residual(bias: float) -> float:
        return float(expit([value + bias for value in log_odds]).mean()) - positive_rate

    return float(brentq(compute_residual, low, high))


def balance_classes(
    selected: dict[str, Response], labels: Mapping[str, int], seed: int
) -> dict[str, Response]:
    """`balance`: subsample `selected` to the class proportions of `labels`."""
    counts = Counter(labels.values())
    ids_by_label = {
        label: sorted(id_ for id_ in selected if selected[id_].answer == label)
        for label in sorted(counts)
    }
    fraction = min(len(ids) / counts[label] for label, ids in ids_by_label.items())
    rng = random.Random(seed)
    sampled_ids = set()
    for label, ids in ids_by_label.items():
        sampled_ids.update(rng.sample(ids, round(fraction * counts[label])))
    return {id_: response for id_, response in selected.items() if id_ in sampled_ids}


Filter = Callable[[Response, Post], bool]


def get_filters(settings: Settings) -> list[Filter]:
    def is_finished(response: Response, _: Post) -> bool:
        """Return whether no sampled reply was truncated. `fixed` turns are not sampled."""
        return all(settings.prompt.turns[turn].fixed for turn in response.cut)

    builtin: dict[str, Filter] = {"finished": is_finished}
    return [
        resolve_plugin(name, builtin, settings.code, "guards.filters")
        for name in settings.guards.filters
    ]


def apply_filters(
    correct: dict[str, Response], posts: Mapping[str, Post], filters: list[Filter]
) -> dict[str, Response]:
    """`filters`: return the responses that pass all `filters`."""
    return {
        id_: response
        for id_, response in correct.items()
        if all(predicate(response, posts[id_]) for predicate in filters)
    }


def check_label_collapse(
    selected: dict[str, Response], labels: Mapping[str, int], guards: GuardConfig
) -> None:
    """`min_class_share`: raise if so little of a class is selected that training would erase it."""
    correct = Counter(response.answer for response in selected.values())
    total = Counter(labels.values())
    if any(correct[label] < guards.min_class_share * total[label] for label in (0, 1)):
        disabled = [f"guards.{key}" for key in ("sample", "centre") if not getattr(guards, key)]
        hint = f"Enable {' and '.join(disabled)}" if disabled else "Raise bootstrap.samples"
        raise InputError(
            f'Label collapse: the model answered {correct[0]} of {total[0]} "no" posts and '
            f'{correct[1]} of {total[1]} "yes" posts correctly, so self-training would teach it '
            f"one answer. {hint}, or set guards.min_class_share to 0 to skip this check."
        )


def extract_free_text(response: Response, prompt: PromptConfig) -> str:
    """Return the sampled text, without the `fixed` turns and each turn's `start`."""
    pairs = zip(prompt.turns, response.replies, strict=False)
    texts = [reply.removeprefix(turn.start.strip()) for turn, reply in pairs if not turn.fixed]
    return " ".join(tokenize_words(" ".join(texts)))


def check_explanation_collapse(
    responses: list[Response], prompt: PromptConfig, guards: GuardConfig
) -> None:
    """`max_alike`: raise if most explanations are a single word, or repeat a common one."""
    texts = [extract_free_text(response, prompt) for response in responses]
    multiword = Counter(text for text in texts if " " in text)
    short_count = len(texts) - multiword.total()
    repeat_count = sum(count - 1 for _, count in multiword.most_common(TOP_EXPLANATION_COUNT))
    if short_count + repeat_count <= guards.max_alike * len(texts):
        return
    if short_count > repeat_count:
        hint = "Ask for a reason in prompt.turns, and give the reply a `start`"
    elif guards.sample:
        hint = "Use a bootstrap.temperature of 1 or more, and `sum` for train.over_tokens"
    else:
        hint = "Enable guards.sample"
    raise InputError(
        f"Explanation collapse: of {len(texts)} explanations, {short_count} have one word at most, "
        f"and {repeat_count} repeat a common one, so self-training would teach no reasoning. "
        f"{hint}, or set guards.max_alike to 1 to skip this check."
    )


def drop_caption_copies(
    history: Iterable[Response], posts: Iterable[Post], settings: Settings
) -> list[Response]:
    """`max_copied`: drop the responses whose sampled text overlaps their caption too much."""
    captions = {post.id: post.text for post in posts}

    def is_below_overlap_limit(response: Response) -> bool:
        text = extract_free_text(response, settings.prompt)
        return compute_bigram_overlap(text, captions[response.id]) <= settings.guards.max_copied

    return list(filter(is_below_overlap_limit, history))


def compute_bigram_overlap(explanation: str, caption: str) -> float:
    """Return the fraction of the explanation's bigrams that occur in `caption`."""
    bigrams = list(pairwise(tokenize_words(explanation)))
    caption_bigrams = set(pairwise(tokenize_words(caption)))
    return sum(bigram in caption_bigrams for bigram in bigrams) / max(len(bigrams), 1)
