"""The paper's three losses, each with the posts it applies to and the views it reads.

A view is a response to score, with its conditioning inputs. The baselines' losses come last.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from s3msd.config.settings import Settings
from s3msd.records import Response
from s3msd.training_sets import Example, PerturbedImage
from s3msd.utils.errors import InputError
from s3msd.utils.plugins import resolve_plugin

if TYPE_CHECKING:
    from s3msd.model.log_probs import TokenLogProbs


class Conditional(NamedTuple):
    """p(`response` | x^v, x^t, `after`). `picture` overrides x^v, and `caption` overrides x^t."""

    response: Response
    after: Response | None = None
    picture: PerturbedImage | None = None
    caption: str | None = None


View = Callable[[Example], Conditional]
VIEWS: dict[str, View] = {
    # p(y⁺ | x^v, x^t)
    "clean": lambda example: Conditional(example.right),
    # p(y⁺ | x^v, x^t, y⁻): the incorrect response and `prompt.correction` come first.
    "corrected": lambda example: Conditional(example.right, after=example.wrong),
    # p(y⁺ | x^{v,-}, x^t)
    "noised": lambda example: Conditional(example.right, picture=example.noised),
    # p(y⁻ | x^v, x^t)
    "wrong": lambda example: Conditional(example.wrong or example.right),
}


@dataclass(frozen=True)
class LossInputs:
    """The inputs of a loss, for one post."""

    policy: Mapping[str, "TokenLogProbs"]
    """Each view's log-probabilities under π_θ, the model being trained."""
    reference: Mapping[str, Tensor]
    """Their sums under π_ref, the model at the start of the iteration."""
    beta: float
    weight_answer: bool
    over_tokens: str = "mean"
    options: Mapping[str, Any] = field(default_factory=dict)
    """The method's `options`, for custom losses."""

    @classmethod
    def from_settings(
        cls,
        settings: Settings,
        policy: Mapping[str, "TokenLogProbs"],
        reference: Mapping[str, Tensor],
    ) -> Self:
        return cls(
            policy,
            reference,
            settings.train.beta,
            settings.guards.weight_answer,
            settings.train.over_tokens,
            settings.options,
        )


LossFunction = Callable[[LossInputs], Tensor]


class LossTerm(NamedTuple):
    applies: Callable[[Example], bool]
    views: tuple[str, ...]
    loss: LossFunction
    needs_reference: bool = False


def term(
    applies: Callable[[Example], object], *views: str, needs_reference: bool = False
) -> Callable[[LossFunction], LossTerm]:
    """Declare a function as a loss, over `views`, on the examples for which `applies` is true."""
    return lambda loss: LossTerm(
        lambda example: bool(applies(example)), views, loss, needs_reference
    )


def compute_self_training_loss(
    explanation: Tensor, answer: Tensor, weight_answer: bool = False, over_tokens: str = "sum"
) -> Tensor:
    """Eq. 3: compute one post's loss from the token log-probabilities of its correct response.

    The defaults are the paper's, and there are two departures. `over_tokens="mean"` keeps a long
    response from outweighing a short one. With `weight_answer`, the answer, or each choice, has
    the same weight as the entire explanation.
    """
    log_probs = torch.cat([explanation, answer])
    mean = log_probs.mean()
    if weight_answer and len(explanation):
        mean = (explanation.mean() + answer.sum()) / (1 + len(answer))
    return -mean * len(log_probs) if over_tokens == "sum" else -mean


@term(lambda example: example.kept, "clean")
def self_training(scores: LossInputs) -> Tensor:
    """Eq. 3, on the self-training set."""
    log_probs = scores.policy["clean"]
    return compute_self_training_loss(
        log_probs.explanation, log_probs.answer, scores.weight_answer, scores.over_tokens
    )


