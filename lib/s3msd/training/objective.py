"""The total loss of a batch of posts."""

from collections.abc import Iterable

import torch

from s3msd.config.settings import Settings
from s3msd.losses import LossInputs, LossTerm, get_active_terms, get_active_views
from s3msd.model.chat_template import ChatEncoder, TokenizedDialogue
from s3msd.model.image_features import FeatureLoader, ImageFeatures, get_post_features
from s3msd.model.log_probs import TokenLogProbs, compute_log_probs
from s3msd.model.vlm import VLM
from s3msd.records import Post
from s3msd.training_sets import Example

ReferenceLogProbs = dict[str, float]
"""π_ref's summed log-probability of each view of a post."""
Metrics = dict[str, torch.Tensor]


class Objective:
    """Score each view that a post's terms read once, and sum the weighted terms."""

    def __init__(self, vlm: VLM, settings: Settings, posts: Iterable[Post]) -> None:
        self.vlm = vlm
        self.settings = settings
        self.posts = {post.id: post for post in posts}
        self.chat_encoder = ChatEncoder(
            vlm, settings.prompt.select_explanation_mode(settings.explains)
        )
        self.terms = get_active_terms(settings)
        self.views = get_active_views(settings)
        self.weights = dict(settings.losses)
        self.reference_log_probs: dict[str, ReferenceLogProbs] = {}

    def __call__(self, examples: list[Example]) -> tuple[torch.Tensor, list[Metrics]]:
        """Return each example's weighted sum of terms, and its metrics."""
        # Copy these to the device first. After the forward pass, the copy would synchronize.
        references = [self._load_reference(example) for example in examples]
        policies = self._score_views(examples)
        totals = []
        metrics = []
        for example, policy, reference in zip(examples, policies, references, strict=True):
            scores = LossInputs.from_settings(self.settings, policy, reference)
            terms = self.get_applicable_terms(example)
            values = {name: term.loss(scores) for name, term in terms.items()}
            weighted = [self.weights[name] * value for name, value in values.items()]
            totals.append(torch.stack(weighted).sum())
            if "clean" in policy and "noised" in policy:
                values |= _compute_margins(policy["clean"], policy["noised"])
            metrics.append({name: value.detach() for name, value in values.items()})
        return torch.stack(totals), metrics

    def get_applicable_terms(self, example: Example) -> dict[str, LossTerm]:
        return {name: term for name, term in self.terms.items() if term.applies(example)}

    def get_required_views(self, example: Example, for_reference: bool = False) -> list[str]:
        """Return the views that `example` needs: with `for_reference`, those that π_ref scores."""
        views = {
            view
            for term in self.get_applicable_terms(example).values()
            if term.needs_reference or not for_reference
            for view in term.views
        }
        return sorted(views)

    @torch.no_grad()
    def compute_reference_log_probs(self, examples: list[Example]) -> dict[str, ReferenceLogProbs]:
        """Return π_ref's log-probabilities by post id. Call this before the first update."""
        scores = self._score_views(examples, for_reference=True)
        return {
            example.right.id: {view: float(log_probs.total) for view, log_probs in views.items()}
            for example, views in zip(examples, scores, strict=True)
        }

    def select_examples(self, examples: list[Example]) -> list[Example]:
        """Return the examples to which a loss applies, and set the weights for training on them.

        A step's loss is a mean over all its posts. With `train.dpo_over: set`, the DPO weights are
        rescaled so that Eq. 6 and 7 are means over their own sets.
        """
        selected = [example for example in examples if self.get_applicable_terms(example)]
        for name, term in self.terms.items():
            set_size = sum(map(term.applies, selected))
            if self.settings.train.dpo_over == "set" and term.needs_reference and set_size:
                self.weights[name] = self.settings.losses[name] * len(selected) / set_size
        return selected

    def encode_dialogue(self, example: Example, view: str) -> TokenizedDialogue:
        return self._encode_view(example, view, self.vlm.features)

    def render_transcript(self, example: Example, view: str) -> str:
        """Render a view as text. The image is one placeholder token, so no weights are loaded."""
        dialogue = self._encode_view(
            example, view, lambda *_: ImageFeatures("", torch.empty(1, 0), 0)
        )
        text = self.chat_encoder.render_transcript(dialogue)
        is_perturbed = self.views[view](example).picture
        return text.replace("[image]", "[perturbed image]", 1) if is_perturbed else text

    @torch.no_grad()
    def compute_log_probs(self, example: Example, view: str) -> TokenLogProbs:
        """Return one view's log-probabilities on the CPU, for inspection."""
        [log_probs] = compute_log_probs(self.vlm, [self.encode_dialogue(example, view)])
        return TokenLogProbs(log_probs.explanation.cpu(), log_probs.answer.cpu())

    def _load_reference(self, example: Example) -> dict[str, torch.Tensor]:
        totals = self.reference_log_probs.get(example.right.id, {})
        return {view: torch.tensor(total, device=self.vlm.device) for view, total in totals.items()}

    def _score_views(
        self, examples: list[Example], for_reference: bool = False
    ) -> list[dict[str, TokenLogProbs]]:
        pairs = [(example, self.get_required_views(example, for_reference)) for example in examples]
        dialogues = [
            self.encode_dialogue(example, view) for example, views in pairs for view in views
        ]
        log_probs = iter(compute_log_probs(self.vlm, dialogues))
        return [{view: next(log_probs) for view in views} for _, views in pairs]

    def _encode_view(
        self, example: Example, view: str, get_features: FeatureLoader
    ) -> TokenizedDialogue:
        inputs = self.views[view](example)
        post = self.posts[inputs.response.id]
        if inputs.picture:
            features = get_features(inputs.picture.picture, inputs.picture.digest)
        else:
            features = get_post_features(post, get_features)
        caption = post.text if inputs.caption is None else inputs.caption
        return self.chat_encoder.encode_dialogue(features, caption, inputs.response, inputs.after)


def _compute_margins(clean: TokenLogProbs, noised: TokenLogProbs) -> Metrics:
    """Split the margin by explanation and answer. `clean_log_prob` shows if both views drop."""
    return {
        "clean_log_prob": clean.total,
        "margin": clean.total - noised.total,
        "explanation_margin": clean.explanation.sum() - noised.explanation.sum(),
        "answer_margin": clean.answer.sum() - noised.answer.sum(),
    }
