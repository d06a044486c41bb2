"""Tiny random models of the real architectures, with their real processors, built offline."""

import string
from importlib.resources import files
from pathlib import Path

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

IMAGE_SIZES = {"smolvlm": 64, "smolvlm2": 64, "llava": 56, "blip2": 56, "internvl": 56}
IMAGE_SIZES |= {"qwen2_vl": 84, "qwen2_5_vl": 84, "qwen3_vl": 96, "qwen3_5": 96}
IMAGE_SIZES |= {"gemma3": 56, "gemma4": 96}
SPECIAL_TOKENS = [
    *("</s>", "<s>", "<image>", "<|im_start|>", "<|im_end|>", "<end_of_utterance>"),
    *("<fake_token_around_image>", "<global-img>", "<|vision_start|>", "<|vision_end|>"),
    *("<|image_pad|>", "<|video_pad|>"),
]
TRL_TEMPLATES = {
    "smolvlm": "smolvlm",
    "smolvlm2": "smolvlm",
    "qwen2_vl": "qwen2_5_vl",
    "qwen2_5_vl": "qwen2_5_vl",
    "qwen3_vl": "qwen3_vl",
    "qwen3_5": "qwen3_5_think",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
}
INTERNVL_TEMPLATE = (  # TRL ships none.
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{% for part in message.content %}"
    "{{ part.text if part.type == 'text' else '<IMG_CONTEXT>\\n' }}"
    "{% endfor %}<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)
LAYER_SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
# Large initial weights make the output depend clearly on the image and on each position.
VISION_CONFIG = LAYER_SIZES | {"num_hidden_layers": 2, "initializer_range": 0.2}
CORPUS = (
    "Yes No User Assistant The main object is a Name the picture. Caption Does it fit "
    "The writer feels Is sarcastic That wrong lovely great weather dinner pet Yes No"
)


def build_tokenizer(**named_tokens):
    """Return a byte-level BPE tokenizer whose padding token is also its end-of-text token."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([CORPUS], trainer)
    return tf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",
        extra_special_tokens=named_tokens,
    )


def build_llama_tokenizer(merges=()):
    """Return a tokenizer that, like LLaVA's, adds a space before the first word of its input."""
    pieces = ["<unk>", "<s>", "</s>", "▁", *string.ascii_letters, ":", "\n"]
    pieces += ["".join(pair) for pair in merges]
    vocabulary = {piece: token for token, piece in enumerate(pieces)}
    tokenizer = tf.LlamaTokenizer(vocabulary, list(merges))
    tokenizer.add_tokens(["<image>"], special_tokens=True)
    return tokenizer


def build_text_config(tokenizer, **overrides):
    sizes = {"vocab_size": len(tokenizer) + 3, "num_key_value_heads": 1}
    token_ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0}
    return VISION_CONFIG | sizes | token_ids | overrides


def build_smolvlm(model_type):
    tokenizer = build_tokenizer()
    config = (tf.Idefics3Config if model_type == "smolvlm" else tf.SmolVLMConfig)(
        vision_config=VISION_CONFIG | {"image_size": 64, "patch_size": 8},
        text_config=build_text_config(tokenizer, model_type="llama"),
        scale_factor=4,
        image_token_id=tokenizer.vocab["<image>"],
        pad_token_id=0,
    )
    if model_type == "smolvlm":
        return config, tf.Idefics3Processor(tf.Idefics3ImageProcessor(), tokenizer, image_seq_len=4)
    images, videos = tf.SmolVLMImageProcessor(), tf.SmolVLMVideoProcessor()
    return config, tf.SmolVLMProcessor(images, tokenizer, videos, image_seq_len=4)


def build_llava(_):
    tokenizer = build_tokenizer()
    config = tf.LlavaConfig(
        vision_config=VISION_CONFIG | {"image_size": 56, "patch_size": 14},
        text_config=build_text_config(tokenizer, model_type="llama"),
        image_token_index=tokenizer.vocab["<image>"],
    )
    images = tf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size=56)
    return config, tf.LlavaProcessor(images, tokenizer)


