# Table 4 with a small model: learn MORE's reference explanations, and score them.
task: sarcasm explanation
data: {path: data/more, caption_characters: 400}
# The larger model writes better explanations. 512 px is slow on a CPU.
model: {name: HuggingFaceTB/SmolVLM-500M-Instruct, picture_size: 384}
prompt:
  turns:
    - {ask: 'Caption: "{caption}" Explain the sarcasm.', start: "", max_tokens: 40}
  direct: 'Caption: "{caption}"'
bootstrap: {temperature: 0.3}
guards: {fit_label: false}
focus: {sigma: 90}
train: {epochs: 1, batch_size: 8, learning_rate: 1e-3}
evaluate: {margin_posts: 0}
seeds: []
runs:
  iterated: []
  explained:
    - {method: fine-tuned, seed: 0}
export: {method: fine-tuned}
