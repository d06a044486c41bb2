"""The model families that have the fast path. Any other model runs on the reference path."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from PIL import Image

from s3msd.model.chat_format import ChatFormat
from s3msd.utils.errors import InputError
from s3msd.utils.io import read_json, validate_not_lfs_pointer


@dataclass(frozen=True)
class Backbone:
    name: str
    chat_format: ChatFormat | None = None
    """None for a family that has no fast path."""
    image_prefix: str = ""
    image_suffix: str = ""
    """The processor puts `image_prefix` and `image_suffix` around an image's tokens."""
    projector: str | None = None
    """Path of the module that maps the vision encoder's output to tokens, if it can be trained."""
    tiles: bool = False
    """Whether it has SmolVLM's processor, whose tiling we disable."""
    resize_mode: Literal["stretch", "pad", "area"] = "stretch"
    size_step: int | None = None
    """`model.picture_size` must be a multiple of this. If None, it must be the encoder's size."""
    has_grid_positions: bool = False
    """Whether rotary positions follow the image's rows and columns (M-RoPE)."""
    has_token_grid: bool = True
    """Whether each image token is one patch of the image, as attention maps require."""

    def resize_image(self, image: Image.Image, size: int) -> Image.Image:
        """Resize `image` for the vision encoder. Boxes are fractions, so they stay valid."""
        width, height = image.size
        if self.resize_mode == "stretch":
            width = height = size
        elif self.resize_mode == "pad":
            width, height = (max(1, round(side * size / max(image.size))) for side in image.size)
        elif not self._is_resized(image, size):
            step = self.size_step or 1
            scale = size / math.sqrt(width * height)
            max_side = size * size // step
            width, height = (
                min(max_side, max(step, int(side * scale / step) * step)) for side in image.size
            )
        return image.resize((width, height), Image.Resampling.LANCZOS)

    def _is_resized(self, image: Image.Image, size: int) -> bool:
        # A perturbed image is resized again when it is encoded, which must not resample the noise.
        step = self.size_step or 1
        is_aligned = image.width % step == image.height % step == 0
        return is_aligned and image.width * image.height <= size * size


def _build_chatml_format(image: str, system_prompt: str = "", after_image: str = "") -> ChatFormat:
    system_turn = system_prompt and f"<|im_start|>system\n{system_prompt}<|im_end|>\n"
    return ChatFormat(
        before_image=f"{system_turn}<|im_start|>user\n",
        image=image,
        after_image=after_image,
        assistant_header="<|im_end|>\n<|im_start|>assistant\n",
        end="<|im_end|>",
        user_header="\n<|im_start|>user\n",
        without_image=f"{system_turn}<|im_start|>user\n",
        before_later_image="\n<|im_start|>user\n",
        gap="",
    )


SMOLVLM = Backbone(
    name="SmolVLM",
    chat_format=ChatFormat(
        before_image="<|im_start|>User:",
        image="<image>",
        after_image="",
        assistant_header="<end_of_utterance>\nAssistant:",
        end="<end_of_utterance>",
        user_header="\nUser:",
        without_image="<|im_start|>User:",
        before_later_image="\nUser:",
    ),
    image_prefix="<fake_token_around_image><global-img>",
    image_suffix="<fake_token_around_image>",
    projector="model.connector.modality_projection",
    tiles=True,
    size_step=64,
)
QWEN_IMAGE = "<|vision_start|><|image_pad|><|vision_end|>"
QWEN2_VL = Backbone(
    name="Qwen2-VL",
    chat_format=_build_chatml_format(QWEN_IMAGE, "You are a helpful assistant."),
    image_prefix="<|vision_start|>",
    image_suffix="<|vision_end|>",
    resize_mode="area",
    size_step=28,
    has_grid_positions=True,
)
LLAVA = Backbone(
    name="LLaVA-1.5",
    chat_format=ChatFormat(
        before_image="USER: ",
        image="<image>",
        after_image="\n",
        assistant_header="ASSISTANT:",
        end="</s>",
        user_header="USER:",
        without_image="USER:",
        before_later_image="USER: ",
        gap="",
        space=" ",
        bos="<s>",
    ),
    projector="model.multi_modal_projector",
    resize_mode="pad",
)
BLIP2 = Backbone(
    name="BLIP-2 (OPT)",
    chat_format=ChatFormat(
        before_image="",
        image="",  # The processor prepends the image's tokens.
        after_image="</s>Question: ",
        assistant_header=" Answer:",
        end="\n",
        user_header="Question:",
        without_image="</s>Question:",
        before_later_image="",
    ),
    has_token_grid=False,
)
BACKBONES = {
    "idefics3": SMOLVLM,
    "smolvlm": replace(SMOLVLM, name="SmolVLM2"),
    "llava": LLAVA,
    "qwen2_vl": QWEN2_VL,
    "qwen2_5_vl": replace(QWEN2_VL, name="Qwen2.5-VL"),
    "qwen3_vl": replace(
        QWEN2_VL, name="Qwen3-VL", chat_format=_build_chatml_format(QWEN_IMAGE), size_step=32
    ),
    "internvl": Backbone(
        name="InternVL",
        chat_format=_build_chatml_format("<IMG_CONTEXT>", after_image="\n"),
        image_prefix="<img>",
        image_suffix="</img>",
    ),
    "blip-2": BLIP2,
}
"""By the `model_type` in config.json."""
REQUIRED_FILES = {
    "tokenizer": ("tokenizer.json", "tokenizer.model", "vocab.json"),
    "image processor": ("preprocessor_config.json", "processor_config.json"),
    "weights": ("*.safetensors",),
}


