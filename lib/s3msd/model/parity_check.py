"""Compare the fast path with the reference path on one synthetic post, and select a path.

A checkpoint can differ from its family, and the fast path would then train it incorrectly.
"""

import copy
import tempfile
from pathlib import Path

import torch
from PIL import Image

from s3msd.config.settings import PromptConfig, Turn
from s3msd.model.chat_template import ChatEncoder, TokenizedDialogue
from s3msd.model.decoder import compute_logits
from s3msd.model.image_features import IMAGE_PLACEHOLDER
from s3msd.model.kv_cache import DecodeState
from s3msd.model.packing import compute_packed_logits
from s3msd.model.reference_path import build_model_inputs, compute_reference_path_logits
from s3msd.model.vlm import VLM
from s3msd.records import Post, Response
from s3msd.utils.code_hash import hash_module_with_imports
from s3msd.utils.errors import InputError
from s3msd.utils.hashing import hash_values
from s3msd.utils.io import CACHE_DIRECTORY, read_json, write_json

CODE_HASH = hash_module_with_imports(__name__)
TOLERANCES = {"float32": 0.002, "float16": 0.03, "bfloat16": 0.15}
"""The largest RMS error of the logits, as a fraction of their standard deviation.

On a CPU, SmolVLM-256M has 0.000002, 0.004 and 0.03.
"""
PROMPT = PromptConfig(
    turns=[Turn(ask='Caption: "{caption}" What is in the picture?', start="", max_tokens=8)]
)
RESPONSE = Response("", 0, 0, ("It is a bright pattern.",), 0, 1)


def select_execution_path(vlm: VLM) -> str:
    """Move `vlm` to the reference path unless the fast path matches it. Return a status message.

    The result is cached, so each model is checked once.
    """
    if not vlm.is_fast:
        reason = "has no fast path" if vlm.settings.fast_path else "has model.fast_path: false"
        return f"Using the reference path: {vlm.settings.name} {reason}."
    cache_path = CACHE_DIRECTORY / "checks" / f"{hash_values(vlm.identity, CODE_HASH)}.json"
    if not cache_path.exists():
        with tempfile.TemporaryDirectory() as directory:
            post = create_synthetic_post(Path(directory), 0, "What a lovely day.")
            write_json(cache_path, _compare_paths(vlm, post))
    is_match, detail = read_json(cache_path)
    if is_match:
        return f"Using the fast path: {detail}."
    vlm.set_execution_path(is_fast=False)
    return f"Using the slower reference path: the fast path failed its check, since {detail}."


def create_synthetic_post(directory: Path, index: int, caption: str) -> Post:
    """Return a post with a non-square image, which reveals swapped rows and columns."""
    extents = [(-2 + index / (index + 100), -1 + band / 3, 1, 1) for band in range(3)]
    bands = [Image.effect_mandelbrot((640, 480), extent, 20) for extent in extents]
    image_path = directory / f"{index}.png"
    Image.merge("RGB", bands).save(image_path)
    return Post(str(index), "train", caption, index % 2, str(image_path))


@torch.no_grad()
def _compare_paths(vlm: VLM, post: Post) -> tuple[bool, str]:
    image_token = vlm.model.config.image_token_id  # This loads the model, which the copy shares.
    reference_vlm = copy.copy(vlm)
    reference_vlm.set_execution_path(is_fast=False)
    reference = _encode_dialogue(reference_vlm, post, post.text)
    expected, _ = compute_reference_path_logits(reference_vlm, [reference])
    if not expected.isfinite().all():
        raise InputError(
            f"model.precision: the logits of {vlm.settings.name} are not finite in "
            f"{vlm.precision}. Set it to bfloat16 or float32."
        )
    inputs = build_model_inputs(reference_vlm, [reference.image_features], [reference.tokens])
    try:
        dialogue = _encode_dialogue(vlm, post, post.text)
        image_token = image_token or vlm.model.config.image_token_id
        tokens = [image_token if token == IMAGE_PLACEHOLDER else token for token in dialogue.tokens]
        if tokens != inputs["input_ids"][0].tolist():
            return False, "the checkpoint's chat template or processor gives other tokens"
        longer_dialogue = _encode_dialogue(vlm, post, 2 * post.text)
        error = _compute_logit_error(vlm, dialogue, longer_dialogue, expected)
    except torch.OutOfMemoryError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as cause:
        return False, f"it raised {cause!r}"
    tolerance = TOLERANCES[vlm.precision]
    detail = f"its logits differ from the reference path's by {error:.2%} (limit {tolerance:.1%})"
    return error <= tolerance, detail


def _encode_dialogue(vlm: VLM, post: Post, caption: str) -> TokenizedDialogue:
    image_features = vlm.features(post.picture, post.digest)
    return ChatEncoder(vlm, PROMPT).encode_dialogue(image_features, caption, RESPONSE)


def _compute_logit_error(
    vlm: VLM, dialogue: TokenizedDialogue, longer: TokenizedDialogue, expected: torch.Tensor
) -> float:
    """Return the larger error of packing and of the KV cache, with `longer` in the same batch."""
    logits, target_rows = compute_packed_logits(vlm, [longer, dialogue])
    packed = logits[target_rows[-len(expected) :]]
    images = [dialogue.image_features] * 2
    state = DecodeState(vlm, images, [longer.tokens[:-3], dialogue.tokens[:-3]])
    state.append_tokens([dialogue.tokens[-3:-1]] * 2)
    cached = compute_logits(vlm, state.hidden_states[1:])
    errors = torch.cat([packed - expected, cached - expected[-1:]]).square().mean(dim=1).sqrt()
    return float(torch.maximum(errors[:-1].mean(), errors[-1]) / expected.std(dim=1).mean())
