"""The reference path: the model's own `forward` and `generate`, on all the processor's outputs."""

from itertools import batched, chain
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from transformers import BatchFeature

from s3msd.model.chat_template import TokenizedDialogue
from s3msd.model.image_features import IMAGE_PLACEHOLDER, ImageFeatures
from s3msd.model.kv_cache import DecodeStep
from s3msd.model.vlm import VLM

MAX_FORWARD_ROWS = 16
"""Limits memory where constrained choices turn a batch of posts into many more dialogues."""


def build_model_inputs(
    vlm: VLM, images: list[ImageFeatures], prompts: list[list[int]], padding_side: str = "right"
) -> Any:
    """Return a padded batch, in which each image's tokens replace its placeholders."""
    rows = list(map(_build_token_inputs, images, prompts))
    inputs = {
        name: pad_sequence([row[name] for row in rows], True, padding_side=padding_side)
        for name in rows[0]
    }
    image_inputs = [image.image_inputs for features in images for image in features.images]
    for name in image_inputs[0] if image_inputs else []:
        inputs[name] = _concatenate_padded([image[name] for image in image_inputs])
    model_inputs = BatchFeature(inputs).to(vlm.device, vlm.dtype)
    if getattr(vlm.model.config, "image_token_id", 0) is None:  # As in early revisions of BLIP-2.
        vlm.model.config.image_token_id = vlm.processor.tokenizer.convert_tokens_to_ids("<image>")
    return model_inputs


def compute_reference_path_logits(
    vlm: VLM, dialogues: list[TokenizedDialogue]
) -> tuple[Tensor, Tensor]:
    """Return the logits that predict the target tokens, and each target's row in them."""
    logits = _run_forward(
        vlm,
        [dialogue.image_features for dialogue in dialogues],
        [dialogue.tokens for dialogue in dialogues],
        [[position - 1 for position in dialogue.target_positions] for dialogue in dialogues],
    )
    return logits, torch.arange(len(logits), device=vlm.device)


class ReferenceDecodeState:
    """`DecodeState`'s interface, with no cache between turns."""

    def __init__(self, vlm: VLM, images: list[ImageFeatures], prompts: list[list[int]]) -> None:
        self.vlm = vlm
        self.images = images
        self.prompts = prompts

    def append_tokens(self, chunks: list[list[int]]) -> None:
        self.prompts = [tokens + chunk for tokens, chunk in zip(self.prompts, chunks, strict=True)]

    def generate_tokens(self, step: DecodeStep, max_tokens: int) -> None:
        rows = list(range(len(self.prompts)))

        def force_next_tokens(_: Tensor, logits: Tensor) -> Tensor:
            nonlocal rows
            chunks, rows = step(rows, logits[rows])
            self.append_tokens(chunks)
            next_tokens = [[chunk[0] if chunk else 0] for chunk in chunks]
            indices = torch.tensor(next_tokens, device=logits.device)
            return torch.zeros_like(logits).scatter_(1, indices, 1)

        self.vlm.model.generate(
            **build_model_inputs(self.vlm, self.images, self.prompts, padding_side="left"),
            max_new_tokens=max_tokens,
            do_sample=False,
            logits_processor=[force_next_tokens],
            stopping_criteria=[lambda *_, **__: not rows],
        )

    def compute_token_logits(self, tokens: list[int]) -> Tensor:
        """Return each row's logits for `tokens` in float32: in bfloat16, log-odds are coarse."""

        def project_in_float32(layer: Any, args: tuple[Tensor], _: Tensor) -> Tensor:
            bias = layer.bias if layer.bias is None else layer.bias[tokens].float()
            return torch.nn.functional.linear(args[0].float(), layer.weight[tokens].float(), bias)

        last_positions = [[len(prompt) - 1] for prompt in self.prompts]
        # The model still applies any scaling or soft cap to the output layer's result.
        with self.vlm.model.get_output_embeddings().register_forward_hook(project_in_float32):
            return _run_forward(self.vlm, self.images, self.prompts, last_positions)


def _run_forward(
    vlm: VLM, images: list[ImageFeatures], prompts: list[list[int]], positions: list[list[int]]
) -> Tensor:
    """Return the float32 logits at each row's `positions`, concatenated."""
    selected = []
    for batch in batched(zip(images, prompts, positions, strict=True), MAX_FORWARD_ROWS):
        batch_images, batch_prompts, batch_positions = map(list, zip(*batch, strict=True))
        inputs = build_model_inputs(vlm, batch_images, batch_prompts)
        rows = [row for row, row_positions in enumerate(batch_positions) for _ in row_positions]
        flat_positions = torch.tensor(list(chain(*batch_positions)), device=vlm.device)
        unique_positions, columns = flat_positions.unique(return_inverse=True)
        model = vlm.model
        if model.config.model_type == "blip-2" and "pixel_values" not in inputs:
            model = model.language_model  # Its own `forward` requires an image.
        logits = model(**inputs, logits_to_keep=unique_positions, use_cache=False).logits
        if logits.shape[1] > len(unique_positions):  # This model ignores `logits_to_keep`.
            columns = flat_positions
        selected.append(logits[rows, columns].float())
    return torch.cat(selected)


def _build_token_inputs(image_features: ImageFeatures, tokens: list[int]) -> dict[str, Tensor]:
    token_ids = torch.tensor(tokens)
    inputs = {"input_ids": token_ids.clone(), "attention_mask": torch.ones_like(token_ids)}
    for name, values in image_features.token_inputs.items():
        column = inputs.setdefault(name, torch.stack([values[-1]] * len(tokens)))
        image_values = [image.token_inputs[name][:-1] for image in image_features.images]
        column[token_ids == IMAGE_PLACEHOLDER] = torch.cat(image_values)
    return inputs


def _concatenate_padded(values: list[Any]) -> Any:
    """Batch the images' inputs as a processor does: zero-pad all axes but the first."""
    if not isinstance(values[0], Tensor):
        return list(chain(*values))
    if len({value.shape[1:] for value in values}) == 1:
        return torch.cat(values)
    return torch.nested.nested_tensor([row for value in values for row in value]).to_padded_tensor(
        0
    )
