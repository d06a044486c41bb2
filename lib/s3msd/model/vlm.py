"""`VLM`: a model with its tokenizer, its chat format and one of two execution paths.

The reference path calls the checkpoint's own processor, `forward` and `generate`. The fast path
calls the language model directly with embeddings, to reuse cached features and shared prefixes.
"""

import gc
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Self

import torch
import transformers
from PIL import Image
from transformers import AutoImageProcessor, AutoTokenizer

from s3msd.config.settings import ModelConfig
from s3msd.model.backbones import detect_backbone, get_projector_path, validate_model_files
from s3msd.model.chat_format import ChatFormat, parse_chat_template
from s3msd.model.image_features import (
    FeatureCache,
    FeatureLoader,
    ImageFeatures,
    preprocess_image,
)
from s3msd.model.loading import get_decoder_path, load_pretrained_model, load_processor
from s3msd.utils import hardware, hub
from s3msd.utils.code_hash import hash_module_with_imports
from s3msd.utils.hashing import hash_values
from s3msd.utils.images import load_image
from s3msd.utils.io import CACHE_DIRECTORY

CODE_HASH = hash_module_with_imports(__name__)


@dataclass(frozen=True)
class Vocabulary:
    texts: list[str]
    is_special: torch.Tensor
    """True for added tokens other than whitespace, and for outputs that have no token."""
    is_blank: torch.Tensor
    """True for whitespace, and for tokens that contain a newline."""

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, size: int, device: torch.device) -> Self:
        texts = tokenizer.batch_decode([[token] for token in range(min(size, len(tokenizer)))])
        is_special, is_blank = torch.zeros(2, size, dtype=torch.bool)
        is_special[len(texts) :] = True
        added_tokens = [token for token in tokenizer.added_tokens_decoder if token < size]
        is_special[[token for token in added_tokens if not texts[token].isspace()]] = True
        blank_tokens = [
            token for token, text in enumerate(texts) if not text.strip() or "\n" in text
        ]
        is_blank[blank_tokens] = True
        return cls(texts, is_special.to(device), is_blank.to(device))


