"""Sequence packing for the fast path: one forward pass, with each shared prefix computed once."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from s3msd.model.chat_template import TokenizedDialogue
from s3msd.model.decoder import build_position_ids, compute_logits, embed_tokens, run_decoder
from s3msd.model.image_features import IMAGE_PLACEHOLDER, ImageFeatures
from s3msd.model.vlm import VLM

ROW_TOKENS = 192
"""Longer rows waste less on padding and more on attention between unrelated dialogues."""


def compute_packed_logits(vlm: VLM, dialogues: list[TokenizedDialogue]) -> tuple[Tensor, Tensor]:
    """Return the logits that predict the target tokens, and each target's row in them.

    The vocabulary is large, so a position that several dialogues share gets one row.
    """
    rows = _pack_dialogues(dialogues)
    width = max(len(row.tokens) for row in rows)
    flat_paths = {
        index: [row_index * width + position for position in path]
        for row_index, row in enumerate(rows)
        for index, path in row.paths.items()
    }
    positions = [
        flat_paths[index][position - 1]
        for index, dialogue in enumerate(dialogues)
        for position in dialogue.target_positions
    ]
    unique_positions, target_rows = torch.tensor(positions).unique(return_inverse=True)
    unique_positions = unique_positions.to(vlm.device)
    target_rows = target_rows.to(vlm.device)
    hidden_states = run_decoder(
        vlm,
        pad_sequence([embed_tokens(vlm, row.tokens, row.images) for row in rows], batch_first=True),
        pad_sequence([row.build_position_ids(dialogues) for row in rows], batch_first=True),
        torch.stack([row.build_attention_mask(width) for row in rows])[:, None],
    )
    hidden_states = hidden_states.flatten(0, 1).index_select(0, unique_positions)
    return compute_logits(vlm, hidden_states), target_rows


@dataclass
class PackedRow:
    """A flattened prefix tree of dialogues. A token attends only to its ancestors."""

    tokens: list[int] = field(default_factory=list)
    images: list[ImageFeatures] = field(default_factory=list)
    paths: dict[int, list[int]] = field(default_factory=dict)
    """The positions of each dialogue's tokens in the row, by the dialogue's index."""
    children: dict[tuple[int, int | str], int] = field(default_factory=dict)

    def add_dialogue(self, index: int, dialogue: TokenizedDialogue) -> None:
        path = [-1]
        previous_length = len(self.tokens)
        image_features = dialogue.image_features
        for token in dialogue.tokens[:-1]:  # The last token predicts nothing.
            key = (path[-1], image_features.digest if token == IMAGE_PLACEHOLDER else token)
            if key not in self.children:
                self.children[key] = len(self.tokens)
                self.tokens.append(token)
            path.append(self.children[key])
        self.paths[index] = path[1:]
        if IMAGE_PLACEHOLDER in self.tokens[previous_length:]:
            self.images.append(image_features)

    def build_position_ids(self, dialogues: list[TokenizedDialogue]) -> Tensor:
        positions = torch.zeros(len(self.tokens), 3, dtype=torch.long)
        for index, path in self.paths.items():
            dialogue = dialogues[index]
            positions[path] = build_position_ids(dialogue.tokens[:-1], dialogue.image_features)
        return positions

    def build_attention_mask(self, width: int) -> Tensor:
        mask = torch.eye(width, dtype=torch.bool)
        for path in map(torch.tensor, self.paths.values()):
            mask[path[:, None], path] = True
        return mask.tril()


def _pack_dialogues(dialogues: list[TokenizedDialogue]) -> list[PackedRow]:
    """Pack dialogues into rows of similar length. Those with the same image share a row."""
    trees: dict[str, PackedRow] = {}
    for index, dialogue in enumerate(dialogues):
        trees.setdefault(dialogue.image_features.digest, PackedRow()).add_dialogue(index, dialogue)
    longest_first = sorted(trees.values(), key=lambda tree: -len(tree.tokens))
    token_count = _count_tokens(longest_first)

    def pack_bins(bin_count: int) -> list[list[PackedRow]]:
        bins: list[list[PackedRow]] = [[] for _ in range(bin_count)]
        for tree in longest_first:
            min(bins, key=_count_tokens).append(tree)
        return bins

    min_bins = min(math.ceil(token_count / (3 * ROW_TOKENS)), len(trees))
    max_bins = min(math.ceil(token_count / ROW_TOKENS), len(trees))
    bins = min(map(pack_bins, range(max_bins, min_bins - 1, -1)), key=_estimate_cost)
    rows = [PackedRow() for _ in bins]
    for row, bin_trees in zip(rows, bins, strict=True):
        for index in (index for tree in bin_trees for index in tree.paths):
            row.add_dialogue(index, dialogues[index])
    return rows


def _count_tokens(trees: list[PackedRow]) -> int:
    return sum(len(tree.tokens) for tree in trees)


def _estimate_cost(bins: list[list[PackedRow]]) -> float:
    """Count padded tokens, each costing 10% more for every `ROW_TOKENS` of its row's width."""
    width = max(map(_count_tokens, bins))
    return len(bins) * width * (1 + 0.1 * width / ROW_TOKENS)