def detect_backbone(directory: Path, image_size: int) -> Backbone:
    """Return the family of the model in `directory`, and check that it accepts `image_size`."""
    config_path = directory / "config.json"
    config = read_json(config_path) if config_path.exists() else {}
    if (directory / "adapter_config.json").exists() and not config:
        raise InputError(
            f"model.name: {directory} is an adapter. Give it as model.adapter, and its base model "
            "as model.name."
        )
    if (directory / "adapter_config.json").exists():
        raise InputError(
            f"model.name: {directory} contains adapter_config.json, so transformers would apply "
            "that adapter even if it is already merged. Move the adapter's files away."
        )
    if "mm_vision_tower" in config and "vision_config" not in config:
        raise InputError(
            f"model.name: {directory} is in LLaVA's original format, which has no vision encoder. "
            "Use its conversion for transformers, such as llava-hf/llava-1.5-7b-hf."
        )
    model_type = config.get("model_type", "")
    is_encoder_decoder = config.get("text_config", {}).get("is_encoder_decoder")
    if model_type not in BACKBONES or is_encoder_decoder:
        from transformers.models.auto import modeling_auto  # It imports torch.

        is_known = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        if not is_known or is_encoder_decoder or config.get("is_encoder_decoder"):
            raise InputError(
                f"model.name: {directory} is not a supported model. Use a decoder-only model that "
                "AutoModelForImageTextToText loads. An exported model goes in model.adapter."
            )
        return Backbone(model_type, resize_mode="area", has_token_grid=False)

    backbone = BACKBONES[model_type]
    vision_config = config.get("vision_config", {})
    native_size = vision_config.get("image_size", 224)
    native_size = native_size[0] if isinstance(native_size, list) else native_size
    step = backbone.size_step
    if step is None and image_size != native_size:
        raise InputError(f"model.picture_size: this {backbone.name} takes only {native_size}.")
    if "scale_factor" in config and "patch_size" in vision_config:  # It differs between SmolVLMs.
        token_size = config["scale_factor"] * vision_config["patch_size"]
        step = native_size if image_size == native_size else token_size
    if step and image_size % step:
        sizes = f"{native_size}, or " * backbone.tiles + f"a multiple of {step}"
        raise InputError(f"model.picture_size: this {backbone.name} takes {sizes}.")
    return backbone


def get_projector_path(backbone: Backbone) -> str:
    if not backbone.projector:
        supported = ", ".join(family.name for family in BACKBONES.values() if family.projector)
        raise InputError(
            f"train.projector: training the projector of {backbone.name} is not supported. Set it "
            f"to false, or use one of: {supported}."
        )
    return backbone.projector


def validate_model_files(directory: Path) -> None:
    """Raise if a component's files are missing: transformers would create an empty tokenizer."""
    for component, patterns in REQUIRED_FILES.items():
        paths = [path for pattern in patterns for path in directory.glob(pattern)]
        for path in paths:
            validate_not_lfs_pointer(path)
        if not paths:
            raise InputError(
                f"model.name: {directory} has no {component} ({' or '.join(patterns)}). Copy it "
                "from the original model, or save it there with `save_pretrained`."
            )
