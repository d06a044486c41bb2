# Figure 4, on Qwen2.5-VL. The paper gives LoRA settings for Qwen2-VL only, so we use those.
extends: paper-qwen2
model: {name: Qwen/Qwen2.5-VL-7B-Instruct}
