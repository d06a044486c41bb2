"""Faster attention and LoRA operations, which equal the stock ones up to rounding."""

from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask


def compute_matmul_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Compute attention as two matrix products, and return its weights too, unlike SDPA."""
    batch, heads, length, head_dim = query.shape
    query = query * (head_dim**-0.5 if scaling is None else scaling)
    # Heads that share keys are stacked as further queries, so that the keys need no copies.
    stacked = query.reshape(batch, key.shape[1], -1, head_dim)
    scores = (stacked @ key.mT).view(batch, heads, length, -1)
    weights = (scores if attention_mask is None else scores + attention_mask).softmax(dim=-1)
    weights = torch.nn.functional.dropout(weights, dropout, module.training)
    output = weights.view(*stacked.shape[:3], -1) @ value
    return output.view(batch, heads, length, -1).transpose(1, 2).contiguous(), weights


AttentionInterface.register("matmul", compute_matmul_attention)
AttentionMaskInterface.register("matmul", eager_mask)


def fuse_lora(adapter: Any) -> Any:
    """Make each LoRA layer add into its base layer's output. PEFT makes four full-size copies."""
    for layer in adapter.modules():
        if isinstance(layer, lora.Linear) and not layer.lora_variant:
            layer.forward = partial(_run_fused_lora, layer)
    return adapter


def _run_fused_lora(layer: Any, inputs: Tensor) -> Tensor:
    rows = inputs.reshape(-1, inputs.shape[-1])
    output: Tensor = layer.base_layer(rows)
    down = layer.lora_A["default"].weight.to(output.dtype)
    up = layer.lora_B["default"].weight.to(output.dtype)
    low_rank = layer.lora_dropout["default"](rows) @ down.T
    output.addmm_(low_rank * layer.scaling["default"], up.T)
    return output.view(*inputs.shape[:-1], -1)
