"""A frozen CLIP or SigLIP encoder, for the multi-view and retrieval baselines."""

from functools import cached_property
from typing import Any

import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from s3msd.config.pipeline import PipelineConfig
from s3msd.model.image_features import FeatureCache
from s3msd.records import Post
from s3msd.utils import hardware, hub
from s3msd.utils.code_hash import hash_module_with_imports
from s3msd.utils.hashing import hash_values
from s3msd.utils.io import CACHE_DIRECTORY

CODE_HASH = hash_module_with_imports(__name__)


class FrozenClipEncoder:
    def __init__(self, params: PipelineConfig, method: str) -> None:
        self.directory = hub.download_encoder(str(params.methods[method].encoder))
        self.device = hardware.init_device()
        self.dtype = hardware.select_dtype(params.model.precision)
        versions = (
            CODE_HASH,
            hub.get_model_revision(self.directory),
            torch.__version__,
            transformers.__version__,
        )
        cache_key = hash_values(versions, self.dtype, self.device.type)
        budget_gb = params.compute.feature_cache_gb
        root = CACHE_DIRECTORY / "features"
        self.text_cache = FeatureCache(
            root / f"{cache_key}-text", budget_gb, self._encode_text, str
        )
        self.image_cache = FeatureCache(root / cache_key, budget_gb, self._encode_image)
        self.tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(self.directory)
        self.processor = transformers.AutoImageProcessor.from_pretrained(self.directory)

    def __call__(self, post: Post) -> list[torch.Tensor]:
        """Return the caption and image features: the pooled embedding, then one row per token."""
        text = self.text_cache(post.text, hash_values(post.text))
        image = self.image_cache(post.picture, post.digest)
        return [text.embeddings.float(), image.embeddings.float()]

    @cached_property
    def model(self) -> Any:
        transformers.logging.disable_progress_bar()
        return transformers.AutoModel.from_pretrained(
            self.directory, dtype=self.dtype, device_map=self.device, use_kernels=False
        ).requires_grad_(False)

    def _encode_text(self, text: str) -> tuple[torch.Tensor, int]:
        tokens = self.tokenizer(
            text,
            padding="max_length",  # SigLIP was trained padded and unmasked. CLIP is causal.
            max_length=self.model.config.text_config.max_position_embeddings,
            truncation=True,
            split_special_tokens=True,
            return_attention_mask=True,
            return_tensors="pt",
        ).to(self.device)
        output = self.model.get_text_features(tokens.input_ids, return_dict=True)
        return _stack_embeddings(output)[: 1 + int(tokens.attention_mask.sum())], 0

    def _encode_image(self, image: Image.Image) -> tuple[torch.Tensor, int]:
        pixels = self.processor(images=[image], return_tensors="pt").to(self.device, self.dtype)
        return _stack_embeddings(self.model.get_image_features(**pixels, return_dict=True)), 0


def _stack_embeddings(output: Any) -> torch.Tensor:
    """Zero-pad CLIP's pooled embedding to the token width, which preserves cosine similarity."""
    rows = [output.pooler_output[0], *output.last_hidden_state[0]]
    return pad_sequence(rows, batch_first=True).cpu()
