# Figure 4, on Qwen2-VL. The LoRA settings are the paper's, and the image size is ours.
extends: paper
model: {name: Qwen/Qwen2-VL-7B-Instruct, picture_size: 448}
train: {lora_rank: 64, lora_alpha: 16}
runs: {iterated: [{method: s3}], matched: [], verified: [], compared: []}