class VLM:
    """The paper's M. The parity check, or an adapter, can change its execution path."""

    features: FeatureLoader
    chat_format: ChatFormat

    def __init__(self, settings: ModelConfig, feature_cache_gb: float) -> None:
        hardware.configure_allocator()
        transformers.logging.disable_progress_bar()
        self.settings = settings
        self.directory = hub.download_model(settings.name, settings.revision)
        self.backbone = detect_backbone(self.directory, settings.picture_size)
        self.device = hardware.get_device()
        self.dtype = hardware.select_dtype(settings.precision)
        validate_model_files(self.directory)
        self.tokenizer: Any = AutoTokenizer.from_pretrained(self.directory)
        self.revision = hub.get_model_revision(self.directory)
        encoder_hash = hash_values(
            CODE_HASH,
            self.revision,
            settings.picture_size,
            self.dtype,
            self.device.type,
            torch.__version__,
            transformers.__version__,
        )
        self.identity = hash_values(encoder_hash, settings.quantisation)
        """A hash that changes whenever the model's outputs could. Every cache key includes it."""
        self.has_seen_references = False
        """Whether its adapter was ever trained on reference explanations."""
        self.feature_directory = CACHE_DIRECTORY / "features" / encoder_hash
        self.feature_cache_gb = feature_cache_gb
        self.projector: torch.nn.Module | None = None
        """Set if an adapter changes it. Cached features are then its input, not its output."""
        self.set_execution_path(is_fast=settings.fast_path)

    def set_execution_path(self, is_fast: bool) -> None:
        """Use the fast path if `is_fast` and the backbone has one, else the reference path."""
        backbone = self.backbone
        chat_format = backbone.chat_format
        self.is_fast = is_fast and chat_format is not None
        if is_fast and chat_format:
            self.features = FeatureCache(
                self.feature_directory, self.feature_cache_gb, self._encode_image
            )
            self.chat_format = replace(
                chat_format,
                before_image=chat_format.before_image + backbone.image_prefix,
                before_later_image=chat_format.before_later_image + backbone.image_prefix,
                after_image=backbone.image_suffix + chat_format.after_image,
            )
        else:
            self.features = lru_cache(maxsize=2)(self._process_image)
            self.chat_format = self._select_reference_chat_format()
        self.identity = hash_values(self.identity, self.is_fast, self.chat_format)

    def _select_reference_chat_format(self) -> ChatFormat:
        """Use the checkpoint's template. LLaVA-1.5's has no end token, and BLIP-2 has none."""
        config = transformers.AutoConfig.from_pretrained(self.directory)
        family = config.model_type, config.get_text_config().model_type
        is_llava_1_5 = family == ("llava", "llama") and "</s>" in self.tokenizer.get_added_vocab()
        has_template = self.processor.chat_template or self.tokenizer.chat_template
        use_template = has_template and not is_llava_1_5 and config.model_type != "blip-2"
        if self.backbone.chat_format and not use_template:
            return self.backbone.chat_format
        return parse_chat_template(self.processor, self.settings.name)

    @cached_property
    def model(self) -> Any:
        """Loaded at first use, so that a notebook that only shows dialogues takes no GPU memory."""
        gc.collect()  # An earlier model may still hold its memory through a reference cycle.
        attention = hardware.select_attention(self.device, self.dtype)
        return load_pretrained_model(
            self.directory,
            self.dtype,
            attention if self.backbone.chat_format else None,
            self.settings.quantisation,
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        size = self.model.get_output_embeddings().out_features
        return Vocabulary.from_tokenizer(self.tokenizer, size, self.device)

    @cached_property
    def processor(self) -> Any:
        return load_processor(self.directory, self.settings.picture_size)

    @cached_property
    def image_processor(self) -> Any:
        return AutoImageProcessor.from_pretrained(self.directory)

    @cached_property
    def decoder_path(self) -> str:
        return get_decoder_path(self.model)

    @property
    def decoder(self) -> Any:
        return self.model.get_submodule(self.decoder_path)

    @property
    def precision(self) -> str:
        return str(self.dtype).removeprefix("torch.")

    @property
    def context_length(self) -> int:
        return int(self.decoder.config.max_position_embeddings)

    @property
    def has_attention_maps(self) -> bool:
        return self.is_fast and self.backbone.has_token_grid

    def disable_projector_cache(self) -> None:
        """Cache the projector's input instead of its output, for an adapter that changes it."""
        projector = self.projector = self.model.get_submodule(get_projector_path(self.backbone))

        def encode_unprojected(image: Image.Image) -> tuple[torch.Tensor, int]:
            inputs = []
            with projector.register_forward_pre_hook(lambda _, args: inputs.append(args[0])):
                _, columns = self._encode_image(image)
            return inputs[0][0].contiguous().cpu(), columns

        if self.is_fast:
            directory = self.feature_directory.with_suffix(".unprojected")
            self.features = FeatureCache(directory, self.feature_cache_gb, encode_unprojected)

    @torch.no_grad()
    def _encode_image(self, image: Image.Image) -> tuple[torch.Tensor, int]:
        """Encode and project one image at a time, so that no batch affects the result."""
        size = self.settings.picture_size
        inputs = preprocess_image(self.image_processor, self.backbone, size, image)
        inputs = inputs.to(self.device, self.dtype)
        output = self.model.get_image_features(**inputs, return_dict=True)
        columns = 0
        if self.backbone.has_grid_positions:
            columns = int(inputs["image_grid_thw"][0, 2]) // self.image_processor.merge_size
        levels = [output.pooler_output, *getattr(output, "deepstack_features", [])]
        return torch.cat([level[0] for level in levels], dim=1).cpu(), columns

    def _process_image(self, image_path: str, image_hash: str) -> ImageFeatures:
        """Run the processor on an image and one token of text. No caption passes through it."""
        text = self.chat_format.image + self.chat_format.end
        size = self.settings.picture_size
        inputs = preprocess_image(self.processor, self.backbone, size, load_image(image_path), text)
        shape = inputs["input_ids"].shape
        token_inputs = {
            name: inputs.pop(name)[0]
            for name in inputs.keys() - set(self.processor.image_processor.model_input_names)
            if getattr(inputs[name], "shape", ())[:2] == shape
        }
        return ImageFeatures(
            image_hash,
            embeddings=torch.empty(shape[1] - 1, 0),
            columns=0,
            token_inputs=token_inputs,
            image_inputs=dict(inputs),
        )
