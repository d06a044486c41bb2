# The dimensions of the profiles' models, where they differ from transformers' defaults.
llava-hf/llava-1.5-7b-hf:
  config:
    model_type: llava
    text_config: {model_type: llama, vocab_size: 32064}
  processor:
    image_processor_type: CLIPImageProcessor
    crop_size: {height: 336, width: 336}
Qwen/Qwen2-VL-7B-Instruct:
  config:
    model_type: qwen2_vl
    text_config: &qwen
      vocab_size: 152064
      hidden_size: 3584
      intermediate_size: 18944
      num_hidden_layers: 28
      num_attention_heads: 28
      num_key_value_heads: 4
      rope_parameters: {rope_type: default, rope_theta: 1.0e+6, mrope_section: [16, 24, 24]}
  processor: {image_processor_type: Qwen2VLImageProcessor}
Qwen/Qwen2.5-VL-7B-Instruct:
  config:
    model_type: qwen2_5_vl
    text_config: *qwen
    vision_config: {hidden_size: 1280, intermediate_size: 3420, out_hidden_size: 3584}
  processor: {image_processor_type: Qwen2VLImageProcessor}
Salesforce/blip2-opt-2.7b:
  config:
    model_type: blip-2
    text_config:
      model_type: opt
      vocab_size: 50304
      hidden_size: 2560
      word_embed_proj_dim: 2560
      ffn_dim: 10240
      num_hidden_layers: 32
      num_attention_heads: 32
  processor: {image_processor_type: BlipImageProcessor}
HuggingFaceTB/SmolVLM-256M-Instruct:
  config:
    model_type: idefics3
    scale_factor: 4
    text_config:
      model_type: llama
      vocab_size: 49280
      hidden_size: 576
      intermediate_size: 1536
      num_hidden_layers: 30
      num_attention_heads: 9
      num_key_value_heads: 3
    vision_config: {hidden_size: 768, num_attention_heads: 12, image_size: 512, patch_size: 16}
  processor: {image_processor_type: Idefics3ImageProcessor}
HuggingFaceTB/SmolVLM-500M-Instruct:
  config:
    model_type: idefics3
    scale_factor: 4
    text_config:
      model_type: llama
      vocab_size: 49280
      hidden_size: 960
      intermediate_size: 2560
      num_hidden_layers: 32
      num_attention_heads: 15
      num_key_value_heads: 5
    vision_config: {hidden_size: 768, num_attention_heads: 12, image_size: 512, patch_size: 16}
  processor: {image_processor_type: Idefics3ImageProcessor}
