"""The expected values for the fast path: its tokens, run one at a time on the reference path."""

import copy
from dataclasses import replace

import torch

from s3msd.model.lora import create_adapter
from s3msd.model.reference_path import build_model_inputs


def copy_to_reference_path(vlm):
    """Return a VLM that shares the weights of `vlm`."""
    reference_vlm = copy.copy(vlm)
    reference_vlm.model = vlm.model
    reference_vlm.set_execution_path(is_fast=False)
    return reference_vlm


def run_forward(vlm, tokens, image_path, **options):
    reference_vlm = copy_to_reference_path(vlm)
    features = reference_vlm.features(image_path, "")
    # The fast path's `tokens` already contain those that the processor puts around the image.
    is_kept = features.token_inputs["input_ids"] == vlm.model.config.image_token_id
    is_kept[-1] = True
    token_inputs = {name: values[is_kept] for name, values in features.token_inputs.items()}
    features = replace(features, token_inputs=token_inputs)
    return vlm.model(**build_model_inputs(reference_vlm, [features], [tokens]), **options)


def compute_logits(vlm, tokens, image_path):
    return run_forward(vlm, tokens, image_path).logits[0]


def compute_log_probs(vlm, dialogue, image_path):
    """Return the log-probabilities of the tokens that are trained on, in order."""
    log_probs = compute_logits(vlm, dialogue.tokens, image_path).log_softmax(-1)
    positions = sorted(dialogue.target_positions)
    return torch.stack([log_probs[index - 1, dialogue.tokens[index]] for index in positions])


def create_nonzero_adapter(vlm, params):
    """Return an adapter that, unlike a new one, changes the model's output."""
    adapter = create_adapter(vlm, params.train, seed=0)
    for name, weight in adapter.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.05)
    return adapter
