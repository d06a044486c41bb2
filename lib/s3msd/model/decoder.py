"""The fast path's forward pass: token ids and cached features to the language model's logits."""

from typing import Any

import torch
from torch import Tensor

from s3msd.model.image_features import IMAGE_PLACEHOLDER, ImageFeatures
from s3msd.model.vlm import VLM


def embed_tokens(vlm: VLM, tokens: list[int], image_features: list[ImageFeatures]) -> Tensor:
    """Embed `tokens`, filling each `IMAGE_PLACEHOLDER` from `image_features` in order.

    DeepStack features make an image's rows wider than the hidden size. Text is zero-padded to that.
    """
    token_ids = torch.tensor(tokens, dtype=torch.long, device=vlm.device)
    embeddings: Tensor = vlm.model.get_input_embeddings()(token_ids.clamp(min=0))
    if images := [image for features in image_features for image in features.images]:
        rows = torch.cat([image.embeddings for image in images]).to(embeddings)
        if vlm.projector is not None:
            rows = vlm.projector(rows)
        embeddings = torch.nn.functional.pad(embeddings, (0, rows.shape[1] - embeddings.shape[1]))
        embeddings = embeddings.index_put((token_ids == IMAGE_PLACEHOLDER,), rows.to(embeddings))
    return embeddings


def build_position_ids(tokens: list[int], image_features: ImageFeatures) -> Tensor:
    """Return each token's time, row and column. The three differ only in M-RoPE's images."""
    positions = torch.arange(len(tokens))[:, None].repeat(1, 3)
    end = 0
    for image in image_features.images if image_features.columns else []:
        start = tokens.index(IMAGE_PLACEHOLDER, end)
        indices = torch.arange(len(image.embeddings))
        end = start + len(indices)
        grid = torch.stack([0 * indices, indices // image.columns, indices % image.columns], dim=1)
        positions[start:end] = positions[start] + grid
        positions[end:] -= len(indices) - int(grid.max()) - 1
    return positions


def run_decoder(
    vlm: VLM, embeddings: Tensor, positions: Tensor, mask: Tensor, cache: Any = None
) -> Tensor:
    """Return the language model's last hidden states for a batch."""
    positions = positions.permute(2, 0, 1).to(vlm.device)
    if mask.dim() == 4:  # transformers passes it through, so it must be additive.
        mask = (~mask).to(vlm.dtype) * torch.finfo(vlm.dtype).min
    hidden_size = vlm.model.get_input_embeddings().embedding_dim
    embeddings, *deepstack_levels = embeddings.split(hidden_size, dim=-1)
    options: dict[str, Any] = {}
    if deepstack_levels:  # Qwen3-VL adds one level to the output of each of its first layers.
        options["deepstack_visual_embeds"] = [level.flatten(0, 1) for level in deepstack_levels]
        options["visual_pos_masks"] = embeddings.new_ones(embeddings.shape[:2], dtype=torch.bool)
    hidden_states: Tensor = vlm.decoder(
        inputs_embeds=embeddings,
        position_ids=positions if vlm.backbone.has_grid_positions else positions[0],
        attention_mask=mask.to(vlm.device),
        cache=cache,
        use_cache=cache is not None,
        **options,
    ).last_hidden_state
    return hidden_states


def compute_logits(vlm: VLM, hidden_states: Tensor) -> Tensor:
    logits: Tensor = vlm.model.get_output_embeddings()(hidden_states.to(vlm.dtype))
    return logits.float()