@term(lambda example: example.wrong, "corrected")
def calibration(scores: LossInputs) -> Tensor:
    """Eq. 5, on the self-calibration set: Eq. 3, conditioned on an incorrect response."""
    log_probs = scores.policy["corrected"]
    return compute_self_training_loss(
        log_probs.explanation, log_probs.answer, scores.weight_answer, scores.over_tokens
    )


def focusing_loss(
    policy_clean: Tensor,
    policy_noisy: Tensor,
    reference_clean: Tensor,
    reference_noisy: Tensor,
    beta: float,
) -> Tensor:
    """Eq. 6 and 7: compute the mean DPO loss between the original and the perturbed image.

    Each tensor holds, per post, the log-probability of the correct response, summed over tokens.
    """
    clean = policy_clean.float() - reference_clean.float()
    noisy = policy_noisy.float() - reference_noisy.float()
    return -logsigmoid(beta * (clean - noisy)).mean()


@term(lambda example: example.noised, "clean", "noised", needs_reference=True)
def focusing(scores: LossInputs) -> Tensor:
    """Eq. 7 for one post. `train.dpo_over` selects the posts that it is averaged over."""
    return _compute_dpo_loss("noised", scores)


@term(lambda example: example.wrong, "clean", needs_reference=True)
def anchor(scores: LossInputs) -> Tensor:
    """mDPO's anchor: penalize a drop in the correct response's likelihood on the clean view."""
    log_ratio = scores.policy["clean"].total - scores.reference["clean"]
    return -logsigmoid(scores.beta * log_ratio)


@term(lambda example: example.wrong, "clean", "wrong", needs_reference=True)
def text_dpo(scores: LossInputs) -> Tensor:
    """Standard DPO, with the incorrect response as rejected: Figure 6, and V-STaR's verifier."""
    return _compute_dpo_loss("wrong", scores)


@term(lambda example: example.labelled, "clean")
def labels(scores: LossInputs) -> Tensor:
    """Cross-entropy of the label alone."""
    return -scores.policy["clean"].answer.mean()


@term(lambda example: example.kept and example.right.replies, "clean")
def explanation(scores: LossInputs) -> Tensor:
    """Cross-entropy of the explanation alone."""
    log_probs = scores.policy["clean"].explanation  # Empty if the prompt has only choices.
    return -log_probs.mean() if len(log_probs) else log_probs.sum()


def _compute_dpo_loss(rejected_view: str, scores: LossInputs) -> Tensor:
    return focusing_loss(
        scores.policy["clean"].total,
        scores.policy[rejected_view].total,
        scores.reference["clean"],
        scores.reference[rejected_view],
        scores.beta,
    )


TERMS = {
    "self_training": self_training,
    "calibration": calibration,
    "focusing": focusing,
    "anchor": anchor,
    "text_dpo": text_dpo,
    "labels": labels,
    "explanation": explanation,
}
"""The built-in losses, by their key in a method's `losses`."""


def get_active_terms(settings: Settings) -> dict[str, LossTerm]:
    """Return the losses with a nonzero weight."""
    terms = {
        name: resolve_plugin(name, TERMS, settings.code, f"losses.{name}")
        for name in settings.losses
    }
    return {name: terms[name] for name, weight in settings.losses.items() if weight}


def get_active_views(settings: Settings) -> dict[str, View]:
    """Return the views that the active losses read."""
    return {
        view: resolve_plugin(view, VIEWS, settings.code, f"losses.{name}, its view")
        for name, loss_term in get_active_terms(settings).items()
        for view in loss_term.views
    }


def has_perturbed_view(settings: Settings) -> bool:
    return "noised" in get_active_views(settings)


def validate_loss_coverage(settings: Settings, examples: list[Example]) -> None:
    """Reject a loss that applies to no example: the run would silently duplicate another."""
    for name, loss_term in get_active_terms(settings).items():
        if not any(map(loss_term.applies, examples)):
            raise InputError(
                f"losses.{name}: it applies to no post of this run, so it has no effect. "
                "Remove it, or see its requirements in docs/parameters.md."
            )
