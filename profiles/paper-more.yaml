# Table 4: the paper's model and optimizer, fine-tuned on MORE's reference explanations.
extends: paper
task: sarcasm explanation
data: {path: data/more, shift: null}
prompt:
  turns:
    - {ask: 'Caption: "{caption}" Explain the sarcasm.', start: "", max_tokens: 64}
focus: {detector: supplied}  # No image is perturbed.
evaluate: {margin_posts: 0}
seeds: []
runs:
  iterated: []
  matched: []
  verified: []
  compared: []
  explained:
    - {method: fine-tuned, seed: 0}
    - {method: fine-tuned, seed: 1}
    - {method: fine-tuned, seed: 2}
    - {method: fine-tuned, seed: 3}
    - {method: fine-tuned, seed: 4}
export: {method: fine-tuned}
