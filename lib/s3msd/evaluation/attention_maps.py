"""Figure 7: the language model's attention on the image tokens during a response."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from s3msd.config.settings import PromptConfig
from s3msd.model.chat_template import ChatEncoder
from s3msd.model.decoder import build_position_ids, embed_tokens, run_decoder
from s3msd.model.image_features import IMAGE_PLACEHOLDER
from s3msd.model.vlm import VLM
from s3msd.records import Post, Response
from s3msd.utils.errors import InputError
from s3msd.utils.images import Box

AttentionMaps = NDArray[np.float32]
"""Layers × rows × columns. Each value is a fraction of the attention on image and text."""


@torch.inference_mode()
def compute_attention_maps(
    vlm: VLM, prompt: PromptConfig, post: Post, response: Response
) -> AttentionMaps:
    """Return the attention on each image token, averaged over heads and response tokens."""
    if not vlm.has_attention_maps:
        raise InputError("Attention maps need the fast path, and image tokens that form a grid.")
    features = vlm.features(post.picture, post.digest)
    dialogue = ChatEncoder(vlm, prompt).encode_dialogue(features, post.text, response)
    tokens = dialogue.tokens
    image_start = tokens.index(IMAGE_PLACEHOLDER)
    queries = [position - 1 for position in dialogue.target_positions]
    layer_maps = []

    def record_attention(_: object, __: object, output: tuple[torch.Tensor, torch.Tensor]) -> None:
        weights = output[1][0, :, queries, image_start : image_start + len(features.embeddings)]
        layer_maps.append(weights.float().mean(dim=(0, 1)).cpu())

    config = vlm.decoder.config
    kernel = config._attn_implementation
    config._attn_implementation = "matmul"
    hooks = [
        layer.self_attn.register_forward_hook(record_attention) for layer in vlm.decoder.layers
    ]
    try:
        causal_mask = torch.ones(1, 1, len(tokens), len(tokens), dtype=torch.bool).tril()
        embeddings = embed_tokens(vlm, tokens, [features])[None]
        run_decoder(vlm, embeddings, build_position_ids(tokens, features)[None], causal_mask)
    finally:
        config._attn_implementation = kernel
        for hook in hooks:
            hook.remove()
    column_count = features.columns or math.isqrt(len(features.embeddings))
    return np.asarray(torch.stack(layer_maps).unflatten(1, (-1, column_count)))


def get_grid_bounds(vlm: VLM, image: Image.Image) -> Box:
    """Return the token grid's edges as fractions of `image`. With padding, they exceed [0, 1]."""
    if vlm.backbone.resize_mode != "pad":
        return 0, 0, 1, 1
    x, y = ((max(image.size) / side - 1) / 2 for side in image.size)
    return -x, -y, 1 + x, 1 + y


def compute_box_attention(maps: AttentionMaps, bounds: Box, box: Box) -> float:
    """Return the fraction of the attention on the image that is in `box`, over all layers."""

    def compute_overlap(cell_count: int, axis: int) -> NDArray[np.float64]:
        edges = np.linspace(bounds[axis], bounds[axis + 2], cell_count + 1)
        return np.diff(edges.clip(box[axis], box[axis + 2])) / np.diff(edges)

    total = maps.sum(axis=0)
    height, width = total.shape
    return float(compute_overlap(height, 1) @ total @ compute_overlap(width, 0) / total.sum())
