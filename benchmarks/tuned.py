"""The stock recipe as an expert would set it up, for SmolVLM.

It takes the faster built-in attention, encodes each image once, and scores the reference once.
As in the stock recipe, each loss term has its own pass, and the answer recomputes the prompt.
"""

from functools import partial
from typing import Any

import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

import stock
from stock import Batch, View
from workload import Workload

FEATURES: dict[str, torch.Tensor] = {}
"""By image path. They persist from the bootstrap to training, as ours do on disk."""


class Recipe(stock.Recipe):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        self.reference_scores: dict[View, torch.Tensor] = {}

    def select_attention(self, device: torch.device, dtype: torch.dtype) -> str:
        return "eager" if (device.type, dtype) == ("cpu", torch.bfloat16) else "sdpa"

    def build_generation_inputs(
        self, texts: list[str], image_paths: list[str], padding_side: str = "left"
    ) -> Any:
        image_tokens = "<image>" * self.processor.image_seq_len
        expansion = self.backbone.image_prefix + image_tokens + self.backbone.image_suffix
        inputs = self.processor.tokenizer(
            [text.replace("<image>", expansion) for text in texts],
            padding=True,
            padding_side=padding_side,
            add_special_tokens=False,
            return_tensors="pt",
        )
        features = BaseModelOutputWithPooling(pooler_output=[*map(self.encode_image, image_paths)])
        return dict(inputs.to(self.model.device)) | {"mm_encoder_outputs": {"image": features}}

    def build_training_inputs(self, texts: list[str], image_paths: list[str]) -> Batch:
        return self.build_generation_inputs(texts, image_paths, padding_side="right")

    def score_reference(self, model: Any, batch: Batch, views: list[View]) -> torch.Tensor:
        if any(view not in self.reference_scores for view in views):
            scores = super().score_reference(model, batch, views)
            self.reference_scores |= zip(views, scores, strict=True)
        return torch.stack([self.reference_scores[view] for view in views])

    @torch.no_grad()
    def encode_image(self, image_path: str) -> torch.Tensor:
        if image_path not in FEATURES:
            images = [[self.load_image(image_path)]]
            inputs = self.processor.image_processor(images, return_tensors="pt")
            pixel_values = inputs["pixel_values"].to(self.model.device, self.model.dtype)
            output = self.model.get_image_features(pixel_values, return_dict=True)
            FEATURES[image_path] = output.pooler_output[0]
        return FEATURES[image_path]


run_bootstrap = partial(stock.run_bootstrap, recipe_class=Recipe)
run_training = partial(stock.run_training, recipe_class=Recipe)
