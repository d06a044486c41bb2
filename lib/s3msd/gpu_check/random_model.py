"""Write a checkpoint with a real model's shape and random weights."""

import re
from itertools import count, islice
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from s3msd.config.loading import read_yaml
from s3msd.config.pipeline import PipelineConfig
from s3msd.model.backbones import Backbone, detect_backbone
from s3msd.model.loading import build_empty_model
from s3msd.utils import hub
from s3msd.utils.io import write_json
from s3msd.utils.progress import create_progress_bar

SHAPES = read_yaml(Path(__file__).with_name("shapes.yaml"))
PROCESSOR_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "tokenizer_config.json"]


def write_config_and_processor(params: PipelineConfig, directory: Path) -> None:
    """A model in `shapes.yaml` gets a synthetic tokenizer. Any other downloads its processor."""
    model = params.model
    if model.name not in SHAPES:
        source = hub.download_snapshot(model.name, PROCESSOR_FILES, revision=model.revision)
        transformers.AutoProcessor.from_pretrained(source).save_pretrained(directory)
        transformers.AutoConfig.from_pretrained(source).save_pretrained(directory)
        return
    write_json(directory / "config.json", SHAPES[model.name]["config"])
    write_json(directory / "preprocessor_config.json", SHAPES[model.name]["processor"])
    config = transformers.AutoConfig.from_pretrained(directory)
    config.save_pretrained(directory)  # `detect_backbone` reads defaults that shapes.yaml omits.
    backbone = detect_backbone(directory, model.picture_size)
    tokenizer = _build_tokenizer(backbone, repr(params.prompt), config.text_config.vocab_size)
    tokenizer.save_pretrained(directory)
    image_token = "<|image_pad|>" if backbone.has_grid_positions else "<image>"
    config.image_token_id = tokenizer.convert_tokens_to_ids(image_token)
    config.save_pretrained(directory)


def write_weights(directory: Path) -> None:
    """Write one file per tensor, so that a host with little memory can write a large model."""
    model = build_empty_model(directory)
    saved_buffers = {
        name: buffer for name, buffer in model.named_buffers() if name in model.state_dict()
    }
    tensors = dict(model.named_parameters()) | saved_buffers
    file_names = {name: f"{index}.safetensors" for index, name in enumerate(tensors)}
    rng = torch.Generator()
    with create_progress_bar("Writing random weights", len(file_names)) as progress_bar:
        for name, file_name in file_names.items():
            weight = 0.02 * torch.randn(tensors[name].shape, generator=rng)
            weight += weight.dim() == 1 and name.endswith("weight")  # A norm's weights are near 1.
            save_file({name: weight.bfloat16()}, directory / file_name, {"format": "pt"})
            progress_bar.update()
    index = {"metadata": {}, "weight_map": file_names}
    write_json(directory / "model.safetensors.index.json", index)


def _build_tokenizer(backbone: Backbone, prompt: str, vocab_size: int) -> Any:
    """Give each word of `prompt` a token, and fill the vocabulary with `w0`, `w1`, ..."""
    assert backbone.chat_format
    end_token = backbone.chat_format.end
    special_tokens = ["<unknown>", "<image>", "<|video_pad|>", end_token]
    special_tokens += re.findall(r"<[^<>]+>", repr(backbone))
    words = list(dict.fromkeys([*special_tokens, *re.findall(r"\w+", f"No Yes no yes {prompt}")]))
    words += islice((f"w{index}" for index in count()), max(vocab_size - len(words), 0))
    vocabulary = {word: token for token, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "<unknown>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.add_special_tokens(special_tokens)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token=end_token, pad_token="<unknown>"
    )
