"""Load a checkpoint's model and processor with transformers."""

import re
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor

from s3msd.model import kernels  # noqa: F401 (it registers the `matmul` attention)
from s3msd.utils import hardware
from s3msd.utils.errors import InputError


def load_pretrained_model(
    directory: Path, dtype: torch.dtype, attention: str | None, quantization: str | None = None
) -> Any:
    """Return the frozen model without dropout. Only its language model is quantized."""
    options = {}
    if quantization:
        decoder_path = get_decoder_path(build_empty_model(directory))
        options["quantization_config"] = transformers.BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type=quantization,
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[rf"(?!{re.escape(decoder_path)}\.).*"],
        )
    model, loading_info = AutoModelForImageTextToText.from_pretrained(
        directory,
        dtype=dtype,
        attn_implementation=attention,
        device_map=hardware.init_device(),
        use_kernels=False,  # On a GPU, it would download compiled code from the Hub and run it.
        output_loading_info=True,
        **options,
    )
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"model.name: {directory} lacks {len(missing_keys)} of its weights, such as "
            f"{missing_keys[0]}, which would be left random. Download or save the model again."
        )
    for module in model.modules():
        _disable_dropout(module)
        if hasattr(module, "support_avx512bf16_for_cpu"):
            # bitsandbytes would repack the layer at its first inference, and lose its gradient.
            module.support_avx512bf16_for_cpu = False
        if hasattr(module, "generation_config"):  # It may hold a repetition penalty.
            module.generation_config = transformers.GenerationConfig()
    # Non-reentrant checkpointing needs no input gradients, which would reach the vision encoder.
    model.enable_input_require_grads = lambda: None
    return model.requires_grad_(False)


def load_processor(directory: Path, image_size: int) -> Any:
    """Return the processor, set up to expand an image to as many tokens as the model produces.

    SmolVLM's assumes its native size, and early revisions of BLIP-2 and LLaVA store no count.
    """
    processor = AutoProcessor.from_pretrained(directory)
    config = AutoConfig.from_pretrained(directory)
    match config.model_type:
        case "idefics3" | "smolvlm":
            side = image_size // config.vision_config.patch_size // config.scale_factor
            processor.image_seq_len = side**2
        case "blip-2":
            processor.num_query_tokens = config.num_query_tokens
        case "llava" if config.vision_config.model_type == "clip_vision_model":
            processor.patch_size = config.vision_config.patch_size
            processor.vision_feature_select_strategy = config.vision_feature_select_strategy
            processor.num_additional_image_tokens = 1
    return processor


def build_empty_model(directory: Path) -> Any:
    """Return the model's structure, without weights."""
    with torch.device("meta"):
        return AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(directory))


def get_decoder_path(model: Any) -> str:
    """Return the name of the language model's layer stack, which excludes its output layer."""
    decoder = model.get_decoder().get_decoder()
    return next(str(name) for name, module in model.named_modules() if module is decoder)


def _disable_dropout(module: torch.nn.Module) -> None:
    """π_ref is scored without dropout, so with it Eq. 7 would measure noise. BLIP-2 has 0.1."""
    if isinstance(module, torch.nn.Dropout):
        module.p = 0.0
    for name, value in vars(module).items():
        if isinstance(value, float) and re.search("dropout|layerdrop", name):
            setattr(module, name, 0.0)