def build_blip2(_):
    """Like the real one, its language model and its Q-Former have a dropout of 0.1."""
    tokenizer = build_tokenizer()
    config = tf.Blip2Config(
        vision_config=VISION_CONFIG | {"image_size": 56, "patch_size": 14},
        qformer_config=VISION_CONFIG | {"encoder_hidden_size": 32, "vocab_size": 8},
        text_config=build_text_config(
            tokenizer, model_type="opt", ffn_dim=32, word_embed_proj_dim=32, init_std=0.2
        ),
        num_query_tokens=4,
        image_token_index=tokenizer.vocab["<image>"],
    )
    images = tf.BlipImageProcessor(size={"height": 56, "width": 56})
    return config, tf.Blip2Processor(images, tokenizer, num_query_tokens=4)


def build_qwen(model_type):
    tokenizer = build_tokenizer()
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    text = {"rope_parameters": rope}
    vision = {"depth": 1, "num_heads": 2, "hidden_size": 32, "initializer_range": 0.2}
    merger = {"out_hidden_size": 32, "intermediate_size": 32}
    if model_type == "qwen2_vl":
        config_class, processor_class = tf.Qwen2VLConfig, tf.Qwen2VLProcessor
        vision |= {"embed_dim": 32}
    elif model_type == "qwen2_5_vl":
        config_class, processor_class = tf.Qwen2_5_VLConfig, tf.Qwen2_5_VLProcessor
        vision |= merger | {"fullatt_block_indexes": [0]}
    elif model_type == "qwen3_vl":
        config_class, processor_class = tf.Qwen3VLConfig, tf.Qwen3VLProcessor
        # DeepStack features that are added after the last layer would reach no text.
        text |= {"head_dim": 16, "num_hidden_layers": 3}
        vision |= merger | {"depth": 3, "deepstack_visual_indexes": [0, 1]}
        vision |= {"num_position_embeddings": 16}
    else:
        config_class, processor_class = tf.Qwen3_5Config, tf.Qwen3VLProcessor
        tokenizer.add_tokens(["<think>", "</think>"])  # As in Qwen's, they are not `special`.
        text |= {"head_dim": 64, "layer_types": ["linear_attention", "full_attention"]}
        text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
        text |= {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
        vision |= merger | {"num_position_embeddings": 16}
    config = config_class(
        vision_config=vision,
        text_config=build_text_config(tokenizer, **text),
        image_token_id=tokenizer.vocab["<|image_pad|>"],
        video_token_id=tokenizer.vocab["<|video_pad|>"],
        vision_start_token_id=tokenizer.vocab["<|vision_start|>"],
        vision_end_token_id=tokenizer.vocab["<|vision_end|>"],
    )
    images = tf.Qwen2VLImageProcessor(patch_size=config.vision_config.patch_size)
    return config, processor_class(images, tokenizer, tf.Qwen2VLVideoProcessor())


def build_internvl(_):
    tokenizer = build_tokenizer(
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = tf.InternVLConfig(
        vision_config=VISION_CONFIG | {"image_size": [56, 56], "patch_size": [14, 14]},
        text_config=build_text_config(tokenizer, model_type="qwen2"),
        image_token_id=tokenizer.context_image_token_id,
        image_seq_length=4,
    )
    images = tf.GotOcr2ImageProcessor(size={"height": 56, "width": 56})
    videos = tf.InternVLVideoProcessor()
    return config, tf.InternVLProcessor(images, tokenizer, videos, 4, INTERNVL_TEMPLATE)


def build_gemma3(_):
    tokenizer = build_tokenizer(
        boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>"
    )
    tokenizer.add_tokens(["<start_of_turn>", "<end_of_turn>"], special_tokens=True)
    tokenizer.add_tokens(["\n", "\n\n", "\n\n\n"])  # As in Gemma's.
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    config = tf.Gemma3Config(
        vision_config=VISION_CONFIG | {"image_size": 56, "patch_size": 14},
        text_config=build_text_config(tokenizer, head_dim=16, **layers),
        mm_tokens_per_image=4,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
        initializer_range=0.2,
    )
    images = tf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    return config, tf.Gemma3Processor(images, tokenizer, image_seq_length=4)


def build_gemma4(_):
    tokenizer = build_tokenizer(
        boi_token="<|image>",
        eoi_token="<image|>",
        image_token="<|image|>",
        video_token="<|video|>",
        audio_token="<|audio|>",
        boa_token="<|audio>",
        eoa_token="<audio|>",
    )
    tokenizer.add_tokens(["<|turn>", "<turn|>"], special_tokens=True)
    text = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 16}
    text |= {"vocab_size_per_layer_input": len(tokenizer) + 3, "hidden_size_per_layer_input": 8}
    text |= {"head_dim": 16, "global_head_dim": 16, "final_logit_softcapping": 30.0}
    vision = {"head_dim": 16, "num_key_value_heads": 2, "patch_size": 4}
    config = tf.Gemma4Config(
        vision_config=VISION_CONFIG | vision | {"position_embedding_size": 256},
        text_config=build_text_config(tokenizer, **text),
        image_token_id=tokenizer.image_token_id,
        initializer_range=0.2,
    )
    images = tf.Gemma4ImageProcessor(patch_size=4, max_soft_tokens=70)
    audio, videos = tf.Gemma4AudioFeatureExtractor(), tf.Gemma4VideoProcessor()
    return config, tf.Gemma4Processor(audio, images, tokenizer, videos)


BUILDERS = {"llava": build_llava, "blip2": build_blip2, "internvl": build_internvl}
BUILDERS |= {"gemma3": build_gemma3, "gemma4": build_gemma4}
BUILDERS |= dict.fromkeys(["smolvlm", "smolvlm2"], build_smolvlm)
BUILDERS |= dict.fromkeys(["qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_5"], build_qwen)


def build_vlm(model_type, directory: Path):
    config, processor = BUILDERS[model_type](model_type)
    if name := TRL_TEMPLATES.get(model_type):
        processor.chat_template = (files("trl") / f"chat_templates/{name}.jinja").read_text()
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config)
    if model_type == "gemma3":  # It is initialized to zero, which would hide the image.
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def build_detector(directory: Path):
    backbone = tf.ResNetConfig(
        embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], out_features=["stage2"]
    )
    layers = [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16)]
    sizes = {f"{part}_{name}": size for part in ("encoder", "decoder") for name, size in layers}
    config = tf.DetrConfig(backbone_config=backbone, d_model=16, num_queries=4, **sizes)
    model = tf.DetrForObjectDetection(config)
    model.class_labels_classifier.bias.data[0] = 6  # It is nearly sure of every box.
    model.save_pretrained(directory)
    tf.DetrImageProcessor().save_pretrained(directory)
    return directory


def build_clip_encoder(model_type, directory: Path):
    tokenizer = build_tokenizer()
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 1}
    text = sizes | {"vocab_size": len(tokenizer), "max_position_embeddings": 16}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 0}
    encoders = {"text_config": text, "vision_config": sizes | {"image_size": 32, "patch_size": 16}}
    if model_type == "clip":
        config = tf.CLIPConfig(**encoders, projection_dim=8)
        images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32)
    else:
        config = tf.SiglipConfig(**encoders)
        images = tf.SiglipImageProcessor(size={"height": 32, "width": 32})
    torch.manual_seed(0)
    for part in (tf.AutoModel.from_config(config), tokenizer, images):
        part.save_pretrained(directory)
    return str(directory)


def build_text_encoder(directory: Path):
    tokenizer = build_tokenizer()
    tokenizer.model_max_length, tokenizer.cls_token, tokenizer.sep_token = 128, "<s>", "</s>"
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = tf.BertConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    tf.BertModel(config).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory
