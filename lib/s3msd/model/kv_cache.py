"""The fast path's decoding: a batch of dialogues that keeps its KV cache from turn to turn."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers.cache_utils import Cache, DynamicLayer

from s3msd.model.decoder import build_position_ids, compute_logits, embed_tokens, run_decoder
from s3msd.model.image_features import ImageFeatures
from s3msd.model.vlm import VLM

CACHE_GROWTH_TOKENS = 16
DecodeStep = Callable[[list[int], Tensor], tuple[list[list[int]], list[int]]]
"""Maps the active rows and their logits to every row's new tokens, and the rows still active."""


class DecodeState:
    """Active rows are moved to the cache's first slots, so that finished rows cost nothing."""

    def __init__(self, vlm: VLM, images: list[ImageFeatures], prompts: list[list[int]]) -> None:
        self.vlm = vlm
        self.cache = Cache(layer_class_to_replicate=PreallocatedCacheLayer)
        self.slot_rows = list(range(len(prompts)))
        """The row in each cache slot."""

        # Identical prompts, such as those of one post's samples, are prefilled once and copied.
        keys = [(image.digest, *tokens) for image, tokens in zip(images, prompts, strict=True)]
        unique_rows = [row for row, key in enumerate(keys) if keys.index(key) == row]
        embeddings = [embed_tokens(vlm, prompts[row], [images[row]]) for row in unique_rows]
        positions = [build_position_ids(prompts[row], images[row]) for row in unique_rows]
        self.mask = torch.zeros(len(unique_rows), 0, dtype=torch.bool)
        hidden_states = self._run_active_slots(embeddings, positions)

        source_slots = [unique_rows.index(keys.index(key)) for key in keys]
        for layer in self.cache.layers:
            layer.copy_slots(source_slots)
        self.mask = self.mask[source_slots]
        self.hidden_states = hidden_states[source_slots]
        """Each row's last hidden state."""
        self.next_positions = [int(positions[slot].max()) + 1 for slot in source_slots]

    def append_tokens(self, chunks: list[list[int]]) -> None:
        """Append one chunk of tokens to each row. A chunk may be empty."""
        rows = self._compact_slots({row for row, chunk in enumerate(chunks) if chunk})
        positions = []
        for row in rows:
            start = self.next_positions[row]
            self.next_positions[row] += len(chunks[row])
            positions.append(torch.arange(start, self.next_positions[row])[:, None].expand(-1, 3))
        embeddings = embed_tokens(self.vlm, [token for row in rows for token in chunks[row]], [])
        lengths = [len(chunks[row]) for row in rows]
        self.hidden_states[rows] = self._run_active_slots(
            list(embeddings.split(lengths)), positions
        )

    def generate_tokens(self, step: DecodeStep, max_tokens: int) -> None:
        rows = list(range(len(self.slot_rows)))
        for _ in range(max_tokens):
            chunks, rows = step(rows, compute_logits(self.vlm, self.hidden_states[rows]))
            if any(chunks):
                self.append_tokens(chunks)
            if not rows:
                return

    def compute_token_logits(self, tokens: list[int]) -> Tensor:
        """Return each row's logits for `tokens` in float32: in bfloat16, log-odds are coarse."""
        weights: Tensor = self.vlm.model.get_output_embeddings().weight[tokens]
        return self.hidden_states.float() @ weights.float().T

    def _compact_slots(self, rows: set[int]) -> list[int]:
        """Move `rows` to cache slots `[0, len(rows))`, and return them in slot order."""
        slot_rows = self.slot_rows
        evicted = [slot for slot in range(len(rows)) if slot_rows[slot] not in rows]
        promoted = [slot for slot in range(len(rows), len(slot_rows)) if slot_rows[slot] in rows]
        for first, second in zip(evicted, promoted, strict=True):
            slot_rows[first], slot_rows[second] = slot_rows[second], slot_rows[first]
        if evicted:
            self.mask[evicted + promoted] = self.mask[promoted + evicted]
            for layer in self.cache.layers:
                layer.kv_buffer[:, evicted + promoted] = layer.kv_buffer[:, promoted + evicted]
        return slot_rows[: len(rows)]

    def _run_active_slots(self, embeddings: list[Tensor], positions: list[Tensor]) -> Tensor:
        """Run the decoder on the first `len(embeddings)` slots. The other slots get padding."""
        active_count = len(embeddings)
        new_mask = _pad_left([torch.ones(len(row), dtype=torch.bool) for row in embeddings])
        new_mask = pad(new_mask, (0, 0, 0, len(self.mask) - active_count))
        self.mask = torch.cat([self.mask, new_mask], dim=1)
        mask = self.mask[:active_count]
        hidden_states = run_decoder(
            self.vlm, _pad_left(embeddings), _pad_left(positions), mask, self.cache
        )
        return hidden_states[:, -1]


class PreallocatedCacheLayer(DynamicLayer):
    """A cache layer that is updated in place. `DynamicLayer` copies its tensors at every token."""

    is_initialized: bool
    kv_buffer: Tensor
    """Shape: (2, slots, heads, tokens, head_dim), with the keys first."""

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        slot_count, head_count, token_count, head_dim = keys.shape
        start = self.get_seq_length()
        end = start + token_count
        if not self.is_initialized:
            self.kv_buffer = keys.new_zeros(2, slot_count, head_count, end, head_dim)
            self.is_initialized = True
        if end > self.kv_buffer.shape[3]:
            growth = end + CACHE_GROWTH_TOKENS - self.kv_buffer.shape[3]
            self._set_buffer(pad(self.kv_buffer, (0, 0, 0, growth)), start)
        self.kv_buffer[0, :slot_count, :, start:end] = keys
        self.kv_buffer[1, :slot_count, :, start:end] = values
        self._set_buffer(self.kv_buffer, end)
        return self.keys[:slot_count], self.values[:slot_count]

    def copy_slots(self, source_slots: list[int]) -> None:
        self._set_buffer(self.kv_buffer[:, source_slots], self.get_seq_length())

    def _set_buffer(self, kv_buffer: Tensor, token_count: int) -> None:
        self.kv_buffer = kv_buffer
        self.keys, self.values = kv_buffer[:, :, :, :token_count]


def _pad_left(rows: list[Tensor]) -> Tensor:
    return pad_sequence(rows, batch_first=True, padding_side="left")
