"""The log-probabilities of a response's tokens, on either execution path."""

from dataclasses import dataclass
from itertools import groupby

import torch

from s3msd.model.chat_template import TokenizedDialogue, TokenRole
from s3msd.model.packing import compute_packed_logits
from s3msd.model.reference_path import compute_reference_path_logits
from s3msd.model.vlm import VLM


@dataclass(frozen=True)
class TokenLogProbs:
    """The float32 log-probabilities of one response's tokens."""

    explanation: torch.Tensor
    answer: torch.Tensor
    """One value for "Yes" or "No"; or one for each choice, summed over its tokens."""

    @property
    def total(self) -> torch.Tensor:
        """log π(y | x)."""
        return self.explanation.sum() + self.answer.sum()


def compute_log_probs(vlm: VLM, dialogues: list[TokenizedDialogue]) -> list[TokenLogProbs]:
    """Return what a separate forward pass over each dialogue would give."""
    targets = [
        dialogue.tokens[position]
        for dialogue in dialogues
        for position in dialogue.target_positions
    ]
    target_ids = torch.tensor(targets, device=vlm.device)
    compute_logits = compute_packed_logits if vlm.is_fast else compute_reference_path_logits
    logits, target_rows = compute_logits(vlm, dialogues)
    log_probs = logits.log_softmax(dim=1)[target_rows, target_ids]
    lengths = [len(dialogue.target_positions) for dialogue in dialogues]
    return list(map(_split_by_role, log_probs.split(lengths), dialogues))


def _split_by_role(log_probs: torch.Tensor, dialogue: TokenizedDialogue) -> TokenLogProbs:
    spans = groupby(dialogue.loss_mask)
    choice_lengths = [len(list(span)) for role, span in spans if role is TokenRole.ANSWER]
    explanation_length = dialogue.loss_mask.count(TokenRole.EXPLANATION)
    explanation, *choices = log_probs.split([explanation_length, *choice_lengths])
    return TokenLogProbs(explanation, torch.stack([choice.sum() for choice in choices]))
